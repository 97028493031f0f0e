"""Depthwise convolution, in which each filter reads one channel.

The lanes of a vector are channels, and `depthwise_lines` slides the window along each row of the output.

NHWC images are read where they lie. Of NCHW images, a unit of work first transposes a band of pixels, for one
vector of channels, into local memory. It transposes its results back, so no copy passes through the caches.
"""

from typing import Any

import numpy as np

import opdock as od
from opdock import lang
from opdock.library.epilogues import Activation, activation_arguments
from opdock.library.launches import block_count, nothing
from opdock.library.pooling import DILATION, EXTENT, PADDING, POSITIONS, STRIDE, TAPS
from opdock.library.strides import ceil_div
from opdock.plugin import Operand
from opdock_numba_fast.tuned.depthwise_lines import SHAPES, Source, WindowShape, line_function
from opdock_numba_fast.tuned.moves import transpose_tile
from opdock_numba_fast.tuned.windows import (
    Axis,
    axes_of,
    bias_from,
    finish_plane,
    finish_vector,
    first_weight_at,
)

LINE_PART = 256
"""The most pixels of a line in one unit of work, so that a 1-D image gives work to every core."""
BAND_BYTES, MOST_BAND_BYTES = 2**14, 2**18
"""A band of NCHW pixels should fit the first-level cache, and must fit local memory."""
FIRST_KEY = 20
"""From this tiling key on, each shape has a kernel for NHWC and then one for NCHW."""


def _channels_last_kernel(shape: WindowShape, panel_vectors: int, activation: Activation) -> od.Kernel:
    """Return the kernel for NHWC. It goes along a row once for each vector of channels."""
    finish = finish_vector(activation)

    def finish_pixel(block: od.Block, sums: lang.Vector, column: int, target: Any) -> None:
        epilogue, shift, first, channel, channels = target
        lanes = min(channels - channel, block.width)
        finish(block, sums + shift, epilogue, channel, first + column * channels, lanes)

    convolve = line_function(shape, panel_vectors, finish_pixel)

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
        positions, parts = across[POSITIONS], ceil_div(across[POSITIONS], LINE_PART)
        for unit in block.range(y.size // (positions * channels) * parts):
            line, start = unit // parts, unit % parts * LINE_PART
            image, row = divmod(line, down[POSITIONS])
            origin = image * down[EXTENT] * across[EXTENT] * channels
            columns = range(start, min(start + LINE_PART, positions))
            for channel in range(0, channels, block.width):
                w_at = first_weight_at(channel, panel_vectors * block.width, down[TAPS] * across[TAPS])
                source = Source(x, origin + channel, channels, w, w_at, channels - channel)
                shift = bias_from(block, bias, channel, source.lanes)
                first = line * positions * channels + channel
                target = (bias, residual, y, activation), shift, first, channel, channels
                convolve(block, source, (down, across), row, columns, target)

    return activation.kernel("depthwise", depthwise)


def _covered(axis: od.In, positions: range) -> range:
    """Return the coordinates inside the image that the windows at these positions reach over."""
    first = positions.start * axis[STRIDE] - axis[PADDING]
    last = (positions.stop - 1) * axis[STRIDE] - axis[PADDING] + (axis[TAPS] - 1) * axis[DILATION]
    return range(max(first, 0), min(last + 1, axis[EXTENT]))


def _keep(block: od.Block, sums: lang.Vector, column: int, target: tuple[od.Out, int]) -> None:
    """Store a pixel's sums in local memory, where column 0 of its row has this number."""
    target[0].store((target[1] + column) * block.width, sums)


def _channels_first_kernel(shape: WindowShape, panel_vectors: int, activation: Activation) -> od.Kernel:
    """Return the kernel for NCHW. A band is some whole lines, or a part of an image that has only one."""
    convolve, finish_pixels = line_function(shape, panel_vectors, _keep), finish_plane(activation)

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
        x_plane, y_plane = down[EXTENT] * across[EXTENT], down[POSITIONS] * across[POSITIONS]
        width = block.width
        results_step = ceil_div(band_rows * band_columns, width) * width
        staged = block.local(band_pixels * width, np.float32)
        results = block.local(results_step * width, np.float32)
        sums = block.local(results_step * width, np.float32)
        bands_across, vectors = ceil_div(across[POSITIONS], band_columns), ceil_div(channels, width)
        bands = ceil_div(down[POSITIONS], band_rows) * bands_across
        for unit in block.range(y.size // (channels * y_plane) * vectors * bands):
            (image, vector), (top, left) = divmod(unit // bands, vectors), divmod(unit % bands, bands_across)
            rows = range(top * band_rows, min((top + 1) * band_rows, down[POSITIONS]))
            columns = range(left * band_columns, min((left + 1) * band_columns, across[POSITIONS]))
            lines, part = _covered(down, rows), _covered(across, columns)
            first = lines.start * across[EXTENT] + part.start
            stop = (lines.stop - 1) * across[EXTENT] + part.stop
            channel, lanes = vector * width, min(width, channels - vector * width)
            plane = image * channels + channel
            for at in range(first, stop if len(lines) and len(part) else first, width):
                planes = x, plane * x_plane + at, x_plane
                transpose_tile(block, planes, (staged, (at - first) * width, width), lanes, stop - at, False)
            w_at = first_weight_at(channel, panel_vectors * width, down[TAPS] * across[TAPS])
            source = Source(staged, -first * width, width, w, w_at, lanes)
            for row in rows:
                target = sums, (row - rows.start) * len(columns) - columns.start
                convolve(block, source, (down, across), row, columns, target)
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
    found = [make(shape, panel_vectors, activation) for shape in SHAPES for make in makers]
    return dict(enumerate(found, FIRST_KEY))


def _key(down: Axis, across: Axis, is_channels_first: bool) -> int:
    shape = WindowShape(down.taps, across.taps, across.stride)
    has_own = shape in SHAPES and across.dilation == 1
    return FIRST_KEY + 2 * (SHAPES.index(shape) if has_own else 0) + is_channels_first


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
        most_columns = max(BAND_BYTES // pixel_bytes // across.stride, 4 * across.span)
        rows, columns = 1, min(across.positions, most_columns)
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
    sizes = tuple(down), tuple(across), y.shape[1], rows, columns, pixels
    args = *buffers, *sizes, *activation_arguments(call)
    blocks = block_count(call.device, y.size * down.taps * across.taps, units)
    return od.Tiling(key=_key(down, across, True), block_dim=blocks, args=args)
