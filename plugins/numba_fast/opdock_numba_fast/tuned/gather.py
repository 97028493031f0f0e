"""Gather: copy the rows that the indices name."""

import enum
import math
from collections.abc import Callable, Iterator

import numpy as np

import opdock as od
from opdock.plugin import Implementation
from opdock_numba_fast.tuned.copies import as_integers, copy_vectors
from opdock_numba_fast.tuned.elementwise import named
from opdock_numba_fast.tuned.strides import block_count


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


def _tile(call: od.OpCall) -> list[od.Tiling]:
    (x, indices), (y,) = call.inputs, call.outputs
    axis = call.attrs["axis"] % len(x.shape)
    length = math.prod(x.shape[axis + 1 :])
    blocks = block_count(call.device, y.size, y.size // length)
    if length > 1 and length * x.dtype.itemsize % 4 == 0:
        args = x.view(np.float32), indices, y.view(np.float32), x.shape[axis], length * x.dtype.itemsize // 4
        return [od.Tiling(key=Key.VECTORS, block_dim=blocks, args=args)]
    args = as_integers(x), indices, as_integers(y), x.shape[axis], length
    return [od.Tiling(key=Key.SCALARS, block_dim=blocks, args=args)]


def implementations() -> Iterator[Implementation]:
    for name, mode, out_of_range in [
        ("gather", od.OpImplMode.HIGH_PRECISION, _refuse),
        ("gather_or_zero", od.OpImplMode.SUPPORT_OUT_OF_BOUND_INDEX, _write_zeros),
    ]:
        kernels: dict[int, od.Kernel] = {
            Key.VECTORS: _gather_kernel(name, copy_vectors, out_of_range),
            Key.SCALARS: _gather_kernel(name, _copy_scalars, out_of_range),
        }
        yield Implementation(op_type="Gather", kernels=kernels, tiling=_tile, impl_mode=mode)
