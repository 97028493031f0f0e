"""Operators whose output shapes depend on the data. Their formulas are their host kernels."""

import math
from typing import Any

import numpy as np

from opdock.kernels import ShapeKind
from opdock.operators.definition import Array, spec_of
from opdock.operators.operator import operator
from opdock.ops.rules import INT64, NUMBERS, checked_axis, common_dtype, widened
from opdock.plugin import TensorSpec


def range_length(start: Array, limit: Array, delta: Array) -> int:
    """Return how many elements a range has, or raise ValueError if these bounds give none."""
    if any(value.size != 1 for value in (start, limit, delta)):
        raise ValueError("start, limit and delta must each hold one element")
    first, end, step = start.item(), limit.item(), delta.item()
    if step == 0 or not all(map(math.isfinite, (first, end, step))) or math.isinf((end - first) / step):
        raise ValueError(
            f"there is no range from {first} to {end} by {step}; give finite values, and a delta other than 0"
        )
    return max(math.ceil((end - first) / step) if isinstance(step, float) else -((first - end) // step), 0)


def _ranged(*bounds: Array) -> TensorSpec:
    dtype = common_dtype(NUMBERS, *map(spec_of, bounds))
    return TensorSpec((range_length(*bounds),), dtype)


@operator("Range", shape=_ranged, shape_kind=ShapeKind.INPUT_VALUES)
def range(start: Array, limit: Array, delta: Array) -> Any:
    """`start`, `start + delta` and so on, up to but without `limit`."""
    steps = np.arange(range_length(start, limit, delta)).astype(widened(start).dtype)
    return start.reshape(()) + steps * delta.reshape(())


def _at_most_all(x: TensorSpec) -> TensorSpec:
    return TensorSpec((x.ndim, x.size), INT64)


@operator("NonZero", shape=_at_most_all, shape_kind=ShapeKind.BOUNDED)
def nonzero(x: Array) -> Any:
    """The indices of the elements that are not zero, in C order, with a row for each axis."""
    return np.argwhere(x).T


def _at_most_kept(x: TensorSpec, condition: TensorSpec, *, axis: int | None) -> TensorSpec:
    shape, axis = ((x.size,), 0) if axis is None else (x.shape, checked_axis(axis, x.ndim))
    if condition.dtype != np.bool_ or condition.ndim != 1:
        raise ValueError("the condition must be a vector of bool")
    return TensorSpec((*shape[:axis], min(shape[axis], condition.size), *shape[axis + 1 :]), x.dtype)


@operator("Compress", shape=_at_most_kept, shape_kind=ShapeKind.BOUNDED)
def compress(x: Array, condition: Array, *, axis: int | None = None) -> Any:
    """The slices along `axis`, or the flattened elements, for which the condition holds."""
    return np.compress(condition[: x.size if axis is None else x.shape[axis]], x, axis)


def _unique_dtypes(x: TensorSpec, *, axis: int | None, sorted: bool) -> list[TensorSpec]:
    if axis is not None:
        checked_axis(axis, x.ndim)
    return [TensorSpec((), dtype) for dtype in (x.dtype, INT64, INT64, INT64)]


@operator("Unique", shape=_unique_dtypes, shape_kind=ShapeKind.COMPUTED)
def unique(x: Array, *, axis: int | None = None, sorted: bool = True) -> Any:
    """The distinct elements, or slices along `axis`, and three vectors.

    Those say where each first occurs, each input's place among them, and how often each occurs.
    Unless `sorted`, they come in the order of their first occurrence.
    """
    values, firsts, inverse, counts = np.unique(widened(x), True, True, True, axis)
    if sorted:
        return values, firsts, inverse.ravel(), counts
    order = np.argsort(firsts)
    return np.take(values, order, axis or 0), firsts[order], np.argsort(order)[inverse.ravel()], counts[order]
