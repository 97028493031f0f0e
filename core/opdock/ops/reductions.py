"""Reductions and normalisations. The formulas sum in float64, where float32 would stall at 2**24."""

import math
from typing import Annotated, Any

import numpy as np
from annotated_types import Ge

from opdock.operators.definition import Array, ShapeRule
from opdock.operators.operator import operator
from opdock.ops.rules import FLOATS, NUMBERS, checked_axes, checked_axis, common_dtype, require_shape
from opdock.plugin import TensorSpec

Axes = tuple[int, ...] | None


def _reduced(kinds: str) -> ShapeRule:
    def rule(x: TensorSpec, *, axes: Axes, keepdims: bool) -> TensorSpec:
        gone = checked_axes(axes, x.ndim)
        shape = tuple(1 if i in gone else n for i, n in enumerate(x.shape) if keepdims or i not in gone)
        return TensorSpec(shape, common_dtype(kinds, x))

    return rule


def _wide_mean(x: Array, axes: Axes, keepdims: bool = True) -> Any:
    count = math.prod(x.shape[axis] for axis in checked_axes(axes, x.ndim))
    return np.sum(x, axes, np.float64, keepdims=keepdims) / count


@operator("ReduceSum", shape=_reduced(NUMBERS))
def reduce_sum(x: Array, *, axes: Axes = None, keepdims: bool = False) -> Any:
    """The sum over `axes`: None means all of them, and an empty list none."""
    return np.sum(x, axes, np.float64 if x.dtype.kind == "f" else x.dtype, keepdims=keepdims)


@operator("ReduceMean", shape=_reduced(FLOATS))
def reduce_mean(x: Array, *, axes: Axes = None, keepdims: bool = False) -> Any:
    """The mean over `axes`. The mean of nothing is NaN."""
    return _wide_mean(x, axes, keepdims)


def _along_axis(x: TensorSpec, *, axis: int) -> TensorSpec:
    checked_axis(axis, max(x.ndim, 1))
    return TensorSpec(x.shape, common_dtype(FLOATS, x))


@operator("Softmax", shape=_along_axis, in_place=True)
def softmax(x: Array, *, axis: int = -1) -> Any:
    """`exp(x)`, scaled to sum to 1 along `axis`. Elements of -inf get 0."""
    wide = np.atleast_1d(x.astype(np.float64))
    weights = np.exp(wide - wide.max(axis, keepdims=True, initial=-np.inf))
    return (weights / weights.sum(axis, keepdims=True)).reshape(x.shape)


def _normalised(
    x: TensorSpec, scale: TensorSpec, bias: TensorSpec | None, *, axis: int, epsilon: float
) -> TensorSpec:
    row = x.shape[checked_axis(axis, x.ndim) :]
    require_shape("scale", scale, row)
    require_shape("bias", bias, row)
    return TensorSpec(x.shape, common_dtype(FLOATS, x, scale, bias))


@operator("LayerNorm", shape=_normalised)
def layer_norm(
    x: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    axis: int = -1,
    epsilon: Annotated[float, Ge(0)] = 1e-5,
) -> Any:
    """Give the axes from `axis` on mean 0 and variance 1, then scale and shift them."""
    axes = tuple(range(axis % x.ndim, x.ndim))
    centred = x - _wide_mean(x, axes)
    scaled = centred / np.sqrt(_wide_mean(centred * centred, axes) + epsilon) * scale
    return scaled if bias is None else scaled + bias
