"""Place a program's buffers in one arena, reusing the room of those that are no longer needed."""

import bisect
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from opdock.plugin import ALIGNMENT

SMALL_BYTES = 2**20
"""Up to here a bucket ends at a power of two. Above, it wastes at most a quarter."""


class LifetimeEvent(NamedTuple):
    """A buffer's life begins or ends."""

    slot: int
    size_class: int
    """Buffers of one class have the same size in every run."""
    is_start: bool


def aligned(nbytes: int) -> int:
    """Return the least room that a buffer can have. Even an empty one needs an address of its own."""
    return max(-(-nbytes // ALIGNMENT), 1) * ALIGNMENT


def bucket(nbytes: int) -> int:
    """Return room for a buffer whose size varies, so that one plan serves the sizes near this one."""
    bits = max(nbytes - 1, 0).bit_length()
    step = 1 << (bits if nbytes <= SMALL_BYTES else bits - 3)
    return aligned(-(-nbytes // step) * step)


def plan_offsets(events: Iterable[LifetimeEvent], rooms: Sequence[int]) -> tuple[dict[int, int], int]:
    """Return the offset of each slot and the arena's size, given the room of each size class."""
    offsets: dict[int, int] = {}
    space = _Space()
    for slot, size_class, is_start in events:
        if is_start:
            offsets[slot] = space.take(rooms[size_class])
        else:
            space.give_back(offsets[slot], offsets[slot] + rooms[size_class])
    return offsets, space.size


class _Space:
    """A stretch of addresses that hands out the smallest gap that fits, and else grows."""

    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []  # as length and start, in order
        self._stop_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    def take(self, room: int) -> int:
        position = bisect.bisect_left(self._gaps, (room, 0))
        start = (
            self._gaps[position][1]
            if position < len(self._gaps)
            else self._start_of.get(self.size, self.size)
        )
        stop = self._close_gap(start) if start in self._stop_of else start
        if stop > start + room:
            self.give_back(start + room, stop)
        self.size = max(self.size, start + room)
        return start

    def give_back(self, start: int, stop: int) -> None:
        if start in self._start_of:
            start = self._start_of[start]
            self._close_gap(start)
        if stop in self._stop_of:
            stop = self._close_gap(stop)
        self._stop_of[start], self._start_of[stop] = stop, start
        bisect.insort(self._gaps, (stop - start, start))

    def _close_gap(self, start: int) -> int:
        stop = self._stop_of.pop(start)
        del self._start_of[stop], self._gaps[bisect.bisect_left(self._gaps, (stop - start, start))]
        return stop
