"""Define, in the kernel language itself, the operators that take more than a few instructions."""

import math
from functools import cache
from types import FunctionType
from typing import Any

from opdock.kernels.language.freezing import FrozenFunction, Snapshot


@cache
def frozen(helper: Any) -> FrozenFunction:
    """Return one of this module's other functions, ready to be lowered."""
    assert isinstance(helper, FunctionType)
    return Snapshot(helper).entry


def float_divmod(a: float, b: float) -> tuple[float, float]:
    """Return `a // b` and `a % b` with Python's bits, for a divisor that is not 0."""
    remainder = math.fmod(a, b)
    quotient = (a - remainder) / b
    if remainder == 0.0:
        remainder = math.copysign(0.0, b)
    elif (b < 0.0) != (remainder < 0.0):
        remainder, quotient = remainder + b, quotient - 1.0
    if quotient == 0.0:
        return math.copysign(0.0, a / b), remainder
    if not abs(quotient) < 2.0**52:  # it is whole already, or no number
        return quotient, remainder
    # The division may have left the quotient just beside a whole number.
    whole = float(math.floor(quotient))
    return (whole + 1.0 if quotient - whole > 0.5 else whole), remainder


def integer_power(base: int, exponent: int) -> int:
    """Return `base ** exponent` by repeated squaring, for an exponent that is not negative."""
    power = base if exponent & 1 else 1
    while exponent := exponent >> 1:
        base *= base
        if exponent & 1:
            power *= base
    return power


def have_equal_extents(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """Return whether two shapes are equal."""
    if len(first) != len(second):
        return False
    axis = 0
    for extent in first:
        if extent != second[axis]:
            return False
        axis += 1  # noqa: SIM113 - a kernel has no enumerate
    return True
