"""Arithmetic, comparisons and casts. Inputs broadcast, and integers wrap around."""

from typing import Any

import numpy as np

from opdock.operators.definition import Array
from opdock.operators.operator import operator
from opdock.ops.rules import (
    ANY,
    BITS,
    BOOL,
    FLOATS,
    INTEGERS,
    NUMBERS,
    broadcast,
    common_dtype,
    elementwise,
    widened,
)
from opdock.plugin import TensorSpec, dtype_of, kind_of


@operator("Add", shape=elementwise(NUMBERS), in_place=True)
def add(a: Array, b: Array) -> Any:
    """`a + b`."""
    return a + b


@operator("Sub", shape=elementwise(NUMBERS), in_place=True)
def sub(a: Array, b: Array) -> Any:
    """`a - b`."""
    return a - b


@operator("Mul", shape=elementwise(NUMBERS), in_place=True)
def mul(a: Array, b: Array) -> Any:
    """`a * b`."""
    return a * b


@operator("Div", shape=elementwise(NUMBERS), in_place=True)
def div(a: Array, b: Array) -> Any:
    """`a / b`. Integers round towards zero, `x / 0` is 0, and the minimum over -1 is the minimum."""
    if kind_of(a.dtype) == "f":
        return a / b
    return (a - np.fmod(a, b)) // b


@operator("Mod", shape=elementwise(NUMBERS), in_place=True)
def mod(a: Array, b: Array) -> Any:
    """The remainder with the sign of `b`. For integers, that of `x / 0` is 0."""
    return np.mod(widened(a), widened(b))


@operator("Fmod", shape=elementwise(NUMBERS), in_place=True)
def fmod(a: Array, b: Array) -> Any:
    """The remainder with the sign of `a`. For integers, that of `x / 0` is 0."""
    return np.fmod(widened(a), widened(b))


@operator("Pow", shape=elementwise(NUMBERS), in_place=True)
def pow(a: Array, b: Array) -> Any:
    """`a` to the power `b`. For integers, a negative power is 0 unless `a` is 1 or -1."""
    # Given one exponent for all, NumPy takes shortcuts that differ from C's pow at -0.0 and -inf.
    base, exponent = (np.array(widened(each), order="C") for each in np.broadcast_arrays(a, b))
    if kind_of(a.dtype) == "f":
        return np.power(base.ravel(), exponent.ravel()).reshape(base.shape)
    return np.where(exponent < 0, base ** (exponent % 2) * (abs(base) == 1), base ** np.maximum(exponent, 0))


@operator("Max", shape=elementwise(NUMBERS), in_place=True)
def maximum(a: Array, b: Array) -> Any:
    """The larger, or NaN if either is."""
    return np.maximum(widened(a), widened(b))


@operator("Min", shape=elementwise(NUMBERS), in_place=True)
def minimum(a: Array, b: Array) -> Any:
    """The smaller, or NaN if either is."""
    return np.minimum(widened(a), widened(b))


@operator("BitwiseAnd", shape=elementwise(BITS), in_place=True)
def bitwise_and(a: Array, b: Array) -> Any:
    """`a & b`."""
    return a & b


@operator("BitwiseOr", shape=elementwise(BITS), in_place=True)
def bitwise_or(a: Array, b: Array) -> Any:
    """`a | b`."""
    return a | b


@operator("BitwiseXor", shape=elementwise(BITS), in_place=True)
def bitwise_xor(a: Array, b: Array) -> Any:
    """`a ^ b`."""
    return a ^ b


@operator("BitwiseNot", shape=elementwise(BITS), in_place=True)
def bitwise_not(x: Array) -> Any:
    """`~x`, which for bool is `not x`."""
    return ~x


@operator("ShiftLeft", shape=elementwise(INTEGERS), in_place=True)
def shift_left(a: Array, b: Array) -> Any:
    """`a << b`. A count that is negative or too large shifts every bit out."""
    return a << b


@operator("ShiftRight", shape=elementwise(INTEGERS), in_place=True)
def shift_right(a: Array, b: Array) -> Any:
    """`a >> b`, which keeps the sign. A count that is negative or too large shifts every bit out."""
    return a >> b


@operator("Equal", shape=elementwise(ANY, BOOL))
def equal(a: Array, b: Array) -> Any:
    """`a == b`."""
    return a == b


@operator("Less", shape=elementwise(NUMBERS, BOOL))
def less(a: Array, b: Array) -> Any:
    """`a < b`."""
    return a < b


@operator("LessOrEqual", shape=elementwise(NUMBERS, BOOL))
def less_equal(a: Array, b: Array) -> Any:
    """`a <= b`."""
    return a <= b


@operator("Greater", shape=elementwise(NUMBERS, BOOL))
def greater(a: Array, b: Array) -> Any:
    """`a > b`."""
    return a > b


@operator("GreaterOrEqual", shape=elementwise(NUMBERS, BOOL))
def greater_equal(a: Array, b: Array) -> Any:
    """`a >= b`."""
    return a >= b


@operator("IsNaN", shape=elementwise(FLOATS, BOOL))
def isnan(x: Array) -> Any:
    """Whether it is NaN."""
    return np.isnan(x)


@operator("IsInf", shape=elementwise(FLOATS, BOOL))
def isinf(x: Array) -> Any:
    """Whether it is infinite."""
    return np.isinf(x)


def _chosen(condition: TensorSpec, a: TensorSpec, b: TensorSpec) -> TensorSpec:
    if condition.dtype != BOOL:
        raise ValueError("the condition must be bool; cast it first")
    return TensorSpec(broadcast(condition.shape, a.shape, b.shape), common_dtype(ANY, a, b))


@operator("Where", shape=_chosen, in_place=True)
def where(condition: Array, a: Array, b: Array) -> Any:
    """`a` where the condition holds, and `b` elsewhere."""
    return np.where(condition, a, b)


def _retyped(x: TensorSpec, *, dtype: Any) -> TensorSpec:
    return TensorSpec(x.shape, dtype)


@operator("Cast", shape=_retyped, in_place=True)
def cast(x: Array, *, dtype: Any) -> Any:
    """Convert to `dtype`. A float is the nearest to the exact value, with ties to even.

    A float becomes an integer towards zero, saturating at 64 bits, with NaN as 0.
    """
    target = dtype_of(dtype)
    if kind_of(target) == "f":
        # It converts directly, since a step through another float would round twice, or take much memory.
        return (widened(x) if x.dtype == BOOL else x).astype(target)
    if kind_of(x.dtype) != "f" or target == BOOL:
        return widened(x).astype(target)
    wide, top = np.nan_to_num(widened(x)), np.iinfo(np.uint64 if target == np.uint64 else np.int64)
    # The upper half of uint64 has the bits of the negative half of int64.
    signed = np.where(wide >= 2.0**63, wide - 2.0**64, np.maximum(wide, -(2.0**63))).astype(np.int64)
    return np.where(wide >= top.max + 1.0, np.array(top.max).astype(target), signed.astype(target))
