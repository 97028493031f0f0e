"""Normalise each row, as layer and RMS normalisation do."""

import math
from collections.abc import Iterator
from typing import Any

from opdock.kernels import Block, In, Kernel, Out, lang
from opdock.library.access import Access, should_stream
from opdock.library.dtypes import (
    FLOAT64,
    VECTOR_DTYPES,
    Function,
    divide_floats,
)
from opdock.library.launches import block_count, named, nothing
from opdock.library.sums import add_carefully, over_row
from opdock.plugin import Implementation, OpCall, Tiling

MAX_SHIFT = 3.0
"""In standard deviations. A pivot that lies further from the mean costs accuracy, so the mean replaces it."""

LEAST_FLOAT32_VARIANCE, MOST_FLOAT32_VARIANCE = 2.0**-100, 2.0**128
"""Outside these, float32 squares may have underflowed or overflowed, so the row is done again in float64."""
LEAST_FLOAT64_SQUARES = 2.0**-900
RESCALING = 2.0**600
"""Values whose squares leave the range of float64 are back inside once multiplied or divided by this."""

Row = tuple[In, int, float, float]
"""A buffer, where the row starts in it, and the row's mean as the sum of a pivot and a shift."""


def _scalar_moment(row: tuple[In, int, int, float], pivot: float, shift: float, is_squared: bool) -> float:
    """Return the mean deviation, or squared deviation, of a row: its buffer, start, length and a factor."""
    x, at, length, unit = row
    total = 0.0, 0.0
    for i in range(at, at + length):
        deviation = x[i] * unit - pivot - shift
        total = add_carefully(total, deviation * deviation if is_squared else deviation)
    return total[0] / length


def _normalise_in_float64(buffers: tuple[In, In, In, Out], at: int, epsilon: float, is_centred: bool) -> None:
    """Normalise one row, a scalar at a time. If its squares leave float64's range, it is rescaled first."""
    x, scale, bias, y = buffers
    unit, pivot, shift, variance = 1.0, 0.0, 0.0, 0.0
    for attempt in range(2):
        row, first = (x, at, scale.size, unit), x[at] * unit
        if is_centred:
            pivot = first + _scalar_moment(row, first, 0.0, False)
            shift = _scalar_moment(row, pivot, 0.0, False)
        variance = _scalar_moment(row, pivot, shift, True) + epsilon * unit * unit
        is_tiny = variance < LEAST_FLOAT64_SQUARES and abs(first) < 1.0  # a large row may just be constant
        if attempt or (math.isfinite(variance) and not is_tiny):
            break
        unit = RESCALING if is_tiny else 1.0 / RESCALING
    gain = divide_floats(1.0, math.sqrt(variance))
    for i in range(scale.size):
        y[at + i] = (x[at + i] * unit - pivot - shift) * gain * scale[i] + (bias[i] if bias.size else 0.0)


def _moments_function(centred: Function) -> Function:
    def squared(row: Row, i: int, count: int) -> Any:
        deviation = centred(row, i, count)
        return deviation * deviation

    sum_centred, sum_squared = over_row(centred), over_row(squared)

    def moments(block: Block, x: In, at: int, length: int, is_centred: bool) -> tuple[float, float, float]:
        """Return a row's mean, as a pivot and a shift, and its variance."""
        pivot, shift, variance, share = x[at] if is_centred else 0.0, 0.0, 0.0, 1.0 / length
        for _ in range(2):
            pivot += shift
            shift = sum_centred(block, (x, at, pivot, 0.0), length) * share if is_centred else 0.0
            variance = sum_squared(block, (x, at, pivot, shift), length) * share
            if not shift * shift > MAX_SHIFT * MAX_SHIFT * variance:
                break
        return pivot, shift, variance

    return moments


def _suits_float32(variance: float) -> bool:
    return (variance >= LEAST_FLOAT32_VARIANCE) & (variance < MOST_FLOAT32_VARIANCE)


def _norm_kernel(access: Access, name: str, is_centred: bool) -> Kernel:
    load, store, store_whole = access.load, access.store, access.store_whole

    def centred(row: Row, i: int, count: int) -> lang.Vector:
        # Taking off the pivot first is exact, even if the mean dwarfs the spread.
        x, at, pivot, shift = row
        return load(x, at + i, count) - pivot - shift

    def normalised(row: Row, gain: lang.Vector, scale: In, bias: In, i: int, count: int) -> lang.Vector:
        scaled = centred(row, i, count) * gain * load(scale, i, count)
        return scaled + load(bias, i, count) if bias.size else scaled

    moments = _moments_function(centred)

    def norm(block: Block, x: In, scale: In, bias: In, y: Out, epsilon: float, streams: int) -> None:
        length = scale.size
        whole, rows, all_suit = length - length % block.width, block.range(y.size // length), True
        for number in rows:
            at = number * length
            pivot, shift, variance = moments(block, x, at, length, is_centred)
            all_suit &= _suits_float32(variance + epsilon)
            row, gain = (x, at, pivot, shift), 1.0 / block.splat(math.sqrt(variance + epsilon))
            for i in range(0, whole, block.width):
                x.prefetch(at + length + i)
                store_whole(block, y, at + i, normalised(row, gain, scale, bias, i, block.width), streams)
            if whole < length:
                tail = normalised(row, gain, scale, bias, whole, length - whole)
                store(block, y, at + whole, tail, length - whole)
        if not all_suit:  # inside the loop above, the slow path would take registers from the usual one
            for at in range(rows.start * length, rows.stop * length, length):
                if not _suits_float32(moments(block, x, at, length, is_centred)[2] + epsilon):
                    _normalise_in_float64((x, scale, bias, y), at, epsilon, is_centred)

    return named(name, norm)


def _scalar_norm_kernel(name: str, is_centred: bool) -> Kernel:
    def norm(block: Block, x: In, scale: In, bias: In, y: Out, epsilon: float, streams: int) -> None:
        for number in block.parallel(block.range(y.size // scale.size)):
            _normalise_in_float64((x, scale, bias, y), number * scale.size, epsilon, is_centred)

    return named(name, norm)


def _tile_norm(call: OpCall) -> list[Tiling]:
    (x, scale, *optional), (y,) = call.inputs, call.outputs
    args = (
        x,
        scale,
        next(filter(None, optional), nothing(scale)),
        y,
        call.attrs["epsilon"],
        should_stream(call.device, y),
    )
    return [Tiling(block_dim=block_count(call.device, x.size, x.size // scale.size), args=args)]


def implementations(access: Access) -> Iterator[Implementation]:
    for op_type, name, is_centred in [("LayerNorm", "layer_norm", True), ("RMSNorm", "rms_norm", False)]:
        vectors, scalars = _norm_kernel(access, name, is_centred), _scalar_norm_kernel(name, is_centred)
        yield Implementation(op_type=op_type, dtypes=VECTOR_DTYPES, kernels={0: vectors}, tiling=_tile_norm)
        yield Implementation(op_type=op_type, dtypes=FLOAT64, kernels={0: scalars}, tiling=_tile_norm)
