"""Place blocks in the symmetric heap. Every PE runs this allocator, so equal calls give equal offsets."""

from bisect import bisect_left, insort

MIN_ALIGNMENT = 16


class Allocator:
    """A best-fit allocator, which takes the lowest offset on a tie and merges free neighbours."""

    def __init__(self, start: int, stop: int) -> None:
        # Three indexes of the free ranges.
        self._by_size: list[tuple[int, int]] = []  # (size, start), sorted
        self._stops: dict[int, int] = {}  # by start
        self._starts: dict[int, int] = {}  # by stop
        self._add(start, stop)

    @property
    def largest(self) -> int:
        """The size of the largest free range."""
        return self._by_size[-1][0] if self._by_size else 0

    def take(self, nbytes: int, alignment: int) -> int | None:
        """Reserve a range and return its offset, or None if no free range is large enough."""
        nbytes = _padded_size(nbytes)
        for position in range(bisect_left(self._by_size, (nbytes, 0)), len(self._by_size)):
            size, start = self._by_size[position]
            if (offset := start + -start % alignment) + nbytes <= start + size:
                self._remove(start)
                self._add(start, offset)
                self._add(offset + nbytes, start + size)
                return offset
        return None

    def give_back(self, offset: int, nbytes: int) -> None:
        start, stop = offset, offset + _padded_size(nbytes)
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


def _padded_size(nbytes: int) -> int:
    """Round a size up. An empty block takes room too, so that it has an offset of its own."""
    return max(-(-nbytes // MIN_ALIGNMENT), 1) * MIN_ALIGNMENT
