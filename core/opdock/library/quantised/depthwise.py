"""Convolve each channel of NHWC bytes with a filter of its own.

A lane is a channel, so no sum runs across lanes. A tile is one vector of channels in a few neighbouring
pixels of a line, which share each vector of weights. The image has its padding already.
"""

from typing import Any, NamedTuple

import numpy as np

from opdock.kernels import Block, In, Kernel, Out, lang
from opdock.library.access import Access
from opdock.library.dtypes import Function
from opdock.library.launches import named
from opdock.library.quantised.epilogue import Epilogue, Output, Strip, finish_function, zero_points_function
from opdock.library.strides import ceil_div, contiguous, offset_of, walk
from opdock.plugin import OpCall, Operand

TILE_PIXELS = 7
"""With their addresses, so many sums fit the registers. Most networks' lines are also multiples of this."""
PIXELS_PER_UNIT, CHANNELS_PER_UNIT = 4 * TILE_PIXELS, 256


class Pixels(NamedTuple):
    """The windows of some neighbouring pixels of the output, in one vector of channels."""

    x: In
    first: int
    step: int
    length: int
    height: int
    tap_down: int
    """The step between the lines of a window."""
    width: int
    tap_across: int
    """The step between the pixels in a line of a window."""


class Filters(NamedTuple):
    """The filters of one vector of channels."""

    w: In
    first: int
    step: int
    """The step between one position of the window and the next."""
    zero_points: lang.IntVector


def is_depthwise(call: OpCall) -> bool:
    """Return whether each filter of a convolution reads only the channel of its own number."""
    return bool(call.attrs["groups"] > 1 and call.inputs[1].shape[:2] == (call.attrs["groups"], 1))


def depthwise_sizes(call: OpCall, x: Operand, y: Operand) -> tuple[Any, ...]:
    """Return the last arguments of the kernel, for a call that goes from padded NHWC `x` to NHWC `y`."""
    (batch, lines, length, channels), (height, width) = y.shape, call.inputs[1].shape[2:]
    per_image, per_line, per_pixel, _ = contiguous(x.shape)
    (down, across), (tap_down, tap_across) = call.attrs["strides"], call.attrs["dilations"]
    x_lines = walk((batch, lines), (per_image, down * per_line))
    window = height, tap_down * per_line, width, tap_across * per_pixel
    return x_lines, length, across * per_pixel, channels, *window


def _sum_function(load_int: Function, is_whole: bool) -> Function:
    def sum_pixels(block: Block, pixels: Pixels, filters: Filters, sums: Out, count: int) -> lang.IntVector:
        """Store the sums of some pixels as if `x` had no zero point, and return the sums of the weights."""
        lanes, weight_sums = block.width if is_whole else count, block.splat_int(0)
        for left in range(0, pixels.length, TILE_PIXELS):
            tile, weight_sums = block.registers(TILE_PIXELS, 1, np.int32), block.splat_int(0)
            w_at = filters.first
            for row in range(pixels.height):
                for column in range(pixels.width):
                    weights = load_int(block, filters.w, w_at, lanes) - filters.zero_points
                    weight_sums, w_at = weight_sums + weights, w_at + filters.step
                    tap = pixels.first + row * pixels.tap_down + column * pixels.tap_across
                    for i in range(TILE_PIXELS):  # the spare pixels of the last tile repeat the last one
                        at = tap + min(left + i, pixels.length - 1) * pixels.step
                        tile[i, 0] += load_int(block, pixels.x, at, lanes) * weights
            for i in range(TILE_PIXELS):
                sums.store((left + i) * block.width, tile[i, 0])
        return weight_sums

    return sum_pixels


def depthwise_kernel(access: Access, output: Output) -> Kernel:
    """Return the kernel for one kind of output. Its weights are by height, width and channel."""
    finish, zero_points = finish_function(access, output), zero_points_function(access)
    sum_whole_vectors, sum_last_channels = (_sum_function(access.load_int, whole) for whole in (True, False))

    def depthwise(
        block: Block,
        x: In,
        w: In,
        x_zero: In,
        w_zero: In,
        scale: In,
        int_bias: In,
        float_bias: In,
        residual: In,
        y: Out,
        settings: In,
        x_lines: In,
        length: int,
        step: int,
        channels: int,
        height: int,
        tap_down: int,
        width: int,
        tap_across: int,
    ) -> None:
        epilogue = Epilogue(scale, int_bias, float_bias, residual, y, settings)
        sums = block.local(PIXELS_PER_UNIT * block.width, np.int32)
        pieces, groups = ceil_div(length, PIXELS_PER_UNIT), ceil_div(channels, CHANNELS_PER_UNIT)
        for unit in block.range(y.size // (length * channels) * pieces * groups):
            line, left = unit // groups // pieces, unit // groups % pieces * PIXELS_PER_UNIT
            x_at, y_at = offset_of(line, x_lines) + left * step, (line * length + left) * channels
            first, pixels = unit % groups * CHANNELS_PER_UNIT, min(PIXELS_PER_UNIT, length - left)
            for channel in range(first, min(first + CHANNELS_PER_UNIT, channels), block.width):
                count = channels - channel
                windows = Pixels(x, x_at + channel, step, pixels, height, tap_down, width, tap_across)
                filters = Filters(w, channel, channels, zero_points(block, w_zero, channel, count))
                if count >= block.width:  # with a constant count, the loads need no masks
                    weight_sums = sum_whole_vectors(block, windows, filters, sums, count)
                else:
                    weight_sums = sum_last_channels(block, windows, filters, sums, count)
                strip = Strip(sums, 0, block.width, pixels, channel, y_at + channel, channels)
                finish(block, epilogue, strip, weight_sums * -(x_zero[0] if x_zero.size else 0), count)

    return named("depthwise_int8", depthwise)
