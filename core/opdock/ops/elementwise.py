"""Operators that work element by element. Binary ones broadcast, and integers wrap around."""

import math
from typing import Any

import numpy as np

from opdock.operators.definition import Array, ShapeRule
from opdock.operators.operator import operator
from opdock.ops.rules import FLOATS, NUMBERS, broadcast, common_dtype
from opdock.plugin import TensorSpec


def _elementwise(kinds: str) -> ShapeRule:
    def rule(*inputs: TensorSpec) -> TensorSpec:
        return TensorSpec(broadcast(*(spec.shape for spec in inputs)), common_dtype(kinds, *inputs))

    return rule


@operator("Add", shape=_elementwise(NUMBERS), in_place=True)
def add(a: Array, b: Array) -> Any:
    """`a + b`."""
    return a + b


@operator("Sub", shape=_elementwise(NUMBERS), in_place=True)
def sub(a: Array, b: Array) -> Any:
    """`a - b`."""
    return a - b


@operator("Mul", shape=_elementwise(NUMBERS), in_place=True)
def mul(a: Array, b: Array) -> Any:
    """`a * b`."""
    return a * b


@operator("Div", shape=_elementwise(NUMBERS), in_place=True)
def div(a: Array, b: Array) -> Any:
    """`a / b`. Integers round towards zero, `x / 0` is 0, and the minimum over -1 is the minimum."""
    if a.dtype.kind == "f":
        return a / b
    return (a - np.fmod(a, b)) // b


@operator("Pow", shape=_elementwise(FLOATS), in_place=True)
def pow(a: Array, b: Array) -> Any:
    """`a` to the power `b`."""
    # Given one exponent for all, NumPy takes shortcuts that differ from C's pow at -0.0 and -inf.
    base, exponent = (np.array(each, np.float64, order="C") for each in np.broadcast_arrays(a, b))
    return np.power(base.ravel(), exponent.ravel()).reshape(base.shape)


@operator("Sqrt", shape=_elementwise(FLOATS), in_place=True)
def sqrt(x: Array) -> Any:
    """The square root."""
    return np.sqrt(x)


@operator("Exp", shape=_elementwise(FLOATS), in_place=True)
def exp(x: Array) -> Any:
    """e to the power `x`."""
    return np.exp(x, dtype=np.float64)


def _each(function: Any, x: Array) -> Array:
    return np.fromiter(map(function, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)


def wide_gelu(x: Array) -> Any:
    wide = x.astype(np.float64)
    return 0.5 * wide * _each(math.erfc, -wide / math.sqrt(2))


@operator("Erf", shape=_elementwise(FLOATS), in_place=True)
def erf(x: Array) -> Any:
    """The error function."""
    return _each(math.erf, x)


@operator("Gelu", shape=_elementwise(FLOATS), in_place=True)
def gelu(x: Array) -> Any:
    """`x * (1 + erf(x / sqrt(2))) / 2`."""
    return wide_gelu(x)


@operator("Relu", shape=_elementwise(NUMBERS), in_place=True)
def relu(x: Array) -> Any:
    """`max(x, 0)`. NaN stays NaN."""
    return np.maximum(x, 0)


def _retyped(x: TensorSpec, *, dtype: Any) -> TensorSpec:
    return TensorSpec(x.shape, dtype)


@operator("Cast", shape=_retyped, in_place=True)
def cast(x: Array, *, dtype: Any) -> Any:
    """Convert to `dtype`. A float becomes an integer towards zero, saturating at int64, with NaN as 0."""
    target = np.dtype(dtype)
    if target.kind == "f":
        wide = x.astype(np.float64)
        return wide.astype(np.float32) if target == np.float16 else wide
    if x.dtype.kind == "f" and target.kind != "b":
        wide = np.nan_to_num(x.astype(np.float64))
        x = np.where(
            wide >= 2.0**63, np.iinfo(np.int64).max, np.clip(wide, -(2.0**63), 2.0**63).astype(np.int64)
        )
    return x.astype(target)
