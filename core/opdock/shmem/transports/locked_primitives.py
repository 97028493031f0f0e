"""Implement SHMEM's primitives with a lock, for a backend that has none of its own."""

import ctypes
import fcntl
import operator
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from opdock.plugin import Arrival, AtomicOp, Shortcuts
from opdock.shmem.checks import Array

_WORDS = {4: ctypes.c_uint32, 8: ctypes.c_uint64}
_COMBINE: dict[int, Any] = {
    AtomicOp.ADD: operator.add,
    AtomicOp.AND: operator.and_,
    AtomicOp.OR: operator.or_,
    AtomicOp.XOR: operator.xor,
}


class LockedPrimitives:
    """Primitives that a record lock on the job's memory makes atomic. Linux frees it if its holder dies."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._threads = threading.RLock()  # a record lock belongs to the whole process

    def address(self, array: Array, /) -> int:
        return array.ctypes.data

    def copy(self, target: int, source: int, nbytes: int, /) -> None:
        if nbytes in _WORDS and target % nbytes == 0:
            self.atomic(AtomicOp.SWAP, target, nbytes, _WORDS[nbytes].from_address(source).value, 0)
            return
        ctypes.memmove(target, source, nbytes)
        with self:  # as a fence
            pass

    def atomic(self, op: int, address: int, nbytes: int, value: int, expected: int, /) -> int:
        word = _WORDS[nbytes].from_address(address)
        with self:
            old = word.value
            if op in _COMBINE:
                word.value = _COMBINE[op](old, value)
            elif op == AtomicOp.SWAP or (op == AtomicOp.COMPARE_SWAP and old == expected % 256**nbytes):
                word.value = value
        return old

    def barrier(self, table: int, members: int, me: int, count: int, call: int, /) -> int:
        slots = [
            (ctypes.c_int64 * 3).from_address(at) for at in (ctypes.c_int64 * members).from_address(table)
        ]
        call_at = 1 + count % 2
        with self:
            slots[me][call_at], slots[me][0] = call, count
            if any(slot[0] < count for slot in slots):
                return Arrival.WAITING
            differs = any(slot[call_at] != call and slot[0] < count + 2 for slot in slots)
        return Arrival.MISMATCH if differs else Arrival.AGREED

    def reduce(
        self, op: str, dtype: np.dtype[Any], targets: Sequence[int], sources: Sequence[int], count: int, /
    ) -> bool:
        return False

    def shortcuts(self, shifts: Sequence[int], live: dict[int, Any], /) -> Shortcuts:
        return Shortcuts()

    def __enter__(self) -> None:
        self._threads.acquire()
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *error: object) -> None:
        fcntl.lockf(self._descriptor, fcntl.LOCK_UN)
        self._threads.release()
