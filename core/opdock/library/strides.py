"""Index strided tensors.

A walk is tiling data that visits the elements of a tensor in some order. It is a flat tuple of
(extent, stride) pairs, with the fastest axis first.
"""

import math
from collections.abc import Sequence

from opdock.kernels import In


def offset_of(index: int, walk: In) -> int:
    """Return, in a kernel, where element number `index` of a walk lies."""
    offset = 0
    last = walk.size - 2
    for axis in range(0, last, 2):
        offset += index % walk[axis] * walk[axis + 1]
        index //= walk[axis]
    return offset + index * int(walk[last + 1])


def next_rows(at: int, stop: int, row_length: int, first: In, second: In) -> tuple[int, int, int, int]:
    """Return, in a kernel, the row and column of element `at`, and the length and count of the rows to take.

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
    """Return `a / b`, rounded up."""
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
    """Return the walk of tensor number `tensor` over axes that `merged` has given."""
    return walk([axis[0] for axis in axes], [axis[1 + tensor] for axis in axes]) if axes else (1, 0)


def around_axis(shape: Sequence[int], axis: int) -> tuple[int, int, int]:
    """Return a shape as three extents: all before the axis, its own, and all after it. Rank 0 counts as 1."""
    shape = shape or (1,)
    axis %= len(shape)
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def start_of_line(line: int, length: int, columns: int) -> int:
    """Return, in a kernel, where a line along an axis starts, given the last two extents of `around_axis`."""
    return line // columns * length * columns + line % columns
