"""3x3 convolution by Winograd's F(4x4, 3x3), which needs a quarter of the multiplications.

A tile of 6x6 pixels, and each filter, becomes 36 points. Each point is a matrix product over the
channels, and the 36 products give 4x4 outputs. The filters are transformed as they are used: stored,
they would be four times as large, and slower to read than to compute.
"""

import math

import numpy as np

import opdock as od
from opdock import lang
from opdock.library.access import DIRECT
from opdock.library.epilogues import Activation, activation_arguments, epilogue_function
from opdock.library.launches import block_count, nothing
from opdock.library.strides import ceil_div
from opdock.plugin import Operand
from opdock_numba_fast.tuned.tiles import TILE_ROWS, Factors, pass_function

SPREAD, MULTIPLY = 10, 11
"""Tiling keys."""
SIDE, POINTS, OUTPUTS = 6, 36, 4
MAX_TILES, MAX_CHANNELS = 9 * TILE_ROWS, 64
"""Of one pass, so that its sums and its filters stay in the second-level cache."""
SLAB_BYTES = 2**20
"""Of points, for each core. A larger image is taken in slabs, so that they stay in the caches."""
LEAST_CHANNELS, LEAST_TILES = 16, 8
"""With fewer, the transforms cost more than they save."""
_PAIRS_OF_ROWS = (1, 2, 3, 4, 0, 5)
"""The order of the rows of points. Each two share the taps that they are made of."""
Vectors = tuple[lang.Vector, ...]
# The tiling data of an image.
HEIGHT, WIDTH, CHANNELS, TOP, LEFT, DOWN, ACROSS = range(7)


def _of_pixels(d: Vectors) -> Vectors:
    even, odd = lang.fma(d[2], -4.0, d[4]), lang.fma(d[1], -4.0, d[3])
    far_even, far_odd = d[4] - d[2], d[3] - d[1]
    return (
        lang.fma(d[0], 4.0, lang.fma(d[2], -5.0, d[4])),
        even + odd,
        even - odd,
        lang.fma(far_odd, 2.0, far_even),
        lang.fma(far_odd, -2.0, far_even),
        lang.fma(d[1], 4.0, lang.fma(d[3], -5.0, d[5])),
    )


def _of_taps(a: lang.Vector, b: lang.Vector, c: lang.Vector) -> Vectors:
    near, far = (a + c) * (-1 / 6), lang.fma(a, 1 / 24, c * (1 / 6))
    return (
        a * (1 / 4),
        lang.fma(b, -1 / 6, near),
        lang.fma(b, 1 / 6, near),
        lang.fma(b, 1 / 12, far),
        lang.fma(b, -1 / 12, far),
        c,
    )


def _of_points(m: Vectors) -> Vectors:
    even, odd, far_even, far_odd = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return (
        m[0] + even + far_even,
        lang.fma(far_odd, 2.0, odd),
        lang.fma(far_even, 4.0, even),
        lang.fma(far_odd, 8.0, odd) + m[5],
    )


def _six(x: od.In, at: int, step: int) -> Vectors:
    first = x.load(at), x.load(at + step), x.load(at + 2 * step)
    return first[0], first[1], first[2], x.load(at + 3 * step), x.load(at + 4 * step), x.load(at + 5 * step)


def _place(tile: int, image: od.In) -> tuple[int, int, int]:
    """The first line of the tile's image, and the tile's own first line and column."""
    line, column = tile // image[ACROSS], tile % image[ACROSS] * OUTPUTS - image[LEFT]
    return line // image[DOWN] * image[HEIGHT], line % image[DOWN] * OUTPUTS - image[TOP], column


@od.kernel(flat=True)
def winograd_spread(
    block: od.Block, x: od.In, points: od.Out, image: od.In, skipped: int, tiles: int
) -> None:
    """`points` has a matrix of tiles by channels for each point."""
    width, channels, plane = block.width, image[CHANNELS], points.size // POINTS
    pixels = block.local(POINTS * width, np.float32)
    for tile in block.range(tiles):
        first, top, left = _place(skipped + tile, image)
        for channel in range(0, channels, width):
            count = channels - channel
            for i in range(SIDE):
                at, row = (
                    ((first + top + i) * image[WIDTH] + left) * channels + channel,
                    block.registers(1, SIDE),
                )
                for j in range(SIDE):
                    if 0 <= top + i < image[HEIGHT] and 0 <= left + j < image[WIDTH]:
                        row[0, j] = x.load(at + j * channels, count)
                across = _of_pixels((row[0, 0], row[0, 1], row[0, 2], row[0, 3], row[0, 4], row[0, 5]))
                for j in range(SIDE):
                    pixels.store((i * SIDE + j) * width, across[j])
            for j in range(SIDE):
                down = _of_pixels(_six(pixels, j * width, SIDE * width))
                for i in range(SIDE):
                    points.store((i * SIDE + j) * plane + tile * channels + channel, down[i], count)


def _of_column(w: od.In, at: int, step: int, pair: int) -> tuple[lang.Vector, lang.Vector]:
    top, bottom = w.load(at), w.load(at + 2 * step)
    if pair == 2:
        return top * (1 / 4), bottom
    points = _of_taps(top, w.load(at + step), bottom)
    return (points[1], points[2]) if pair == 0 else (points[3], points[4])


def _spread_filters(
    block: od.Block, w: od.In, at: int, tap_step: int, size: int, pair: int, filters: od.Out, step: int
) -> None:
    """Two rows of points, for `size` weights of each tap."""
    for i in range(0, size, block.width):
        taps = block.registers(2, 3)
        for j in range(3):
            taps[0, j], taps[1, j] = _of_column(w, at + j * tap_step + i, 3 * tap_step, pair)
        for row in range(2):
            points = _of_taps(taps[row, 0], taps[row, 1], taps[row, 2])
            for j in range(SIDE):
                filters.store((row * SIDE + j) * step + i, points[j])


def multiply_kernel(vectors: int, activation: Activation) -> od.Kernel:
    """Return the kernel that multiplies the points by the filters, and turns the products into outputs."""
    multiply, finish_vector = pass_function(vectors, fetches=True), epilogue_function(DIRECT, activation)

    def winograd_multiply(
        block: od.Block,
        points: od.In,
        w: od.In,
        bias: od.In,
        residual: od.In,
        y: od.Out,
        image: od.In,
        skipped: int,
        tiles: int,
        channels: int,
        chunk: int,
        activation: int,
    ) -> None:
        width, columns, plane = block.width, image[CHANNELS], points.size // POINTS
        panel_width, chunks = vectors * width, ceil_div(tiles, chunk)
        # One vector more keeps the planes from competing for the same places in the cache.
        sums_step, filters_step = chunk * panel_width + width, MAX_CHANNELS * panel_width + width
        sums, filters = (
            block.local(POINTS * sums_step, np.float32),
            block.local(2 * SIDE * filters_step, np.float32),
        )
        starts, halves = block.local(chunk, np.int64), block.local(SIDE * OUTPUTS * width, np.float32)
        ending = bias, residual, y, activation
        for unit in block.range(chunks * ceil_div(columns, panel_width)):
            first, left = unit % chunks * chunk, unit // chunks * panel_width
            height = min(chunk, tiles - first)
            for i in range(chunk):
                starts[i] = (first + min(i, height - 1)) * channels
            for k in range(0, channels, MAX_CHANNELS):
                depth, w_at = min(MAX_CHANNELS, channels - k), left * 9 * channels + k * panel_width
                for turn in range(POINTS):
                    pair, place = turn // (2 * SIDE), turn % (2 * SIDE)
                    point = _PAIRS_OF_ROWS[turn // SIDE] * SIDE + turn % SIDE
                    if place == 0:
                        size, tap_step = depth * panel_width, channels * panel_width
                        _spread_filters(block, w, w_at, tap_step, size, pair, filters, filters_step)
                    factors = Factors(
                        points, starts, point * plane + k, 1, filters, place * filters_step, depth
                    )
                    # Meanwhile, fetch a quarter of one tap of the filters that come next.
                    start = w_at + (turn // 4 * channels + MAX_CHANNELS + turn % 4 * depth // 4) * panel_width
                    ahead = w, start, depth * panel_width // 4
                    multiply(
                        block,
                        height,
                        columns - left,
                        factors,
                        ahead,
                        (sums, point * sums_step, panel_width, k == 0),
                    )
            for tile in range(height):
                line, top, start = _place(skipped + first + tile, image)
                for column in range(left, min(left + panel_width, columns), width):
                    at = tile * panel_width + column - left
                    for j in range(SIDE):
                        down = _of_points(_six(sums, at + j * sums_step, SIDE * sums_step))
                        for i in range(OUTPUTS):
                            halves.store((i * SIDE + j) * width, down[i])
                    for i in range(min(OUTPUTS, image[HEIGHT] - top)):
                        across = _of_points(_six(halves, i * SIDE * width, width))
                        y_at = ((line + top + i) * image[WIDTH] + start) * columns + column
                        for j in range(min(OUTPUTS, image[WIDTH] - start)):
                            finish_vector(
                                block, across[j], ending, column, y_at + j * columns, columns - column
                            )

    return activation.kernel("winograd_multiply", winograd_multiply)


def _tiles(shape: tuple[int, ...]) -> tuple[int, int]:
    return ceil_div(shape[1], OUTPUTS), ceil_div(shape[2], OUTPUTS)


def pays(call: od.OpCall, shape: tuple[int, ...]) -> bool:
    """`shape` is the output's, as NHWC."""
    (filters, channels, *window), (down, across) = call.inputs[1].shape, _tiles(shape)
    fits = (window, call.attrs["strides"], call.attrs["dilations"]) == ([3, 3], (1, 1), (1, 1))
    are_mostly_inside = 2 * shape[1] * shape[2] > down * across * OUTPUTS**2
    is_large = min(filters, channels) >= LEAST_CHANNELS and shape[0] * down * across >= LEAST_TILES
    return fits and are_mostly_inside and is_large


def launches(
    call: od.OpCall, x: Operand, w: Operand, residual: Operand | None, y: Operand, panel_width: int
) -> list[od.Tiling]:
    """The images are NHWC and have no padding, and `w` is in panels."""
    (down, across), channels, device = _tiles(y.shape), x.shape[3], call.device
    total, panels = y.shape[0] * down * across, ceil_div(y.shape[3], panel_width)
    most = device.cores * max(SLAB_BYTES // (POINTS * channels * 4), MAX_TILES)
    slab = ceil_div(total, ceil_div(total, most))
    # An odd number of vectors spreads the planes over the cache.
    plane = (ceil_div(slab * channels, device.vector_width) | 1) * device.vector_width
    points = call.workspace((POINTS, plane), np.float32)
    chunks = ceil_div(slab, MAX_TILES)
    chunks += -chunks % (device.cores // math.gcd(panels, device.cores))
    chunk = ceil_div(slab, chunks * TILE_ROWS) * TILE_ROWS
    source, target = (*x.shape[1:], *call.attrs["pads"][:2], down, across), (*y.shape[1:], 0, 0, down, across)
    buffers = points, w, call.inputs[2] or nothing(x), residual or nothing(x), y
    found = []
    for skipped in range(0, total, slab):
        tiles = min(slab, total - skipped)
        blocks = block_count(device, points.size, tiles)
        found.append(od.Tiling(key=SPREAD, block_dim=blocks, args=(x, points, source, skipped, tiles)))
        args = *buffers, target, skipped, tiles, channels, chunk, *activation_arguments(call)
        units = min(panels * ceil_div(tiles, chunk), device.max_block_dim)
        found.append(od.Tiling(key=MULTIPLY, block_dim=units, args=args))
    return found
