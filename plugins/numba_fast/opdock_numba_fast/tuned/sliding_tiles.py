"""Sum the windows of some neighbouring pixels of one line, for one or two vectors of filters.

The sums stay in registers. For each channel, so does one line of the window's weights. Each input pixel's
element is then loaded once, and added to every sum whose window covers it. With 3 taps, 16 pixels and one
vector, that is 21 loads for 48 multiply-adds, where `gemm` needs 56.

The image has no padding in memory. Only the outermost pixels of a tile can lie beside it, and a mask makes
those zero. A line of the window that lies above or below the image is not multiplied out for each pixel.
"""

from typing import Any, NamedTuple

import opdock as od
from opdock import lang
from opdock.library.dtypes import Function
from opdock.library.strides import ceil_div
from opdock_numba_fast.tuned import tiles
from opdock_numba_fast.tuned.carries import carry_sums, is_carry_due
from opdock_numba_fast.tuned.unrolling import unrolled


class SlidingShape(NamedTuple):
    """The constants of a tile."""

    taps: int
    """How many taps the window has across."""
    vectors: int
    panel_vectors: int
    """How many vectors wide the panels of the weights are."""

    @property
    def registers(self) -> int:
        """How many vector registers the processor has, which is what decides the width of a panel."""
        return 8 * self.panel_vectors

    @property
    def lengths(self) -> tuple[int, int]:
        """The pixels of the shorter tile and of the longer one, whose sums take half of the registers."""
        longer = self.registers // 2 // self.vectors
        return longer - longer // 8, longer


class Windows(NamedTuple):
    """Where the windows of a tile have their pixels and their weights."""

    x: od.In
    x_at: int
    """Where the first channel of the top left input pixel lies, or would lie."""
    channels: int
    line_step: int
    inside: range
    """The input pixels that lie in the image, counted from the leftmost."""
    w: od.In
    w_at: int


class PassSize(NamedTuple):
    """How many of a window's lines, and how many channels of each, one pass adds up in registers."""

    lines: int
    channels: int


def pass_size(taps: int, channels: int) -> PassSize:
    """Return, in a kernel, the size of even passes that each have at most `tiles.MAX_DEPTH` terms."""
    _, depth = tiles.cut_depth(channels, taps)
    return PassSize(tiles.MAX_DEPTH // (taps * depth), depth)


def _pass_function(shape: SlidingShape, pixels: int) -> Function:
    """Return the kernel function that sums one pass for so many pixels, and adds it to `tiles.Sums`."""
    taps, vectors, panel_vectors = shape
    add_to_sums = tiles.to_sums(tiles.TileShape(pixels, vectors)).write
    margin, reach = taps // 2, pixels + taps - 1

    def add_pixel(block: od.Block, i: int, operands: Any) -> None:
        tile, weights, x, at, channels, inside = operands
        if margin <= i < reach - margin:
            element = block.splat(x[at + i * channels])
        else:
            # The load must stay in the image, and a factor of 0 would not clear an infinity that it finds.
            nearest = max(min(i, inside.stop - 1), inside.start)
            lanes = block.mask(block.width if nearest == i else 0)
            element = lang.where(lanes, block.splat(x[at + nearest * channels]), block.splat(0.0))
        for tap in range(taps):
            if 0 <= i - tap < pixels:
                for j in range(vectors):
                    tile[i - tap, j] = lang.fma(element, weights[tap, j], tile[i - tap, j])

    add_pixels = unrolled(add_pixel, reach)

    def sum_pass(
        block: od.Block, windows: Windows, lines: range, channels: range, target: tiles.Sums
    ) -> None:
        x, x_at, all_channels, line_step, inside, w, w_at = windows
        tile, weights = block.registers(pixels, vectors), block.registers(taps, vectors)
        for line in lines:
            for channel in channels:
                for tap in range(taps):
                    row = (line * taps + tap) * all_channels + channel
                    for j in range(vectors):
                        weights[tap, j] = w.load(w_at + (row * panel_vectors + j) * block.width)
                add_pixels(block, (tile, weights, x, x_at + line * line_step + channel, all_channels, inside))
        add_to_sums(block, tile, 0, target)

    return sum_pass


def _padding_function(shape: SlidingShape) -> Function:
    """Return the kernel function that adds zero times each weight of some lines, which lie in the padding.

    That is NaN if a weight is not finite. It is the same for all pixels, so it is computed once.
    """
    taps, vectors, panel_vectors = shape

    def add_padding(block: od.Block, windows: Windows, lines: range, sums: od.InOut, pixels: int) -> None:
        terms, rows_per_line = block.registers(taps, vectors), taps * windows.channels
        for row in range(lines.start * rows_per_line, lines.stop * rows_per_line, taps):
            for tap in range(taps):
                for j in range(vectors):
                    weight = windows.w.load(windows.w_at + ((row + tap) * panel_vectors + j) * block.width)
                    terms[tap, j] = lang.fma(block.splat(0.0), weight, terms[tap, j])
        for j in range(vectors):
            total = block.splat(0.0)
            for tap in range(taps):
                total += terms[tap, j]
            for i in range(pixels):
                at = (i * vectors + j) * block.width
                sums.store(at, sums.load(at) + total)

    return add_padding


def tile_function(shape: SlidingShape) -> Function:
    """Return the kernel function that leaves the complete sums of a tile in local memory, pixel by pixel.

    It takes the block, the `Windows`, the tile's count of pixels, the window's count of lines, the range of
    those that lie in the image, the `PassSize`, and two local buffers: one for the sums and one for carries.
    """
    vectors, (shorter, longer) = shape.vectors, shape.lengths
    sum_shorter, sum_longer = _pass_function(shape, shorter), _pass_function(shape, longer)
    add_padding = _padding_function(shape)

    def sum_tile(
        block: od.Block,
        windows: Windows,
        pixels: int,
        all_lines: int,
        lines: range,
        cut: PassSize,
        sums: od.InOut,
        totals: od.InOut,
    ) -> None:
        all_channels, step = windows.channels, 0
        passes = ceil_div(len(lines), cut.lines) * ceil_div(all_channels, cut.channels)
        for line in range(lines.start, lines.stop, cut.lines):
            for channel in range(0, all_channels, cut.channels):
                if is_carry_due(step, passes):
                    running, carried = (sums, 0, block.width), (totals, 0, block.width)
                    carry_sums(block, running, carried, pixels * vectors, block.splat(1.0), step, passes)
                some_lines = range(line, min(line + cut.lines, lines.stop))
                some_channels = range(channel, min(channel + cut.channels, all_channels))
                target = sums, 0, vectors * block.width, step == 0
                if pixels == shorter:
                    sum_shorter(block, windows, some_lines, some_channels, target)
                else:
                    sum_longer(block, windows, some_lines, some_channels, target)
                step += 1
        if lines.start:
            add_padding(block, windows, range(lines.start), sums, pixels)
        if lines.stop < all_lines:
            add_padding(block, windows, range(lines.stop, all_lines), sums, pixels)

    return sum_tile
