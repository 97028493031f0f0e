"""Layer, RMS, batch and local response normalisation."""

import enum
import math
from collections.abc import Iterator

import numpy as np

import opdock as od
from opdock import lang
from opdock.plugin import Implementation
from opdock_numba_fast.tuned.arithmetic import divide_floats
from opdock_numba_fast.tuned.dtypes import FLOAT64, FLOATS, VECTOR_DTYPES, add_carefully
from opdock_numba_fast.tuned.elementwise import named
from opdock_numba_fast.tuned.folds import over_row
from opdock_numba_fast.tuned.modes import static
from opdock_numba_fast.tuned.moves import put, should_stream
from opdock_numba_fast.tuned.strides import around_axis, block_count, nothing

MAX_SHIFT = 3.0
"""In standard deviations. A pivot that lies further from the mean costs accuracy, so the mean replaces it."""
LRN_STRIP = 256

LEAST_FLOAT32_VARIANCE, MOST_FLOAT32_VARIANCE = 2.0**-100, 2.0**128
"""Outside these, float32 squares may have underflowed or overflowed, so the row is done again in float64."""
LEAST_FLOAT64_SQUARES = 2.0**-900
RESCALING = 2.0**600
"""Values whose squares leave the range of float64 are back inside once multiplied or divided by this."""


class BatchKey(enum.IntEnum):
    GAINS = 0
    PLANES = 1
    PIXELS = 2


def _centred(row: tuple[od.In, int, float, float], i: int, count: int) -> lang.Vector:
    # The mean is pivot + shift. Taking off the pivot first is exact even if the mean dwarfs the spread.
    x, at, pivot, shift = row
    return x.load(at + i, count) - pivot - shift


def _squared(row: tuple[od.In, int, float, float], i: int, count: int) -> lang.Vector:
    deviation = _centred(row, i, count)
    return deviation * deviation


_sum_centred, _sum_squared = over_row(_centred), over_row(_squared)


def _normalised(
    row: tuple[od.In, int, float, float], gain: lang.Vector, scale: od.In, bias: od.In, i: int, count: int
) -> lang.Vector:
    scaled = _centred(row, i, count) * gain * scale.load(i, count)
    return scaled + bias.load(i, count) if bias.size else scaled


def _scalar_moment(row: tuple[od.In, int, int, float], pivot: float, shift: float, is_squared: bool) -> float:
    """Return the mean deviation, or squared deviation, of a row: its buffer, start, length and a factor."""
    x, at, length, unit = row
    total = 0.0, 0.0
    for i in range(at, at + length):
        deviation = x[i] * unit - pivot - shift
        total = add_carefully(total, deviation * deviation if is_squared else deviation)
    return total[0] / length


def _normalise_in_float64(
    buffers: tuple[od.In, od.In, od.In, od.Out], at: int, epsilon: float, is_centred: bool
) -> None:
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


def _float32_moments(
    block: od.Block, x: od.In, at: int, length: int, is_centred: bool
) -> tuple[float, float, float]:
    """Return a row's mean, as a pivot and a shift, and its variance."""
    pivot, shift, variance, share = x[at] if is_centred else 0.0, 0.0, 0.0, 1.0 / length
    for _ in range(2):
        pivot += shift
        shift = _sum_centred(block, (x, at, pivot, 0.0), length) * share if is_centred else 0.0
        variance = _sum_squared(block, (x, at, pivot, shift), length) * share
        if not shift * shift > MAX_SHIFT * MAX_SHIFT * variance:
            break
    return pivot, shift, variance


def _suits_float32(variance: float) -> bool:
    return (variance >= LEAST_FLOAT32_VARIANCE) & (variance < MOST_FLOAT32_VARIANCE)


def _norm_kernel(name: str, is_centred: bool) -> od.Kernel:
    def norm(
        block: od.Block, x: od.In, scale: od.In, bias: od.In, y: od.Out, epsilon: float, streams: int
    ) -> None:
        length = scale.size
        whole, rows, all_suit = length - length % block.width, block.range(y.size // length), True
        for number in rows:
            at = number * length
            pivot, shift, variance = _float32_moments(block, x, at, length, is_centred)
            all_suit &= _suits_float32(variance + epsilon)
            row, gain = (x, at, pivot, shift), 1.0 / block.splat(math.sqrt(variance + epsilon))
            for i in range(0, whole, block.width):
                x.prefetch(at + length + i)
                put(y, at + i, _normalised(row, gain, scale, bias, i, block.width), streams)
            if whole < length:
                y.store(
                    at + whole, _normalised(row, gain, scale, bias, whole, length - whole), length - whole
                )
        if not all_suit:  # inside the loop above, the slow path would take registers from the usual one
            for at in range(rows.start * length, rows.stop * length, length):
                if not _suits_float32(_float32_moments(block, x, at, length, is_centred)[2] + epsilon):
                    _normalise_in_float64((x, scale, bias, y), at, epsilon, is_centred)

    return named(name, norm)


def _scalar_norm_kernel(name: str, is_centred: bool) -> od.Kernel:
    def norm(
        block: od.Block, x: od.In, scale: od.In, bias: od.In, y: od.Out, epsilon: float, streams: int
    ) -> None:
        for number in block.range(y.size // scale.size):
            _normalise_in_float64((x, scale, bias, y), number * scale.size, epsilon, is_centred)

    return named(name, norm)


def _tile_norm(call: od.OpCall) -> list[od.Tiling]:
    (x, scale, *optional), (y,) = call.inputs, call.outputs
    args = (
        x,
        scale,
        next(filter(None, optional), nothing(scale)),
        y,
        call.attrs["epsilon"],
        should_stream(call.device, y),
    )
    return [od.Tiling(block_dim=block_count(call.device, x.size, x.size // scale.size), args=args)]


@od.kernel(flat=True)
def channel_gains(block: od.Block, scale: od.In, variance: od.In, gains: od.Out, epsilon: float) -> None:
    for i in block.range(gains.size):
        gains[i] = divide_floats(scale[i], math.sqrt(variance[i] + epsilon))


def _batch_norm_kernel(channels_last: bool) -> od.Kernel:
    """A row is the channels of one pixel, or else the pixels of one channel."""

    @od.kernel(flat=True)
    def batch_norm(
        block: od.Block, x: od.In, gains: od.In, bias: od.In, mean: od.In, y: od.Out, length: int, low: float
    ) -> None:
        for row in block.range(y.size // length):
            first = 0 if channels_last else row % gains.size
            for i in range(length):
                channel = i if channels_last else first
                value = (x[row * length + i] - mean[channel]) * gains[channel] + bias[channel]
                y[row * length + i] = low if value < low else value

    return batch_norm


def _tile_batch_norm(call: od.OpCall) -> list[od.Tiling]:
    (x, scale, bias, mean, variance), (y,) = call.inputs, call.outputs
    _, channels, pixels = around_axis(x.shape, call.attrs["axis"])
    key, length = (BatchKey.PIXELS, channels) if pixels == 1 else (BatchKey.PLANES, pixels)
    gains, low = (
        call.workspace(channels, np.float64),
        0.0 if call.attrs["activation"] == "relu" else -math.inf,
    )
    blocks = block_count(call.device, y.size, y.size // length)
    return [
        od.Tiling(key=BatchKey.GAINS, block_dim=1, args=(scale, variance, gains, call.attrs["epsilon"])),
        od.Tiling(key=key, block_dim=blocks, args=(x, gains, bias, mean, y, length, low)),
    ]


def _rescaled_lrn(x: od.In, at: int, near: range, unit: float, attrs: tuple[float, float, float]) -> float:
    """Return one result of LRN, from values that are multiplied by `unit` before they are squared."""
    (share, beta, bias), total = attrs, 0.0
    for i in near:
        total += (x[at + i] * unit) * (x[at + i] * unit)
    factor = math.pow(unit, beta)
    return divide_floats(x[at] * factor, math.pow(bias * unit * unit + share * total, beta)) * factor


def _lrn_kernel(is_float64: bool) -> od.Kernel:
    """Return a kernel of LRN. It sums squares in float64, so only float64 inputs ever need rescaling."""

    @od.kernel(flat=True)
    def lrn(
        block: od.Block,
        x: od.In,
        y: od.Out,
        channels: int,
        pixels: int,
        size: int,
        alpha: float,
        beta: float,
        bias: float,
    ) -> None:
        totals = block.local(LRN_STRIP, np.float64)
        for row in block.range(y.size // pixels):
            channel = row % channels
            before, after = min((size - 1) // 2, channel), min(size // 2, channels - 1 - channel)
            # Each step is a loop of its own over a strip, which LLVM vectorises.
            for at in range(row * pixels, (row + 1) * pixels, LRN_STRIP):
                strip = range(min(LRN_STRIP, (row + 1) * pixels - at))
                for i in strip:
                    totals[i] = 0.0
                for near in range(at - before * pixels, at + after * pixels + 1, pixels):
                    for i in strip:
                        totals[i] += x[near + i] * x[near + i]
                if beta == 0.75:  # nearly every model has this power, which two roots give much sooner
                    for i in strip:
                        root = math.sqrt(bias + alpha / size * totals[i])
                        y[at + i] = divide_floats(x[at + i], root * math.sqrt(root))
                else:
                    for i in strip:
                        y[at + i] = divide_floats(x[at + i], math.pow(bias + alpha / size * totals[i], beta))
                if is_float64:
                    window = range(-before * pixels, after * pixels + 1, pixels)
                    for i in strip:
                        base = abs(bias + alpha / size * totals[i])
                        if base == math.inf or max(base, x[at + i] * x[at + i]) < LEAST_FLOAT64_SQUARES:
                            unit = 1.0 / RESCALING if base == math.inf else RESCALING
                            y[at + i] = _rescaled_lrn(x, at + i, window, unit, (alpha / size, beta, bias))

    return lrn


def _tile_lrn(call: od.OpCall) -> list[od.Tiling]:
    (x,), (y,), attrs = call.inputs, call.outputs, call.attrs
    _, channels, pixels = around_axis(x.shape, attrs["axis"])
    args = x, y, channels, pixels, attrs["size"], attrs["alpha"], attrs["beta"], attrs["bias"]
    return [
        od.Tiling(block_dim=block_count(call.device, y.size * attrs["size"], y.size // pixels), args=args)
    ]


def implementations() -> Iterator[Implementation]:
    for op_type, name, is_centred in [("LayerNorm", "layer_norm", True), ("RMSNorm", "rms_norm", False)]:
        vectors, scalars = ({0: make(name, is_centred)} for make in (_norm_kernel, _scalar_norm_kernel))
        norm = Implementation(op_type=op_type, dtypes=VECTOR_DTYPES, kernels=vectors, tiling=_tile_norm)
        yield from (norm, static(norm))
        yield Implementation(op_type=op_type, dtypes=FLOAT64, kernels=scalars, tiling=_tile_norm)
    kernels: dict[int, od.Kernel] = {
        BatchKey.GAINS: channel_gains,
        BatchKey.PLANES: _batch_norm_kernel(channels_last=False),
        BatchKey.PIXELS: _batch_norm_kernel(channels_last=True),
    }
    yield Implementation(op_type="BatchNorm", dtypes=FLOATS, kernels=kernels, tiling=_tile_batch_norm)
    for dtypes in (VECTOR_DTYPES, FLOAT64):
        kernels = {0: _lrn_kernel(is_float64=dtypes is FLOAT64)}
        yield Implementation(op_type="LRN", dtypes=dtypes, kernels=kernels, tiling=_tile_lrn)
