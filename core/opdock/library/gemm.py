"""Multiply matrices, for both MatMul and Conv2D.

B is plain rows. A is read where it lies: each of its rows is `taps` runs of contiguous elements, so that a
convolution reads its windows straight from the image. `products.Product` explains the arguments.
"""

from typing import Any

import numpy as np

from opdock.kernels import Block, In, Kernel, Out, kernel, lang
from opdock.library.access import Access
from opdock.library.elementwise.unary import scalar_gelu
from opdock.library.epilogues import GELU, RELU, Activation, epilogue_function
from opdock.library.strides import ceil_div, offset_of
from opdock.library.sums import carry

TILE_ROWS, TILE_VECTORS = 6, 2
"""The tile of sums is this high and wide. With its factors, it fills 16 registers."""
MAX_DEPTH = 128
"""The most terms that are added in a row before they are carried into the totals."""
STRIP = 128
"""How many columns the scalar kernel sums side by side."""


def row_starts(a_rows: In, top: int, last: int) -> tuple[int, ...]:
    """Return where each row of a tile starts in A. Those beyond the last row repeat it."""
    return (
        offset_of(top, a_rows),
        offset_of(min(top + 1, last), a_rows),
        offset_of(min(top + 2, last), a_rows),
        offset_of(min(top + 3, last), a_rows),
        offset_of(min(top + 4, last), a_rows),
        offset_of(min(top + 5, last), a_rows),
    )


def vector_kernel(access: Access, activation: Activation) -> Kernel:
    """Return the kernel that keeps a tile of C in registers, while it goes once through the whole depth.

    Neighbouring units of work go down the same columns, so a core finds that strip of B in its cache.
    """
    load, finish = access.load, epilogue_function(access, activation)

    def add_terms(
        block: Block, tile: lang.Registers, a_part: Any, b_part: Any, depth: int, width: int
    ) -> None:
        """Add `depth` terms to each sum of the tile, whose first `width` columns lie inside B."""
        (a, a_at, starts), (b, b_at, columns) = a_part, b_part
        for k in range(depth):
            left = load(b, b_at + k * columns, width)
            right = load(b, b_at + k * columns + block.width, width - block.width)
            for i in range(TILE_ROWS):
                factor = block.splat(a[starts[i] + a_at + k])
                tile[i, 0] = lang.fma(factor, left, tile[i, 0])
                tile[i, 1] = lang.fma(factor, right, tile[i, 1])

    def gemm(
        block: Block,
        a: In,
        b: In,
        bias: In,
        residual: In,
        c: Out,
        batches: int,
        a_batches: In,
        b_batches: In,
        c_batch_step: int,
        bias_batch_step: int,
        rows: int,
        a_rows: In,
        c_row_step: int,
        taps: int,
        a_taps: In,
        run: int,
        columns: int,
        activation: int,
    ) -> None:
        tile_width = TILE_VECTORS * block.width
        down, across = ceil_div(rows, TILE_ROWS), ceil_div(columns, tile_width)
        for unit in block.range(batches * across * down):
            batch, left, top = (
                unit // down // across,
                unit // down % across * tile_width,
                unit % down * TILE_ROWS,
            )
            a_first, b_first = offset_of(batch, a_batches), offset_of(batch, b_batches) + left
            starts, width = row_starts(a_rows, top, rows - 1), min(tile_width, columns - left)
            tile, totals = block.registers(TILE_ROWS, TILE_VECTORS), block.registers(TILE_ROWS, TILE_VECTORS)
            for tap in range(taps):
                for k in range(0, run, MAX_DEPTH):
                    a_part = a, a_first + offset_of(tap, a_taps) + k, starts
                    b_part, depth = (b, b_first + (tap * run + k) * columns, columns), min(MAX_DEPTH, run - k)
                    if width == tile_width:  # with a constant width, the loads need no masks
                        add_terms(block, tile, a_part, b_part, depth, tile_width)
                    else:
                        add_terms(block, tile, a_part, b_part, depth, width)
                    for i in range(TILE_ROWS):
                        for j in range(TILE_VECTORS):
                            totals[i, j], tile[i, j] = carry(totals[i, j], tile[i, j])
            for i in range(min(TILE_ROWS, rows - top)):
                for j in range(ceil_div(width, block.width)):
                    column = left + j * block.width
                    bias_at = batch * bias_batch_step + column
                    c_at = batch * c_batch_step + (top + i) * c_row_step + column
                    finish(
                        block, totals[i, j], (bias, residual, c, activation), bias_at, c_at, columns - column
                    )

    return activation.kernel("gemm", gemm)


def scalar_kernel(is_float: bool) -> Kernel:
    """Return the kernel for float64, or for integers. A compiler can vectorise its loop along B's rows."""
    wide = np.dtype(np.float64 if is_float else np.int64)
    add = (lambda a, b: a + b) if is_float else lang.wrapping_add
    multiply = (lambda a, b: a * b) if is_float else lang.wrapping_mul
    last_activation = scalar_gelu if is_float else int

    @kernel(flat=True)
    def gemm_scalars(
        block: Block,
        a: In,
        b: In,
        bias: In,
        residual: In,
        c: Out,
        batches: int,
        a_batches: In,
        b_batches: In,
        c_batch_step: int,
        bias_batch_step: int,
        rows: int,
        a_rows: In,
        c_row_step: int,
        taps: int,
        a_taps: In,
        run: int,
        columns: int,
        activation: int,
    ) -> None:
        sums, strips = block.local(STRIP, wide), ceil_div(columns, STRIP)
        for unit in block.range(batches * strips * rows):
            batch, left, row = unit // rows // strips, unit // rows % strips * STRIP, unit % rows
            a_first, b_at = (
                offset_of(batch, a_batches) + offset_of(row, a_rows),
                offset_of(batch, b_batches) + left,
            )
            c_at, width = batch * c_batch_step + row * c_row_step + left, min(STRIP, columns - left)
            for j in range(width):
                sums[j] = bias[batch * bias_batch_step + left + j] if bias.size else 0
            for tap in range(taps):
                a_at = a_first + offset_of(tap, a_taps)
                for k in range(run):
                    element = a[a_at + k]
                    for j in range(width):
                        sums[j] = add(sums[j], multiply(element, b[b_at + j]))
                    b_at += columns
            for j in range(width):
                c[c_at + j] = add(sums[j], residual[c_at + j]) if residual.size else sums[j]
                if activation == RELU and c[c_at + j] < 0:
                    c[c_at + j] = 0
                elif activation == GELU:
                    c[c_at + j] = last_activation(c[c_at + j])

    return gemm_scalars
