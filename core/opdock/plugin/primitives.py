"""The native operations on shared host memory that a backend may hand back for SHMEM."""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np


class AtomicOp(enum.IntEnum):
    FETCH = 0
    SWAP = 1
    COMPARE_SWAP = 2
    ADD = 3
    AND = 4
    OR = 5
    XOR = 6


class Arrival(enum.IntEnum):
    AGREED = 0
    WAITING = 1
    MISMATCH = 2


def _decline(*arguments: object) -> None:
    return None


class Shortcuts(NamedTuple):
    """Whole calls with the user's own arguments, unchecked. None leaves a call to the core.

    They may take only a PE in range, and contiguous arrays of one dtype whose remote side is live.
    """

    put: Callable[[Any, Any, Any], object] = _decline
    """Of target, source and PE. It copies as much as the smaller holds, and gives something true."""
    get: Callable[[Any, Any, Any], object] = _decline
    update: Callable[[int, Any, Any, Any], int | None] = _decline
    """Of any op but COMPARE_SWAP, one aligned integer, a value that fits and a PE. Gives the old one."""


@runtime_checkable
class Primitives(Protocol):
    """They take addresses that the core has checked. Each is also a full memory fence."""

    def address(self, array: np.ndarray[Any, Any], /) -> int:
        """Of its first element."""

    def copy(self, target: int, source: int, nbytes: int, /) -> object:
        """The ranges may overlap. An aligned 4 or 8 bytes are written at once."""

    def atomic(self, op: int, address: int, nbytes: int, value: int, expected: int, /) -> int:
        """An `AtomicOp` on an aligned 4 or 8 bytes. Operands wrap around, and the old value is unsigned."""

    def barrier(self, table: int, members: int, me: int, count: int, call: int, /) -> int:
        """Arrive at barrier number `count`, and give an `Arrival` within a millisecond. It is asked again.

        The table holds an int64 address for each member. There lie three int64s: its count, and its call at
        an even and at an odd count. Store our call and then our count. A member has arrived if its count is
        ours or more, and its call must equal ours unless its count, read afterwards, is 2 or more ahead.
        """

    def reduce(
        self, op: str, dtype: np.dtype[Any], targets: Sequence[int], sources: Sequence[int], count: int, /
    ) -> bool:
        """Combine the sources in order into every target, or return False to leave it to the core.

        `op` is the value of a `shmem.OP`. A target may be a source, but overlaps none in any other way.
        """

    def shortcuts(self, shifts: Sequence[int], live: dict[int, Any], /) -> Shortcuts:
        """A symmetric array is live while `id(array.base) in live`, and lies `shifts[pe]` further on a PE.

        `Shortcuts()` leaves every call to the core.
        """
