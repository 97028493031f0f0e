"""Place a graph's values in one allocation, reusing the room of those that are no longer needed."""

import bisect
from collections.abc import Sequence

from opdock.onnx.values import Value, view
from opdock.plugin import ALIGNMENT


def owner_of(value: Value) -> Value:
    """The value whose memory this one is a view of, or itself."""
    while value.op is view:
        value = value.inputs[0]
    return value


def place(ordered: Sequence[Value], outputs: Sequence[Value]) -> tuple[dict[Value, int], int]:
    """The offset of each value that owns memory, and the arena's size. Inputs come first in `ordered`."""
    last_user = {owner_of(source): value for value in ordered for source in value.sources}
    kept = {owner_of(output) for output in outputs}
    offsets: dict[Value, int] = {}
    space = _Space()
    for value in ordered:
        if value.op is not view:
            offsets[value] = space.take(_room(value))
        for owner in dict.fromkeys(map(owner_of, value.sources)):
            if owner in offsets and owner not in kept and last_user[owner] is value:
                space.give_back(offsets[owner], offsets[owner] + _room(owner))
    return offsets, space.size


def _room(value: Value) -> int:
    return max(-(-value.spec.nbytes // ALIGNMENT), 1) * ALIGNMENT


class _Space:
    """Gives the smallest gap that fits, and else grows."""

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
