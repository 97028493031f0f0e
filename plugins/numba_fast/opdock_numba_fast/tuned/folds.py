"""Combine the terms of long rows at the speed of memory, and notice sums that overflow float32."""

import math
from collections.abc import Callable
from typing import Any

import opdock as od
from opdock import lang
from opdock.library.sums import RUN, SUM, Fold, over_row

FAR = 16384
"""Memory gives four places this far apart at once sooner than one after another; nearer ones, later."""


def note_overflow(notes: lang.Vector, sums: lang.Vector) -> lang.Vector:
    """Return `notes`, which start as zeros, with NaN in each lane whose sum is not finite.

    A float32 sum can overflow though its mean, or the whole sum, is finite. This one instruction lets a
    kernel find that out after its loop, and then add up those outputs again in float64.
    """
    return lang.fma(sums, 0.0, notes)


def has_overflowed(notes: lang.Vector) -> bool:
    """Return whether `note_overflow` has seen a sum that is not finite."""
    return lang.sum_lanes(notes) != 0.0


def sum_in_float64(x: od.In, at: int, step: int, count: int) -> float:
    """Return the sum of `count` elements that lie `step` apart. No float32 terms overflow it."""
    total = 0.0
    for i in range(count):
        total += x[at + i * step]
    return total


def element(operands: tuple[od.In, int], i: int, count: int) -> lang.Vector:
    x, at = operands
    return x.load(at + i, count)


def _product(operands: tuple[od.In, int, od.In, int], i: int, count: int) -> lang.Vector:
    a, a_at, b, b_at = operands
    return a.load(a_at + i, count) * b.load(b_at + i, count)


dot = over_row(_product)


def over_any_row(fold: Fold) -> Callable[..., Any]:
    (_, identity, on_vectors, on_lanes, on_scalars), in_ones = fold, over_row(element, fold)
    is_sum = fold is SUM

    def in_fours(block: od.Block, x: od.In, at: int, length: int) -> Any:
        """It takes a vector from each quarter of a long row, or else four neighbours."""
        steps, runs = length // (4 * block.width), block.registers(1, 4)
        quarter = steps * block.width
        gap, pace = (quarter, block.width) if quarter >= FAR else (block.width, 4 * block.width)
        total = identity
        for start in range(0, steps, RUN):
            for j in range(4):
                runs[0, j] = block.splat(identity)
            for step in range(start, min(start + RUN, steps)):
                for j in range(4):
                    runs[0, j] = on_vectors(x.load(at + step * pace + j * gap), runs[0, j])
            run = on_vectors(on_vectors(runs[0, 0], runs[0, 1]), on_vectors(runs[0, 2], runs[0, 3]))
            total = on_scalars(total, on_lanes(run))
        return on_scalars(total, in_ones(block, (x, at + 4 * quarter), length - 4 * quarter))

    def of_row(block: od.Block, x: od.In, at: int, length: int) -> Any:
        is_long = length > RUN * block.width
        total = in_fours(block, x, at, length) if is_long else in_ones(block, (x, at), length)
        return sum_in_float64(x, at, 1, length) if is_sum and not math.isfinite(total) else total

    return of_row
