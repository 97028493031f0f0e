"""Softmax and layer normalisation."""

import enum
import math
from collections.abc import Iterator

import numpy as np

import opdock as od
from opdock import lang
from opdock.plugin import Implementation
from opdock_numba_fast.tuned.elementwise import VECTOR_DTYPES
from opdock_numba_fast.tuned.strides import block_count, ceil_div, nothing
from opdock_numba_fast.tuned.sums import wide_sum

COLUMN_RUN = 256


class Key(enum.IntEnum):
    ROWS = 0
    COLUMNS = 1


def _store_weight(operands: tuple[od.In, od.Out, int, float], i: int, count: int) -> lang.Vector:
    x, y, at, peak = operands
    weight = lang.exp(x.load(at + i, count, peak) - peak)
    y.store(at + i, weight, count)
    return weight


_store_weights = wide_sum(_store_weight)


@od.kernel
def softmax_rows(block: od.Block, x: od.In, y: od.Out, length: int) -> None:
    whole = length - length % block.width
    for row in block.range(y.size // length):
        at = row * length
        peaks = x.load(at + whole, length - whole, -math.inf)
        for i in range(at, at + whole, block.width):
            peaks = lang.maximum(x.load(i), peaks)
        scale = 1.0 / block.splat(_store_weights(block, (x, y, at, lang.max_lanes(peaks)), length))
        for i in range(at, at + whole, block.width):
            y.store(i, y.load(i) * scale)
        if whole < length:
            y.store(at + whole, y.load(at + whole, length - whole) * scale, length - whole)


@od.kernel
def softmax_columns(block: od.Block, x: od.In, y: od.Out, length: int, columns: int) -> None:
    strips = ceil_div(columns, block.width)
    for unit in block.range(y.size // (length * columns) * strips):
        column = unit % strips * block.width
        first, count = unit // strips * length * columns + column, columns - column
        stop = first + length * columns
        peaks = block.splat(-math.inf)
        for at in range(first, stop, columns):
            peaks = lang.maximum(x.load(at, count), peaks)
        total = block.splat(0.0)
        for start in range(first, stop, COLUMN_RUN * columns):
            run = block.splat(0.0)
            for at in range(start, min(start + COLUMN_RUN * columns, stop), columns):
                weight = lang.exp(x.load(at, count) - peaks)
                y.store(at, weight, count)
                run += weight
            total += run
        for at in range(first, stop, columns):
            y.store(at, y.load(at, count) / total, count)


def _tile_softmax(call: od.OpCall) -> list[od.Tiling]:
    (x,), (y,) = call.inputs, call.outputs
    shape = x.shape or (1,)
    axis = call.attrs["axis"] % len(shape)
    length, columns = shape[axis], math.prod(shape[axis + 1 :])
    blocks = block_count(call.device, x.size, x.size // length)
    if columns == 1:
        return [od.Tiling(key=Key.ROWS, block_dim=blocks, args=(x, y, length))]
    return [od.Tiling(key=Key.COLUMNS, block_dim=blocks, args=(x, y, length, columns))]


def _centred(row: tuple[od.In, int, float, float], i: int, count: int) -> lang.Vector:
    # The mean is pivot + shift. Taking off the pivot first is exact even if the mean dwarfs the spread.
    x, at, pivot, shift = row
    return x.load(at + i, count) - pivot - shift


def _squared(row: tuple[od.In, int, float, float], i: int, count: int) -> lang.Vector:
    deviation = _centred(row, i, count)
    return deviation * deviation


_sum_centred, _sum_squared = wide_sum(_centred), wide_sum(_squared)


def _normalised(
    row: tuple[od.In, int, float, float], gain: lang.Vector, scale: od.In, bias: od.In, i: int, count: int
) -> lang.Vector:
    scaled = _centred(row, i, count) * gain * scale.load(i, count)
    return scaled + bias.load(i, count) if bias.size else scaled


@od.kernel
def layer_norm(block: od.Block, x: od.In, scale: od.In, bias: od.In, y: od.Out, epsilon: float) -> None:
    length = scale.size
    whole = length - length % block.width
    for number in block.range(y.size // length):
        at = number * length
        row = x, at, x[at], _sum_centred(block, (x, at, x[at], 0.0), length) / length
        gain = 1.0 / block.splat(math.sqrt(_sum_squared(block, row, length) / length + epsilon))
        for i in range(0, whole, block.width):
            y.store(at + i, _normalised(row, gain, scale, bias, i, block.width))
        if whole < length:
            y.store(at + whole, _normalised(row, gain, scale, bias, whole, length - whole), length - whole)


def _tile_layer_norm(call: od.OpCall) -> list[od.Tiling]:
    (x, scale, bias), (y,) = call.inputs, call.outputs
    args = x, scale, bias or nothing(scale), y, call.attrs["epsilon"]
    return [od.Tiling(block_dim=block_count(call.device, x.size, x.size // scale.size), args=args)]


def implementations() -> Iterator[Implementation]:
    kernels: dict[int, od.Kernel] = {Key.ROWS: softmax_rows, Key.COLUMNS: softmax_columns}
    yield Implementation(op_type="Softmax", dtypes=[np.float32], kernels=kernels, tiling=_tile_softmax)
    yield Implementation(
        op_type="LayerNorm", dtypes=VECTOR_DTYPES, kernels={0: layer_norm}, tiling=_tile_layer_norm
    )
