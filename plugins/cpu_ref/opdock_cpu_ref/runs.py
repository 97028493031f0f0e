"""A value for each byte of an allocation, stored by runs, so that whole tensors cost next to nothing."""

import zlib
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, Generic, TypeVar

import numpy as np

T = TypeVar("T")
Runs = Sequence[int]
"""A start and a stop for each run, in rising order. Many must lie within a few thousand bytes."""

Pieces = Callable[[], Iterable[Runs]]
"""Gives any set of bytes, a page at a time."""

MANY_RUNS = 8


class _Mosaic(Generic[T]):
    """Stands for many short runs, as strided accesses leave them. Such patterns compress well."""

    __slots__ = ("_packed", "_palette", "_start")

    def __init__(self, start: int, colours: np.ndarray[Any, Any], palette: Sequence[T | None]) -> None:
        used, numbers = np.unique(colours, return_inverse=True)
        self._start = start
        self._palette = [palette[colour] for colour in used]
        self._packed = zlib.compress(numbers.astype(np.uint16).data, 1)

    def under(self, start: int, stop: int) -> Iterator[tuple[int, int, T]]:
        colours = np.frombuffer(zlib.decompress(self._packed), np.uint16)[
            start - self._start : stop - self._start
        ]
        edges = [0, *(np.flatnonzero(colours[1:] != colours[:-1]) + 1).tolist(), colours.size]
        for low, high in pairwise(edges):
            if (value := self._palette[colours[low]]) is not None:
                yield start + low, start + high, value


class RunMap(Generic[T]):
    """Every byte starts as None."""

    __slots__ = ("_edges", "_values")

    def __init__(self) -> None:
        self._edges = array("q")
        self._values: list[T | _Mosaic[T] | None] = []  # from each edge to the next

    def paint(self, runs: Runs, value: T | None) -> None:
        if len(runs) < 2 * MANY_RUNS:
            for start, stop in pairs(runs):
                self._set(start, stop, value)
            return
        first, end = runs[0], runs[-1]
        palette: dict[int, tuple[int, T | None]] = {id(None): (0, None)}
        colours = np.zeros(end - first, np.uint16)
        for start, stop, each in [*self.under((first, end)), *((*run, value) for run in pairs(runs))]:
            colours[start - first : stop - first], _ = palette.setdefault(id(each), (len(palette), each))
        values = [each for _, each in palette.values()]
        is_uniform = (colours == colours[0]).all()
        self._set(first, end, values[colours[0]] if is_uniform else _Mosaic(first, colours, values))

    def under(self, runs: Runs) -> Iterator[tuple[int, int, T]]:
        """The start, stop and value of each part of these runs that has one."""
        if not runs or not self._edges:
            return
        for start, stop, value in self._between(runs[0], runs[-1]):
            first = bisect_right(runs, start) // 2 * 2
            for i in range(first, bisect_left(runs, stop), 2):
                yield max(start, runs[i]), min(stop, runs[i + 1]), value

    def _between(self, start: int, stop: int) -> Iterator[tuple[int, int, T]]:
        edges = self._edges
        for i in range(max(bisect_right(edges, start) - 1, 0), bisect_left(edges, stop)):
            if isinstance(value := self._values[i], _Mosaic):
                yield from value.under(max(start, edges[i]), min(stop, edges[i + 1]))
            elif value is not None:
                yield max(start, edges[i]), min(stop, edges[i + 1]), value

    def _set(self, start: int, stop: int, value: T | _Mosaic[T] | None) -> None:
        edges, values = self._edges, self._values
        first, end = bisect_left(edges, start), bisect_right(edges, stop)
        before, after = values[first - 1] if first else None, values[end - 1] if end else None
        changes = [
            (edge, new) for edge, old, new in [(start, before, value), (stop, value, after)] if old is not new
        ]
        new_edges, new_values = array("q", [edge for edge, _ in changes]), [new for _, new in changes]
        edges[first:end], values[first:end] = new_edges, new_values  # in one step, which no interrupt parts


def pairs(runs: Runs) -> Iterator[tuple[int, int]]:
    each = iter(runs)
    return zip(each, each, strict=True)


def one_run(start: int, length: int) -> Runs:
    return (start, start + length) if length else ()


def marked_runs(marked: np.ndarray[Any, Any], start: int, step: int = 1) -> Runs:
    """Those of the marked items, which are `step` bytes each, from byte `start` on."""
    padded = np.zeros(marked.size + 2, np.bool_)
    padded[1:-1] = marked
    runs: Runs = ((padded[1:] != padded[:-1]).nonzero()[0] * step + start).tolist()
    return runs
