"""Quantise floats over their own range: one launch finds each block's range, and a second makes the bytes."""

from collections.abc import Iterator

import numpy as np

from opdock.kernels import Block, In, Kernel, Out, kernel, lang
from opdock.library.access import Access
from opdock.library.elementwise.casts import nearest_integers
from opdock.library.launches import block_count
from opdock.library.quantised.epilogue import clamped
from opdock.plugin import Implementation, OpCall, Tiling

RANGES, BYTES = range(2)
AT_ONCE = 4
"""So many vectors have extremes of their own, so that none waits for the one before."""


def _ranges_kernel(access: Access) -> Kernel:
    load = access.load

    @kernel(flat=True)
    def find_ranges(block: Block, x: In, ranges: Out) -> None:
        """Store the least and the greatest of 0 and each block's share of the values."""
        extremes, share = block.registers(2, AT_ONCE), block.range(x.size, AT_ONCE * block.width)
        whole = share.stop - (share.stop - share.start) % (AT_ONCE * block.width)
        for i in range(share.start, whole, AT_ONCE * block.width):
            for j in range(AT_ONCE):
                values = load(x, i + j * block.width, block.width)
                extremes[0, j] = lang.where(values < extremes[0, j], values, extremes[0, j])
                extremes[1, j] = lang.maximum(values, extremes[1, j])  # this one keeps a NaN
        low, high = block.splat(0.0), block.splat(0.0)
        for j in range(AT_ONCE):
            rest = load(x, whole + j * block.width, share.stop - whole - j * block.width)
            low = lang.minimum(low, lang.minimum(extremes[0, j], rest))
            high = lang.maximum(high, lang.maximum(extremes[1, j], rest))
        ranges[2 * block.index], ranges[2 * block.index + 1] = -lang.max_lanes(-low), lang.max_lanes(high)

    return find_ranges


def _bytes_kernel(access: Access) -> Kernel:
    load, store = access.load, access.store

    def quantise(
        block: Block, x: In, y: Out, at: int, count: int, scale: lang.Vector, zero: lang.Vector
    ) -> None:
        steps = clamped(load(x, at, count) / scale, -zero, 255.0 - zero)
        store(block, y, at, nearest_integers(steps) + nearest_integers(zero), count)

    @kernel(flat=True)
    def quantise_by_ranges(block: Block, x: In, ranges: In, y: Out, y_scale: Out, y_zero: Out) -> None:
        low, high = block.splat(0.0), block.splat(0.0)
        for i in range(0, ranges.size, 2):
            low, high = lang.minimum(low, ranges[i]), lang.maximum(high, ranges[i + 1])
        scale = lang.where(low == high, 1.0, (high - low) / 255.0)
        zero = lang.round(clamped(-low / scale, block.splat(0.0), block.splat(255.0)))
        if block.index == 0:
            y_scale[0], y_zero[0] = scale[0], int(zero[0])
        share = block.range(x.size, AT_ONCE * block.width)
        whole = share.stop - (share.stop - share.start) % block.width
        for i in range(share.start, whole, block.width):
            quantise(block, x, y, i, block.width, scale, zero)
        if whole < share.stop:
            quantise(block, x, y, whole, share.stop - whole, scale, zero)

    return quantise_by_ranges


def _tile(call: OpCall) -> list[Tiling]:
    (x,) = call.inputs
    blocks = block_count(call.device, x.size)
    ranges = call.workspace(2 * blocks, np.float32)
    return [
        Tiling(key=RANGES, block_dim=blocks, args=(x, ranges)),
        Tiling(key=BYTES, block_dim=blocks, args=(x, ranges, *call.outputs)),
    ]


def implementations(access: Access) -> Iterator[Implementation]:
    """Yield the dynamic quantisation."""
    kernels = {RANGES: _ranges_kernel(access), BYTES: _bytes_kernel(access)}
    yield Implementation(op_type="DynamicQuantizeLinear", dtypes=["float32"], kernels=kernels, tiling=_tile)
