"""Copy strided elements, which serves transposes, slices, joins, padding and changes of layout."""

import enum
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from opdock.kernels import Block, In, Kernel, Out, kernel
from opdock.library.access import Access
from opdock.library.dtypes import Function
from opdock.library.launches import as_integers, block_count, light_block_count
from opdock.library.strides import broadcast, contiguous, merged, next_rows, offset_of, walk_of
from opdock.plugin import CoreType, DeviceInfo, Implementation, OpCall, Operand, Tiling

FLOAT_BYTES = 4


class Key(enum.IntEnum):
    """These start at 100, since other operators use the kernels beside their own."""

    ROWS = 100
    SCALARS = 101
    FILL = 102


class Strided(NamedTuple):
    """The elements of an operand that these strides reach, from element `start` on."""

    operand: Operand
    strides: Sequence[int]
    start: int = 0


def whole(operand: Operand) -> Strided:
    """Return all elements of an operand, in C order."""
    return Strided(operand, contiguous(operand.shape))


def permuted(operand: Operand, perm: Sequence[int]) -> Strided:
    """Return all elements of an operand, with its axes in another order."""
    strides = contiguous(operand.shape)
    return Strided(operand, [strides[axis] for axis in perm])


def row_copier(access: Access) -> Function:
    """Return a kernel function that copies consecutive elements by vectors."""
    load, store = access.load, access.store

    def copy_row(block: Block, x: In, x_at: int, y: Out, y_at: int, length: int) -> None:
        whole = length - length % block.width
        for i in range(0, whole, block.width):
            store(block, y, y_at + i, load(x, x_at + i, block.width), block.width)
        if whole < length:
            store(block, y, y_at + whole, load(x, x_at + whole, length - whole), length - whole)

    return copy_row


def _rows_kernel(access: Access) -> Kernel:
    copy_row = row_copier(access)

    @kernel(flat=True)
    def copy_rows(
        block: Block,
        x: In,
        x_start: int,
        x_rows: In,
        y: Out,
        y_start: int,
        y_rows: In,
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
                copy_row(block, x, x_at + n * x_row_step + column, y, y_at + n * y_row_step + column, length)
            at += count * length

    return copy_rows


@kernel(flat=True)
def copy_scalars(
    block: Block,
    x: In,
    x_start: int,
    x_rows: In,
    y: Out,
    y_start: int,
    y_rows: In,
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
            for i in block.parallel(range(column, column + length)):
                y[y_at + n * y_row_step + i] = x[x_at + n * x_row_step + i * x_step]
        at += count * length


@kernel(flat=True)
def fill(block: Block, y: Out, pattern: int) -> None:
    for i in block.parallel(block.range(y.size)):
        y[i] = pattern


class Rows(NamedTuple):
    """A copy, cut into rows that are contiguous in the target."""

    source: Strided
    target: Strided
    axes: list[tuple[int, ...]]
    """Each axis that leads from row to row is an extent, the source's stride and the target's."""
    length: int
    source_step: int
    """How far apart the elements of a row lie in the source."""
    total: int

    def places(self, x: Operand, y: Operand, scale: int = 1) -> list[Operand | int | tuple[int, ...]]:
        """Return a kernel's first six arguments, for views with `scale` elements in place of each."""
        axes = [(extent, x_step * scale, y_step * scale) for extent, x_step, y_step in self.axes]
        x_start, y_start = self.source.start * scale, self.target.start * scale
        return [x, x_start, walk_of(axes, 0), y, y_start, walk_of(axes, 1)]


class Copier:
    """Makes the launches that copy strided elements. A subclass may add kernels for some kinds of rows."""

    def __init__(self, access: Access) -> None:
        self.kernels: dict[int, Kernel] = {Key.ROWS: _rows_kernel(access), Key.SCALARS: copy_scalars}
        """Those that its launches name, which an implementation must have."""

    def copy(
        self, device: DeviceInfo, shape: Sequence[int], source: Strided, target: Strided
    ) -> list[Tiling]:
        """Return the launch that copies a block of this shape, or none if that is empty."""
        if not (total := math.prod(shape)):
            return []
        axes = merged(shape, source.strides, target.strides)
        length, source_step, _ = axes.pop() if axes and axes[-1][2] == 1 else (1, 1, 1)
        return [self.tile(device, Rows(source, target, axes, length, source_step, total))]

    def tile(self, device: DeviceInfo, rows: Rows) -> Tiling:
        """Return the launch that copies these rows. Vectors move all dtypes of 4 or 8 bytes as float32."""
        x, y = rows.source.operand, rows.target.operand
        if rows.source_step == 1 and (words := x.dtype.itemsize // FLOAT_BYTES):
            places = rows.places(x.view(np.float32), y.view(np.float32), words)
            blocks = light_block_count(device, rows.total * words)
            return Tiling(
                key=Key.ROWS, block_dim=blocks, args=(*places, rows.length * words, rows.total * words)
            )
        args = *rows.places(as_integers(x), as_integers(y)), rows.length, rows.total, rows.source_step
        return Tiling(key=Key.SCALARS, block_dim=block_count(device, rows.total), args=args)


def _tile_transpose(copier: Copier, call: OpCall) -> list[Tiling]:
    (x,), (y,) = call.inputs, call.outputs
    perm = range(len(x.shape))[::-1] if call.attrs["perm"] is None else call.attrs["perm"]
    return copier.copy(call.device, y.shape, permuted(x, perm), whole(y))


def _tile_slice(copier: Copier, call: OpCall) -> list[Tiling]:
    (x,), (y,), attrs = call.inputs, call.outputs, call.attrs
    strides, first = contiguous(x.shape), 0
    axes, steps = attrs["axes"] or range(len(attrs["starts"])), attrs["steps"] or [1] * len(attrs["starts"])
    for axis, start, step in zip(axes, attrs["starts"], steps, strict=True):
        # The result is not empty, so a start outside the axis stands for the nearer end.
        extent = x.shape[axis]
        first += (max(start + extent, 0) if start < 0 else min(start, extent - 1)) * strides[axis]
        strides[axis] *= step
    return copier.copy(call.device, y.shape, Strided(x, strides, first), whole(y))


def _tile_concat(copier: Copier, call: OpCall) -> list[Tiling]:
    (y,), axis = call.outputs, call.attrs["axis"]
    strides, start, launches = contiguous(y.shape), 0, []
    for x in call.inputs:
        launches += copier.copy(call.device, x.shape, whole(x), Strided(y, strides, start))
        start += x.shape[axis] * strides[axis]
    return launches


def _tile_split(copier: Copier, call: OpCall) -> list[Tiling]:
    (x,), axis = call.inputs, call.attrs["axis"]
    strides, start, launches = contiguous(x.shape), 0, []
    for y in call.outputs:
        launches += copier.copy(call.device, y.shape, Strided(x, strides, start), whole(y))
        start += y.shape[axis] * strides[axis]
    return launches


def _tile_expand(copier: Copier, call: OpCall) -> list[Tiling]:
    (x,), (y,) = call.inputs, call.outputs
    return copier.copy(call.device, y.shape, Strided(x, broadcast(x.shape, len(y.shape))), whole(y))


def _tile_constant_pad(copier: Copier, call: OpCall) -> list[Tiling]:
    (x,), (y,) = call.inputs, call.outputs
    strides, filled = contiguous(y.shape), as_integers(y)
    start = sum(count * stride for count, stride in zip(call.attrs["before"], strides, strict=True))
    inside = copier.copy(call.device, x.shape, whole(x), Strided(y, strides, start))
    if x.size == y.size:
        return inside
    with np.errstate(over="ignore"):
        pattern = int(np.array(call.attrs["value"]).astype(y.dtype).view(filled.dtype))
    return [Tiling(key=Key.FILL, block_dim=block_count(call.device, y.size), args=(filled, pattern)), *inside]


def reordering_copies(copier: Copier) -> Iterator[Implementation]:
    """Yield Transpose, Slice, Split and Expand, whose sources may have any step along a row."""
    yield Implementation(op_type="Transpose", kernels=copier.kernels, tiling=partial(_tile_transpose, copier))
    for op_type, tile in {"Slice": _tile_slice, "Split": _tile_split, "Expand": _tile_expand}.items():
        yield Implementation(
            op_type=op_type, kernels=copier.kernels, tiling=partial(tile, copier), core_type=CoreType.NO_CALC
        )


def implementations(copier: Copier) -> Iterator[Implementation]:
    yield from reordering_copies(copier)
    plain_copy = partial(Implementation, core_type=CoreType.NO_CALC)
    yield plain_copy(op_type="Concat", kernels=copier.kernels, tiling=partial(_tile_concat, copier))
    yield plain_copy(
        op_type="Pad",
        kernels=copier.kernels | {Key.FILL: fill},
        tiling=partial(_tile_constant_pad, copier),
        attrs={"mode": "constant"},
    )
