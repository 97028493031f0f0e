"""Slide a depthwise window along one line of an image, with channels in the lanes.

The usual windows have a function of their own, with their size and stride as constants. It keeps in registers
the weights, and one running sum for each window that is open. Each step loads a column of input pixels once,
and adds it to all of those sums. The oldest is then complete, and the others move up. So a result costs one
load for each line of the window, and almost no arithmetic on addresses.

Any other window takes its taps one by one, for a tile of neighbouring pixels.
"""

from typing import Any, NamedTuple

import opdock as od
from opdock import lang
from opdock.library.dtypes import Function
from opdock.library.pooling import DILATION, EXTENT, PADDING, STRIDE, TAPS
from opdock.library.strides import ceil_div
from opdock.library.sums import carry
from opdock_numba_fast.tuned import tiles
from opdock_numba_fast.tuned.unrolling import unrolled

PIXELS = 8
"""So many sums of a tile keep two multipliers busy."""


class WindowShape(NamedTuple):
    """The constants of a function: the lines and the columns of its window, and its stride across."""

    lines: int
    columns: int
    stride: int


ANY_SHAPE = WindowShape(0, 0, 0)
SHAPES = ANY_SHAPE, *(WindowShape(i, j, stride) for j in (3, 5, 7) for i in (1, j) for stride in (1, 2))


class Source(NamedTuple):
    """Where one vector of channels has its pixels and its weights."""

    x: od.In
    origin: int
    """Where the image's first pixel lies, or would lie."""
    pixel_step: int
    w: od.In
    w_at: int
    lanes: int


Axes = tuple[od.In, od.In]
"""How the window slides down, and how it slides across."""


def line_function(shape: WindowShape, panel_vectors: int, write: Function) -> Function:
    """Return the kernel function that convolves some columns of one row of the output.

    It takes the block, a `Source`, the `Axes`, the row, the range of columns and a target. For each column in
    turn it calls `write(block, sums, column, target)`.
    """
    return _by_taps(panel_vectors, write) if shape == ANY_SHAPE else _sliding(shape, panel_vectors, write)


def _line_of(source: Source, line: int, height: int, width: int) -> tuple[int, int]:
    """Return where a line of the image starts, and how many lanes to load. Those are none in the padding.

    Even a load of no lanes is very slow where no memory is mapped, so padding is put at the nearest line.
    """
    nearest = max(min(line, height - 1), 0)
    return source.origin + nearest * width * source.pixel_step, source.lanes if 0 <= line < height else 0


def _weight_function(panel_vectors: int) -> Function:
    return lambda block, source, tap: source.w.load(source.w_at + tap * panel_vectors * block.width)


def _sliding(shape: WindowShape, panel_vectors: int, write: Function) -> Function:
    (lines, columns, stride), open_windows = shape, ceil_div(shape.columns, shape.stride)
    # There are 8 registers for each vector of a panel. A window too large for them reads its weights anew.
    keeps_weights, weight_at = lines * columns < 7 * panel_vectors, _weight_function(panel_vectors)

    def add_column(block: od.Block, phase: int, operands: Any) -> None:
        """Add one of a step's columns to the sums whose windows cover it. Outside the image it is zeros."""
        (sums, weights, pixels), source, window_lines, (left, stop) = operands
        top, dilation, height, width = window_lines
        for i in range(lines):
            pixels[i, 0] = block.splat(0.0)
        if 0 <= left + phase < stop:
            for i in range(lines):
                line_at, lanes = _line_of(source, top + i * dilation, height, width)
                pixels[i, 0] = source.x.load(line_at + (left + phase) * source.pixel_step, lanes)
        for i in range(lines):
            for age in range(open_windows):
                if (j := age * stride + phase) < columns:
                    weight = weights[i, j] if keeps_weights else weight_at(block, source, i * columns + j)
                    sums[0, age] = lang.fma(pixels[i, 0], weight, sums[0, age])

    add_columns = unrolled(add_column, stride)

    def slide_along(block: od.Block, source: Source, axes: Axes, row: int, part: range, target: Any) -> None:
        sums, weights = block.registers(1, open_windows), block.registers(lines, columns)
        for i in range(lines if keeps_weights else 0):
            for j in range(columns):
                weights[i, j] = weight_at(block, source, i * columns + j)
        down, across = axes
        window_lines = row * down[STRIDE] - down[PADDING], down[DILATION], down[EXTENT], across[EXTENT]
        left = part.start * stride - across[PADDING]
        stop = min(left + (len(part) - 1) * stride + columns, across[EXTENT])
        for oldest in range(part.start - open_windows + 1, part.stop):
            registers = sums, weights, block.registers(lines, 1)
            add_columns(block, (registers, source, window_lines, (left, stop)))
            if oldest >= part.start:
                write(block, sums[0, open_windows - 1], oldest, target)
            moving, left = block.splat(0.0), left + stride
            for age in range(open_windows):
                sums[0, age], moving = moving, sums[0, age]

    return slide_along


def _by_taps(panel_vectors: int, write: Function) -> Function:
    weight_at = _weight_function(panel_vectors)

    def by_taps(block: od.Block, source: Source, axes: Axes, row: int, part: range, target: Any) -> None:
        down, across = axes
        width, stride, gap = across[EXTENT], across[STRIDE], across[DILATION]
        for first in range(part.start, part.stop, PIXELS):
            tile, totals, tap = block.registers(PIXELS, 1), block.registers(PIXELS, 1), 0
            count, start = min(PIXELS, part.stop - first), first * stride - across[PADDING]
            for i in range(down[TAPS]):
                line = row * down[STRIDE] - down[PADDING] + i * down[DILATION]
                line_at, lanes = _line_of(source, line, down[EXTENT], width)
                for left in range(start, start + across[TAPS] * gap, gap):
                    weight = weight_at(block, source, tap)
                    at, stop = line_at + left * source.pixel_step, min(width, left + count * stride)
                    for j in range(PIXELS):
                        pixel = (
                            source.x.load(at, lanes) if 0 <= left + j * stride < stop else block.splat(0.0)
                        )
                        tile[j, 0], at = lang.fma(pixel, weight, tile[j, 0]), at + stride * source.pixel_step
                    tap += 1
                    if tap % tiles.MAX_DEPTH == 0:
                        for j in range(PIXELS):
                            totals[j, 0], tile[j, 0] = carry(totals[j, 0], tile[j, 0])
            for j in range(PIXELS):
                totals[j, 0] = totals[j, 0] + tile[j, 0]
            for j in range(count):
                write(block, totals[j, 0], first + j, target)

    return by_taps
