"""The groups of dtypes that share kernels, and the order of each."""

import math
from collections.abc import Callable
from typing import Any

from opdock import lang

Function = Callable[..., Any]
Dtypes = tuple[str, ...]

VECTOR_DTYPES = "float32", "float16", "bfloat16"
FLOAT64 = ("float64",)
FLOATS = (*VECTOR_DTYPES, *FLOAT64)
# Kernels load uint64 as signed, so it shares them only where the sign makes no difference.
ORDERED_INTEGERS = "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32"
UINT64 = ("uint64",)
INTEGERS = (*ORDERED_INTEGERS, *UINT64)
BOOL = ("bool",)
INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1
HEADROOM = 2.0**64
"""No sum of finite float64 terms overflows once they are divided by this."""


def is_less(a: Any, b: Any) -> Any:
    return a < b


def is_less_unsigned(a: int, b: int) -> bool:
    return lang.wrapping_add(a, INT64_MIN) < lang.wrapping_add(b, INT64_MIN)


ORDERS: dict[Dtypes, Function] = {(*FLOATS, *ORDERED_INTEGERS, *BOOL): is_less, UINT64: is_less_unsigned}


def larger(is_less: Function) -> Function:
    """Of two scalars, or NaN if either is."""
    return lambda a, b: a if is_less(b, a) | (a != a) else b


def smaller(is_less: Function) -> Function:
    return lambda a, b: a if is_less(a, b) | (a != a) else b


def add_carefully(running: tuple[float, float], term: float) -> tuple[float, float]:
    """Kahan's sum, for float64, which has no wider type. It is a total and what rounding has added to it."""
    total, excess = running
    addend = term - excess
    result = total + addend
    return result, result - total - addend if math.isfinite(result) else 0.0
