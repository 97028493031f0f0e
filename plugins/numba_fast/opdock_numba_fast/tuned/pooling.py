"""Windows over each channel by itself: pooling, and depthwise convolution."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import opdock as od
from opdock import lang
from opdock.library.copies import permuted, whole
from opdock.library.dtypes import VECTOR_DTYPES
from opdock.library.gemm import ACTIVATIONS
from opdock.library.images import ChannelsLast
from opdock.library.launches import block_count, nothing
from opdock.library.pooling import (
    DILATION,
    EXTENT,
    PADDING,
    STRIDE,
    TAPS,
    Window,
    counted_taps,
    tile_pool,
    window_average,
    window_axes,
    window_of,
)
from opdock.library.sums import RUN, carry
from opdock.plugin import Implementation
from opdock_numba_fast.tuned.copies import COPIER
from opdock_numba_fast.tuned.folds import has_overflowed, note_overflow
from opdock_numba_fast.tuned.gemm import finish_vector
from opdock_numba_fast.tuned.modes import static


def _is_long(down: od.In, across: od.In) -> bool:
    """Return whether a side of the window has too many taps for a plain float32 sum."""
    return bool(max(down[TAPS], across[TAPS]) > RUN)


def _long_sum_function(is_weighted: bool) -> Callable[..., lang.Vector]:
    """Return a kernel function that sums a long window, for one vector of channels.

    That function's `weights` are a buffer, the first tap that lies over the image, and the number of taps in
    a line of the window. Unless `is_weighted`, it does not read them, so any buffer will do.
    """

    def long_sum(
        block: od.Block, x: od.In, window: Window, channel: int, weights: tuple[od.In, int, int]
    ) -> lang.Vector:
        (top, rows, columns, width, channels), (w, first_tap, taps_per_line) = window, weights
        total, run, added, count = block.splat(0.0), block.splat(0.0), 0, channels - channel
        for i in rows:
            tap = first_tap
            for j in columns:
                at = ((top + i) * width + j) * channels + channel
                x.prefetch(at + width * channels)
                value = x.load(at, count)
                run = (
                    lang.fma(value, w.load(tap * channels + channel, count), run)
                    if is_weighted
                    else run + value
                )
                tap, added = tap + 1, added + 1
                if added % RUN == 0:
                    total, run = carry(total, run)
            first_tap += taps_per_line
        return total + run

    return long_sum


_long_sum, _long_weighted_sum = _long_sum_function(is_weighted=False), _long_sum_function(is_weighted=True)


def _pool_kernel(is_max: bool) -> od.Kernel:
    identity = -math.inf if is_max else 0.0

    def combine(a: lang.Vector, b: lang.Vector) -> lang.Vector:
        return lang.maximum(a, b) if is_max else a + b

    @od.kernel(flat=True)
    def pool(block: od.Block, x: od.In, y: od.Out, down: od.In, across: od.In, channels: int) -> None:
        notes, is_long_sum = block.splat(0.0), not is_max and _is_long(down, across)
        for pixel in block.range(y.size // channels):
            top, row, column, rows, columns = window_of(pixel, down, across)
            divisor = 1 if is_max else counted_taps(down, row) * counted_taps(across, column)
            for channel in range(0, channels, block.width):
                result = block.splat(identity)
                if is_long_sum:
                    result = _long_sum(
                        block, x, (top, rows, columns, across[EXTENT], channels), channel, (x, 0, 0)
                    )
                else:
                    for i in rows:
                        of_row = block.splat(identity)
                        for j in columns:
                            at = ((top + i) * across[EXTENT] + j) * channels + channel
                            x.prefetch(at + down[STRIDE] * across[EXTENT] * channels)
                            of_row = combine(x.load(at, channels - channel), of_row)
                        result = combine(of_row, result)
                y.store(
                    pixel * channels + channel, result if is_max else result / divisor, channels - channel
                )
                notes = note_overflow(notes, result)
        if not is_max and has_overflowed(notes):
            _average_again(block, x, y, down, across, channels)

    return pool


def _average_again(block: od.Block, x: od.In, y: od.Out, down: od.In, across: od.In, channels: int) -> None:
    """Compute in float64 those of a block's averages that are not finite."""
    for pixel in block.range(y.size // channels):
        top, row, column, rows, columns = window_of(pixel, down, across)
        window = top, rows, columns, across[EXTENT], channels
        divisor = counted_taps(down, row) * counted_taps(across, column)
        for channel in range(channels):
            if not math.isfinite(y[pixel * channels + channel]):
                y[pixel * channels + channel] = window_average(x, window, channel, divisor)


@od.kernel(flat=True)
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
    """The weights are [height, width, channels]."""
    epilogue, is_long = (bias, residual, y, activation), _is_long(down, across)
    for pixel in block.range(y.size // channels):
        top, row, column, rows, columns = window_of(pixel, down, across)
        first_tap = _tap_at(down, row, rows.start) * across[TAPS] + _tap_at(across, column, columns.start)
        for channel in range(0, channels, block.width):
            total, count, line_tap = block.splat(0.0), channels - channel, first_tap
            if is_long:
                window = top, rows, columns, across[EXTENT], channels
                total = _long_weighted_sum(block, x, window, channel, (w, first_tap, across[TAPS]))
            else:
                for i in rows:
                    of_row, tap = block.splat(0.0), line_tap
                    for j in columns:
                        value = x.load(((top + i) * across[EXTENT] + j) * channels + channel, count)
                        of_row = lang.fma(value, w.load(tap * channels + channel, count), of_row)
                        tap += 1
                    total, line_tap = total + of_row, line_tap + across[TAPS]
            finish_vector(block, total, epilogue, channel, pixel * channels + channel, count)
    notes = block.splat(0.0)
    for i in range(0, w.size, block.width):
        notes = note_overflow(notes, w.load(i, w.size - i))
    if has_overflowed(notes):
        _multiply_padding(block, w, y, down, across, channels)


def _multiply_padding(
    block: od.Block, w: od.In, y: od.Out, down: od.In, across: od.In, channels: int
) -> None:
    """Write NaN wherever a weight that is not finite lies over the padding, whose zeros were skipped."""
    for pixel in block.range(y.size // channels):
        _, row, column, _, _ = window_of(pixel, down, across)
        for tap in range(down[TAPS] * across[TAPS]):
            if _is_padding(down, row, tap // across[TAPS]) or _is_padding(across, column, tap % across[TAPS]):
                for channel in range(channels):
                    if not math.isfinite(w[tap * channels + channel]):
                        y[pixel * channels + channel] = math.nan


def _is_padding(axis: od.In, position: int, tap: int) -> bool:
    return not 0 <= position * axis[STRIDE] - axis[PADDING] + tap * axis[DILATION] < axis[EXTENT]


def _tap_at(axis: od.In, position: int, coordinate: int) -> int:
    return int((coordinate - position * axis[STRIDE] + axis[PADDING]) // axis[DILATION])


def tile_depthwise(call: od.OpCall, key: int) -> list[od.Tiling]:
    (x, w, bias, residual), images = call.inputs, ChannelsLast(call, COPIER)
    x, y, residual = images.input(x), images.output, residual and images.input(residual)
    channels, _, *window = w.shape
    by_tap = call.workspace((*window, 1, channels), w.dtype)
    transposing = COPIER.copy(call.device, by_tap.shape, permuted(w, (2, 3, 1, 0)), whole(by_tap))
    buffers = x, by_tap, bias or nothing(x), residual or nothing(x), y
    args = *buffers, *window_axes(call, x, y, window), channels, ACTIVATIONS.index(call.attrs["activation"])
    blocks = block_count(call.device, y.size * math.prod(window), y.size // channels)
    return images.around([*transposing, od.Tiling(key=key, block_dim=blocks, args=args)])


def implementations() -> Iterator[Implementation]:
    for op_type, is_max in {"MaxPool2D": True, "AvgPool2D": False}.items():
        kernels = {0: _pool_kernel(is_max), **COPIER.kernels}
        pool = Implementation(
            op_type=op_type, dtypes=VECTOR_DTYPES, kernels=kernels, tiling=partial(tile_pool, COPIER)
        )
        yield from (pool, static(pool))
