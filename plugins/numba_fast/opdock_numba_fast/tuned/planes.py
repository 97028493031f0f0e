"""Convolution with pixels in the lanes, for NCHW images and for groups with few filters.

`gemm` puts filters in the lanes, which wastes most of them on a small group, and needs NCHW transposed.
Here a unit of work first stages a band of each input channel in local memory, as a plane with its padding.
Taken as one long row, that plane is shifted by a fixed distance for each tap, so the input of any tap is a
plain load. A window that strides gets a plane for each phase of the stride, which makes that true again. The
few lanes that fall on the padding between two lines are computed and dropped.

A tile holds the sums of up to 8 filters with 3 vectors of pixels. For each tap and channel it loads the
pixels once and multiplies them by each filter's weight. The filters are the outer loop, so that their weights
and their sums stay in the first-level cache while the band goes by.
"""

from typing import Any, NamedTuple

import numpy as np

import opdock as od
from opdock import lang
from opdock.library.access import DIRECT
from opdock.library.dtypes import Function
from opdock.library.epilogues import Activation, Epilogue, activation_arguments, epilogue_function
from opdock.library.images import nhwc_shape
from opdock.library.launches import block_count, nothing
from opdock.library.strides import ceil_div
from opdock.plugin import Operand
from opdock_numba_fast.tuned import carries, tiles
from opdock_numba_fast.tuned.moves import even_and_odd, transpose_registers, transpose_tile
from opdock_numba_fast.tuned.windows import (
    DILATION,
    EXTENT,
    PADDING,
    POSITIONS,
    STRIDE,
    TAPS,
    Axis,
    axes_of,
    finish_plane,
)

CHANNELS_FIRST, CHANNELS_LAST = 12, 13
"""These are the tiling keys."""
BAND_PIXELS = 512
"""A band has about so many pixels, so that the sums of a tile's filters fit the first-level cache."""
MOST_FLOATS = 2**16
"""The staged planes, and the sums, each have at most so many elements, to fit the second-level cache."""
OUTSIDE = -1


class Band(NamedTuple):
    """How a call is cut into units of work, and how a unit lays out its planes. It is tiling data."""

    rows: int
    columns: int
    pitch: int
    """How far apart the lines of a plane lie."""
    lines: int
    plane: int
    """How far apart the planes lie. Each ends with room for the lanes that a last tile reads in vain."""
    groups: int
    """How many groups a unit of work stages at once."""
    filters: int
    """How many of their filters it computes."""


ROWS, COLUMNS, PITCH, LINES, PLANE, GROUPS, FILTERS = range(7)


class _Unit(NamedTuple):
    """The part of the output that a unit of work computes, and the channels that it reads."""

    image: int
    rows: range
    columns: range
    channels: range
    filters: range


def _tiles_function(height: int, used: int) -> Function:
    """Return the function that goes along a band with a tile of `height` filters by `used` vectors."""

    def multiply_tiles(block: od.Block, pixels: range, factors: Any, terms: range, target: Any) -> None:
        (staged, staged_at, x_places, w, w_at, w_places), (sums, sums_at, sums_step) = factors, target
        for left in range(pixels.start, pixels.stop, used * block.width):
            tile, inputs = block.registers(height, used), block.registers(1, used)
            for k in range(terms.start, terms.stop):
                x_at, weights = staged_at + left + x_places[k], w_at + w_places[k]
                for j in range(used):
                    inputs[0, j] = staged.load(x_at + j * block.width)
                for i in range(height):
                    weight = block.splat(w[weights + i])
                    for j in range(used):
                        tile[i, j] = lang.fma(weight, inputs[0, j], tile[i, j])
            for i in range(height):
                for j in range(used):
                    at = sums_at + i * sums_step + left + j * block.width
                    sums.store(at, sums.load(at) + tile[i, j] if terms.start else tile[i, j])

    return multiply_tiles


def _band_function(height: int) -> Function:
    """Return the function that computes `height` filters on a band of two vectors or more."""
    wide, narrow = _tiles_function(height, 3), _tiles_function(height, 2)

    def multiply_band(block: od.Block, vectors: int, factors: Any, depth: int, target: Any) -> None:
        in_threes = (vectors - 2 * (-vectors % 3)) * block.width
        pass_depth = ceil_div(depth, ceil_div(depth, tiles.MAX_DEPTH))
        for k in range(0, depth, pass_depth):
            terms = range(k, min(k + pass_depth, depth))
            wide(block, range(in_threes), factors, terms, target)
            narrow(block, range(in_threes, vectors * block.width), factors, terms, target)

    return multiply_band


def _find_terms(places: tuple[od.Out, od.Out], geometry: Any, channels: int, panel_width: int) -> None:
    """Note for each term of a sum where its pixels lie in the planes, and its weights in their panel."""
    (x_places, w_places), (down, across, band), k = places, geometry, 0
    taps, channel_step = down[TAPS] * across[TAPS], down[STRIDE] * across[STRIDE] * band[PLANE]
    for i in range(down[TAPS]):
        line, line_phase = divmod(i * down[DILATION], down[STRIDE])
        for j in range(across[TAPS]):
            column, column_phase = divmod(j * across[DILATION], across[STRIDE])
            first = (line_phase * across[STRIDE] + column_phase) * band[PLANE] + line * band[PITCH] + column
            for channel in range(channels):
                x_places[channel * taps + k] = channel * channel_step + first
                w_places[channel * taps + k] = (k * channels + channel) * panel_width
            k += 1


def _load_padded(block: od.Block, x: od.In, line_at: int, column: int, width: int) -> lang.Vector:
    """Return the pixels of a line from `column` on, with zeros where they lie outside its `width`."""
    if column >= 0:
        return x.load(line_at + column, width - column)
    return x.load(line_at + column, block.mask(width - column) & ~block.mask(-column))


def _stage_channels_first(
    block: od.Block, x: od.In, channels: int, unit: _Unit, geometry: Any, work: Any
) -> None:
    """Copy the band of each NCHW channel into its planes. The stride across is 1 or 2."""
    (down, across, band), staged, width = geometry, work[0], block.width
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


def _stage_channels_last(
    block: od.Block, x: od.In, channels: int, unit: _Unit, geometry: Any, work: Any
) -> None:
    """Transpose the band of some NHWC channels into their planes, in squares of pixels and channels."""
    (down, across, band), (staged, pixels), width = geometry, work, block.width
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


def _channels_first_finisher(activation: Activation) -> Function:
    finish_pixels = finish_plane(activation)

    def finish(
        block: od.Block, sums: Any, unit: _Unit, done: range, geometry: Any, epilogue: Epilogue
    ) -> None:
        (buffer, step, filters, _), (down, across, band) = sums, geometry
        for number in done:
            first = (unit.image * filters + number) * down[POSITIONS]
            for row in unit.rows:
                at = (number - done.start) * step + (row - unit.rows.start) * band[PITCH]
                y_at = (first + row) * across[POSITIONS] + unit.columns.start
                finish_pixels(block, buffer, at, len(unit.columns), epilogue, number, y_at)

    return finish


def _channels_last_finisher(activation: Activation) -> Function:
    finish_vector = epilogue_function(DIRECT, activation)

    def finish(
        block: od.Block, sums: Any, unit: _Unit, done: range, geometry: Any, epilogue: Epilogue
    ) -> None:
        (buffer, step, filters, square), (down, across, band), width = sums, geometry, block.width
        size, length = (len(unit.rows) - 1) * band[PITCH] + len(unit.columns), len(unit.columns)
        y_at = (unit.image * down[POSITIONS] + unit.rows.start) * across[POSITIONS] + unit.columns.start
        column = 0
        for first in range(0, size, width):
            transpose_tile(block, (buffer, first, step), (square, 0, width), len(done), width, False)
            for i in range(min(width, size - first)):
                if column < length:
                    at = (y_at + column) * filters + done.start
                    finish_vector(
                        block, square.load(i * width, len(done)), epilogue, done.start, at, len(done)
                    )
                column += 1
                if column == band[PITCH]:
                    column, y_at = 0, y_at + across[POSITIONS]

    return finish


def _kernel(panel_vectors: int, activation: Activation, is_channels_last: bool) -> od.Kernel:
    most = 2 * panel_vectors  # so many filters fill the registers
    highest, half_high, lowest = _band_function(most), _band_function(most // 2), _band_function(1)
    stage = _stage_channels_last if is_channels_last else _stage_channels_first
    finish = (_channels_last_finisher if is_channels_last else _channels_first_finisher)(activation)

    def convolve(
        block: od.Block,
        x: od.In,
        w: od.In,
        bias: od.In,
        residual: od.In,
        y: od.Out,
        down: od.In,
        across: od.In,
        band: od.In,
        groups: int,
        channels: int,
        filters: int,
        activation: int,
    ) -> None:
        """The counts of channels and of filters are those of one group."""
        width, panel_width, geometry = block.width, panel_vectors * block.width, (down, across, band)
        depth, channel_step = (
            channels * down[TAPS] * across[TAPS],
            down[STRIDE] * across[STRIDE] * band[PLANE],
        )
        together = width if is_channels_last else most  # so many filters are finished at once
        x_places, w_places = block.local(depth, np.int64), block.local(depth, np.int64)
        staged = block.local(band[GROUPS] * channels * channel_step, np.float32)
        sums, square = block.local(together * band[PLANE], np.float32), block.local(width * width, np.float32)
        pixels = block.local(band[PLANE] if is_channels_last else 0, np.int64)
        _find_terms((x_places, w_places), geometry, channels, panel_width)
        for end in range(band[PLANE], staged.size + 1, band[PLANE]):
            for at in range(end - band[PLANE] + band[LINES] * band[PITCH] // width * width, end, width):
                staged.store(at, block.splat(0.0))
        bands_across, parts = (
            ceil_div(across[POSITIONS], band[COLUMNS]),
            ceil_div(band[GROUPS] * filters, band[FILTERS]),
        )
        bands, sets = ceil_div(down[POSITIONS], band[ROWS]) * bands_across, ceil_div(groups, band[GROUPS])
        images, known = y.size // (groups * filters * down[POSITIONS] * across[POSITIONS]), -1
        for number in block.range(images * bands * sets * parts):
            place, part = divmod(number, parts)
            (top, left), first_group = (
                divmod(place // sets % bands, bands_across),
                place % sets * band[GROUPS],
            )
            last_group, first = (
                min(first_group + band[GROUPS], groups),
                first_group * filters + part * band[FILTERS],
            )
            unit = _Unit(
                place // sets // bands,
                range(top * band[ROWS], min((top + 1) * band[ROWS], down[POSITIONS])),
                range(left * band[COLUMNS], min((left + 1) * band[COLUMNS], across[POSITIONS])),
                range(first_group * channels, last_group * channels),
                range(first, min(first + band[FILTERS], last_group * filters)),
            )
            if known != place:
                known = place
                stage(block, x, groups * channels, unit, geometry, (staged, pixels))
            vectors = max(ceil_div((len(unit.rows) - 1) * band[PITCH] + len(unit.columns), width), 2)
            for start in range(unit.filters.start, unit.filters.stop, together):
                at, stop = start, min(start + together, unit.filters.stop)
                while at < stop:  # a tile ends with its group, and with its panel
                    room = min(stop - at, filters - at % filters, panel_width - at % panel_width)
                    w_at = at // panel_width * panel_width * depth + at % panel_width
                    staged_at = (at // filters - first_group) * channels * channel_step
                    factors, target = (
                        (staged, staged_at, x_places, w, w_at, w_places),
                        (sums, (at - start) * band[PLANE], band[PLANE]),
                    )
                    if room >= most:
                        highest(block, vectors, factors, depth, target)
                        at += most
                    elif room >= most // 2:
                        half_high(block, vectors, factors, depth, target)
                        at += most // 2
                    else:
                        lowest(block, vectors, factors, depth, target)
                        at += 1
                results = sums, band[PLANE], groups * filters, square
                finish(block, results, unit, range(start, stop), geometry, (bias, residual, y, activation))

    return activation.kernel("conv_transposing" if is_channels_last else "conv_planes", convolve)


def kernels(panel_vectors: int, activation: Activation) -> dict[int, od.Kernel]:
    """Return the kernels by their tiling keys, for weights in panels of so many vectors."""
    return {
        key: _kernel(panel_vectors, activation, key == CHANNELS_LAST)
        for key in (CHANNELS_FIRST, CHANNELS_LAST)
    }


def _halo(axis: Axis) -> int:
    """Return how many more pixels than positions a plane has along an axis."""
    return (axis.span - 1) // axis.stride


def _evenly(extent: int, most: int) -> int:
    """Return the size of the fewest equal parts of an extent that have at most `most` elements."""
    return ceil_div(extent, ceil_div(extent, most))


def band_of(call: od.OpCall) -> Band | None:
    """Return how to cut a call of Conv2D, or None if these kernels cannot serve it."""
    (down, across), (all_filters, channels, *_) = axes_of(call), call.inputs[1].shape
    groups, width, is_nhwc = call.attrs["groups"], call.device.vector_width, call.attrs["layout"] == "NHWC"
    depth, filters = channels * down.taps * across.taps, all_filters // groups
    if (
        not depth
        or carries.needs_carries(ceil_div(depth, tiles.MAX_DEPTH))
        or (across.stride > 2 and not is_nhwc)
    ):
        return None
    # A transposition needs a whole vector of channels, and one of filters.
    together = min(ceil_div(width, min(channels, filters)), groups) if is_nhwc else 1
    room = MOST_FLOATS // max(together * channels * down.stride * across.stride, width) - 4 * width
    columns = min(across.positions, BAND_PIXELS, room // (1 + _halo(down)) - _halo(across))
    if columns < min(across.positions, width):
        return None
    columns = _evenly(across.positions, columns)
    pitch = columns + _halo(across)
    rows = _evenly(down.positions, min(max(BAND_PIXELS // pitch, 1), room // pitch - _halo(down)))
    lines = rows + _halo(down)
    # An odd number of vectors spreads the planes over the cache.
    plane = (ceil_div(lines * pitch, width) + 2 | 1) * width
    places = call.outputs[0].shape[0] * ceil_div(down.positions, rows) * ceil_div(across.positions, columns)
    parts = ceil_div(4 * call.device.cores, places * ceil_div(groups, together))
    part = ceil_div(together * filters, parts * width) * width
    return Band(rows, columns, pitch, lines, plane, together, part)


def computed_pixels(call: od.OpCall, band: Band) -> int:
    """Return for how many pixels of an image the tiles compute sums, counting those that are dropped."""
    (_, height, width, _), lanes = nhwc_shape(call, call.outputs[0]), call.device.vector_width
    vectors = max(ceil_div((band.rows - 1) * band.pitch + band.columns, lanes), 2)
    return vectors * lanes * ceil_div(width, band.columns) * height // band.rows


def launch(call: od.OpCall, w: Operand, band: Band) -> od.Tiling:
    """Return the launch for a call's own images, and weights that are packed."""
    (x, weights, bias, residual, *_), (y,), (down, across) = call.inputs, call.outputs, axes_of(call)
    groups, channels = call.attrs["groups"], weights.shape[1]
    filters = weights.shape[0] // groups
    bands = y.shape[0] * ceil_div(down.positions, band.rows) * ceil_div(across.positions, band.columns)
    units = bands * ceil_div(groups, band.groups) * ceil_div(band.groups * filters, band.filters)
    buffers = x, w, bias or nothing(x), residual or nothing(x), y
    args = (
        *buffers,
        tuple(down),
        tuple(across),
        tuple(band),
        groups,
        channels,
        filters,
        *activation_arguments(call),
    )
    blocks = block_count(call.device, y.size * channels * down.taps * across.taps // 8, units)
    return od.Tiling(
        key=CHANNELS_LAST if call.attrs["layout"] == "NHWC" else CHANNELS_FIRST, block_dim=blocks, args=args
    )
