"""The host's addresses that a device shares through DLPack, so that two ways to one byte have one lease."""

import bisect
import threading
import weakref
from typing import NamedTuple

from opdock.runtime.memory.leases import Lease


class SharedRange(NamedTuple):
    """Some of the host's addresses, which all belong to one lease."""

    start: int
    stop: int
    origin: int
    """The address of the lease's byte 0."""
    lease: "weakref.ref[Lease]"


class SharedRanges:
    """A sorted list of ranges that do not overlap, each of which lasts while its lease does."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        """The lock to hold from a search to the addition that follows from it."""
        self._ranges: list[SharedRange] = []
        self._pruned_at = 16

    def overlapping(self, start: int, stop: int) -> list[tuple[SharedRange, Lease]]:
        return [(each, lease) for each in self._ranges[self._span(start, stop)] if (lease := each.lease())]

    def add(self, start: int, stop: int, origin: int, lease: Lease) -> None:
        """Add a range, in place of any that it overlaps."""
        with self.lock:
            self._ranges[self._span(start, stop)] = [SharedRange(start, stop, origin, weakref.ref(lease))]
            if len(self._ranges) > 2 * self._pruned_at:
                self._ranges = [each for each in self._ranges if each.lease()]
                self._pruned_at = max(len(self._ranges), 16)

    def _span(self, start: int, stop: int) -> slice:
        first = bisect.bisect_right(self._ranges, start, key=lambda each: each.stop)
        return slice(first, bisect.bisect_left(self._ranges, stop, key=lambda each: each.start))
