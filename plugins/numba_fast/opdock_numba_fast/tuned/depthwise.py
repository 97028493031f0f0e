"""Depthwise convolution, in which each filter reads one channel.

The lanes of a vector are channels. A tile holds the sums of 8 neighbouring pixels of one line. For each line
of the window it loads that line's weights, and then each input pixel once, which goes into every sum whose
window covers it. That needs the window's width and stride as constants, so the usual ones have kernels of
their own. Any other window takes its taps one by one.

NHWC images are read where they lie. Of NCHW images, a unit of work first transposes a band of pixels, for one
vector of channels, into local memory. It transposes its results back, so no copy passes through the caches.
"""

from typing import Any, NamedTuple

import numpy as np

import opdock as od
from opdock import lang
from opdock.library.access import DIRECT
from opdock.library.dtypes import Function
from opdock.library.epilogues import Activation, activation_arguments, epilogue_function
from opdock.library.launches import block_count, nothing
from opdock.library.strides import ceil_div
from opdock.library.sums import carry
from opdock.plugin import Operand
from opdock_numba_fast.tuned import tiles
from opdock_numba_fast.tuned.moves import transpose_tile
from opdock_numba_fast.tuned.unrolling import unrolled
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

PIXELS = 8
"""So many sums keep two multipliers busy, and fit the registers beside a line of weights."""
LINE_PART = 32 * PIXELS
"""The most pixels of a line in one unit of work, so that a 1-D image gives work to every core."""
BAND_BYTES, MOST_BAND_BYTES = 2**14, 2**18
"""A band of NCHW pixels should fit the first-level cache, and must fit local memory."""


class Slide(NamedTuple):
    """The constants of a kernel: how many neighbouring taps it takes at once, and the stride across."""

    taps: int
    stride: int


ANY_SLIDE = Slide(1, 0)
SLIDES = ANY_SLIDE, *(Slide(taps, stride) for taps in (3, 5, 7) for stride in (1, 2))
FIRST_KEY = 20
"""From this tiling key on, each slide has a kernel for NHWC and then one for NCHW."""


class _Source(NamedTuple):
    """Where one vector of channels has its pixels and its weights."""

    x: od.In
    origin: int
    """Where the image's first pixel lies, or would lie."""
    pixel_step: int
    w: od.In
    w_at: int
    lanes: int


def _tile_function(slide: Slide, panel_vectors: int, fetches: bool) -> Function:
    """Return the kernel function that adds to a tile the windows of up to `PIXELS` pixels of a line."""
    taps, known_stride = slide
    span = (PIXELS - 1) * known_stride + taps if known_stride else PIXELS

    def add_pixel(block: od.Block, j: int, operands: Any) -> None:
        """Add input pixel `j` to the sums that cover it. Unless it is `inside` the image, it is zeros."""
        tile, weights, (x, at, step, inside, lanes, ahead), all_are_inside = operands
        value = block.splat(0.0)
        if all_are_inside or inside.start <= j < inside.stop:
            value = x.load(at + j * step, lanes)
            if fetches:
                x.prefetch(at + j * step + ahead)
        for tap in range(taps):
            pixel, miss = divmod(j - tap, known_stride or 1)
            if not miss and 0 <= pixel < PIXELS:
                tile[pixel, 0] = lang.fma(value, weights[0, tap], tile[pixel, 0])

    add_pixels = unrolled(add_pixel, span)

    def convolve(
        block: od.Block, registers: Any, source: _Source, axes: tuple[od.In, od.In], row: int, columns: range
    ) -> None:
        (tile, totals, weights), (down, across), added = registers, axes, 0
        x, origin, pixel_step, w, w_at, lanes = source
        width, stride, line_step = across[EXTENT], across[STRIDE], across[EXTENT] * pixel_step
        gap = 1 if known_stride else stride  # in pixels, between one load and the next
        needed = ((columns.stop - columns.start - 1) * stride + taps - 1) // gap + 1
        for i in range(down[TAPS]):
            line = row * down[STRIDE] - down[PADDING] + i * down[DILATION]
            limit = width if 0 <= line < down[EXTENT] else 0
            for first_tap in range(1 if known_stride else across[TAPS]):
                for tap in range(taps):
                    weights[0, tap] = w.load(w_at)
                    w_at += panel_vectors * block.width
                left = columns.start * stride - across[PADDING] + first_tap * across[DILATION]
                inside = range(ceil_div(-left, gap), min(ceil_div(limit - left, gap), needed))
                at = origin + line * line_step + left * pixel_step
                pixels = x, at, gap * pixel_step, inside, lanes, down[STRIDE] * line_step
                if inside.start <= 0 and inside.stop >= span:
                    add_pixels(block, (tile, weights, pixels, True))
                else:
                    add_pixels(block, (tile, weights, pixels, False))
                added += 1
                if not known_stride and added % tiles.MAX_DEPTH == 0:
                    for j in range(PIXELS):
                        totals[j, 0], tile[j, 0] = carry(totals[j, 0], tile[j, 0])
        for j in range(0 if known_stride else PIXELS):
            tile[j, 0] = totals[j, 0] + tile[j, 0]

    return convolve


def _weights_at(channel: int, panel_width: int, down: od.In, across: od.In) -> int:
    """Return where a channel's first weight lies among filters that are packed into panels."""
    return int(channel // panel_width * panel_width * down[TAPS] * across[TAPS] + channel % panel_width)


def _channels_last_kernel(slide: Slide, panel_vectors: int, activation: Activation) -> od.Kernel:
    """Return the kernel for NHWC. Its inner loop is over channels, to use up the lines that it touches."""
    convolve, taps = _tile_function(slide, panel_vectors, fetches=True), slide.taps
    finish = epilogue_function(DIRECT, activation._replace(apply=activation.apply_short))
    finish_slowly, is_short = epilogue_function(DIRECT, activation), activation.is_short

    def store_pixel(block: od.Block, j: int, operands: Any) -> None:
        tile, count, epilogue, channel, at, channels = operands
        if j < count:
            finish(block, tile[j, 0], epilogue, channel, at + j * channels, block.width)

    store_pixels = unrolled(store_pixel, PIXELS)

    def depthwise(
        block: od.Block,
        x: od.In,
        w: od.In,
        bias: od.In,
        residual: od.In,
        y: od.Out,
        down: od.In,
        across: od.In,
        channels: int,
        activation: int,
    ) -> None:
        sums, epilogue = block.local(PIXELS * block.width, np.float32), (bias, residual, y, activation)
        positions, parts = across[POSITIONS], ceil_div(across[POSITIONS], LINE_PART)
        for unit in block.range(y.size // (positions * channels) * parts):
            line, start = unit // parts, unit % parts * LINE_PART
            image, row = divmod(line, down[POSITIONS])
            origin = image * down[EXTENT] * across[EXTENT] * channels
            for left in range(start, min(start + LINE_PART, positions), PIXELS):
                count = min(PIXELS, positions - left)
                for channel in range(0, channels, block.width):
                    tile, lanes = block.registers(PIXELS, 1), channels - channel
                    registers = tile, block.registers(PIXELS, 1), block.registers(1, taps)
                    w_at = _weights_at(channel, panel_vectors * block.width, down, across)
                    source = _Source(x, origin + channel, channels, w, w_at, lanes)
                    convolve(block, registers, source, (down, across), row, range(left, left + count))
                    at = (line * positions + left) * channels + channel
                    if is_short(activation) and lanes >= block.width:
                        store_pixels(block, (tile, count, epilogue, channel, at, channels))
                    else:
                        for j in range(PIXELS):
                            sums.store(j * block.width, tile[j, 0])
                        for j in range(count):
                            total = sums.load(j * block.width)
                            finish_slowly(block, total, epilogue, channel, at + j * channels, lanes)

    return activation.kernel("depthwise", depthwise)


def _covered(axis: od.In, positions: range) -> range:
    """Return the coordinates inside the image that the windows at these positions reach over."""
    first = positions.start * axis[STRIDE] - axis[PADDING]
    last = (positions.stop - 1) * axis[STRIDE] - axis[PADDING] + (axis[TAPS] - 1) * axis[DILATION]
    return range(max(first, 0), min(last + 1, axis[EXTENT]))


def _channels_first_kernel(slide: Slide, panel_vectors: int, activation: Activation) -> od.Kernel:
    """Return the kernel for NCHW. A band is some whole lines, or a part of an image that has only one."""
    convolve, taps = _tile_function(slide, panel_vectors, fetches=False), slide.taps
    finish_pixels = finish_plane(activation)

    def convolve_band(
        block: od.Block, source: _Source, axes: tuple[od.In, od.In], rows: range, columns: range, sums: od.Out
    ) -> None:
        at = 0
        for row in rows:
            for left in range(columns.start, columns.stop, PIXELS):
                tile, count = block.registers(PIXELS, 1), min(PIXELS, columns.stop - left)
                registers = tile, block.registers(PIXELS, 1), block.registers(1, taps)
                convolve(block, registers, source, axes, row, range(left, left + count))
                for j in range(PIXELS):  # the next tile overwrites any spare ones
                    sums.store(at + j * block.width, tile[j, 0])
                at += count * block.width

    def depthwise(
        block: od.Block,
        x: od.In,
        w: od.In,
        bias: od.In,
        residual: od.In,
        y: od.Out,
        down: od.In,
        across: od.In,
        channels: int,
        band_rows: int,
        band_columns: int,
        band_pixels: int,
        activation: int,
    ) -> None:
        width, x_plane, y_plane = (
            block.width,
            down[EXTENT] * across[EXTENT],
            down[POSITIONS] * across[POSITIONS],
        )
        results_step = ceil_div(band_rows * band_columns, width) * width
        staged, results = (
            block.local(band_pixels * width, np.float32),
            block.local(results_step * width, np.float32),
        )
        sums = block.local((results_step + PIXELS) * width, np.float32)
        bands_across, vectors = ceil_div(across[POSITIONS], band_columns), ceil_div(channels, width)
        bands = ceil_div(down[POSITIONS], band_rows) * bands_across
        for unit in block.range(y.size // (channels * y_plane) * vectors * bands):
            (image, vector), (top, left) = divmod(unit // bands, vectors), divmod(unit % bands, bands_across)
            rows = range(top * band_rows, min((top + 1) * band_rows, down[POSITIONS]))
            columns = range(left * band_columns, min((left + 1) * band_columns, across[POSITIONS]))
            lines, part = _covered(down, rows), _covered(across, columns)
            first, stop = (
                lines.start * across[EXTENT] + part.start,
                (lines.stop - 1) * across[EXTENT] + part.stop,
            )
            channel, lanes = vector * width, min(width, channels - vector * width)
            plane = image * channels + channel
            for at in range(first, stop if len(lines) and len(part) else first, width):
                planes = x, plane * x_plane + at, x_plane
                transpose_tile(block, planes, (staged, (at - first) * width, width), lanes, stop - at, False)
            w_at = _weights_at(channel, panel_vectors * width, down, across)
            source = _Source(staged, -first * width, width, w, w_at, lanes)
            convolve_band(block, source, (down, across), rows, columns, sums)
            pixels = len(rows) * len(columns)
            for at in range(0, pixels, width):
                transpose_tile(
                    block, (sums, at * width, width), (results, at, results_step), pixels - at, width, False
                )
            y_at = plane * y_plane + rows.start * across[POSITIONS] + columns.start
            for i in range(lanes):
                epilogue = bias, residual, y, activation
                finish_pixels(
                    block, results, i * results_step, pixels, epilogue, channel + i, y_at + i * y_plane
                )

    return activation.kernel("depthwise_planes", depthwise)


def kernels(panel_vectors: int, activation: Activation) -> dict[int, od.Kernel]:
    """Return the kernels by their tiling keys, for weights in panels of so many vectors."""
    makers = _channels_last_kernel, _channels_first_kernel
    found = [make(slide, panel_vectors, activation) for slide in SLIDES for make in makers]
    return dict(enumerate(found, FIRST_KEY))


def _key(down: Axis, across: Axis, is_channels_first: bool) -> int:
    slide = Slide(across.taps, across.stride)
    has_own = slide in SLIDES and across.dilation == 1 and down.taps * across.taps <= tiles.MAX_DEPTH
    return FIRST_KEY + 2 * (SLIDES.index(slide) if has_own else 0) + is_channels_first


def on_channels_last(
    call: od.OpCall, x: Operand, w: Operand, residual: Operand | None, y: Operand
) -> od.Tiling:
    """Return the launch for NHWC images, and weights that are packed."""
    (down, across), channels = axes_of(call), y.shape[3]
    buffers = x, w, call.inputs[2] or nothing(x), residual or nothing(x), y
    units = y.shape[0] * down.positions * ceil_div(across.positions, LINE_PART)
    args = *buffers, tuple(down), tuple(across), channels, *activation_arguments(call)
    blocks = block_count(call.device, y.size * down.taps * across.taps, units)
    return od.Tiling(key=_key(down, across, False), block_dim=blocks, args=args)


def on_channels_first(call: od.OpCall, w: Operand) -> od.Tiling | None:
    """Return the launch for a call's own NCHW images, or None if no band of them fits local memory."""
    (x, _, bias, residual, *_), (y,), (down, across) = call.inputs, call.outputs, axes_of(call)
    pixel_bytes = call.device.vector_width * np.dtype(np.float32).itemsize
    if down.extent == down.positions == 1:
        rows, columns = (
            1,
            min(across.positions, max(BAND_BYTES // pixel_bytes // across.stride, 4 * across.span)),
        )
        pixels = min(across.reach(columns), across.extent)
    else:
        # A band that is much higher than the window shares few of its lines with the next one.
        lines = max(BAND_BYTES // pixel_bytes // max(across.extent, 1), 4 * (down.span - 1))
        rows = ceil_div(down.positions, ceil_div(down.positions, max(lines // down.stride, 1)))
        columns, pixels = across.positions, min(down.reach(rows), down.extent) * across.extent
    if max(pixels, rows * columns) * pixel_bytes > MOST_BAND_BYTES:
        return None
    vectors = y.shape[0] * ceil_div(y.shape[1], call.device.vector_width)
    units = vectors * ceil_div(down.positions, rows) * ceil_div(across.positions, columns)
    buffers = x, w, bias or nothing(x), residual or nothing(x), y
    args = (
        *buffers,
        tuple(down),
        tuple(across),
        y.shape[1],
        rows,
        columns,
        pixels,
        *activation_arguments(call),
    )
    blocks = block_count(call.device, y.size * down.taps * across.taps, units)
    return od.Tiling(key=_key(down, across, True), block_dim=blocks, args=args)
