"""Name the groups of dtypes that share kernels, and say how each is ordered."""

import math
from collections.abc import Callable
from typing import Any

from opdock.kernels import lang

Function = Callable[..., Any]
"""A function that kernels call."""
Dtypes = tuple[str, ...]

VECTOR_DTYPES = "float32", "float16", "bfloat16"
"""The dtypes that load as vectors of floats."""
FLOAT64 = ("float64",)
FLOATS = (*VECTOR_DTYPES, *FLOAT64)
# Kernels load uint64 as signed, so it shares them only where the sign makes no difference.
ORDERED_INTEGERS = "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32"
UINT64 = ("uint64",)
INTEGERS = (*ORDERED_INTEGERS, *UINT64)
BYTES = "int8", "uint8"
BOOL = ("bool",)
INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1


def is_less(a: Any, b: Any) -> Any:
    return a < b


def is_less_unsigned(a: int, b: int) -> bool:
    return lang.wrapping_add(a, INT64_MIN) < lang.wrapping_add(b, INT64_MIN)


ORDERS: dict[Dtypes, Function] = {(*FLOATS, *ORDERED_INTEGERS, *BOOL): is_less, UINT64: is_less_unsigned}


def larger(is_less: Function) -> Function:
    """Return a kernel function that gives the larger of two scalars, or NaN if either is."""
    return lambda a, b: a if is_less(b, a) | (a != a) else b


def smaller(is_less: Function) -> Function:
    """Return a kernel function that gives the smaller of two scalars, or NaN if either is."""
    return lambda a, b: a if is_less(a, b) | (a != a) else b


def divide_floats(a: float, b: float) -> float:
    """Divide as IEEE 754 does. The language's own `/` fails the launch if `b` is zero."""
    return a / b if b != 0.0 else a * math.copysign(math.inf, b)
