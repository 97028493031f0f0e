"""Sums, means, products and extremes."""

import enum
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import opdock as od
from opdock import lang
from opdock.plugin import Implementation, kind_of
from opdock_numba_fast.tuned.dtypes import (
    BOOL,
    FLOATS,
    HEADROOM,
    INTEGERS,
    ORDERED_INTEGERS,
    UINT64,
    VECTOR_DTYPES,
    Function,
    is_less_unsigned,
    larger,
    smaller,
)
from opdock_numba_fast.tuned.elementwise import named
from opdock_numba_fast.tuned.folds import (
    MAX,
    MIN,
    RUN,
    SUM,
    Fold,
    element,
    has_overflowed,
    note_overflow,
    over_any_row,
    over_row,
    sum_in_float64,
)
from opdock_numba_fast.tuned.modes import FAST
from opdock_numba_fast.tuned.moves import WIDTH_BITS
from opdock_numba_fast.tuned.strides import (
    BLOCKS_PER_CORE,
    block_count,
    ceil_div,
    contiguous,
    offset_of,
    walk,
)

SHORT_ROW = 512
SMALL_MATRIX = 2**14
"""Up to this many elements stay in the cache while their columns are summed one after another."""
STRIP = 4096
"""How many columns are summed side by side."""
SPAN = 512
"""Up to this many elements of short rows that lie one after another are taken as one long row."""

Buffers = tuple[od.In, od.InOut, od.In, od.In]
"""The input, the output, and the walks over the outputs and over the terms."""


class Key(enum.IntEnum):
    ROWS = 0
    COLUMNS = 1
    SCALARS = 2
    ATOMIC = 3
    SHORT_ROWS = 4
    SHORT_COLUMNS = 5


def _of_four(fold: Fold) -> Function:
    combine = fold.on_vectors

    def of_four(places: tuple[od.In, int, int, int, int], i: int, count: int) -> lang.Vector:
        x, a, b, c, d = places
        first, second = (
            combine(x.load(a + i, count), x.load(b + i, count)),
            combine(x.load(c + i, count), x.load(d + i, count)),
        )
        result: lang.Vector = combine(first, second)
        return result

    return of_four


# Each kernel splits the `terms` of a sum into `parts`, and writes part p of output o to y[p * outputs + o].
# An atomic one adds it to y[o] instead, which needs neither a workspace nor a second pass.
# `kept` walks the outputs and `summed` the terms, both without the axis that the kernel runs along.


def _write(y: od.Out, unit: int, value: Any) -> None:
    y[unit] = value


def _accumulate(y: od.Out, unit: int, value: Any) -> None:
    y.atomic_add(unit % y.size, value)


def _kernel(name: str, function: Callable[..., None], is_atomic: bool) -> od.Kernel:
    function.__name__ = f"{name}_atomically" if is_atomic else name
    return od.kernel(atomic_clean={"y": 0} if is_atomic else {}, flat=True)(function)


def _over_terms(identity: Any, combine: Function) -> Function:
    """Return a kernel function that combines some terms of one output, a scalar at a time."""

    def total_of(x: od.In, first: int, summed: od.In, terms: range) -> Any:
        total = identity
        for term in range(terms.start, terms.stop):  # so that the compiler knows the step
            total = combine(total, x[first + offset_of(term, summed)])
        return total

    return total_of


def _row_kernel(fold: Fold, is_atomic: bool = False) -> od.Kernel:
    deliver, of_row = _accumulate if is_atomic else _write, over_any_row(fold)
    identity, combine = fold.identity, fold.on_scalars

    def rows(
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
        if parts == 1 and terms == row_length:  # the divisions below would hold up each row's loads
            for row in block.range(y.size):
                deliver(y, row, of_row(block, x, row * terms, terms) * scale)
            return
        outputs = y.size if is_atomic else y.size // parts
        for unit in block.range(parts * outputs):
            part, first = unit // outputs, offset_of(unit % outputs, kept)
            at, stop = terms * part // parts, terms * (part + 1) // parts
            total = identity
            while at < stop:
                column = at % row_length
                length = min(row_length - column, stop - at)
                start = first + offset_of(at // row_length, summed) + column
                total = combine(total, of_row(block, x, start, length))
                at += length
            deliver(y, unit, total * scale)

    return _kernel(f"{fold.name}_rows", rows, is_atomic)


def _short_row_kernel(fold: Fold) -> od.Kernel:
    """It takes as many rows as there are lanes, which share the work of combining their lanes."""
    (name, identity, on_vectors, _, _), of_row = fold, over_row(element, fold)
    is_sum = fold is SUM

    def short_rows(block: od.Block, x: od.In, y: od.Out, length: int, scale: float) -> None:
        width, runs = block.width, block.registers(block.width, 1)
        folded, last = block.local(width * width, np.float32), (length - 1) // width * width
        share, notes = block.range(y.size, width), block.splat(0.0)
        for top in share:
            if top + width > y.size:
                for row in range(top, y.size):
                    total = of_row(block, (x, row * length), length)
                    y[row], notes = total * scale, note_overflow(notes, block.splat(total))
                break
            if length <= width:
                for i in range(width):
                    runs[i, 0] = x.load((top + i) * length, length, identity)
            elif length <= 2 * width:
                for i in range(width):
                    at = (top + i) * length
                    runs[i, 0] = on_vectors(x.load(at + width, length - width, identity), x.load(at))
            else:  # row by row, since memory is slow to give its lines out of order
                for i in range(width):
                    at = (top + i) * length
                    run, left = x.load(at), width
                    while left < last:
                        run, left = on_vectors(x.load(at + left), run), left + width
                    folded.store(i * width, on_vectors(x.load(at + last, length - last, identity), run))
                for i in range(width):
                    runs[i, 0] = folded.load(i * width)
            # Each round halves the lanes of a row, and puts twice as many rows in a vector.
            for bit in range(1, WIDTH_BITS + 1):
                for i in range(width // 2):
                    if i < width >> bit:
                        low, high = lang.interleave(runs[i, 0], runs[i + (width >> bit), 0])
                        runs[i, 0] = on_vectors(low, high)
            y.store(top, runs[0, 0] * scale)
            notes = note_overflow(notes, runs[0, 0])
        if is_sum and has_overflowed(notes):
            for row in range(share.start, share.stop):
                if not math.isfinite(y[row]):
                    y[row] = sum_in_float64(x, row * length, 1, length) * scale

    return named(f"{name}_short_rows", short_rows)


def _short_column_kernel(fold: Fold) -> od.Kernel:
    """For small matrices that lie one after another. Their totals stay in registers."""
    (name, identity, on_vectors, _, _), is_sum = fold, fold is SUM

    def short_columns(block: od.Block, x: od.In, y: od.Out, terms: int, length: int, scale: float) -> None:
        size, share, notes = terms * length, block.range(y.size // length), block.splat(0.0)
        for matrix in share:
            for left in range(0, length, block.width):
                run, other, count = block.splat(identity), block.splat(identity), length - left
                for term in range(terms):
                    at = matrix * size + term * length + left
                    x.prefetch(at + size)
                    run, other = other, on_vectors(x.load(at, count), run)
                totals = on_vectors(run, other)
                y.store(matrix * length + left, totals * scale, count)
                notes = note_overflow(notes, totals)
        if is_sum and has_overflowed(notes):
            for i in range(share.start * length, share.stop * length):
                if not math.isfinite(y[i]):
                    y[i] = sum_in_float64(x, i // length * size + i % length, length, terms) * scale

    return named(f"{name}_short_columns", short_columns)


def _column_kernel(fold: Fold) -> od.Kernel:
    (name, identity, on_vectors, _, on_scalars), of_four = fold, _of_four(fold)
    is_sum, sum_terms = fold is SUM, _over_terms(0.0, SUM.on_scalars)

    def add_run(
        block: od.Block, source: tuple[od.In, int, od.In], terms: range, runs: od.InOut, length: int
    ) -> None:
        (x, first, summed), step, whole = source, terms.step, length - length % block.width
        gap = (terms.stop - terms.start) // (4 * step) * step
        for i in range(0, length, block.width):
            runs.store(i, block.splat(identity))
        for term in range(terms.start, terms.start + gap, step):
            a, b = first + offset_of(term, summed), first + offset_of(term + gap, summed)
            c, d = first + offset_of(term + 2 * gap, summed), first + offset_of(term + 3 * gap, summed)
            four = x, a, b, c, d
            for i in range(0, whole, block.width):
                runs.store(i, on_vectors(of_four(four, i, block.width), runs.load(i)))
            if whole < length:
                runs.store(whole, on_vectors(of_four(four, whole, length - whole), runs.load(whole)))
        for term in range(terms.start + 4 * gap, terms.stop, step):
            at = first + offset_of(term, summed)
            for i in range(0, length, block.width):
                runs.store(i, on_vectors(x.load(at + i, length - i), runs.load(i)))

    def columns(
        block: od.Block,
        x: od.In,
        y: od.Out,
        kept: od.In,
        summed: od.In,
        terms: int,
        parts: int,
        scale: float,
        row_length: int,
        together: int,
    ) -> None:
        runs, totals = block.local(STRIP, np.float32), block.local(STRIP, np.float64)
        rows, strips = y.size // parts // row_length, ceil_div(row_length, STRIP)
        for unit in block.range(parts * rows * strips):
            part, row, column = unit // strips // rows, unit // strips % rows, unit % strips * STRIP
            first, length = offset_of(row, kept) + column, min(STRIP, row_length - column)
            begin, stop, span = terms * part // parts, terms * (part + 1) // parts, length * together
            spare = (stop - begin) % together
            for i in range(span):
                totals[i] = identity
            for start in range(begin, stop - spare, RUN * together):
                end = min(start + RUN * together, stop - spare)
                add_run(block, (x, first, summed), range(start, end, together), runs, span)
                for i in range(span):
                    totals[i] = on_scalars(totals[i], runs[i])
            at = first + offset_of(stop - spare, summed)
            for i in range(spare * length):
                totals[i] = on_scalars(totals[i], x[at + i])
            for at in range(length, span, length):
                for i in range(length):
                    totals[i] = on_scalars(totals[i], totals[at + i])
            y_at, overflows = unit // strips * row_length + column, 0
            for i in range(length):
                y[y_at + i] = totals[i] * scale
                overflows |= int(not abs(totals[i]) < math.inf)
            for i in range(length if is_sum and overflows else 0):
                if not math.isfinite(totals[i]):
                    y[y_at + i] = sum_terms(x, first + i, summed, range(begin, stop)) * scale

    return named(f"{name}_columns", columns)


_shrunk_sum = _over_terms(0.0, lambda total, term: total + term / HEADROOM)


def _scalar_kernel(name: str, identity: Any, combine: Function, is_atomic: bool = False) -> od.Kernel:
    deliver, total_of = _accumulate if is_atomic else _write, _over_terms(identity, combine)
    finish: Function = (
        (lambda total, scale: total * scale) if isinstance(identity, float) else (lambda total, _: total)
    )
    mend_overflows = _sum_overflows_again if combine is SUM.on_scalars else _leave_alone

    def scalars(
        block: od.Block, x: od.In, y: od.Out, kept: od.In, summed: od.In, terms: int, parts: int, scale: float
    ) -> None:
        outputs = y.size if is_atomic else y.size // parts
        for unit in block.range(parts * outputs):
            part, first = unit // outputs, offset_of(unit % outputs, kept)
            share = range(terms * part // parts, terms * (part + 1) // parts)
            deliver(y, unit, finish(total_of(x, first, summed, share), scale))
        mend_overflows(block, (x, y, kept, summed), terms, parts, scale)

    return _kernel(f"{name}_scalars", scalars, is_atomic)


def _sum_overflows_again(block: od.Block, buffers: Buffers, terms: int, parts: int, scale: float) -> None:
    """Add up again, with room to spare, those of a block's float sums that are not finite."""
    x, y, kept, summed = buffers
    outputs = y.size // parts
    for unit in block.range(y.size):
        if not math.isfinite(y[unit]):
            part, first = unit // outputs, offset_of(unit % outputs, kept)
            share = range(terms * part // parts, terms * (part + 1) // parts)
            y[unit] = _shrunk_sum(x, first, summed, share) * scale * HEADROOM


def _leave_alone(block: od.Block, buffers: Buffers, terms: int, parts: int, scale: float) -> None:
    """Do nothing, since only a sum of floats can overflow on the way to a finite result."""


def _tile(
    call: od.OpCall, is_mean: bool = False, has_vectors: bool = True, atomic_for: Key | None = None
) -> list[od.Tiling]:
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
    terms, units, along_row = x.size // y.size, y.size, []
    if not has_vectors or x.dtype.name not in VECTOR_DTYPES or x.size < 2:
        key = Key.SCALARS
    elif summed[1] == 1:
        key, along_row, summed = Key.ROWS, [summed[0]], summed[2:] or (1, 0)
    else:
        units = y.size // kept[0] * ceil_div(kept[0], STRIP)
        together = max(min(min(SPAN, STRIP) // kept[0], terms // RUN), 1) if summed == (terms, kept[0]) else 1
        key, along_row, kept = Key.COLUMNS, [kept[0], together], kept[2:] or (1, 0)
    blocks = block_count(call.device, x.size)
    scale = 1.0 if not is_mean else 1 / terms if terms else math.nan
    if key is Key.ROWS and along_row == [terms] and terms <= SHORT_ROW and y.size >= call.device.vector_width:
        return [od.Tiling(key=Key.SHORT_ROWS, block_dim=blocks, args=(x, y, terms, scale))]
    is_matrix = key is Key.COLUMNS and summed == (terms, along_row[0])
    if is_matrix and terms <= 2 * RUN and math.prod(summed) <= SMALL_MATRIX:
        args = x, y, *summed, scale
        return [od.Tiling(key=Key.SHORT_COLUMNS, block_dim=min(blocks, units), args=args)]
    parts = 1 if units >= call.device.cores * BLOCKS_PER_CORE else ceil_div(blocks, units)
    if parts == 1:
        return [
            od.Tiling(
                key=key, block_dim=min(blocks, units), args=(x, y, kept, summed, terms, 1, scale, *along_row)
            )
        ]
    if key is atomic_for:
        return [
            od.Tiling(
                key=Key.ATOMIC, block_dim=blocks, args=(x, y, kept, summed, terms, parts, scale, *along_row)
            )
        ]
    subtotals = call.workspace((parts, y.size), np.float64 if kind_of(x.dtype) == "f" else np.int64)
    # The parts of a float64 mean must not overflow. A power of two shrinks them, and changes no digit.
    shrink = 2.0 ** -terms.bit_length() if is_mean else 1.0
    return [
        od.Tiling(
            key=key, block_dim=blocks, args=(x, subtotals, kept, summed, terms, parts, shrink, *along_row)
        ),
        od.Tiling(
            key=Key.SCALARS,
            block_dim=block_count(call.device, subtotals.size, y.size),
            args=(subtotals, y, (y.size, 1), (parts, y.size), parts, 1, scale / shrink),
        ),
    ]


def _float_kernels(fold: Fold) -> dict[int, od.Kernel]:
    return {
        Key.ROWS: _row_kernel(fold),
        Key.SHORT_ROWS: _short_row_kernel(fold),
        Key.SHORT_COLUMNS: _short_column_kernel(fold),
        Key.COLUMNS: _column_kernel(fold),
        Key.SCALARS: _scalar_kernel(fold.name, fold.identity, fold.on_scalars),
    }


def _on_scalars(op_type: str, dtypes: tuple[str, ...], identity: Any, combine: Function) -> Implementation:
    kernels: dict[int, od.Kernel] = {
        Key.SCALARS: _scalar_kernel(op_type.removeprefix("Reduce").lower(), identity, combine)
    }
    return Implementation(
        op_type=op_type, dtypes=dtypes, kernels=kernels, tiling=partial(_tile, has_vectors=False)
    )


def _sums() -> Iterator[Implementation]:
    on_integers = partial(_scalar_kernel, "sum", 0, lang.wrapping_add)
    wide = tuple(dtype for dtype in INTEGERS if np.dtype(dtype).itemsize >= 4)
    yield Implementation(
        op_type="ReduceSum",
        dtypes=wide,
        kernels={Key.SCALARS: on_integers(), Key.ATOMIC: on_integers(is_atomic=True)},
        tiling=partial(_tile, atomic_for=Key.SCALARS),
        deterministic=True,  # integers add up alike in any order
    )
    yield _on_scalars(
        "ReduceSum", tuple(dtype for dtype in INTEGERS if dtype not in wide), 0, lang.wrapping_add
    )
    floats = _float_kernels(SUM)
    atomic_floats = floats | {Key.ATOMIC: _row_kernel(SUM, is_atomic=True)}
    for op_type, is_mean in {"ReduceSum": False, "ReduceMean": True}.items():
        tile = partial(_tile, is_mean=is_mean)
        yield Implementation(op_type=op_type, dtypes=FLOATS, kernels=floats, tiling=tile)
        yield Implementation(
            op_type=op_type,
            dtypes=["float32"],
            kernels=atomic_floats,
            tiling=partial(tile, atomic_for=Key.ROWS),
            impl_mode=FAST,
        )


def implementations() -> Iterator[Implementation]:
    yield from _sums()
    yield _on_scalars("ReduceProd", FLOATS, 1.0, lambda a, b: a * b)
    yield _on_scalars("ReduceProd", INTEGERS, 1, lang.wrapping_mul)
    for op_type, fold, choose, end in [("ReduceMax", MAX, larger, 0), ("ReduceMin", MIN, smaller, 1)]:
        yield Implementation(op_type=op_type, dtypes=FLOATS, kernels=_float_kernels(fold), tiling=_tile)
        yield _on_scalars(op_type, BOOL, end, fold.on_scalars)
        yield _on_scalars(op_type, UINT64, -end, choose(is_less_unsigned))
        for dtype in ORDERED_INTEGERS:
            yield _on_scalars(
                op_type, (dtype,), (np.iinfo(dtype).min, np.iinfo(dtype).max)[end], fold.on_scalars
            )
