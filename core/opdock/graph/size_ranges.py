"""Choose the input shapes at which a model is compiled ahead, given a range for each dimension."""

import itertools
import math
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

from opdock.graph.decoders import MASK, implied_inputs, implied_values, length_axis
from opdock.graph.interface import Interface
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
            growing_axes = {name: axis for name in interface.inputs if (axis := length_axis(interface, name))}
        self._interface = interface
        self._capacity = capacity
        self._declared: dict[str, list[int | str]] = {}
        for name, wanted in interface.required.items():
            if wanted.shape is None or wanted.containers:
                raise ArgumentError(
                    f"input {name!r} is {wanted}, which no range describes; run it once instead"
                )
            self._declared[name] = [*wanted.shape]
        names = {size for declared in self._declared.values() for size in declared if isinstance(size, str)}
        if unknown := [name for name in dims if name not in names]:
            raise ArgumentError(
                f"the model has no dimension {unknown[0]!r}; it has: {', '.join(sorted(names)) or 'none'}"
            )
        self._ranges = {name: _checked_range(name, sizes) for name, sizes in dims.items()}
        self._tie_caches(growing_axes)
        if MASK in implied_inputs(interface):
            self._declared[MASK][-1] = 0  # until the other shapes are known
        used = {size: name for name, declared in self._declared.items() for size in declared}
        for size, name in used.items():
            if isinstance(size, str) and size not in self._ranges:
                raise ArgumentError(
                    f"the dimension {size!r} of input {name!r} has no range; give its least and its "
                    f"greatest size, as in dims={{{size!r}: (1, 128)}}"
                )
        self._ranges = {size: sizes for size, sizes in self._ranges.items() if size in used}

    def _tie_caches(self, growing_axes: Mapping[str, int]) -> None:
        """Give all caches one length, whose range is the first that is stated, or else the capacity."""
        growing = {name: axis for name, axis in growing_axes.items() if name in self._declared}
        lengths = (str(self._declared[name][axis]) for name, axis in growing.items())
        if sizes := next(filter(None, map(self._ranges.get, lengths)), range(self._capacity or 0)):
            self._ranges[STATE_LENGTH] = sizes
            for name, axis in growing.items():
                self._declared[name][axis] = STATE_LENGTH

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
                name: tuple(size if isinstance(size, int) else sizes.get(size, 0) for size in declared)
                for name, declared in self._declared.items()
            }
            shapes |= {name: x.shape for name, x in implied_values(self._interface, shapes).items()}
            if self._capacity and MASK in shapes and shapes[MASK][-1] > self._capacity:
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
