"""Normalise by channels, as batch normalisation and local response normalisation (LRN) do."""

import enum
import math
from collections.abc import Iterator

import numpy as np

from opdock.kernels import Block, In, Kernel, Out, kernel
from opdock.library.dtypes import (
    FLOAT64,
    FLOATS,
    VECTOR_DTYPES,
    divide_floats,
)
from opdock.library.launches import block_count
from opdock.library.normalisation import LEAST_FLOAT64_SQUARES, RESCALING
from opdock.library.strides import around_axis
from opdock.plugin import Implementation, OpCall, Tiling

LRN_STRIP = 256
"""How many pixels are summed side by side."""


class BatchKey(enum.IntEnum):
    GAINS = 0
    PLANES = 1
    PIXELS = 2


@kernel(flat=True)
def channel_gains(block: Block, scale: In, variance: In, gains: Out, epsilon: float) -> None:
    for i in block.parallel(block.range(gains.size)):
        gains[i] = divide_floats(scale[i], math.sqrt(variance[i] + epsilon))


def _batch_norm_kernel(channels_last: bool) -> Kernel:
    """Return the kernel for rows that are the channels of one pixel, or else the pixels of one channel."""

    @kernel(flat=True)
    def batch_norm(
        block: Block, x: In, gains: In, bias: In, mean: In, y: Out, length: int, low: float
    ) -> None:
        for row in block.range(y.size // length):
            first = 0 if channels_last else row % gains.size
            for i in block.parallel(range(length)):
                channel = i if channels_last else first
                value = (x[row * length + i] - mean[channel]) * gains[channel] + bias[channel]
                y[row * length + i] = low if value < low else value

    return batch_norm


def _tile_batch_norm(call: OpCall) -> list[Tiling]:
    (x, scale, bias, mean, variance), (y,) = call.inputs, call.outputs
    _, channels, pixels = around_axis(x.shape, call.attrs["axis"])
    key, length = (BatchKey.PIXELS, channels) if pixels == 1 else (BatchKey.PLANES, pixels)
    gains, low = (
        call.workspace(channels, np.float64),
        0.0 if call.attrs["activation"] == "relu" else -math.inf,
    )
    blocks = block_count(call.device, y.size, y.size // length)
    return [
        Tiling(key=BatchKey.GAINS, block_dim=1, args=(scale, variance, gains, call.attrs["epsilon"])),
        Tiling(key=key, block_dim=blocks, args=(x, gains, bias, mean, y, length, low)),
    ]


def _rescaled_lrn(x: In, at: int, near: range, unit: float, attrs: tuple[float, float, float]) -> float:
    """Return one result of LRN, from values that are multiplied by `unit` before they are squared."""
    (share, beta, bias), total = attrs, 0.0
    for i in near:
        total += (x[at + i] * unit) * (x[at + i] * unit)
    factor = math.pow(unit, beta)
    return divide_floats(x[at] * factor, math.pow(bias * unit * unit + share * total, beta)) * factor


def _lrn_kernel(is_float64: bool) -> Kernel:
    """Return a kernel of LRN. It sums squares in float64, so only float64 inputs ever need rescaling."""

    @kernel(flat=True)
    def lrn(
        block: Block,
        x: In,
        y: Out,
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
            # Each step is a loop of its own over a strip, which a compiler can vectorise.
            for at in range(row * pixels, (row + 1) * pixels, LRN_STRIP):
                strip = range(min(LRN_STRIP, (row + 1) * pixels - at))
                for i in block.parallel(strip):
                    totals[i] = 0.0
                for near in range(at - before * pixels, at + after * pixels + 1, pixels):
                    for i in block.parallel(strip):
                        totals[i] += x[near + i] * x[near + i]
                if beta == 0.75:  # nearly every model has this power, which two roots give much sooner
                    for i in block.parallel(strip):
                        root = math.sqrt(bias + alpha / size * totals[i])
                        y[at + i] = divide_floats(x[at + i], root * math.sqrt(root))
                else:
                    for i in block.parallel(strip):
                        y[at + i] = divide_floats(x[at + i], math.pow(bias + alpha / size * totals[i], beta))
                if is_float64:
                    window = range(-before * pixels, after * pixels + 1, pixels)
                    for i in block.parallel(strip):
                        base = abs(bias + alpha / size * totals[i])
                        if base == math.inf or max(base, x[at + i] * x[at + i]) < LEAST_FLOAT64_SQUARES:
                            unit = 1.0 / RESCALING if base == math.inf else RESCALING
                            y[at + i] = _rescaled_lrn(x, at + i, window, unit, (alpha / size, beta, bias))

    return lrn


def _tile_lrn(call: OpCall) -> list[Tiling]:
    (x,), (y,), attrs = call.inputs, call.outputs, call.attrs
    _, channels, pixels = around_axis(x.shape, attrs["axis"])
    args = x, y, channels, pixels, attrs["size"], attrs["alpha"], attrs["beta"], attrs["bias"]
    return [Tiling(block_dim=block_count(call.device, y.size * attrs["size"], y.size // pixels), args=args)]


def implementations() -> Iterator[Implementation]:
    kernels: dict[int, Kernel] = {
        BatchKey.GAINS: channel_gains,
        BatchKey.PLANES: _batch_norm_kernel(channels_last=False),
        BatchKey.PIXELS: _batch_norm_kernel(channels_last=True),
    }
    yield Implementation(op_type="BatchNorm", dtypes=FLOATS, kernels=kernels, tiling=_tile_batch_norm)
    for dtypes in (VECTOR_DTYPES, FLOAT64):
        kernels = {0: _lrn_kernel(is_float64=dtypes is FLOAT64)}
        yield Implementation(op_type="LRN", dtypes=dtypes, kernels=kernels, tiling=_tile_lrn)
