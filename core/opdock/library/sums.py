"""Add up many terms with an error that does not grow with their number.

Each addition to a float32 total is rounded to that total's precision, so a million small terms can leave
it a percent off. Kernels therefore add only a short run of terms in float32. They then add the run's sum
to a float64, or carry it into a float32 total, where whatever is rounded away starts the next run. The latter
is Kahan's summation, applied to runs.
"""

import math
from typing import Any, NamedTuple

from opdock.kernels import Block, lang
from opdock.library.dtypes import Function, is_less, larger, smaller

RUN = 32
"""How many terms of a row a float32 lane adds up."""
HEADROOM = 2.0**64
"""No sum of finite float64 terms overflows once they are divided by this."""


class Fold(NamedTuple):
    """A way to combine float terms: as two vectors, across the lanes of one, and as two scalars."""

    name: str
    identity: float
    on_vectors: Function
    on_lanes: Function
    on_scalars: Function


SUM = Fold("sum", 0.0, lambda a, b: a + b, lang.sum_lanes, lambda a, b: a + b)
MAX = Fold("max", -math.inf, lang.maximum, lang.max_lanes, larger(is_less))
MIN = Fold("min", math.inf, lang.minimum, lambda x: -lang.max_lanes(-x), smaller(is_less))


def over_row(term: Function, fold: Fold = SUM) -> Function:
    """Return a kernel function `(block, operands, length)` that combines the terms of a row into a scalar.

    `term(operands, i, count)` gives the vector of the `count` terms from number `i` on.
    """
    _, identity, on_vectors, on_lanes, on_scalars = fold

    def total(block: Block, operands: Any, length: int) -> Any:
        result = identity
        whole = length - length % block.width
        for start in range(0, length, RUN * block.width):
            run, stop = block.splat(identity), min(start + RUN * block.width, length)
            for i in range(start, min(stop, whole), block.width):
                run = on_vectors(term(operands, i, block.width), run)
            if whole < stop:
                last = term(operands, whole, stop - whole)
                run = on_vectors(lang.where(block.mask(stop - whole), last, identity), run)
            result = on_scalars(result, on_lanes(run))
        return result

    return total


def carry(total: lang.Vector, run: lang.Vector) -> tuple[lang.Vector, lang.Vector]:
    """Add a run's sum to a total, and return the new total and the remainder that it could not hold."""
    new_total = total + run
    remainder = run - (new_total - total)
    # An infinite total leaves a remainder of NaN, which would turn the infinity into NaN.
    return new_total, lang.where(abs(remainder) < math.inf, remainder, 0.0)


def add_carefully(running: tuple[float, float], term: float) -> tuple[float, float]:
    """Add a term to a float64 sum by Kahan's method. The sum is a total and its excess from rounding."""
    total, excess = running
    addend = term - excess
    result = total + addend
    return result, result - total - addend if math.isfinite(result) else 0.0
