"""Softmax and layer normalisation."""

import enum
import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import opdock as od
from opdock import lang
from opdock.plugin import Implementation
from opdock_numba_fast.tuned.elementwise import VECTOR_DTYPES, named
from opdock_numba_fast.tuned.modes import FAST, rough_exp, static
from opdock_numba_fast.tuned.strides import block_count, ceil_div, nothing
from opdock_numba_fast.tuned.sums import wide_sum

COLUMN_RUN = 32
BODY_VECTORS = 4
"""The width of a whole strip of columns. Wide ones use up the cache lines and pages that they touch."""


Exp = Callable[[lang.Vector], lang.Vector]


class Key(enum.IntEnum):
    ROWS = 0
    COLUMNS_BODY = 1
    COLUMNS_TAIL = 2


def _rows_kernel(exp: Exp) -> Callable[..., None]:
    def store_weight(operands: tuple[od.In, od.Out, int, float], i: int, count: int) -> lang.Vector:
        x, y, at, peak = operands
        weight = exp(x.load(at + i, count, peak) - peak)
        y.store(at + i, weight, count)
        return weight

    store_weights = wide_sum(store_weight)

    def softmax_rows(block: od.Block, x: od.In, y: od.Out, length: int) -> None:
        whole = length - length % block.width
        for row in block.range(y.size // length):
            at = row * length
            peaks = x.load(at + whole, length - whole, -math.inf)
            for i in range(at, at + whole, block.width):
                peaks = lang.maximum(x.load(i), peaks)
            scale = 1.0 / block.splat(store_weights(block, (x, y, at, lang.max_lanes(peaks)), length))
            for i in range(at, at + whole, block.width):
                y.store(i, y.load(i) * scale)
            if whole < length:
                y.store(at + whole, y.load(at + whole, length - whole) * scale, length - whole)

    return softmax_rows


def _columns_kernel(exp: Exp, is_tail: bool) -> Callable[..., None]:
    """The body takes whole strips, with no masks. The tail takes what is left, a vector at a time."""
    vectors = 1 if is_tail else BODY_VECTORS

    def softmax_columns(block: od.Block, x: od.In, y: od.Out, length: int, columns: int) -> None:
        width = block.width
        whole = columns - columns % (BODY_VECTORS * width)
        left, right = (whole, columns) if is_tail else (0, whole)
        strips = ceil_div(right - left, vectors * width)
        for unit in block.range(y.size // (length * columns) * strips):
            column = left + unit % strips * vectors * width
            first, count = unit // strips * length * columns + column, columns - column if is_tail else width
            stop = first + length * columns
            peaks, totals = block.registers(1, vectors), block.registers(1, vectors)
            excess = block.registers(1, vectors)  # what rounding has added to the totals
            for j in range(vectors):
                peaks[0, j] = block.splat(-math.inf)
            for at in range(first, stop, columns):
                for j in range(vectors):
                    peaks[0, j] = lang.maximum(x.load(at + j * width, count), peaks[0, j])
            for start in range(first, stop, COLUMN_RUN * columns):
                runs = block.registers(1, vectors)
                for at in range(start, min(start + COLUMN_RUN * columns, stop), columns):
                    for j in range(vectors):
                        weight = exp(x.load(at + j * width, count) - peaks[0, j])
                        y.store(at + j * width, weight, count)
                        runs[0, j] = runs[0, j] + weight
                for j in range(vectors):
                    addend = runs[0, j] - excess[0, j]
                    total = totals[0, j] + addend
                    excess[0, j] = total - totals[0, j] - addend
                    totals[0, j] = total
            for at in range(first, stop, columns):
                for j in range(vectors):
                    y.store(at + j * width, y.load(at + j * width, count) / totals[0, j], count)

    return softmax_columns


def _softmax_kernels(exp: Exp, name: str) -> dict[int, od.Kernel]:
    return {
        Key.ROWS: named(f"{name}_rows", _rows_kernel(exp)),
        Key.COLUMNS_BODY: named(f"{name}_columns_body", _columns_kernel(exp, is_tail=False)),
        Key.COLUMNS_TAIL: named(f"{name}_columns_tail", _columns_kernel(exp, is_tail=True)),
    }


def _tile_softmax(call: od.OpCall) -> list[od.Tiling]:
    (x,), (y,) = call.inputs, call.outputs
    shape = x.shape or (1,)
    axis = call.attrs["axis"] % len(shape)
    length, columns = shape[axis], math.prod(shape[axis + 1 :])
    if columns == 1:
        blocks = block_count(call.device, x.size, x.size // length)
        return [od.Tiling(key=Key.ROWS, block_dim=blocks, args=(x, y, length))]
    planes, width, args = x.size // (length * columns), call.device.vector_width, (x, y, length, columns)
    strips, spare = divmod(columns, BODY_VECTORS * width)
    body = block_count(call.device, planes * length * (columns - spare), planes * strips)
    tail = block_count(call.device, planes * length * spare, planes * ceil_div(spare, width))
    if not strips:
        return [od.Tiling(key=Key.COLUMNS_TAIL, block_dim=tail, args=args)]
    tail_key = Key.COLUMNS_TAIL if spare else None
    return [
        od.Tiling(key=Key.COLUMNS_BODY, block_dim=body, tail_key=tail_key, tail_block_dim=tail, args=args)
    ]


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
    softmax = partial(Implementation, op_type="Softmax", dtypes=[np.float32], tiling=_tile_softmax)
    rough = softmax(kernels=_softmax_kernels(rough_exp, "rough_softmax"), impl_mode=FAST)
    yield from (softmax(kernels=_softmax_kernels(lang.exp, "softmax")), rough, static(rough))
    norm = Implementation(
        op_type="LayerNorm", dtypes=VECTOR_DTYPES, kernels={0: layer_norm}, tiling=_tile_layer_norm
    )
    yield from (norm, static(norm))
