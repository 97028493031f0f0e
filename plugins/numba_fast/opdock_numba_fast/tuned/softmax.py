"""Softmax."""

import enum
import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import opdock as od
from opdock import lang
from opdock.library.access import should_stream
from opdock.library.dtypes import VECTOR_DTYPES
from opdock.library.exponentials import softmax_weight
from opdock.library.launches import block_count, named
from opdock.library.strides import around_axis, ceil_div
from opdock.library.sums import over_row
from opdock.plugin import Implementation
from opdock_numba_fast.tuned.modes import FAST, rough_exp, static
from opdock_numba_fast.tuned.moves import transpose_tile

COLUMN_RUN = 32
SHORT_ROW = 40
KEPT_WEIGHTS = 2**17
"""Of a row, in local memory. A longer row's later ones are computed twice."""
LEAST_AHEAD = 1024
"""The row after the next is fetched, or else what lies so many elements ahead."""
NO_ROW = -1
BODY_VECTORS = 4
"""The width of a whole strip of columns. Wide ones use up the cache lines and pages that they touch."""


Exp = Callable[[lang.Vector], lang.Vector]
Buffers = tuple[od.In, od.Out, od.InOut, int, int]
"""The input, the output and a row's weights, then the vector width and whether to stream."""
WeighedRow = tuple[int, float, lang.Vector]
"""Where it starts, its peak, and what scales its weights."""


class Key(enum.IntEnum):
    ROWS = 0
    COLUMNS_BODY = 1
    COLUMNS_TAIL = 2
    SHORT_ROWS = 3


def _rows_kernel(exp: Exp) -> Callable[..., None]:
    """Return the kernel for rows. It weighs one while it stores the last, and finds peaks a row ahead."""

    def store(buffers: Buffers, row: WeighedRow, i: int, count: int) -> None:
        (x, y, weights, width, streams), (at, peak, scale) = buffers, row
        weight = weights.load(i) if i < weights.size else exp(x.load(at + i, count, peak) - peak)
        if count == width and streams:
            y.stream(at + i, weight * scale)
        elif count == width:
            y.store(at + i, weight * scale)
        else:
            y.store(at + i, weight * scale, count)

    def weigh(operands: tuple[Buffers, WeighedRow, int, int, float], i: int, count: int) -> lang.Vector:
        buffers, last, at, length, peak = operands
        x, weights = buffers[0], buffers[2]
        x.prefetch(at + max(2 * length, LEAST_AHEAD) + i)
        weight = exp(x.load(at + i, count, peak) - peak)
        if last[0] != NO_ROW:
            store(buffers, last, i, count)
        if i < weights.size:
            weights.store(i, weight)
        return weight

    weigh_row = over_row(weigh)

    def softmax_rows(block: od.Block, x: od.In, y: od.Out, length: int, streams: int) -> None:
        weights = block.local(ceil_div(min(length, KEPT_WEIGHTS), block.width) * block.width, np.float32)
        buffers, last = (x, y, weights, block.width, streams), (NO_ROW, 0.0, block.splat(0.0))
        rows = block.range(y.size // length)
        next_peak = row_peak(block, x, rows.start * length, length) if len(rows) else 0.0
        for row in rows:
            at, peak = row * length, next_peak
            if row + 1 < rows.stop:
                next_peak = row_peak(block, x, at + length, length)
            last = at, peak, 1.0 / block.splat(weigh_row(block, (buffers, last, at, length, peak), length))
        if last[0] != NO_ROW:
            for i in range(0, length, block.width):
                store(buffers, last, i, min(block.width, length - i))

    return softmax_rows


def row_peak(block: od.Block, x: od.In, at: int, length: int) -> float:
    """The largest element. `over_any_row` takes a short row one vector at a time, which is slower."""
    width = block.width
    whole, in_fours = length - length % width, length - length % (4 * width)
    peaks = x.load(at + whole, length - whole, -math.inf)
    for i in range(at, at + in_fours, 4 * width):
        first_two = higher(x.load(i), x.load(i + width))
        peaks = higher(peaks, higher(first_two, higher(x.load(i + 2 * width), x.load(i + 3 * width))))
    for i in range(at + in_fours, at + whole, width):
        peaks = higher(peaks, x.load(i))
    return lang.max_lanes(peaks)


def higher(a: lang.Vector, b: lang.Vector) -> lang.Vector:
    """A NaN may be passed over, since it spoils the sum of the weights anyway."""
    return lang.where(a > b, a, b)


def _short_rows_kernel(exp: Exp) -> Callable[..., None]:
    """Each lane takes a row."""

    def softmax_short_rows(block: od.Block, x: od.In, y: od.Out, length: int, streams: int) -> None:
        width = block.width
        columns, places = block.local(length * width, np.float32), range(0, length * width, width)
        for top in block.range(y.size // length, width):
            at, rows = top * length, y.size // length - top
            for i in range(0, length, width):
                transpose_tile(
                    block, (x, at + i, length), (columns, i * width, width), rows, length - i, False
                )
            peaks, totals = block.splat(-math.inf), block.splat(0.0)
            for i in places:
                peaks = lang.maximum(columns.load(i, rows), peaks)
            for i in places:
                weight = exp(columns.load(i, rows) - peaks)
                columns.store(i, weight)
                totals += weight
            scales = 1.0 / totals
            for i in places:
                columns.store(i, columns.load(i) * scales)
            for i in range(0, length, width):
                transpose_tile(
                    block, (columns, i * width, width), (y, at + i, length), length - i, rows, False
                )

    return softmax_short_rows


def _columns_kernel(exp: Exp, keeps_weights: bool, is_tail: bool) -> Callable[..., None]:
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
                        if keeps_weights:
                            y.store(at + j * width, weight, count)
                        runs[0, j] = runs[0, j] + weight
                for j in range(vectors):
                    addend = runs[0, j] - excess[0, j]
                    total = totals[0, j] + addend
                    excess[0, j] = total - totals[0, j] - addend
                    totals[0, j] = total
            for j in range(vectors):
                totals[0, j] = 1.0 / totals[0, j]
            for at in range(first, stop, columns):
                for j in range(vectors):
                    i = at + j * width
                    weight = y.load(i, count) if keeps_weights else exp(x.load(i, count) - peaks[0, j])
                    y.store(i, weight * totals[0, j], count)

    return softmax_columns


def _softmax_kernels(exp: Exp, name: str, keeps_weights: bool = True) -> dict[int, od.Kernel]:
    """A narrow output would round the weights of columns, so those are computed twice."""
    return {
        Key.ROWS: named(f"{name}_rows", _rows_kernel(exp)),
        Key.SHORT_ROWS: named(f"{name}_short_rows", _short_rows_kernel(exp)),
        Key.COLUMNS_BODY: named(f"{name}_columns_body", _columns_kernel(exp, keeps_weights, is_tail=False)),
        Key.COLUMNS_TAIL: named(f"{name}_columns_tail", _columns_kernel(exp, keeps_weights, is_tail=True)),
    }


def _tile_softmax(call: od.OpCall) -> list[od.Tiling]:
    (x,), (y,) = call.inputs, call.outputs
    planes, length, columns = around_axis(x.shape, call.attrs["axis"])
    if columns == 1:
        blocks = block_count(call.device, x.size, x.size // length)
        key = Key.SHORT_ROWS if length <= SHORT_ROW and planes >= call.device.vector_width else Key.ROWS
        return [od.Tiling(key=key, block_dim=blocks, args=(x, y, length, should_stream(call.device, y)))]
    width, args = call.device.vector_width, (x, y, length, columns)
    strips, spare = divmod(columns, BODY_VECTORS * width)
    body = block_count(call.device, planes * length * (columns - spare), planes * strips)
    tail = block_count(call.device, planes * length * spare, planes * ceil_div(spare, width))
    if not strips:
        return [od.Tiling(key=Key.COLUMNS_TAIL, block_dim=tail, args=args)]
    tail_key = Key.COLUMNS_TAIL if spare else None
    return [
        od.Tiling(key=Key.COLUMNS_BODY, block_dim=body, tail_key=tail_key, tail_block_dim=tail, args=args)
    ]


def implementations() -> Iterator[Implementation]:
    softmax = partial(Implementation, op_type="Softmax", dtypes=["float32"], tiling=_tile_softmax)
    rough = softmax(kernels=_softmax_kernels(rough_exp, "rough_softmax"), impl_mode=FAST)
    yield from (softmax(kernels=_softmax_kernels(softmax_weight, "softmax")), rough, static(rough))
    yield softmax(
        kernels=_softmax_kernels(softmax_weight, "softmax", keeps_weights=False), dtypes=VECTOR_DTYPES[1:]
    )
