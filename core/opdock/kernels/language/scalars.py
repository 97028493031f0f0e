"""Define the scalar functions of the kernel language.

Python's own raise, or give huge integers, where a device gives NaN, infinity or a 64-bit value. Inside a
kernel these stand in for them, so that every backend computes the same thing.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1
NEGATIVE_EXPONENT = "an integer is raised to a negative power; convert it with float() first"


def to_int(x: float, /) -> int:
    """Stand in for `int`: round towards zero, saturate at the ends of int64, and turn NaN into 0."""
    if isinstance(x, str):
        raise TypeError("int takes a number in a kernel, and no text")
    return 0 if x != x else int(max(INT64_MIN, min(INT64_MAX, x)))


def to_float(x: float, /) -> float:
    return float(x)


def _named_after(original: Callable[..., Any], stand_in: Callable[..., Any]) -> Callable[..., Any]:
    stand_in.__name__ = stand_in.__qualname__ = original.__name__
    return stand_in


def _saturating(rounding: Callable[[float], int]) -> Callable[[float], int]:
    def rounded(x: float, /) -> int:
        return to_int(rounding(x) if math.isfinite(x) else x)

    return _named_after(rounding, rounded)


def _never_raising(function: Callable[..., float], ieee: np.ufunc) -> Callable[..., float]:
    def with_ieee_results(*arguments: float) -> float:
        if len(arguments) != ieee.nin:
            raise TypeError(f"math.{function.__name__} takes {ieee.nin} argument(s) in a kernel")
        try:
            return function(*arguments)
        except (OverflowError, ValueError):
            return float(ieee(*map(float, arguments)))

    return _named_after(function, with_ieee_results)


def _wrap_to_int64(value: int) -> int:
    return ((value - INT64_MIN) & (2**64 - 1)) + INT64_MIN


def wrapping_add(a: int, b: int, /) -> int:
    """Add two integers modulo 2**64. In a kernel, the overflow of a plain `+` is undefined.

    Args:
        a: The left operand.
        b: The right operand.

    Returns:
        `a + b`, wrapped into int64.
    """
    return _wrap_to_int64(a + b)


def wrapping_sub(a: int, b: int, /) -> int:
    """Subtract two integers modulo 2**64.

    Args:
        a: The left operand.
        b: The right operand.

    Returns:
        `a - b`, wrapped into int64.
    """
    return _wrap_to_int64(a - b)


def wrapping_mul(a: int, b: int, /) -> int:
    """Multiply two integers modulo 2**64.

    Args:
        a: The left operand.
        b: The right operand.

    Returns:
        `a * b`, wrapped into int64.
    """
    return _wrap_to_int64(a * b)


STAND_INS: dict[Callable[..., Any], Callable[..., Any]] = {
    int: to_int,
    float: to_float,
    round: _saturating(round),
    math.floor: _saturating(math.floor),
    math.ceil: _saturating(math.ceil),
    math.sqrt: _never_raising(math.sqrt, np.sqrt),
    math.exp: _never_raising(math.exp, np.exp),
    math.log: _never_raising(math.log, np.log),
    math.log2: _never_raising(math.log2, np.log2),
    math.expm1: _never_raising(math.expm1, np.expm1),
    math.log1p: _never_raising(math.log1p, np.log1p),
    math.fmod: _never_raising(math.fmod, np.fmod),
    math.sin: _never_raising(math.sin, np.sin),
    math.cos: _never_raising(math.cos, np.cos),
    math.pow: _never_raising(math.pow, np.power),
}
"""The function that a built `Program` calls in place of each of these functions of Python's."""
