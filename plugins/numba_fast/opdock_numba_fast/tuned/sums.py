"""Sums and means. Float32 adds only short runs, whose totals go into float64."""

import enum
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import opdock as od
from opdock import lang
from opdock.plugin import Implementation
from opdock_numba_fast.tuned.elementwise import INTEGERS, VECTOR_DTYPES
from opdock_numba_fast.tuned.modes import FAST
from opdock_numba_fast.tuned.strides import (
    BLOCKS_PER_CORE,
    block_count,
    ceil_div,
    contiguous,
    offset_of,
    walk,
)

RUN = 32
"""How many terms a float32 lane adds up."""

STRIP = 1024
"""How many columns are summed side by side."""


class Key(enum.IntEnum):
    ROWS = 0
    COLUMNS = 1
    SCALARS = 2
    ATOMIC = 3


def wide_sum(term: Callable[..., lang.Vector]) -> Callable[..., float]:
    """A kernel function that sums `term(operands, i, count)` over the vectors of a row."""

    def total(block: od.Block, operands: Any, length: int) -> float:
        result = 0.0
        whole = length - length % block.width
        for start in range(0, whole, RUN * block.width):
            run = block.splat(0.0)
            for i in range(start, min(start + RUN * block.width, whole), block.width):
                run += term(operands, i, block.width)
            result += lang.sum_lanes(run)
        if whole < length:
            result += lang.sum_lanes(
                lang.where(block.mask(length - whole), term(operands, whole, length - whole), 0.0)
            )
        return result

    return total


def _element(operands: tuple[od.In, int], i: int, count: int) -> lang.Vector:
    x, at = operands
    return x.load(at + i, count)


_row_sum = wide_sum(_element)

# Each kernel splits the `terms` of a sum into `parts`, and writes part p of output o to y[p * outputs + o].
# An atomic one adds it to y[o] instead, which needs neither a workspace nor a second pass.
# `kept` walks the outputs and `summed` the terms, both without the axis that the kernel runs along.


def _write(y: od.Out, unit: int, value: Any) -> None:
    y[unit] = value


def _accumulate(y: od.Out, unit: int, value: Any) -> None:
    y.atomic_add(unit % y.size, value)


def _kernel(function: Callable[..., None], is_atomic: bool) -> od.Kernel:
    if not is_atomic:
        return od.kernel(function)
    function.__name__ += "_atomically"
    return od.kernel(atomic_clean={"y": 0})(function)


def _row_kernel(is_atomic: bool = False) -> od.Kernel:
    deliver = _accumulate if is_atomic else _write

    def sum_rows(
        block: od.Block,
        x: od.In,
        y: od.Out,
        kept: od.In,
        summed: od.In,
        terms: int,
        parts: int,
        scale: float,
        row_length: int,
    ) -> None:
        outputs = y.size if is_atomic else y.size // parts
        for unit in block.range(parts * outputs):
            part, first = unit // outputs, offset_of(unit % outputs, kept)
            at, stop = terms * part // parts, terms * (part + 1) // parts
            total = 0.0
            while at < stop:
                column = at % row_length
                length = min(row_length - column, stop - at)
                total += _row_sum(block, (x, first + offset_of(at // row_length, summed) + column), length)
                at += length
            deliver(y, unit, total * scale)

    return _kernel(sum_rows, is_atomic)


@od.kernel
def sum_columns(
    block: od.Block,
    x: od.In,
    y: od.Out,
    kept: od.In,
    summed: od.In,
    terms: int,
    parts: int,
    scale: float,
    row_length: int,
) -> None:
    runs, totals = block.local(STRIP, np.float32), block.local(STRIP, np.float64)
    rows, strips = y.size // parts // row_length, ceil_div(row_length, STRIP)
    for unit in block.range(parts * rows * strips):
        part, row, column = unit // strips // rows, unit // strips % rows, unit % strips * STRIP
        first, length = offset_of(row, kept) + column, min(STRIP, row_length - column)
        stop = terms * (part + 1) // parts
        for i in range(length):
            totals[i] = 0.0
        for start in range(terms * part // parts, stop, RUN):
            for i in range(0, length, block.width):
                runs.store(i, block.splat(0.0))
            for term in range(start, min(start + RUN, stop)):
                at = first + offset_of(term, summed)
                for i in range(0, length, block.width):
                    runs.store(i, runs.load(i) + x.load(at + i, length - i))
            for i in range(length):
                totals[i] += runs[i]
        for i in range(length):
            y[unit // strips * row_length + column + i] = totals[i] * scale


def _scalar_kernel(
    zero: Any, add: Callable[[Any, Any], Any], finish: Callable[[Any, float], Any], is_atomic: bool = False
) -> od.Kernel:
    deliver = _accumulate if is_atomic else _write

    def sum_scalars(
        block: od.Block, x: od.In, y: od.Out, kept: od.In, summed: od.In, terms: int, parts: int, scale: float
    ) -> None:
        outputs = y.size if is_atomic else y.size // parts
        for unit in block.range(parts * outputs):
            part, first = unit // outputs, offset_of(unit % outputs, kept)
            total = zero
            for term in range(terms * part // parts, terms * (part + 1) // parts):
                total = add(total, x[first + offset_of(term, summed)])
            deliver(y, unit, finish(total, scale))

    return _kernel(sum_scalars, is_atomic)


def _tile(call: od.OpCall, is_mean: bool = False, atomic_for: Key | None = None) -> list[od.Tiling]:
    """`atomic_for` is the key whose kernel has an atomic twin."""
    (x,), (y,), rank = call.inputs, call.outputs, len(call.inputs[0].shape)
    reduced = range(rank) if call.attrs["axes"] is None else [axis % rank for axis in call.attrs["axes"]]
    strides = contiguous(x.shape)

    def walk_over(axes: list[int]) -> tuple[int, ...]:
        return walk([x.shape[axis] for axis in axes], [strides[axis] for axis in axes])

    kept, summed = (
        walk_over([axis for axis in range(rank) if axis not in reduced]),
        walk_over(sorted(reduced)),
    )
    terms, units, row_length = x.size // y.size, y.size, []
    if x.dtype not in VECTOR_DTYPES or x.size < 2:
        key = Key.SCALARS
    elif summed[1] == 1:
        key, row_length, summed = Key.ROWS, [summed[0]], summed[2:] or (1, 0)
    else:
        units = y.size // kept[0] * ceil_div(kept[0], STRIP)
        key, row_length, kept = Key.COLUMNS, [kept[0]], kept[2:] or (1, 0)
    blocks = block_count(call.device, x.size)
    parts = 1 if units >= call.device.cores * BLOCKS_PER_CORE else ceil_div(blocks, units)
    scale = 1.0 if not is_mean else 1 / terms if terms else math.nan
    if parts == 1:
        return [
            od.Tiling(
                key=key, block_dim=min(blocks, units), args=(x, y, kept, summed, terms, 1, scale, *row_length)
            )
        ]
    if key is atomic_for:
        return [
            od.Tiling(
                key=Key.ATOMIC, block_dim=blocks, args=(x, y, kept, summed, terms, parts, scale, *row_length)
            )
        ]
    subtotals = call.workspace((parts, y.size), np.float64 if x.dtype.kind == "f" else np.int64)
    return [
        od.Tiling(
            key=key, block_dim=blocks, args=(x, subtotals, kept, summed, terms, parts, 1.0, *row_length)
        ),
        od.Tiling(
            key=Key.SCALARS, block_dim=1, args=(subtotals, y, (y.size, 1), (parts, y.size), parts, 1, scale)
        ),
    ]


def implementations() -> Iterator[Implementation]:
    on_integers = partial(_scalar_kernel, 0, lang.wrapping_add, lambda total, scale: total)
    integers: dict[int, od.Kernel] = {Key.SCALARS: on_integers()}
    yield Implementation(
        op_type="ReduceSum",
        dtypes=[dtype for dtype in INTEGERS if dtype.itemsize >= 4],
        kernels=integers | {Key.ATOMIC: on_integers(is_atomic=True)},
        tiling=partial(_tile, atomic_for=Key.SCALARS),
        deterministic=True,  # integers add up alike in any order
    )
    narrow = [dtype for dtype in INTEGERS if dtype.itemsize < 4]
    yield Implementation(op_type="ReduceSum", dtypes=narrow, kernels=integers, tiling=_tile)
    floats: dict[int, od.Kernel] = {
        Key.ROWS: _row_kernel(),
        Key.COLUMNS: sum_columns,
        Key.SCALARS: _scalar_kernel(
            0.0, lambda total, term: total + term, lambda total, scale: total * scale
        ),
    }
    atomic_floats = floats | {Key.ATOMIC: _row_kernel(is_atomic=True)}
    for op_type, is_mean in {"ReduceSum": False, "ReduceMean": True}.items():
        tile = partial(_tile, is_mean=is_mean)
        yield Implementation(
            op_type=op_type, dtypes=[*VECTOR_DTYPES, np.float64], kernels=floats, tiling=tile
        )
        yield Implementation(
            op_type=op_type,
            dtypes=[np.float32],
            kernels=atomic_floats,
            tiling=partial(tile, atomic_for=Key.ROWS),
            impl_mode=FAST,
        )
