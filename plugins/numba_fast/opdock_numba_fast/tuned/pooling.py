"""Max and average pooling."""

import math
from collections.abc import Iterator

import opdock as od
from opdock import lang
from opdock.plugin import Implementation
from opdock_numba_fast.tuned import copies
from opdock_numba_fast.tuned.elementwise import VECTOR_DTYPES
from opdock_numba_fast.tuned.images import ChannelsLast
from opdock_numba_fast.tuned.modes import static
from opdock_numba_fast.tuned.strides import block_count, ceil_div

# The tiling data of one axis of the image. An average divides by the window's taps in the counted span.
EXTENT, POSITIONS, TAPS, STRIDE, DILATION, PADDING, COUNTED_START, COUNTED_STOP = range(8)


def _taps_within(axis: od.In, position: int, start: int, stop: int) -> range:
    """The coordinates from `start` to `stop` that the window covers at this position."""
    first = position * axis[STRIDE] - axis[PADDING]
    skipped = max(ceil_div(start - first, axis[DILATION]), 0)
    return range(
        first + skipped * axis[DILATION], min(first + axis[TAPS] * axis[DILATION], stop), axis[DILATION]
    )


def _counted(axis: od.In, position: int) -> int:
    taps = _taps_within(axis, position, axis[COUNTED_START], axis[COUNTED_STOP])
    return max(ceil_div(taps.stop - taps.start, taps.step), 0)


def _pool_kernel(is_max: bool) -> od.Kernel:
    identity = -math.inf if is_max else 0.0

    def combine(a: lang.Vector, b: lang.Vector) -> lang.Vector:
        return lang.maximum(a, b) if is_max else a + b

    @od.kernel
    def pool(block: od.Block, x: od.In, y: od.Out, down: od.In, across: od.In, channels: int) -> None:
        for pixel in block.range(y.size // channels):
            line, column = pixel // across[POSITIONS], pixel % across[POSITIONS]
            image, row = line // down[POSITIONS], line % down[POSITIONS]
            rows, columns = (
                _taps_within(down, row, 0, down[EXTENT]),
                _taps_within(across, column, 0, across[EXTENT]),
            )
            divisor = 1 if is_max else _counted(down, row) * _counted(across, column)
            for channel in range(0, channels, block.width):
                result = block.splat(identity)
                for i in rows:
                    of_row = block.splat(identity)
                    for j in columns:
                        at = ((image * down[EXTENT] + i) * across[EXTENT] + j) * channels + channel
                        of_row = combine(x.load(at, channels - channel), of_row)
                    result = combine(of_row, result)
                y.store(
                    pixel * channels + channel, result if is_max else result / divisor, channels - channel
                )

    return pool


def _tile(call: od.OpCall) -> list[od.Tiling]:
    images, attrs = ChannelsLast(call), call.attrs
    x, y = images.input(call.inputs[0]), images.output

    def axis(i: int) -> tuple[int, ...]:
        extent, before, after = x.shape[1 + i], attrs["pads"][i], attrs["pads"][2 + i]
        counted = (-before, extent + after) if attrs.get("count_pads") else (0, extent)
        return (
            extent,
            y.shape[1 + i],
            attrs["window"][i],
            attrs["strides"][i],
            attrs["dilations"][i],
            before,
            *counted,
        )

    blocks = block_count(call.device, y.size * math.prod(attrs["window"]), y.size // y.shape[3])
    return images.around([od.Tiling(block_dim=blocks, args=(x, y, axis(0), axis(1), y.shape[3]))])


def implementations() -> Iterator[Implementation]:
    for op_type, is_max in {"MaxPool2D": True, "AvgPool2D": False}.items():
        kernels = {0: _pool_kernel(is_max), **copies.KERNELS}
        pool = Implementation(op_type=op_type, dtypes=VECTOR_DTYPES, kernels=kernels, tiling=_tile)
        yield from (pool, static(pool))
