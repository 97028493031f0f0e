"""Slide a window over each channel of an image, and take its maximum or its average."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from opdock.kernels import Block, In, Kernel, Out, kernel, lang
from opdock.library.access import Access
from opdock.library.copies import Copier, Key
from opdock.library.dtypes import BYTES, FLOATS, divide_floats
from opdock.library.images import ChannelsLast
from opdock.library.launches import block_count
from opdock.library.strides import ceil_div
from opdock.library.sums import HEADROOM, MAX
from opdock.plugin import Implementation, OpCall, Operand, Tiling

# The tiling data of one axis of the image. An average divides by the window's taps in the counted span.
EXTENT, POSITIONS, TAPS, STRIDE, DILATION, PADDING, COUNTED_START, COUNTED_STOP = range(8)

Window = tuple[int, range, range, int, int]
"""The first line of its image, the lines and columns that it covers, and the image's width and channels."""

_larger = MAX.on_scalars


def taps_within(axis: In, position: int, start: int, stop: int) -> range:
    """Return the coordinates from `start` to `stop` that the window covers at this position."""
    first = position * axis[STRIDE] - axis[PADDING]
    skipped = ceil_div(start - first, axis[DILATION]) if first < start else 0
    return range(
        first + skipped * axis[DILATION], min(first + axis[TAPS] * axis[DILATION], stop), axis[DILATION]
    )


def counted_taps(axis: In, position: int) -> int:
    """Return how many of the window's taps along an axis count towards an average at this position."""
    taps = taps_within(axis, position, axis[COUNTED_START], axis[COUNTED_STOP])
    return max(ceil_div(taps.stop - taps.start, taps.step), 0)


def window_of(pixel: int, down: In, across: In) -> tuple[int, int, int, range, range]:
    """Return an output pixel's image's first line, its row and column, and the input's that it covers."""
    line, column = pixel // across[POSITIONS], pixel % across[POSITIONS]
    image, row = line // down[POSITIONS], line % down[POSITIONS]
    rows, columns = taps_within(down, row, 0, down[EXTENT]), taps_within(across, column, 0, across[EXTENT])
    return image * down[EXTENT], row, column, rows, columns


def _maximum(x: In, window: Window, channel: int, divisor: int) -> float:
    (top, rows, columns, width, channels), result = window, -math.inf
    for i in rows:
        for j in columns:
            result = _larger(x[((top + i) * width + j) * channels + channel], result)
    return result


def _sum(x: In, window: Window, channel: int, unit: float) -> float:
    (top, rows, columns, width, channels), total = window, 0.0
    for i in rows:
        for j in columns:
            total += x[((top + i) * width + j) * channels + channel] * unit
    return total


def window_average(x: In, window: Window, channel: int, divisor: int) -> float:
    """Return the average of one channel in float64, even if the sum of float64 terms would overflow."""
    total = _sum(x, window, channel, 1.0)
    if math.isfinite(total):
        return divide_floats(total, float(divisor))
    return divide_floats(_sum(x, window, channel, 1.0 / HEADROOM), float(divisor)) * HEADROOM


def _pool_kernel(is_max: bool) -> Kernel:
    pooled = _maximum if is_max else window_average

    @kernel(flat=True)
    def pool_scalars(block: Block, x: In, y: Out, down: In, across: In, channels: int) -> None:
        for pixel in block.range(y.size // channels):
            top, row, column, rows, columns = window_of(pixel, down, across)
            divisor = 1 if is_max else counted_taps(down, row) * counted_taps(across, column)
            window = top, rows, columns, across[EXTENT], channels
            for channel in block.parallel(range(channels)):
                y[pixel * channels + channel] = pooled(x, window, channel, divisor)

    return pool_scalars


def _max_of_bytes_kernel(access: Access, lowest: int) -> Kernel:
    load_int, store = access.load_int, access.store

    def store_maxima(
        block: Block, x: In, window: Window, y: Out, y_at: int, channel: int, count: int
    ) -> None:
        (top, rows, columns, width, channels), result = window, block.splat_int(lowest)
        for i in rows:
            for j in columns:
                result = lang.maximum(
                    load_int(block, x, ((top + i) * width + j) * channels + channel, count), result
                )
        store(block, y, y_at + channel, result, count)

    @kernel(flat=True)
    def max_pool_bytes(block: Block, x: In, y: Out, down: In, across: In, channels: int) -> None:
        whole = channels - channels % block.width
        for pixel in block.range(y.size // channels):
            top, _, _, rows, columns = window_of(pixel, down, across)
            window = top, rows, columns, across[EXTENT], channels
            for channel in range(0, whole, block.width):
                store_maxima(block, x, window, y, pixel * channels, channel, block.width)
            if whole < channels:
                store_maxima(block, x, window, y, pixel * channels, whole, channels - whole)

    return max_pool_bytes


def window_axes(call: OpCall, x: Operand, y: Operand, window: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Yield the tiling data of the two axes along which a window slides from NHWC `x` to NHWC `y`."""
    attrs = call.attrs
    for i, taps in enumerate(window):
        extent, before, after = x.shape[1 + i], attrs["pads"][i], attrs["pads"][2 + i]
        counted = (-before, extent + after) if attrs.get("count_pads") else (0, extent)
        yield extent, y.shape[1 + i], taps, attrs["strides"][i], attrs["dilations"][i], before, *counted


def tile_pool(copier: Copier, call: OpCall) -> list[Tiling]:
    """Return the launches of a pool, whose kernel has the key 0 and takes NHWC images."""
    images, window = ChannelsLast(call, copier), call.attrs["window"]
    x, y = images.input(call.inputs[0]), images.output
    blocks = block_count(call.device, y.size * math.prod(window), y.size // y.shape[3])
    down, across = window_axes(call, x, y, window)
    args = x, y, down, across, y.shape[3]
    return images.around([Tiling(block_dim=blocks, args=args)])


def implementations(access: Access, copier: Copier) -> Iterator[Implementation]:
    for dtype in BYTES:
        kernels = {
            0: _max_of_bytes_kernel(access, np.iinfo(dtype).min),
            Key.SCALARS: copier.kernels[Key.SCALARS],
        }
        yield Implementation(
            op_type="MaxPool2D", dtypes=[dtype], kernels=kernels, tiling=partial(tile_pool, copier)
        )
    for op_type, is_max in {"MaxPool2D": True, "AvgPool2D": False}.items():
        kernels = {0: _pool_kernel(is_max), **copier.kernels}
        yield Implementation(
            op_type=op_type, dtypes=FLOATS, kernels=kernels, tiling=partial(tile_pool, copier)
        )
