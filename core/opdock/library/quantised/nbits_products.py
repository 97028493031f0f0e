"""Multiply by weights of a few bits, which are read where they lie and never expanded."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from opdock.kernels import Block, In, Kernel, Out, kernel, lang
from opdock.library.access import Access
from opdock.library.dtypes import VECTOR_DTYPES
from opdock.library.elementwise.casts import nearest_integers
from opdock.library.epilogues import ACTIVATIONS, epilogue_function
from opdock.library.gemm import TILE_ROWS
from opdock.library.launches import block_count, nothing
from opdock.library.strides import ceil_div
from opdock.library.sums import carry
from opdock.plugin import Implementation, OpCall, Operand, Tiling

MULTIPLY, QUANTISE = 0, 112
BITS = 2, 4, 8
"""A weight has one of these widths."""
LEAST_PEAK = 2.0**-120
"""A block of activations with none this large is quantised to zeros, since 127 over it might overflow."""


class Sizes(NamedTuple):
    """The sizes of a call."""

    rows: int
    depth: int
    columns: int
    blocks: int
    """How many blocks of weights each column has."""
    block_size: int

    @classmethod
    def of(cls, call: OpCall) -> "Sizes":
        """Return the sizes of a call whose result is not empty."""
        (a, b, *_), (c,) = call.inputs, call.outputs
        columns, blocks, block_bytes = b.shape
        return cls(c.size // columns, a.shape[-1], columns, blocks, block_bytes * 8 // call.attrs["bits"])


def quantise_kernel(access: Access) -> Kernel:
    """Return the kernel that rounds each block of activations to int8, for the launch of `quantised_rows`."""
    load, store = access.load, access.store

    def quantise_block(
        block: Block, a: In, at: int, length: int, steps: Out, steps_at: int, block_size: int, is_whole: bool
    ) -> tuple[float, int]:
        peaks, sums = block.splat(0.0), block.splat_int(0)
        for i in range(0, length, block.width):
            peaks = lang.maximum(abs(load(a, at + i, block.width if is_whole else length - i)), peaks)
        peak = block.splat(lang.max_lanes(peaks))
        inverse = lang.where(peak >= LEAST_PEAK, 127.0 / peak, 0.0)
        for i in range(0, block_size, block.width):
            scaled = load(a, at + i, block.width if is_whole else length - i) * inverse
            # If the peak is not finite, these zeros times its scale make the results NaN.
            rounded = nearest_integers(lang.where(scaled == scaled, scaled, 0.0))
            store(block, steps, steps_at + i, rounded, block.width if is_whole else block_size - i)
            sums += rounded
        return (peak / 127.0)[0], lang.sum_lanes(sums)

    @kernel(flat=True)
    def quantise_blocks(
        block: Block, a: In, steps: Out, scales: Out, sums: Out, depth: int, block_size: int
    ) -> None:
        share, blocks = block.range(scales.size), ceil_div(depth, block_size)
        row, first = share.start // blocks, share.start % blocks * block_size
        for n in share:
            at, length = row * depth + first, min(block_size, depth - first)
            if length == block_size >= block.width:  # then the loads need no masks
                scales[n], sums[n] = quantise_block(block, a, at, length, steps, n * length, length, True)
            else:
                scales[n], sums[n] = quantise_block(
                    block, a, at, length, steps, n * block_size, block_size, False
                )
            row, first = (row, first + block_size) if first + block_size < depth else (row + 1, 0)

    return quantise_blocks


def quantised_rows(call: OpCall) -> tuple[tuple[Operand, Operand, Operand], list[Tiling]]:
    """Return a call's rows as whole blocks of int8, with each block's scale and sum, and their launch."""
    rows, depth, _, blocks, block_size = Sizes.of(call)
    buffers = (
        call.workspace(rows * blocks * block_size, np.int8),
        call.workspace(rows * blocks, np.float32),
        call.workspace(rows * blocks, np.int32),
    )
    args = call.inputs[0], *buffers, depth, block_size
    launch = Tiling(key=QUANTISE, block_dim=block_count(call.device, 2 * rows * depth), args=args)
    return buffers, [launch] if depth else []


def epilogue_arguments(call: OpCall) -> tuple[Operand, Operand, Operand, int]:
    """Return the arguments that make up a kernel's `gemm.Epilogue`."""
    (*_, bias, residual), (c,) = call.inputs, call.outputs
    return bias or nothing(c), residual or nothing(c), c, ACTIVATIONS.index(call.attrs["activation"])


def _multiply_kernel(access: Access) -> Kernel:
    """Return the kernel whose tile is one vector of columns in each of a few rows."""
    finish = epilogue_function(access)

    @kernel(flat=True)
    def gemm_nbits(
        block: Block,
        a: In,
        a_scales: In,
        b: In,
        scales: In,
        zero_points: In,
        bias: In,
        residual: In,
        c: Out,
        activation: int,
        rows: int,
        depth: int,
        columns: int,
        blocks: int,
        block_size: int,
        bits: int,
    ) -> None:
        """If there are `a_scales`, `a` is whole blocks of int8."""
        down, column_bytes = ceil_div(rows, TILE_ROWS), blocks * block_size * bits // 8
        offsets, row_step = (
            block.lane_numbers() * column_bytes,
            blocks * block_size if a_scales.size else depth,
        )
        for unit in block.range(down * ceil_div(columns, block.width)):
            left, top = unit // down * block.width, unit % down * TILE_ROWS
            count = columns - left
            tile = block.registers(TILE_ROWS, 3)  # a block's sum, the total, and what that has rounded off
            for n in range(blocks):
                at, zero = left * blocks + n, block.splat(1 << bits - 1)
                if zero_points.size:
                    zero = zero_points.load_strided(at, blocks, count)
                for k in range(n * block_size, min((n + 1) * block_size, depth)):
                    packed = b.gather_int(left * column_bytes + k * bits // 8, offsets, count)
                    weights = lang.to_floats(packed >> k * bits % 8 & (1 << bits) - 1) - zero
                    for i in range(TILE_ROWS):
                        factor = block.splat(a[min(top + i, rows - 1) * row_step + k])
                        tile[i, 0] = lang.fma(factor, weights, tile[i, 0])
                scale = scales.load_strided(at, blocks, count)
                for i in range(TILE_ROWS):
                    gain = scale * a_scales[min(top + i, rows - 1) * blocks + n] if a_scales.size else scale
                    tile[i, 1], tile[i, 2] = carry(tile[i, 1], lang.fma(tile[i, 0], gain, tile[i, 2]))
                    tile[i, 0] = block.splat(0.0)
            for i in range(min(TILE_ROWS, rows - top)):
                finish(
                    block,
                    tile[i, 1],
                    (bias, residual, c, activation),
                    left,
                    (top + i) * columns + left,
                    count,
                )

    return gemm_nbits


def _tile(call: OpCall) -> list[Tiling]:
    (a, b, scales, zero_points, *_), sizes, launches = call.inputs, Sizes.of(call), list[Tiling]()
    a_scales = nothing(a)
    if call.attrs["quantize_a"]:
        (a, a_scales, _), launches = quantised_rows(call)
    buffers = a, a_scales, b, scales, zero_points or nothing(scales)
    blocks = block_count(call.device, call.outputs[0].size * sizes.depth)
    args = *buffers, *epilogue_arguments(call), *sizes, call.attrs["bits"]
    return [*launches, Tiling(key=MULTIPLY, block_dim=blocks, args=args)]


def implementations(access: Access) -> Iterator[Implementation]:
    """Yield the product with weights of a few bits."""
    kernels = {MULTIPLY: _multiply_kernel(access), QUANTISE: quantise_kernel(access)}
    yield Implementation(op_type="MatMulBlockQuantized", dtypes=VECTOR_DTYPES, kernels=kernels, tiling=_tile)
