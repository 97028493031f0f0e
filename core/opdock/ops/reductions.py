"""Reductions, and searches along an axis. The formulas sum in float64, where float32 would stall at 2**24."""

import math
from typing import Annotated, Any

import numpy as np
from annotated_types import Ge

from opdock.operators.definition import Array, ShapeRule
from opdock.operators.operator import operator
from opdock.ops.rules import (
    ANY,
    FLOATS,
    INT64,
    NUMBERS,
    along_axis,
    checked_axes,
    common_dtype,
    widened,
    with_extent,
)
from opdock.plugin import TensorSpec

Axes = tuple[int, ...] | None
HEADROOM = 2.0**64
"""No sum of finite terms overflows once they are divided by this."""


def _reduced(kinds: str) -> ShapeRule:
    def rule(x: TensorSpec, *, axes: Axes, keepdims: bool) -> TensorSpec:
        gone = checked_axes(axes, x.ndim)
        shape = tuple(1 if i in gone else n for i, n in enumerate(x.shape) if keepdims or i not in gone)
        return TensorSpec(shape, common_dtype(kinds, x))

    return rule


def wide_sum(wide: Array, axes: Axes, keepdims: bool = True, divisor: int | None = None) -> Any:
    """Return the sum over `axes`, divided by `divisor`. Floats overflow only if that result does."""
    summed = checked_axes(axes, wide.ndim)
    kept = [extent for axis, extent in enumerate(wide.shape) if axis not in summed]
    # NumPy adds pairwise, and so accurately, only along the last axis.
    moved = np.moveaxis(wide, summed, range(len(kept), wide.ndim))
    rows = np.ascontiguousarray(moved).reshape(*kept, math.prod(moved.shape[len(kept) :]))

    def total_of(terms: Array) -> Any:
        total = terms.sum(-1, wide.dtype)
        return total if divisor is None else total / divisor

    total = total_of(rows)
    if not (is_finite := np.isfinite(total)).all():
        total = np.where(is_finite, total, total_of(rows / HEADROOM) * HEADROOM)
    return np.expand_dims(total, tuple(summed)) if keepdims else total


def wide_mean(x: Array, axes: Axes, keepdims: bool = True) -> Any:
    """Return the mean over `axes` in float64."""
    count = math.prod(x.shape[axis] for axis in checked_axes(axes, x.ndim))
    return wide_sum(np.asarray(x, np.float64), axes, keepdims, count)


@operator("ReduceSum", shape=_reduced(NUMBERS))
def reduce_sum(x: Array, *, axes: Axes = None, keepdims: bool = False) -> Any:
    """The sum over `axes`: None means all of them, and an empty list none."""
    return wide_sum(widened(x), axes, keepdims)


@operator("ReduceMean", shape=_reduced(FLOATS))
def reduce_mean(x: Array, *, axes: Axes = None, keepdims: bool = False) -> Any:
    """The mean over `axes`. The mean of nothing is NaN."""
    return wide_mean(x, axes, keepdims)


@operator("ReduceProd", shape=_reduced(NUMBERS))
def reduce_prod(x: Array, *, axes: Axes = None, keepdims: bool = False) -> Any:
    """The product over `axes`."""
    wide = widened(x)
    return np.prod(wide, axes, wide.dtype, keepdims=keepdims)


def _limits(dtype: np.dtype[Any]) -> tuple[Any, Any]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-math.inf, math.inf)


@operator("ReduceMax", shape=_reduced(ANY))
def reduce_max(x: Array, *, axes: Axes = None, keepdims: bool = False) -> Any:
    """The largest element over `axes`, or NaN if any is. That of nothing is the dtype's lowest value."""
    return np.max(widened(x), axes, keepdims=keepdims, initial=_limits(x.dtype)[0])


@operator("ReduceMin", shape=_reduced(ANY))
def reduce_min(x: Array, *, axes: Axes = None, keepdims: bool = False) -> Any:
    """The smallest element over `axes`, or NaN if any is. That of nothing is the dtype's highest value."""
    return np.min(widened(x), axes, keepdims=keepdims, initial=_limits(x.dtype)[1])


def _one_index(x: TensorSpec, *, axis: int, keepdims: bool, last: bool) -> TensorSpec:
    shape = with_extent(x.shape, axis, *[1] * keepdims)
    common_dtype(NUMBERS, x)
    if not x.shape[axis]:
        raise ValueError(f"axis {axis} is empty, so no index can be found; give it an element")
    return TensorSpec(shape, INT64)


def _index(search: Any, x: Array, axis: int, keepdims: bool, last: bool) -> Any:
    found = search(widened(np.flip(x, axis) if last else x), axis, keepdims=keepdims)
    return x.shape[axis] - 1 - found if last else found


@operator("ArgMax", shape=_one_index)
def argmax(x: Array, *, axis: int = -1, keepdims: bool = False, last: bool = False) -> Any:
    """The index of the first, or the `last`, largest element along `axis`. A NaN comes before all."""
    return _index(np.argmax, x, axis, keepdims, last)


@operator("ArgMin", shape=_one_index)
def argmin(x: Array, *, axis: int = -1, keepdims: bool = False, last: bool = False) -> Any:
    """The index of the first, or the `last`, smallest element along `axis`. A NaN comes before all."""
    return _index(np.argmin, x, axis, keepdims, last)


def _top(x: TensorSpec, *, k: int, axis: int, largest: bool) -> list[TensorSpec]:
    shape = with_extent(x.shape, axis, k)
    if k > x.shape[axis]:
        raise ValueError(f"k is {k}; give at most {x.shape[axis]}, the size of axis {axis}")
    return [TensorSpec(shape, common_dtype(NUMBERS, x)), TensorSpec(shape, INT64)]


@operator("TopK", shape=_top)
def top_k(x: Array, *, k: Annotated[int, Ge(0)], axis: int = -1, largest: bool = True) -> Any:
    """The `k` largest or smallest elements in order, and their indices. NaN is above infinity.

    Of equal elements the earlier comes first.
    """
    order = np.argsort(widened(np.flip(x, axis) if largest else x), axis, kind="stable")
    indices = np.take(x.shape[axis] - 1 - np.flip(order, axis) if largest else order, range(k), axis)
    return np.take_along_axis(x, indices, axis), indices


@operator("CumSum", shape=along_axis(NUMBERS))
def cumsum(x: Array, *, axis: int = -1, exclusive: bool = False, reverse: bool = False) -> Any:
    """The running sum along `axis`. If `exclusive`, each sum stops short of its own element."""
    wide = np.atleast_1d(widened(x))
    sums = np.cumulative_sum(
        np.flip(wide, axis) if reverse else wide, axis=axis, dtype=wide.dtype, include_initial=True
    )
    sums = np.delete(sums, -1 if exclusive else 0, axis)
    return (np.flip(sums, axis) if reverse else sums).reshape(x.shape)
