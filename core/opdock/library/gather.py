"""Gather: copy the rows that the indices name."""

import enum
from collections.abc import Iterator

import numpy as np

from opdock.kernels import Block, In, Kernel, Out
from opdock.library.access import Access
from opdock.library.copies import FLOAT_BYTES, row_copier
from opdock.library.dtypes import Function
from opdock.library.launches import as_integers, block_count, named
from opdock.library.strides import around_axis
from opdock.plugin import DeviceInfo, Implementation, OpCall, Operand, OpImplMode, Tiling


class Key(enum.IntEnum):
    VECTORS = 0
    SCALARS = 1


def _copy_scalars(block: Block, x: In, x_at: int, y: Out, y_at: int, length: int) -> None:
    for i in range(length):
        y[y_at + i] = x[x_at + i]


def _refuse(block: Block, index: int, extent: int, y: Out, y_at: int, length: int) -> None:
    block.fail("index {} is out of range; give indices from {} to {}", index, -extent, extent - 1)


def _write_zeros(block: Block, index: int, extent: int, y: Out, y_at: int, length: int) -> None:
    for i in range(length):
        y[y_at + i] = 0


def _gather_kernel(name: str, copy_row: Function, out_of_range: Function) -> Kernel:
    is_on_scalars = copy_row is _copy_scalars

    def gather(block: Block, x: In, indices: In, y: Out, extent: int, row_length: int) -> None:
        rows = block.range(y.size // row_length)
        for row in block.parallel(rows) if is_on_scalars else rows:
            index = indices[row % indices.size]
            if -extent <= index < extent:
                source = row // indices.size * extent + (index + extent if index < 0 else index)
                copy_row(block, x, source * row_length, y, row * row_length, row_length)
            else:
                out_of_range(block, index, extent, y, row * row_length, row_length)

    return named(name, gather)


def kernels(access: Access, name: str = "gather", out_of_range: Function = _refuse) -> dict[int, Kernel]:
    """Return the kernels that the launches of `tile_along_axis` name."""
    return {
        Key.VECTORS: _gather_kernel(name, row_copier(access), out_of_range),
        Key.SCALARS: _gather_kernel(name, _copy_scalars, out_of_range),
    }


def tile_along_axis(
    device: DeviceInfo, x: Operand, indices: Operand | tuple[int, ...], y: Operand, axis: int
) -> Tiling:
    """Return the launch that gathers along an axis, by an operand's indices or by those of a table."""
    _, extent, length = around_axis(x.shape, axis)
    blocks, row_bytes = block_count(device, y.size, y.size // length), length * x.dtype.itemsize
    if length > 1 and row_bytes % FLOAT_BYTES == 0:
        args = x.view(np.float32), indices, y.view(np.float32), extent, row_bytes // FLOAT_BYTES
        return Tiling(key=Key.VECTORS, block_dim=blocks, args=args)
    args = as_integers(x), indices, as_integers(y), extent, length
    return Tiling(key=Key.SCALARS, block_dim=blocks, args=args)


def _tile(call: OpCall) -> list[Tiling]:
    (x, indices), (y,) = call.inputs, call.outputs
    return [tile_along_axis(call.device, x, indices, y, call.attrs["axis"])]


def implementations(access: Access) -> Iterator[Implementation]:
    yield Implementation(op_type="Gather", kernels=kernels(access), tiling=_tile)
    yield Implementation(
        op_type="Gather",
        kernels=kernels(access, "gather_or_zero", _write_zeros),
        tiling=_tile,
        impl_mode=OpImplMode.SUPPORT_OUT_OF_BOUND_INDEX,
    )
