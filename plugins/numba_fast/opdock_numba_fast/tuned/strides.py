"""Strided indexing. A walk is tiling data: (extent, stride) pairs, the fastest axis first."""

import math
from collections.abc import Sequence

import opdock as od
from opdock.plugin import DeviceInfo, Operand

ELEMENTS_PER_BLOCK = 8192
"""Less work than this is done sooner than another thread joins in."""

BLOCKS_PER_CORE = 4
"""More than one, so that a core which starts late or runs slowly can be helped."""


def offset_of(index: int, walk: od.In) -> int:
    """In a kernel: where element number `index` of a walk lies."""
    offset = 0
    last = walk.size - 2
    for axis in range(0, last, 2):
        offset += index % walk[axis] * walk[axis + 1]
        index //= walk[axis]
    return offset + index * int(walk[last + 1])


def next_rows(at: int, stop: int, row_length: int, first: od.In, second: od.In) -> tuple[int, int, int, int]:
    """In a kernel: the row and column of element `at`, and the length and count of the rows to take there.

    They are part of one row, or whole rows that lie evenly in both walks, and so need no `offset_of` each.
    """
    if stop <= row_length:
        return 0, at, stop - at, 1
    row, column = at // row_length, at % row_length
    if column or stop - at < row_length:
        return row, column, min(row_length - column, stop - at), 1
    even = min(first[0] - row % first[0], second[0] - row % second[0])
    return row, 0, row_length, min(even, (stop - at) // row_length)


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def contiguous(shape: Sequence[int]) -> list[int]:
    """Return the strides of a tensor in C order."""
    strides, stride = [], 1
    for extent in reversed(shape):
        strides.append(stride)
        stride *= extent
    return strides[::-1]


def broadcast(shape: Sequence[int], rank: int) -> list[int]:
    """Return the strides of a contiguous tensor that is broadcast to this rank."""
    strides, stride = [0] * max(rank, len(shape)), 1
    for axis in range(-1, -len(shape) - 1, -1):
        if shape[axis] != 1:
            strides[axis] = stride
            stride *= shape[axis]
    return strides


def merged(shape: Sequence[int], *strides: Sequence[int]) -> list[tuple[int, ...]]:
    """Return the fewest axes, each an extent and the strides, that visit the same elements in order."""
    axes: list[tuple[int, ...]] = []
    for axis in zip(shape, *strides, strict=True):
        if (extent := axis[0]) == 1:
            continue
        if axes and axes[-1][1:] == tuple([extent * step for step in axis[1:]]):
            axis = extent * axes.pop()[0], *axis[1:]
        axes.append(axis)
    return axes


def walk(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """Return the walk that visits a tensor of these strides in C order."""
    return sum(reversed(merged(shape, strides)), ()) or (1, 0)


def walk_of(axes: Sequence[tuple[int, ...]], tensor: int) -> tuple[int, ...]:
    """The walk of one tensor over merged axes."""
    return walk([axis[0] for axis in axes], [axis[1 + tensor] for axis in axes]) if axes else (1, 0)


def block_count(device: DeviceInfo, elements: int, units: int | None = None) -> int:
    """How many blocks should share this much work, which splits into at most `units` parts."""
    count = min(
        elements // ELEMENTS_PER_BLOCK, device.cores * BLOCKS_PER_CORE, elements if units is None else units
    )
    return max(count, 1)


def nothing(like: Operand) -> Operand:
    """An empty buffer, to stand for an absent input."""
    return Operand(like.io_type, like.position, (0,), like.dtype, like.format, 0, like.offset)


def as_integers(operand: Operand) -> Operand:
    """Scalars move as integers, which keeps every bit of a NaN."""
    return operand.view(f"i{operand.dtype.itemsize}")


def around_axis(shape: Sequence[int], axis: int) -> tuple[int, int, int]:
    """The shape as three extents: all before the axis, its own, and all after it. Rank 0 counts as 1."""
    shape = shape or (1,)
    axis %= len(shape)
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
