"""The tools that keep an interrupt from leaving anything half done.

An interrupt is an exception from a signal handler. CPython raises one only as a function is entered,
after a call, and where a loop turns. Code that runs on a user's thread therefore changes shared state
in one of these ways:

- **In one step.** It prepares first, and then makes its assignments with no call between them.
- **Out of reach.** `shielded` runs longer work on another thread, where no signal lands.
- **In a block that always cleans up.** `WithCleanup` serves the `with` blocks that users enter.
- **By cancelling.** A stream's queue is given up as a whole; see `Timeline.cancel`.

It takes only locks that are written in C, and with `with`. An interrupt can leave a `threading.Condition`
locked, and a generator's `finally` waiting for the collector. For finalisers, see `weak.py`.
"""

import _thread
import contextvars
import ctypes
import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from types import FrameType
from typing import Any, Generic, TypeVar

from opdock.plugin.errors import thread_limit_error

T = TypeVar("T")
ThreadIdentity = Callable[[], object]
"""Stands for one thread, and gives None once that has ended. Unlike a thread's id, it is never reused."""

WAIT_SLICE = 0.1
"""Seconds between chances for Ctrl-C, or a cancellation, to end a wait."""

_C_LIBRARY = ctypes.PyDLL(None)
_DEFAULT_FLOAT_ENVIRONMENT = ctypes.c_void_p(-1)  # FE_DFL_ENV, in glibc and musl


class _Lifetime:
    """An object that lives exactly as long as its thread."""


class _ThisThread(threading.local):
    serves_a_stream = False
    """Whether this thread runs a stream's work on the host, and so must not use a device."""
    is_shielded = False
    """Whether `shielded` may run its work right here."""

    def __init__(self) -> None:
        self._lifetime = _Lifetime()
        self.identity: ThreadIdentity = weakref.ref(self._lifetime)
        hash(self.identity)  # a weak reference can be hashed after its object's end only if it was before


this_thread = _ThisThread()

_running_jobs: set["_Job"] = set()
os.register_at_fork(after_in_child=_running_jobs.clear)


def _held_lock() -> _thread.LockType:
    lock = threading.Lock()
    lock.acquire()
    return lock


class Wakeup:
    """A condition variable in which an interrupt delays the other waiters by one timeout at most.

    The waiters block on a gate, which is a lock that is held. `notify_all` opens it and puts up a new one.
    """

    def __init__(self) -> None:
        self._gate = _held_lock()

    def next(self) -> Callable[[float], None]:
        """Return a function that waits some seconds for the first `notify_all` from now on."""
        return partial(_pass_through, self._gate)

    def notify_all(self) -> None:
        """End the waits that have begun. Call it under the lock of whatever has changed."""
        gate, self._gate = self._gate, _held_lock()
        gate.release()


def _pass_through(gate: _thread.LockType, seconds: float) -> None:
    """Wait some seconds for a gate to open, and leave it open for the other waiters."""
    if gate.acquire(timeout=seconds):
        gate.release()


class _Job:
    """One call that is made on another thread."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function: Callable[[], Any] | None = function
        self._gate = _held_lock()
        self._is_done = False
        self._results: list[Any] = []
        self._errors: list[BaseException] = []

    def run(self) -> None:
        assert self._function
        this_thread.is_shielded = True
        _running_jobs.add(self)
        try:
            self._results.append(self._function())
        except BaseException as error:
            self._errors.append(error)
        self._function, self._is_done = None, True
        _running_jobs.discard(self)
        self._gate.release()

    def wait(self) -> None:
        while not self._is_done:
            _pass_through(self._gate, WAIT_SLICE)

    def result(self) -> Any:
        self.wait()
        if self._errors:
            raise self._errors.pop()  # kept here, it would form a cycle with its traceback
        return self._results.pop()


def start_thread(target: Callable[[], object], name: str) -> None:
    """Start a daemon thread, or raise `UnsupportedError` if the process can have no more.

    An interrupt inside `Thread.start` can leave the new thread stuck, so a bare thread makes that call.
    The caller never holds the `Thread`, whose finaliser is in Python.
    """

    def start() -> None:
        if sys.platform == "linux":
            # A thread inherits its maker's rounding mode and flush-to-zero flag, which a program may change.
            _C_LIBRARY.fesetenv(_DEFAULT_FLOAT_ENVIRONMENT)
        threading.Thread(target=target, name=name, daemon=True).start()

    starting = _Job(start)
    try:
        _thread.start_new_thread(starting.run, ())
        starting.result()
    except RuntimeError as error:
        if reason := thread_limit_error(error):
            raise reason from error
        raise


def shielded(function: Callable[..., T], *args: Any) -> T:
    """Call a function where no signal lands, and wait for it. An interrupt ends only the wait.

    The function must not need a lock that the caller holds. A thread that is importing a module holds
    that module's lock, so it makes the call itself; so does one that can start no other.
    """
    if this_thread.is_shielded or _is_importing():
        return function(*args)
    job = _Job(partial(contextvars.copy_context().run, function, *args))
    try:
        start_thread(job.run, "opdock-shielded")
    except Exception as error:
        if not thread_limit_error(error.__cause__):
            raise
    else:
        result: T = job.result()
        return result
    try:
        # The function may call `shielded` under a lock. Should a thread start then, it would wait for ever.
        this_thread.is_shielded = True
        return function(*args)
    finally:
        this_thread.is_shielded = False


def _is_importing() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None


def has_running_jobs() -> bool:
    """Return whether any shielded call is still running."""
    return bool(_running_jobs)


def wait_for_running_jobs() -> None:
    """Wait for the shielded calls that are still running."""
    for job in list(_running_jobs):
        job.wait()


def raise_later(interrupt: BaseException) -> None:
    """Raise an interrupt that a finaliser has caught in this thread again, once the finaliser is over."""
    # CPython takes only a class to raise, so this one gives the very same exception when it is called.
    again = type("Interrupt", (BaseException,), {"__new__": lambda cls, *args: interrupt})
    arguments = ctypes.c_ulong(threading.get_ident()), ctypes.py_object(again)
    # Asked for on this thread, it would be raised at once, and so still inside the finaliser.
    _thread.start_new_thread(ctypes.pythonapi.PyThreadState_SetAsyncExc, arguments)


class _ExitMethod:
    """Gives each `with` statement an `__exit__` of its own, which nothing but that statement refers to."""

    def __get__(self, block: "WithCleanup[Any] | None", owner: type) -> Callable[..., bool | None]:
        if block is None:  # as `ExitStack` asks
            return WithCleanup._leave
        leave = partial(block._leave)
        block._statement = block._statement or weakref.ref(leave, block._left_early)
        return leave


class WithCleanup(Generic[T]):
    """A context manager, with a cleanup that runs however the `with` statement ends.

    An interrupt can come as `__enter__` returns or as `__exit__` begins, where no `finally` sees it. But
    the statement then drops its `__exit__`, and a weak reference to that runs the cleanup. So the
    cleanup must be safe to repeat, and safe if the block was never entered.
    """

    __exit__ = _ExitMethod()

    def __init__(self, manager: AbstractContextManager[T], cleanup: Callable[[], None]) -> None:
        self._manager = manager
        self._cleanup = cleanup
        self._statement: object = None
        self._is_entered = False

    def __enter__(self) -> T:
        self._is_entered = True
        return self._manager.__enter__()

    def _leave(self, *exception: Any) -> bool | None:
        try:
            return self._manager.__exit__(*exception)
        finally:
            self._cleanup()
            self._statement = None

    def _left_early(self, statement: object) -> None:
        self._statement = None
        if self._is_entered:
            self._cleanup()
