"""Multiply matrices that have one column or one row, which packing into panels would not repay."""

import numpy as np

import opdock as od
from opdock import lang
from opdock.library.access import DIRECT
from opdock.library.epilogues import Activation, epilogue_function
from opdock.library.strides import ceil_div, offset_of
from opdock_numba_fast.tuned.carries import carry_sums, is_carry_due, needs_carries
from opdock_numba_fast.tuned.folds import dot
from opdock_numba_fast.tuned.tiles import cut_depth, four_factors, four_terms

ROW_STRIP = 4096
"""How many columns of a product with one row are summed side by side."""


def one_column_kernel(activation: Activation) -> od.Kernel:
    """Return the kernel for a B with one column, in which each result is a dot product."""
    finish_vector = epilogue_function(DIRECT, activation)

    def dot_rows(
        block: od.Block,
        a: od.In,
        b: od.In,
        bias: od.In,
        residual: od.In,
        c: od.Out,
        a_batches: od.In,
        b_batches: od.In,
        rows: int,
        depth: int,
        activation: int,
    ) -> None:
        for unit in block.range(c.size):
            a_at = offset_of(unit // rows, a_batches) + unit % rows * depth
            total = dot(block, (a, a_at, b, offset_of(unit // rows, b_batches)), depth)
            finish_vector(block, block.splat(total), (bias, residual, c, activation), 0, unit, 1)

    return activation.kernel("dot_rows", dot_rows)


def _add_scaled_rows(
    block: od.Block, a: tuple[od.In, int], b: tuple[od.In, int, int], depth: int, sums: od.InOut, length: int
) -> None:
    (factors, first), (rows, at, step), gap = a, b, depth // 4
    for k in range(gap):
        four = four_factors(block, factors, first + k, gap)
        for j in range(0, length, block.width):
            sums.store(j, sums.load(j) + four_terms(four, rows, at + k * step + j, gap * step, length - j))
    for k in range(4 * gap, depth):
        for j in range(0, length, block.width):
            row = rows.load(at + k * step + j, length - j)
            sums.store(j, lang.fma(block.splat(factors[first + k]), row, sums.load(j)))


def one_row_kernel(activation: Activation) -> od.Kernel:
    """Return the kernel for an A with one row. It uses each element of B once, so it reads B in place."""
    finish_vector = epilogue_function(DIRECT, activation)

    def scale_rows(
        block: od.Block,
        a: od.In,
        b: od.In,
        bias: od.In,
        residual: od.In,
        c: od.Out,
        a_batches: od.In,
        b_batches: od.In,
        depth: int,
        columns: int,
        strip: int,
        activation: int,
    ) -> None:
        strips, (passes, pass_depth) = ceil_div(columns, strip), cut_depth(depth)
        of_pass, sums = block.local(strip, np.float32), block.local(strip, np.float32)
        totals = block.local(strip if needs_carries(passes) else 0, np.float32)
        for unit in block.range(c.size // columns * strips):
            batch, left = unit // strips, unit % strips * strip
            a_at, b_at = offset_of(batch, a_batches), offset_of(batch, b_batches) + left
            length = min(strip, columns - left)
            for j in range(0, length, block.width):
                sums.store(j, block.splat(0.0))
            for step in range(passes):
                if is_carry_due(step, passes):
                    running, carried = (sums, 0, block.width), (totals, 0, block.width)
                    carry_sums(
                        block, running, carried, ceil_div(length, block.width), block.splat(1.0), step, passes
                    )
                k = step * pass_depth
                for j in range(0, length, block.width):
                    of_pass.store(j, block.splat(0.0))
                rows = b, b_at + k * columns, columns
                _add_scaled_rows(block, (a, a_at + k), rows, min(pass_depth, depth - k), of_pass, length)
                for j in range(0, length, block.width):
                    sums.store(j, sums.load(j) + of_pass.load(j))
            for j in range(0, length, block.width):
                at = batch * columns + left + j
                finish_vector(block, sums.load(j), (bias, residual, c, activation), left + j, at, length - j)

    return activation.kernel("scale_rows", scale_rows)
