"""Locks, which serve PEs in the order in which they ask. A lock's words lie on PE 0."""

import os

import numpy as np

from opdock.plugin import AtomicOp
from opdock.shmem import arrays
from opdock.shmem.checks import Array
from opdock.shmem.errors import BadArgumentError, InvalidHandleError
from opdock.shmem.job import current
from opdock.shmem.segments import HEAP
from opdock.shmem.waiting import Need

_NEXT, _SERVED, _HOLDER = 0, 8, 16


class _Words:
    def __init__(self, lock: Array) -> None:
        if isinstance(lock, Lock):
            raise BadArgumentError(
                "the lock is a Lock; call its acquire and release, or give one from new_lock()"
            )
        self.job = current.job
        self.offset = self.job.heap.offset_of("lock", lock)
        if (lock.dtype, lock.shape) != (np.uint64, (3,)):
            raise BadArgumentError(f"the lock is {lock.dtype}{list(lock.shape)}; give one from new_lock()")

    def apply(self, word: int, op: AtomicOp = AtomicOp.FETCH, value: int = 0, expected: int = 0) -> int:
        return self.job.transport.atomic(0, self.offset + word, op, 8, value, expected)

    def holders(self) -> list[int]:
        return [holder - 1] if (holder := self.apply(_HOLDER)) else []

    def need(self, call: str) -> Need:
        return Need(f"in {call}, on the lock at byte {self.offset - HEAP:,}", awaited=self.holders)

    def take(self) -> None:
        self.apply(_HOLDER, AtomicOp.SWAP, self.job.me + 1)


def new_lock() -> Array:
    """Collective."""
    return arrays.zeros(3, np.uint64)


def del_lock(lock: Array) -> None:
    current.job.lock_tickets.pop(_Words(lock).offset, None)
    arrays.free(lock)


def set_lock(lock: Array) -> None:
    """If the wait fails, this PE keeps its place in the line for its next call."""
    words = _Words(lock)
    ticket = words.job.lock_tickets.pop(words.offset, None)
    ticket = words.apply(_NEXT, AtomicOp.ADD, 1) if ticket is None else ticket
    try:
        words.job.waiter.until(lambda: words.apply(_SERVED) == ticket, lambda: words.need("set_lock"))
    except BaseException:
        words.job.lock_tickets[words.offset] = ticket
        raise
    words.take()


def test_lock(lock: Array) -> bool:
    """False means that it was free, and is now ours."""
    words = _Words(lock)
    served = words.apply(_SERVED)
    if words.apply(_NEXT, AtomicOp.COMPARE_SWAP, served + 1, served) == served:
        words.take()
        return False
    words.job.waiter.require_healthy_job()
    words.job.waiter.require_present(words.need("test_lock"))
    os.sched_yield()
    return True


def clear_lock(lock: Array) -> None:
    """After a quiet."""
    words = _Words(lock)
    if (holders := words.holders()) != [words.job.me]:
        holder = f"PE {holders[0]}" if holders else "no PE"
        raise BadArgumentError(f"PE {words.job.me} clears a lock that {holder} holds; set it first")
    words.job.delivery.quiet(0)
    words.apply(_HOLDER, AtomicOp.SWAP, 0)
    words.apply(_SERVED, AtomicOp.ADD, 1)


class Lock:
    """Making and destroying one is collective."""

    def __init__(self) -> None:
        self._lock: Array | None = new_lock()

    def destroy(self) -> None:
        if self._lock is not None:
            del_lock(self._lock)
            self._lock = None

    def acquire(self, blocking: bool = True) -> bool:
        if not blocking:
            return not test_lock(self._live())
        set_lock(self._live())
        return True

    def release(self) -> None:
        clear_lock(self._live())

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *error: object) -> None:
        self.release()

    def _live(self) -> Array:
        if self._lock is None:
            raise InvalidHandleError("the lock was destroyed; make another")
        return self._lock
