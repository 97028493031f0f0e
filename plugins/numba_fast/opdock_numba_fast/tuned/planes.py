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
from opdock.library.launches import block_count, nothing
from opdock.library.pooling import DILATION, POSITIONS, STRIDE, TAPS
from opdock.library.strides import ceil_div
from opdock.plugin import Operand
from opdock_numba_fast.tuned import tiles
from opdock_numba_fast.tuned.moves import transpose_tile
from opdock_numba_fast.tuned.plane_bands import COLUMNS, FILTERS, GROUPS, LINES, PITCH, PLANE, ROWS, Band
from opdock_numba_fast.tuned.plane_staging import Geometry, Unit, stage_channels_first, stage_channels_last
from opdock_numba_fast.tuned.windows import axes_of, finish_plane, first_weight_at

CHANNELS_FIRST, CHANNELS_LAST = 12, 13
"""These are the tiling keys."""


class _Factors(NamedTuple):
    """Where a tile finds its pixels and its weights. Each table has a further distance for each term."""

    staged: od.In
    staged_at: int
    x_places: od.In
    w: od.In
    w_at: int
    w_places: od.In


class _Sums(NamedTuple):
    """The finished sums of some filters, each as a plane."""

    planes: od.In
    step: int
    all_filters: int
    square: od.InOut
    """Scratch, for a transposition."""


def _tiles_function(height: int, used: int) -> Function:
    """Return the function that goes along a band with a tile of `height` filters by `used` vectors."""

    def multiply_tiles(block: od.Block, pixels: range, factors: _Factors, terms: range, target: Any) -> None:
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

    def multiply_band(block: od.Block, vectors: int, factors: _Factors, depth: int, target: Any) -> None:
        in_threes = (vectors - 2 * (-vectors % 3)) * block.width
        _, pass_depth = tiles.cut_depth(depth)
        for k in range(0, depth, pass_depth):
            terms = range(k, min(k + pass_depth, depth))
            wide(block, range(in_threes), factors, terms, target)
            narrow(block, range(in_threes, vectors * block.width), factors, terms, target)

    return multiply_band


def _find_terms(places: tuple[od.Out, od.Out], geometry: Geometry, channels: int, panel_width: int) -> None:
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


def _channels_first_finisher(activation: Activation) -> Function:
    finish_pixels = finish_plane(activation)

    def finish(
        block: od.Block, sums: _Sums, unit: Unit, done: range, geometry: Geometry, epilogue: Epilogue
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
        block: od.Block, sums: _Sums, unit: Unit, done: range, geometry: Geometry, epilogue: Epilogue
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
    stage = stage_channels_last if is_channels_last else stage_channels_first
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
        depth = channels * down[TAPS] * across[TAPS]
        channel_step = down[STRIDE] * across[STRIDE] * band[PLANE]
        together = width if is_channels_last else most  # so many filters are finished at once
        x_places, w_places = block.local(depth, np.int64), block.local(depth, np.int64)
        staged = block.local(band[GROUPS] * channels * channel_step, np.float32)
        sums, square = block.local(together * band[PLANE], np.float32), block.local(width * width, np.float32)
        pixels = block.local(band[PLANE] if is_channels_last else 0, np.int64)
        _find_terms((x_places, w_places), geometry, channels, panel_width)
        for end in range(band[PLANE], staged.size + 1, band[PLANE]):
            for at in range(end - band[PLANE] + band[LINES] * band[PITCH] // width * width, end, width):
                staged.store(at, block.splat(0.0))
        bands_across = ceil_div(across[POSITIONS], band[COLUMNS])
        parts = ceil_div(band[GROUPS] * filters, band[FILTERS])
        bands, sets = ceil_div(down[POSITIONS], band[ROWS]) * bands_across, ceil_div(groups, band[GROUPS])
        images, known = y.size // (groups * filters * down[POSITIONS] * across[POSITIONS]), -1
        for number in block.range(images * bands * sets * parts):
            place, part = divmod(number, parts)
            top, left = divmod(place // sets % bands, bands_across)
            first_group = place % sets * band[GROUPS]
            last_group = min(first_group + band[GROUPS], groups)
            first = first_group * filters + part * band[FILTERS]
            unit = Unit(
                place // sets // bands,
                range(top * band[ROWS], min((top + 1) * band[ROWS], down[POSITIONS])),
                range(left * band[COLUMNS], min((left + 1) * band[COLUMNS], across[POSITIONS])),
                range(first_group * channels, last_group * channels),
                range(first, min(first + band[FILTERS], last_group * filters)),
            )
            if known != place:
                known = place
                stage(block, x, groups * channels, unit, geometry, staged, pixels)
            vectors = max(ceil_div((len(unit.rows) - 1) * band[PITCH] + len(unit.columns), width), 2)
            for start in range(unit.filters.start, unit.filters.stop, together):
                at, stop = start, min(start + together, unit.filters.stop)
                while at < stop:  # a tile ends with its group, and with its panel
                    room = min(stop - at, filters - at % filters, panel_width - at % panel_width)
                    w_at = first_weight_at(at, panel_width, depth)
                    staged_at = (at // filters - first_group) * channels * channel_step
                    factors = _Factors(staged, staged_at, x_places, w, w_at, w_places)
                    target = sums, (at - start) * band[PLANE], band[PLANE]
                    if room >= most:
                        highest(block, vectors, factors, depth, target)
                        at += most
                    elif room >= most // 2:
                        half_high(block, vectors, factors, depth, target)
                        at += most // 2
                    else:
                        lowest(block, vectors, factors, depth, target)
                        at += 1
                results = _Sums(sums, band[PLANE], groups * filters, square)
                finish(block, results, unit, range(start, stop), geometry, (bias, residual, y, activation))

    return activation.kernel("conv_transposing" if is_channels_last else "conv_planes", convolve)


def kernels(panel_vectors: int, activation: Activation) -> dict[int, od.Kernel]:
    """Return the kernels by their tiling keys, for weights in panels of so many vectors."""
    return {
        key: _kernel(panel_vectors, activation, key == CHANNELS_LAST)
        for key in (CHANNELS_FIRST, CHANNELS_LAST)
    }


def launch(call: od.OpCall, w: Operand, band: Band) -> od.Tiling:
    """Return the launch for a call's own images, and weights that are packed."""
    (x, weights, bias, residual, *_), (y,), (down, across) = call.inputs, call.outputs, axes_of(call)
    groups, channels = call.attrs["groups"], weights.shape[1]
    filters = weights.shape[0] // groups
    bands = y.shape[0] * ceil_div(down.positions, band.rows) * ceil_div(across.positions, band.columns)
    units = bands * ceil_div(groups, band.groups) * ceil_div(band.groups * filters, band.filters)
    buffers = x, w, bias or nothing(x), residual or nothing(x), y
    sizes = tuple(down), tuple(across), tuple(band), groups, channels, filters
    args = *buffers, *sizes, *activation_arguments(call)
    multiplies = y.size * channels * down.taps * across.taps
    blocks = block_count(call.device, multiplies // tiles.MULTIPLIES_PER_ELEMENT, units)
    return od.Tiling(
        key=CHANNELS_LAST if call.attrs["layout"] == "NHWC" else CHANNELS_FIRST, block_dim=blocks, args=args
    )
