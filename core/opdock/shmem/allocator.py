"""Every PE runs this allocator, so equal calls give equal offsets."""

from bisect import bisect_left, insort

GRAIN = 16


class Allocator:
    """Best fit, with the lowest offset on a tie. Free neighbours are merged."""

    def __init__(self, start: int, stop: int) -> None:
        self._by_size: list[tuple[int, int]] = []
        self._stops: dict[int, int] = {}
        self._starts: dict[int, int] = {}
        self._add(start, stop)

    @property
    def largest(self) -> int:
        return self._by_size[-1][0] if self._by_size else 0

    def take(self, nbytes: int, alignment: int) -> int | None:
        nbytes = _rounded(nbytes)
        for position in range(bisect_left(self._by_size, (nbytes, 0)), len(self._by_size)):
            size, start = self._by_size[position]
            if (offset := start + -start % alignment) + nbytes <= start + size:
                self._remove(start)
                self._add(start, offset)
                self._add(offset + nbytes, start + size)
                return offset
        return None

    def give_back(self, offset: int, nbytes: int) -> None:
        start, stop = offset, offset + _rounded(nbytes)
        if start in self._starts:
            self._remove(start := self._starts[start])
        if stop in self._stops:
            stop = self._remove(stop)
        self._add(start, stop)

    def _add(self, start: int, stop: int) -> None:
        if start < stop:
            self._stops[start], self._starts[stop] = stop, start
            insort(self._by_size, (stop - start, start))

    def _remove(self, start: int) -> int:
        del self._starts[stop := self._stops.pop(start)]
        del self._by_size[bisect_left(self._by_size, (stop - start, start))]
        return stop


def _rounded(nbytes: int) -> int:
    """An empty block takes room too, so that it has an offset of its own."""
    return max(-(-nbytes // GRAIN), 1) * GRAIN
