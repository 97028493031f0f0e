"""Strided copies, which serve transposes, slices, joins, padding and changes of layout."""

import enum
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

import opdock as od
from opdock.plugin import DeviceInfo, Implementation, Operand
from opdock_numba_fast.tuned.modes import static
from opdock_numba_fast.tuned.moves import FLOATS_PER_LINE, should_stream, transpose_tile
from opdock_numba_fast.tuned.strides import (
    as_integers,
    block_count,
    broadcast,
    ceil_div,
    contiguous,
    merged,
    next_rows,
    offset_of,
    walk_of,
)

STRIP_LENGTH = 1024
AHEAD = 4 * FLOATS_PER_LINE
"""How far along its rows a transposition fetches. It walks more rows at once than the processor follows."""
THIN = 4
"""A transposition that would fill only one part in this many of each tile is done sooner by scalars."""


class Key(enum.IntEnum):
    """From 100 on, since other operators use these kernels beside their own."""

    ROWS = 100
    STRIPS = 101
    SCALARS = 102
    FILL = 103


def copy_vectors(block: od.Block, x: od.In, x_at: int, y: od.Out, y_at: int, length: int) -> None:
    whole = length - length % block.width
    for i in range(0, whole, block.width):
        y.store(y_at + i, x.load(x_at + i))
    if whole < length:
        y.store(y_at + whole, x.load(x_at + whole, length - whole), length - whole)


@od.kernel(flat=True)
def copy_rows(
    block: od.Block,
    x: od.In,
    x_start: int,
    x_rows: od.In,
    y: od.Out,
    y_start: int,
    y_rows: od.In,
    row_length: int,
    total: int,
) -> None:
    share = block.range(total, block.width)
    at = share.start
    while at < share.stop:
        row, column, length, count = next_rows(at, share.stop, row_length, x_rows, y_rows)
        x_at, y_at = x_start + offset_of(row, x_rows), y_start + offset_of(row, y_rows)
        x_row_step, y_row_step = x_rows[1], y_rows[1]
        for n in range(count):
            copy_vectors(block, x, x_at + n * x_row_step + column, y, y_at + n * y_row_step + column, length)
        at += count * length


@od.kernel(flat=True)
def copy_strips(
    block: od.Block,
    x: od.In,
    x_start: int,
    x_planes: od.In,
    y: od.Out,
    y_start: int,
    y_planes: od.In,
    planes: int,
    rows: int,
    x_row_step: int,
    y_row_step: int,
    columns: int,
    x_column_step: int,
    streams: int,
) -> None:
    """Go down a narrow strip, to use up each cache line of `x` while it is at hand."""
    width = max(FLOATS_PER_LINE, block.width)
    across, down = ceil_div(columns, width), ceil_div(rows, STRIP_LENGTH)
    for strip in block.range(planes * down * across):
        plane, top, left = (
            strip // across // down,
            strip // across % down * STRIP_LENGTH,
            strip % across * width,
        )
        x_first, y_first = x_start + offset_of(plane, x_planes), y_start + offset_of(plane, y_planes)
        for row in range(top, min(top + STRIP_LENGTH, rows), block.width if x_row_step == 1 else 1):
            for column in range(left, min(left + width, columns), block.width):
                x_at, y_at = (
                    x_first + row * x_row_step + column * x_column_step,
                    y_first + row * y_row_step + column,
                )
                if x_row_step == 1:
                    for i in range(block.width):
                        x.prefetch(x_at + i * x_column_step + AHEAD)
                        if not streams:
                            y.prefetch(y_at + (width + i) * y_row_step + block.width - 1)
                    source, target = (x, x_at, x_column_step), (y, y_at, y_row_step)
                    transpose_tile(block, source, target, columns - column, rows - row, streams)
                else:
                    y.store(y_at, x.load_strided(x_at, x_column_step, columns - column), columns - column)


@od.kernel(flat=True)
def copy_scalars(
    block: od.Block,
    x: od.In,
    x_start: int,
    x_rows: od.In,
    y: od.Out,
    y_start: int,
    y_rows: od.In,
    row_length: int,
    total: int,
    x_step: int,
) -> None:
    share = block.range(total)
    at = share.start
    while at < share.stop:
        row, column, length, count = next_rows(at, share.stop, row_length, x_rows, y_rows)
        x_at, y_at = x_start + offset_of(row, x_rows), y_start + offset_of(row, y_rows)
        x_row_step, y_row_step = x_rows[1], y_rows[1]
        for n in range(count):
            for i in range(column, column + length):
                y[y_at + n * y_row_step + i] = x[x_at + n * x_row_step + i * x_step]
        at += count * length


@od.kernel(flat=True)
def fill(block: od.Block, y: od.Out, pattern: int) -> None:
    for i in block.range(y.size):
        y[i] = pattern


KERNELS: dict[int, od.Kernel] = {
    Key.ROWS: copy_rows,
    Key.STRIPS: copy_strips,
    Key.SCALARS: copy_scalars,
}
"""Those that `copy` chooses from."""
ROW_KERNELS: dict[int, od.Kernel] = {Key.ROWS: copy_rows, Key.SCALARS: copy_scalars}
"""Those that it needs if the elements keep their order."""


class Strided(NamedTuple):
    """Elements of an operand, from `start` on."""

    operand: Operand
    strides: Sequence[int]
    start: int = 0


def whole(operand: Operand) -> Strided:
    return Strided(operand, contiguous(operand.shape))


def permuted(operand: Operand, perm: Sequence[int]) -> Strided:
    strides = contiguous(operand.shape)
    return Strided(operand, [strides[axis] for axis in perm])


def copy(device: DeviceInfo, shape: Sequence[int], source: Strided, target: Strided) -> list[od.Tiling]:
    """The launch that copies a block of this shape, or none if it is empty."""
    total = math.prod(shape)
    if not total:
        return []
    axes = merged(shape, source.strides, target.strides)
    length, x_step, _ = axes.pop() if axes and axes[-1][2] == 1 else (1, 1, 1)
    words = source.operand.dtype.itemsize // 4
    blocks = block_count(device, total)

    def places(view: Sequence[Operand], scale: int = 1) -> list[Operand | int | tuple[int, ...]]:
        scaled = [(extent, x * scale, y * scale) for extent, x, y in axes]
        return [
            view[0],
            source.start * scale,
            walk_of(scaled, 0),
            view[1],
            target.start * scale,
            walk_of(scaled, 1),
        ]

    floats = [side.operand.view(np.float32) for side in (source, target)]
    if words and x_step == 1:
        return [
            od.Tiling(
                key=Key.ROWS, block_dim=blocks, args=(*places(floats, words), length * words, total * words)
            )
        ]
    rows = min(axes, key=lambda axis: abs(axis[1]), default=(1, 0, 0))
    is_thin = rows[1] == 1 and min(rows[0], length) * THIN <= device.vector_width
    if words == 1 and not is_thin:
        axes = [axis for axis in axes if axis is not rows]
        # Parts of a cache line that bypass the caches are slow to write.
        streams = should_stream(device, target.operand) and device.vector_width == FLOATS_PER_LINE
        args = *places(floats), total // length // rows[0], *rows, length, x_step, streams
        return [od.Tiling(key=Key.STRIPS, block_dim=blocks, args=args)]
    integers = [as_integers(side.operand) for side in (source, target)]
    return [od.Tiling(key=Key.SCALARS, block_dim=blocks, args=(*places(integers), length, total, x_step))]


def _tile_transpose(call: od.OpCall) -> list[od.Tiling]:
    (x,), (y,) = call.inputs, call.outputs
    perm = range(len(x.shape))[::-1] if call.attrs["perm"] is None else call.attrs["perm"]
    return copy(call.device, y.shape, permuted(x, perm), whole(y))


def _tile_slice(call: od.OpCall) -> list[od.Tiling]:
    (x,), (y,), attrs = call.inputs, call.outputs, call.attrs
    strides, first = contiguous(x.shape), 0
    axes, steps = attrs["axes"] or range(len(attrs["starts"])), attrs["steps"] or [1] * len(attrs["starts"])
    for axis, start, step in zip(axes, attrs["starts"], steps, strict=True):
        # The result is not empty, so a start outside the axis stands for the nearer end.
        extent = x.shape[axis]
        first += (max(start + extent, 0) if start < 0 else min(start, extent - 1)) * strides[axis]
        strides[axis] *= step
    return copy(call.device, y.shape, Strided(x, strides, first), whole(y))


def _tile_concat(call: od.OpCall) -> list[od.Tiling]:
    (y,), axis = call.outputs, call.attrs["axis"]
    strides, start, launches = contiguous(y.shape), 0, []
    for x in call.inputs:
        launches += copy(call.device, x.shape, whole(x), Strided(y, strides, start))
        start += x.shape[axis] * strides[axis]
    return launches


def _tile_split(call: od.OpCall) -> list[od.Tiling]:
    (x,), axis = call.inputs, call.attrs["axis"]
    strides, start, launches = contiguous(x.shape), 0, []
    for y in call.outputs:
        launches += copy(call.device, y.shape, Strided(x, strides, start), whole(y))
        start += y.shape[axis] * strides[axis]
    return launches


def _tile_expand(call: od.OpCall) -> list[od.Tiling]:
    (x,), (y,) = call.inputs, call.outputs
    return copy(call.device, y.shape, Strided(x, broadcast(x.shape, len(y.shape))), whole(y))


def _tile_pad(call: od.OpCall) -> list[od.Tiling]:
    (x,), (y,) = call.inputs, call.outputs
    strides, filled = contiguous(y.shape), as_integers(y)
    start = sum(count * stride for count, stride in zip(call.attrs["before"], strides, strict=True))
    inside = copy(call.device, x.shape, whole(x), Strided(y, strides, start))
    if x.size == y.size:
        return inside
    with np.errstate(over="ignore"):
        pattern = int(np.array(call.attrs["value"]).astype(y.dtype).view(filled.dtype))
    return [
        od.Tiling(key=Key.FILL, block_dim=block_count(call.device, y.size), args=(filled, pattern)),
        *inside,
    ]


def implementations() -> Iterator[Implementation]:
    transpose = Implementation(op_type="Transpose", kernels=KERNELS, tiling=_tile_transpose)
    yield from (transpose, static(transpose))
    plain_copy = partial(Implementation, core_type=od.CoreType.NO_CALC)
    for op_type, tile in {"Slice": _tile_slice, "Split": _tile_split, "Expand": _tile_expand}.items():
        yield plain_copy(op_type=op_type, kernels=KERNELS, tiling=tile)
    yield plain_copy(op_type="Concat", kernels=ROW_KERNELS, tiling=_tile_concat)
    yield plain_copy(
        op_type="Pad", kernels=ROW_KERNELS | {Key.FILL: fill}, tiling=_tile_pad, attrs={"mode": "constant"}
    )
