"""Implement ticket locks, which serve PEs in the order in which they ask. A lock's words lie on PE 0."""

import os

import numpy as np

from opdock.plugin import AtomicOp
from opdock.shmem import arrays
from opdock.shmem.checks import Array
from opdock.shmem.errors import BadArgumentError, InvalidHandleError
from opdock.shmem.job import current
from opdock.shmem.segments import HEAP
from opdock.shmem.waiting import WaitReason

_NEXT, _SERVED, _HOLDER = 0, 8, 16
"""The offsets of the next ticket, the ticket being served, and one more than the holder's number."""


class _TicketLock:
    """The three words of a checked lock, which are reached with atomics."""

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

    def reason(self, call: str) -> WaitReason:
        return WaitReason(f"in {call}, on the lock at byte {self.offset - HEAP:,}", awaited=self.holders)

    def take(self) -> None:
        self.apply(_HOLDER, AtomicOp.SWAP, self.job.me + 1)


def new_lock() -> Array:
    """Allocate a lock. This call is collective.

    Returns:
        A symmetric array for `set_lock`, `test_lock` and `clear_lock`.
    """
    return arrays.zeros(3, np.uint64)


def del_lock(lock: Array) -> None:
    """Free a lock. This call is collective.

    Args:
        lock: A lock from `new_lock`.

    Raises:
        ArgumentError: If it is no such lock.
    """
    current.job.lock_tickets.pop(_TicketLock(lock).offset, None)
    arrays.free(lock)


def set_lock(lock: Array) -> None:
    """Wait for a lock, and take it. If the wait fails, this PE keeps its place for its next `set_lock`.

    Args:
        lock: A lock from `new_lock`.

    Raises:
        ArgumentError: If it is no such lock.
        JobError: If a PE has failed, or the holder has left.
    """
    state = _TicketLock(lock)
    ticket = state.job.lock_tickets.pop(state.offset, None)
    ticket = state.apply(_NEXT, AtomicOp.ADD, 1) if ticket is None else ticket
    try:
        state.job.waiter.until(lambda: state.apply(_SERVED) == ticket, lambda: state.reason("set_lock"))
    except BaseException:
        state.job.lock_tickets[state.offset] = ticket
        raise
    state.take()


def test_lock(lock: Array) -> bool:
    """Take a lock if it is free, without waiting.

    Args:
        lock: A lock from `new_lock`.

    Returns:
        False if the lock was free and is now this PE's, and True if it was busy.

    Raises:
        ArgumentError: If it is no such lock.
        JobError: If it is busy, and a PE has failed or the holder has left.
    """
    state = _TicketLock(lock)
    served = state.apply(_SERVED)
    if state.apply(_NEXT, AtomicOp.COMPARE_SWAP, served + 1, served) == served:
        state.take()
        return False
    state.job.waiter.require_healthy_job()
    state.job.waiter.require_awaited_pes(state.reason("test_lock"))
    os.sched_yield()
    return True


def clear_lock(lock: Array) -> None:
    """Complete the default context's transfers, and then release a lock.

    Args:
        lock: A lock from `new_lock`.

    Raises:
        ArgumentError: If it is no such lock, or this PE does not hold it.
    """
    state = _TicketLock(lock)
    if (holders := state.holders()) != [state.job.me]:
        holder = f"PE {holders[0]}" if holders else "no PE"
        raise BadArgumentError(f"PE {state.job.me} clears a lock that {holder} holds; set it first")
    state.job.delivery.quiet(0)
    state.apply(_HOLDER, AtomicOp.SWAP, 0)
    state.apply(_SERVED, AtomicOp.ADD, 1)


class Lock:
    """A lock across PEs, for use in a `with` statement. Making and destroying one is collective."""

    def __init__(self) -> None:
        self._lock: Array | None = new_lock()

    def destroy(self) -> None:
        """Free the lock. This call is collective, and safe to repeat."""
        if self._lock is not None:
            del_lock(self._lock)
            self._lock = None

    def acquire(self, blocking: bool = True) -> bool:
        """Take the lock.

        Args:
            blocking: Whether to wait while it is busy.

        Returns:
            Whether this PE has taken it.

        Raises:
            ArgumentError: If the lock was destroyed.
            JobError: If a PE has failed, or the holder has left.
        """
        if not blocking:
            return not test_lock(self._array())
        set_lock(self._array())
        return True

    def release(self) -> None:
        """Complete the default context's transfers, and then release the lock.

        Raises:
            ArgumentError: If the lock was destroyed, or this PE does not hold it.
        """
        clear_lock(self._array())

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *error: object) -> None:
        self.release()

    def _array(self) -> Array:
        if self._lock is None:
            raise InvalidHandleError("the lock was destroyed; make another")
        return self._lock
