"""Choose the input shapes at which a model is compiled ahead, given a range for each dimension."""

import itertools
import math
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

from opdock.graph.interface import Interface
from opdock.graph.state import MASK, carried_values, decoder_caches
from opdock.plugin import ArgumentError

MAX_POINTS = 2048
"""Up to this many combinations of sizes are all tried. Beyond, each dimension is thinned out."""
STATE_LENGTH = "the state's length"
"""This stands for the growing axis of every cache, whatever the model calls each."""

Shapes = dict[str, tuple[int, ...]]


class SizeRanges:
    """The sizes that each dimension of a model's inputs may have."""

    def __init__(
        self,
        interface: Interface,
        dims: Mapping[str, Any],
        growing_axes: Mapping[str, int] | None = None,
        capacity: int | None = None,
    ) -> None:
        """Check the ranges. A session gives its growing axes and its capacity, which need no range then."""
        if not isinstance(dims, Mapping):
            raise ArgumentError(f"dims is {dims!r}; give a dict from the names of dimensions to their ranges")
        if growing_axes is None:
            caches = carried_values(interface, None, True) if decoder_caches(interface) else []
            growing_axes = {each.input: each.growing_axis for each in caches if each.growing_axis is not None}
        self._capacity = capacity
        self._outlines: dict[str, list[int | str]] = {}
        for name, wanted in interface.required.items():
            if wanted.shape is None or wanted.containers:
                raise ArgumentError(
                    f"input {name!r} is {wanted}, which no range describes; run it once instead"
                )
            self._outlines[name] = [*wanted.shape]
        names = {size for outline in self._outlines.values() for size in outline if isinstance(size, str)}
        if unknown := [name for name in dims if name not in names]:
            raise ArgumentError(
                f"the model has no dimension {unknown[0]!r}; it has: {', '.join(sorted(names)) or 'none'}"
            )
        self._ranges = {name: _checked_range(name, sizes) for name, sizes in dims.items()}
        self._tokens = self._tie_caches(growing_axes)
        for name, outline in self._outlines.items():
            for size in outline[:-1] if name == MASK and self._tokens else outline:
                if isinstance(size, str) and size not in self._ranges:
                    raise ArgumentError(
                        f"the dimension {size!r} of input {name!r} has no range; give its least and its "
                        f"greatest size, as in dims={{{size!r}: (1, 128)}}"
                    )

    def _tie_caches(self, growing_axes: Mapping[str, int]) -> str | None:
        """Give all caches one length. If there is a mask, return the input that has the new tokens."""
        growing = {name: axis for name, axis in growing_axes.items() if name in self._outlines}
        if not growing:
            return None
        names = [str(self._outlines[name][axis]) for name, axis in growing.items()]
        stated = [self._ranges.pop(name) for name in dict.fromkeys(names) if name in self._ranges]
        if not stated and self._capacity is None:
            return None  # the caller then names the dimension that lacks a range
        self._ranges[STATE_LENGTH] = stated[0] if stated else range(self._capacity or 0)
        for name, axis in growing.items():
            self._outlines[name][axis] = STATE_LENGTH
        if MASK not in self._outlines:
            return None
        self._ranges.pop(str(self._outlines[MASK][-1]), None)
        return next((name for name in self._outlines if name != MASK and name not in growing), None)

    def corners(self) -> Iterator[Shapes]:
        """Yield the input shapes at which each dimension is 0, 1, 2 or at an end of its range."""
        ends = [
            sorted({*(size for size in sizes[:3] if size <= 2), sizes[0], sizes[-1]})
            for sizes in self._ranges.values()
        ]
        return self._shapes(itertools.product(*ends))

    def points(self) -> Iterator[Shapes]:
        """Yield all input shapes if they are few. Else yield a grid, and finer lines along its edges."""
        ranges = [*self._ranges.values()]
        count = MAX_POINTS
        while count > 2 and math.prod(min(len(sizes), count) for sizes in ranges) > MAX_POINTS:
            count = count * 7 // 8
        points = [
            *itertools.islice(itertools.product(*(_spread(sizes, count) for sizes in ranges)), MAX_POINTS)
        ]
        for axis, sizes in enumerate(ranges):
            for end in (0, -1) if len(sizes) > count else ():
                edge = [each[end] for each in ranges]
                points += [
                    (*edge[:axis], size, *edge[axis + 1 :]) for size in _spread(sizes, MAX_POINTS // 8)
                ]
        return self._shapes(iter(dict.fromkeys(points)))

    def _shapes(self, points: Iterator[tuple[int, ...]]) -> Iterator[Shapes]:
        for point in points:
            sizes: dict[object, int] = dict(zip(self._ranges, point, strict=True))
            shapes = {
                name: tuple(size if isinstance(size, int) else sizes.get(size, 0) for size in outline)
                for name, outline in self._outlines.items()
            }
            if self._tokens:
                total = sizes[STATE_LENGTH] + shapes[self._tokens][-1]
                shapes[MASK] = *shapes[MASK][:-1], total
                if self._capacity and total > self._capacity:
                    continue
            yield shapes


def _checked_range(name: str, given: Any) -> range:
    bounds = (given, given) if isinstance(given, int) else given
    is_pair = (
        isinstance(bounds, tuple | list) and len(bounds) == 2 and all(isinstance(x, int) for x in bounds)
    )
    sizes = range(bounds[0], bounds[1] + 1) if is_pair else given
    if not isinstance(sizes, range) or not sizes or sizes.step < 0 or not 0 <= sizes[0] <= sizes[-1] < 2**31:
        raise ArgumentError(
            f"the dimension {name!r} is given as {reprlib.repr(given)}; "
            "give a size, an ascending range, or the least and the greatest size as a pair"
        )
    return sizes


def _spread(sizes: range, count: int) -> list[int]:
    """Return at most `count` of the sizes: the first ones, and then ever fewer, up to the last."""
    if len(sizes) <= count:
        return [*sizes]
    positions = [0]
    for left in range(count - 1, 0, -1):
        ratio = (len(sizes) / (positions[-1] + 1)) ** (1 / left)
        positions.append(max(round((positions[-1] + 1) * ratio) - 1, positions[-1] + 1))
    return [sizes[min(position, len(sizes) - 1)] for position in positions]
