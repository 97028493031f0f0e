"""Gather: copy the rows that the indices name."""

import enum
from collections.abc import Callable, Iterator

import numpy as np

import opdock as od
from opdock.plugin import DeviceInfo, Implementation, Operand
from opdock_numba_fast.tuned.copies import copy_vectors
from opdock_numba_fast.tuned.elementwise import named
from opdock_numba_fast.tuned.strides import around_axis, as_integers, block_count


class Key(enum.IntEnum):
    VECTORS = 0
    SCALARS = 1


def _copy_scalars(block: od.Block, x: od.In, x_at: int, y: od.Out, y_at: int, length: int) -> None:
    for i in range(length):
        y[y_at + i] = x[x_at + i]


def _refuse(block: od.Block, index: int, extent: int, y: od.Out, y_at: int, length: int) -> None:
    block.fail("index {} is out of range; give indices from {} to {}", index, -extent, extent - 1)


def _write_zeros(block: od.Block, index: int, extent: int, y: od.Out, y_at: int, length: int) -> None:
    for i in range(length):
        y[y_at + i] = 0


def _gather_kernel(name: str, copy_row: Callable[..., None], out_of_range: Callable[..., None]) -> od.Kernel:
    def gather(block: od.Block, x: od.In, indices: od.In, y: od.Out, extent: int, row_length: int) -> None:
        for row in block.range(y.size // row_length):
            index = indices[row % indices.size]
            if -extent <= index < extent:
                source = row // indices.size * extent + (index + extent if index < 0 else index)
                copy_row(block, x, source * row_length, y, row * row_length, row_length)
            else:
                out_of_range(block, index, extent, y, row * row_length, row_length)

    return named(name, gather)


def along(
    device: DeviceInfo, x: Operand, indices: Operand | tuple[int, ...], y: Operand, axis: int
) -> od.Tiling:
    _, extent, length = around_axis(x.shape, axis)
    blocks = block_count(device, y.size, y.size // length)
    if length > 1 and length * x.dtype.itemsize % 4 == 0:
        args = x.view(np.float32), indices, y.view(np.float32), extent, length * x.dtype.itemsize // 4
        return od.Tiling(key=Key.VECTORS, block_dim=blocks, args=args)
    args = as_integers(x), indices, as_integers(y), extent, length
    return od.Tiling(key=Key.SCALARS, block_dim=blocks, args=args)


def _tile(call: od.OpCall) -> list[od.Tiling]:
    (x, indices), (y,) = call.inputs, call.outputs
    return [along(call.device, x, indices, y, call.attrs["axis"])]


def _kernels(name: str, out_of_range: Callable[..., None]) -> dict[int, od.Kernel]:
    return {
        Key.VECTORS: _gather_kernel(name, copy_vectors, out_of_range),
        Key.SCALARS: _gather_kernel(name, _copy_scalars, out_of_range),
    }


KERNELS = _kernels("gather", _refuse)


def implementations() -> Iterator[Implementation]:
    yield Implementation(op_type="Gather", kernels=KERNELS, tiling=_tile)
    yield Implementation(
        op_type="Gather",
        kernels=_kernels("gather_or_zero", _write_zeros),
        tiling=_tile,
        impl_mode=od.OpImplMode.SUPPORT_OUT_OF_BOUND_INDEX,
    )
