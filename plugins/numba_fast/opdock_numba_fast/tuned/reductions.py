"""Reduce floats by vectors, along rows or down columns. The library says how terms are split into parts."""

import enum
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import opdock as od
from opdock import lang
from opdock.library import reductions
from opdock.library.dtypes import VECTOR_DTYPES, Function
from opdock.library.launches import light_block_count, named
from opdock.library.reductions import in_parts, over_terms, reduction_kernel, reduction_of, scalar_kernel
from opdock.library.strides import ceil_div, offset_of
from opdock.library.sums import MAX, MIN, RUN, SUM, Fold, over_row
from opdock.plugin import Implementation
from opdock_numba_fast.tuned.folds import element, has_overflowed, note_overflow, over_any_row, sum_in_float64
from opdock_numba_fast.tuned.modes import FAST
from opdock_numba_fast.tuned.moves import WIDTH_BITS

SHORT_ROW = 512
AHEAD = 1024
"""Short rows are fetched this many elements ahead."""
SMALL_MATRIX = 2**14
"""Up to this many elements stay in the cache while their columns are summed one after another."""
STRIP = 4096
"""The most columns that are summed side by side."""
LEAST_STRIP = 256
"""Memory is slow to give runs that are shorter than this."""
SPAN = 512
"""Up to this many elements of short rows that lie one after another are taken as one long row."""


class Key(enum.IntEnum):
    ROWS = 0
    COLUMNS = 1
    SCALARS = reductions.Key.SCALARS
    ATOMIC = reductions.Key.ATOMIC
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


# `kept` walks the outputs and `summed` the terms, both without the axis that the kernel runs along.


def _write(y: od.Out, unit: int, value: Any) -> None:
    y[unit] = value


def _accumulate(y: od.Out, unit: int, value: Any) -> None:
    y.atomic_add(unit % y.size, value)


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

    return reduction_kernel(f"{fold.name}_rows", rows, is_atomic)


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
                    x.prefetch(at + AHEAD)
                    while left < last:
                        x.prefetch(at + left + AHEAD)
                        run, left = on_vectors(x.load(at + left), run), left + width
                    x.prefetch(at + last + AHEAD)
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
    is_sum, sum_terms = fold is SUM, over_terms(0.0, SUM.on_scalars)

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
        strip: int,
        together: int,
    ) -> None:
        runs, totals = block.local(STRIP, np.float32), block.local(STRIP, np.float64)
        rows, strips = y.size // parts // row_length, ceil_div(row_length, strip)
        for unit in block.range(parts * rows * strips):
            part, row, column = unit // strips // rows, unit // strips % rows, unit % strips * strip
            first, length = offset_of(row, kept) + column, min(strip, row_length - column)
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


def _tile(call: od.OpCall, is_mean: bool = False, has_atomic_rows: bool = False) -> list[od.Tiling]:
    (x,), (y,), reduction = call.inputs, call.outputs, reduction_of(call, is_mean)
    (kept, summed, terms, _), blocks = reduction, light_block_count(call.device, x.size)
    if x.size < 2:
        return in_parts(call, reduction, Key.SCALARS, blocks, y.size)
    if summed[1] == 1:
        if summed[0] == terms and terms <= SHORT_ROW and y.size >= call.device.vector_width:
            return [od.Tiling(key=Key.SHORT_ROWS, block_dim=blocks, args=(x, y, terms, reduction.scale))]
        by_rows = reduction._replace(summed=summed[2:] or (1, 0))
        return in_parts(call, by_rows, Key.ROWS, blocks, y.size, summed[0], has_atomic_twin=has_atomic_rows)
    row_length, width = kept[0], call.device.vector_width
    rows, is_matrix = y.size // row_length, summed == (terms, row_length)
    if is_matrix and terms <= 2 * RUN and math.prod(summed) <= SMALL_MATRIX:
        args = x, y, *summed, reduction.scale
        return [od.Tiling(key=Key.SHORT_COLUMNS, block_dim=min(blocks, rows), args=args)]
    # Long rows are cut into strips for the cores, which needs no second launch. Short ones part their terms.
    strips, cores = ceil_div(row_length, STRIP), min(blocks, call.device.cores)
    if rows * strips < blocks and row_length * rows >= LEAST_STRIP * cores:
        strips, blocks = strips + -strips % (cores // math.gcd(rows, cores)), cores
    strip = min(ceil_div(row_length, strips * width) * width, STRIP)
    units = rows * ceil_div(row_length, strip)
    together = max(min(min(SPAN, STRIP) // row_length, terms // RUN), 1) if is_matrix and strips == 1 else 1
    by_rows = reduction._replace(kept=kept[2:] or (1, 0))
    return in_parts(call, by_rows, Key.COLUMNS, blocks, units, row_length, strip, together)


def _kernels(fold: Fold) -> dict[int, od.Kernel]:
    return {
        Key.ROWS: _row_kernel(fold),
        Key.SHORT_ROWS: _short_row_kernel(fold),
        Key.SHORT_COLUMNS: _short_column_kernel(fold),
        Key.COLUMNS: _column_kernel(fold),
        Key.SCALARS: scalar_kernel(fold.name, fold.identity, fold.on_scalars),
    }


def implementations() -> Iterator[Implementation]:
    sums = _kernels(SUM)
    atomic_sums = sums | {Key.ATOMIC: _row_kernel(SUM, is_atomic=True)}
    for op_type, is_mean in {"ReduceSum": False, "ReduceMean": True}.items():
        tile = partial(_tile, is_mean=is_mean)
        yield Implementation(op_type=op_type, dtypes=VECTOR_DTYPES, kernels=sums, tiling=tile)
        yield Implementation(
            op_type=op_type,
            dtypes=["float32"],
            kernels=atomic_sums,
            tiling=partial(tile, has_atomic_rows=True),
            impl_mode=FAST,
        )
    for op_type, fold in {"ReduceMax": MAX, "ReduceMin": MIN}.items():
        yield Implementation(op_type=op_type, dtypes=VECTOR_DTYPES, kernels=_kernels(fold), tiling=_tile)
