"""Pool NHWC images, with channels in the lanes."""

import math
from collections.abc import Iterator
from functools import partial

import opdock as od
from opdock import lang
from opdock.library.dtypes import VECTOR_DTYPES
from opdock.library.pooling import (
    EXTENT,
    POSITIONS,
    STRIDE,
    TAPS,
    Window,
    counted_taps,
    taps_within,
    tile_pool,
    window_average,
    window_of,
)
from opdock.library.sums import RUN, carry
from opdock.plugin import Implementation
from opdock_numba_fast.tuned.copies import COPIER
from opdock_numba_fast.tuned.folds import has_overflowed, note_overflow
from opdock_numba_fast.tuned.modes import static


def _is_long(down: od.In, across: od.In) -> bool:
    """Return whether a side of the window has too many taps for a plain float32 sum."""
    return bool(max(down[TAPS], across[TAPS]) > RUN)


def _long_sum(block: od.Block, x: od.In, window: Window, channel: int) -> lang.Vector:
    """Return the sum of a long window, for one vector of channels."""
    top, rows, columns, width, channels = window
    total, run, added = block.splat(0.0), block.splat(0.0), 0
    for i in rows:
        for j in columns:
            at = ((top + i) * width + j) * channels + channel
            x.prefetch(at + width * channels)
            run, added = run + x.load(at, channels - channel), added + 1
            if added % RUN == 0:
                total, run = carry(total, run)
    return total + run


def _pool_kernel(is_max: bool) -> od.Kernel:
    identity = -math.inf if is_max else 0.0

    def combine(a: lang.Vector, b: lang.Vector) -> lang.Vector:
        return lang.maximum(a, b) if is_max else a + b

    def pool_window(block: od.Block, x: od.In, window: Window, channel: int, ahead: int) -> lang.Vector:
        """Return the maximum or the sum of a short window, and fetch what lies `ahead` of each pixel."""
        (top, rows, columns, width, channels), result = window, block.splat(identity)
        for i in rows:
            of_row = block.splat(identity)
            for j in columns:
                at = ((top + i) * width + j) * channels + channel
                x.prefetch(at + ahead)
                of_row = combine(x.load(at, channels - channel), of_row)
            result = combine(of_row, result)
        return result

    @od.kernel(flat=True)
    def pool(block: od.Block, x: od.In, y: od.Out, down: od.In, across: od.In, channels: int) -> None:
        notes, is_long_sum = block.splat(0.0), not is_max and _is_long(down, across)
        share, positions, width = block.range(y.size // channels), across[POSITIONS], across[EXTENT]
        ahead = down[STRIDE] * width * channels
        # With few channels, finding a window takes as long as pooling it, so a line finds its rows once.
        for first in range(share.start - share.start % positions, share.stop, positions):
            top, row, _, rows, _ = window_of(first, down, across)
            counted_rows = 1 if is_max else counted_taps(down, row)
            for column in range(max(share.start - first, 0), min(share.stop - first, positions)):
                window = top, rows, taps_within(across, column, 0, width), width, channels
                divisor = 1 if is_max else counted_rows * counted_taps(across, column)
                for channel in range(0, channels, block.width):
                    if is_long_sum:
                        result = _long_sum(block, x, window, channel)
                    else:
                        result = pool_window(block, x, window, channel, ahead)
                    at = (first + column) * channels + channel
                    y.store(at, result if is_max else result / divisor, channels - channel)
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


def implementations() -> Iterator[Implementation]:
    for op_type, is_max in {"MaxPool2D": True, "AvgPool2D": False}.items():
        kernels = {0: _pool_kernel(is_max), **COPIER.kernels}
        pool = Implementation(
            op_type=op_type, dtypes=VECTOR_DTYPES, kernels=kernels, tiling=partial(tile_pool, COPIER)
        )
        yield from (pool, static(pool))
