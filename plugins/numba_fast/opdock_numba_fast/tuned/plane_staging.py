"""Copy a band of an image into local memory for `planes`, as a padded plane for each channel and phase."""

from typing import NamedTuple

import opdock as od
from opdock import lang
from opdock.library.pooling import EXTENT, PADDING, STRIDE
from opdock_numba_fast.tuned.moves import even_and_odd, transpose_registers
from opdock_numba_fast.tuned.plane_bands import LINES, PITCH, PLANE

OUTSIDE = -1
Geometry = tuple[od.In, od.In, od.In]
"""How the window slides down, how it slides across, and the `Band`."""


class Unit(NamedTuple):
    """The part of the output that a unit of work computes, and the channels that it reads."""

    image: int
    rows: range
    columns: range
    channels: range
    filters: range


def _load_padded(block: od.Block, x: od.In, line_at: int, column: int, width: int) -> lang.Vector:
    """Return the pixels of a line from `column` on, with zeros where they lie outside its `width`."""
    if column >= 0:
        return x.load(line_at + column, width - column)
    return x.load(line_at + column, block.mask(width - column) & ~block.mask(-column))


def stage_channels_first(
    block: od.Block, x: od.In, channels: int, unit: Unit, geometry: Geometry, staged: od.Out, pixels: od.InOut
) -> None:
    """Copy the band of each NCHW channel into its planes. The stride across is 1 or 2."""
    (down, across, band), width = geometry, block.width
    left, pitch, plane = unit.columns.start * across[STRIDE] - across[PADDING], band[PITCH], band[PLANE]
    height, extent, is_strided, at = down[EXTENT], across[EXTENT], across[STRIDE] > 1, 0
    for channel in unit.channels:
        for phase in range(down[STRIDE]):
            line = unit.rows.start * down[STRIDE] + phase - down[PADDING]
            # A line's last vector runs on into the next line, which then overwrites those lanes.
            for start in range(at, at + band[LINES] * pitch, pitch):
                line_at = ((unit.image * channels + channel) * height + line) * extent
                limit = extent if 0 <= line < height else 0
                if is_strided:
                    for j in range(0, pitch, width):
                        first = _load_padded(block, x, line_at, left + 2 * j, limit)
                        even, odd = even_and_odd(
                            block, first, _load_padded(block, x, line_at, left + 2 * j + width, limit)
                        )
                        staged.store(start + j, even)
                        staged.store(start + plane + j, odd)
                else:
                    for j in range(0, pitch, width):
                        staged.store(start + j, _load_padded(block, x, line_at, left + j, limit))
                line += down[STRIDE]
            at += across[STRIDE] * plane


def stage_channels_last(
    block: od.Block, x: od.In, channels: int, unit: Unit, geometry: Geometry, staged: od.Out, pixels: od.InOut
) -> None:
    """Transpose the band of some NHWC channels into their planes, in squares of pixels and channels.

    `pixels` is scratch, for where each pixel of a plane lies in `x`.
    """
    (down, across, band), width = geometry, block.width
    size, phases = band[LINES] * band[PITCH], down[STRIDE] * across[STRIDE]
    for phase in range(phases):
        top = unit.rows.start * down[STRIDE] + phase // across[STRIDE] - down[PADDING]
        left = unit.columns.start * across[STRIDE] + phase % across[STRIDE] - across[PADDING]
        for i in range(band[LINES]):
            line = top + i * down[STRIDE]
            limit = across[EXTENT] if 0 <= line < down[EXTENT] else 0
            line_at = (unit.image * down[EXTENT] + line) * across[EXTENT]
            for j in range(band[PITCH]):
                column = left + j * across[STRIDE]
                pixels[i * band[PITCH] + j] = (
                    (line_at + column) * channels if 0 <= column < limit else OUTSIDE
                )
        for i in range(size, size + width):
            pixels[i] = OUTSIDE
        for first in range(0, size, width):
            for channel in range(unit.channels.start, unit.channels.stop, width):
                square, lanes = block.registers(width, 1), unit.channels.stop - channel
                for i in range(width):
                    if pixels[first + i] != OUTSIDE:
                        square[i, 0] = x.load(pixels[first + i] + channel, lanes)
                transpose_registers(block, square, block.registers(width, 1))
                at = ((channel - unit.channels.start) * phases + phase) * band[PLANE] + first
                for i in range(width):
                    if i < lanes:
                        staged.store(at + i * phases * band[PLANE], square[i, 0])
