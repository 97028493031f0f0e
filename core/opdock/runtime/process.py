"""Closing a device: when its user asks, when it is collected, and when the process exits or forks."""

import atexit
import ctypes
import os
import sys
import threading
import warnings
import weakref
from contextlib import suppress
from functools import partial

from opdock.plugin import UnsupportedError
from opdock.plugin.errors import is_interrupt
from opdock.runtime.context import Context
from opdock.runtime.scheduling.timeline import Timeline
from opdock.runtime.support import interrupts
from opdock.runtime.support.interrupts import shielded, this_thread

SECONDS_AFTER_A_CRASH = 10.0
"""How long queued work may go on after an uncaught exception. It may be waiting for what never came."""

_contexts: dict[Context, weakref.ref[object]] = {}
"""Each device that has yet to be closed and to report its failures, with a reference to its `Device`."""
_unseen_failures: list[str] = []


def watch(device: object, context: Context) -> None:
    """Close the context once the device is collected, or the process exits."""
    _contexts[context] = weakref.ref(device, partial(_close_collected, context))
    _close_at_end_of_child_process()


def all_timelines() -> list[Timeline]:
    return [timeline for context in list(_contexts) for timeline in context.timelines()]


def close(context: Context) -> None:
    """Wait for a device's work, release it, and raise any failure that nobody has seen."""
    try:
        context.refuse_new_calls()
        context.drain()
        shielded(context.release)
    except BaseException as error:
        if is_interrupt(error):
            abandon(context)
        else:
            _contexts.pop(context, None)
        raise
    _contexts.pop(context, None)
    context.report_failures()


def abandon(context: Context) -> None:
    """Cancel a device's work, and leave it to a thread to close the device once nothing runs."""
    context.refuse_new_calls()
    context.cancel()
    _close_in_background(context)


def _close_in_background(context: Context) -> None:
    with suppress(UnsupportedError):  # with no thread to be had, it is closed at exit
        interrupts.start_thread(partial(_close_unattended, context), "opdock-close")


def _close_unattended(context: Context) -> None:
    """Close a device on this very thread, with nobody left to raise a failure to."""
    was_shielded = this_thread.is_shielded
    try:
        # The collector may have called this under any lock, which no other thread could then take.
        this_thread.is_shielded = True
        with context.releasing:
            try:
                context.release()
                for timeline in context.timelines():
                    timeline.dismiss_seen_failure()
                context.report_failures()
            except Exception as error:
                if is_interrupt(error):
                    raise
                _unseen_failures.append(str(error))
                message = f"a device was dropped with a failure unseen: {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
            finally:
                _contexts.pop(context, None)
    finally:
        this_thread.is_shielded = was_shielded


def _close_collected(context: Context, device: object) -> None:
    try:
        if context.closed_because:
            return
        context.refuse_new_calls()
        if all(timeline.is_idle for timeline in context.timelines()):
            _close_unattended(context)
        else:  # the collector may be running on a stream's own thread, which must not wait for itself
            _close_in_background(context)
    except BaseException as error:
        if not is_interrupt(error):
            raise
        interrupts.raise_later(error)


# The end of the process


def _uncaught_exception() -> BaseException | None:
    """Return the exception that is ending the program, and not one that a prompt or a test runner showed."""
    trace = getattr(sys, "last_traceback", None)
    if trace is None or trace.tb_frame.f_back or hasattr(sys, "ps1"):
        return None
    return sys.last_value


def _close_all(crash: BaseException | None) -> None:
    """Finish the work of every device and close it. `crash` is the exception that ends the program."""
    is_ctrl_c = isinstance(crash, KeyboardInterrupt)
    if not is_ctrl_c:
        interrupts.wait_for_running_jobs()  # a compiler must not be running as its library is torn down
    contexts = list(_contexts)
    for context in contexts:
        context.refuse_new_calls()
    for context in contexts:
        if is_ctrl_c or (crash and not context.drain(SECONDS_AFTER_A_CRASH)):
            context.cancel()
        if is_ctrl_c and interrupts.has_running_jobs():
            continue
        # A cancelled block may never end, and its memory must stay until it does.
        if not any(timeline.is_winding_down for timeline in context.timelines()):
            context.drain()
            with suppress(RuntimeWarning):  # warnings may be errors, and the status says the same
                _close_unattended(context)


def _close_at_exit() -> None:
    _close_all(_uncaught_exception())
    if _unseen_failures:
        # Python has chosen its status by now, and os._exit would skip other handlers and lose unwritten
        # files. So the C library changes it, once Python has shut down. It calls the last handler first.
        libc = ctypes.CDLL(None)
        libc.__cxa_atexit(libc._exit, ctypes.c_void_p(1), None)
        libc.__cxa_atexit(libc.fflush, None, None)


_watched_children: set[int] = set()


def _close_at_end_of_child_process() -> None:
    """Stand in for `atexit` in a child of `multiprocessing`, which may end without it."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process() and os.getpid() not in _watched_children:
        from multiprocessing.util import Finalize

        Finalize(None, _start_last_thread, exitpriority=0)
        _watched_children.add(os.getpid())


def _start_last_thread() -> None:
    """Close the devices on a thread that outlives the child's others, which may still be using them."""
    crash = sys.exception()

    def close_after_the_others() -> None:
        this = threading.current_thread()
        while others := [t for t in threading.enumerate() if t is not this and t.is_alive() and not t.daemon]:
            others[0].join()
        _close_all(None if isinstance(crash, SystemExit) else crash)
        if _unseen_failures:
            for stream in filter(None, (sys.stdout, sys.stderr)):
                stream.flush()
            os._exit(1)

    threading.Thread(target=close_after_the_others, name="last thread of opdock", daemon=False).start()


def _disown_all() -> None:
    """In a forked child, refuse every use of the parent's devices, whose threads and locks it lacks."""
    for context in _contexts:
        context.lock = threading.RLock()
        context.binaries.lock = threading.RLock()
        context.closed_because = "belongs to the process that this one was forked from"
    _contexts.clear()
    _unseen_failures.clear()
    this_thread.serves_a_stream = this_thread.is_shielded = False


atexit.register(_close_at_exit)
os.register_at_fork(after_in_child=_disown_all)
