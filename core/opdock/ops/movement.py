"""Operators that move elements without changing them."""

import builtins
from typing import Any

import numpy as np

from opdock.operators.definition import Array
from opdock.operators.operator import operator
from opdock.ops.rules import ANY, checked_axes, checked_axis, common_dtype
from opdock.plugin import LaunchError, OpImplMode, TensorSpec

Integers = tuple[int, ...]


def _transposed(x: TensorSpec, *, perm: Integers | None) -> TensorSpec:
    order = range(x.ndim)[::-1] if perm is None else checked_axes(perm, x.ndim)
    if len(order) != x.ndim:
        raise ValueError(f"perm is {list(order)}; name each of the {x.ndim} axes once")
    return TensorSpec(tuple(x.shape[axis] for axis in order), x.dtype)


@operator("Transpose", shape=_transposed)
def transpose(x: Array, *, perm: Integers | None = None) -> Any:
    """Axis `i` of the result is axis `perm[i]` of `x`. By default the axes are reversed."""
    return x.transpose(perm)


def _slices(
    rank: int, starts: Integers, stops: Integers, steps: Integers | None, axes: Integers | None
) -> tuple[builtins.slice, ...]:
    axes = checked_axes(range(len(starts)) if axes is None else axes, rank)
    steps = (1,) * len(starts) if steps is None else steps
    if not len(starts) == len(stops) == len(steps) == len(axes) or 0 in steps:
        raise ValueError(
            "starts, stops, steps and axes need one item for each sliced axis, and no step may be 0"
        )
    chosen = dict(zip(axes, map(builtins.slice, starts, stops, steps), strict=True))
    return tuple(chosen.get(axis, builtins.slice(None)) for axis in range(rank))


def _sliced(x: TensorSpec, **bounds: Any) -> TensorSpec:
    parts = zip(x.shape, _slices(x.ndim, **bounds), strict=True)
    return TensorSpec(tuple(len(range(extent)[part]) for extent, part in parts), x.dtype)


@operator("Slice", shape=_sliced)
def slice(
    x: Array,
    *,
    starts: Integers,
    stops: Integers,
    steps: Integers | None = None,
    axes: Integers | None = None,
) -> Any:
    """`start:stop:step` as in Python, on each of `axes`, which by default are the first ones."""
    return x[_slices(x.ndim, starts, stops, steps, axes)]


def _joined(*xs: TensorSpec, axis: int) -> TensorSpec:
    axis = checked_axis(axis, xs[0].ndim)
    before, after = xs[0].shape[:axis], xs[0].shape[axis + 1 :]
    if any((x.ndim, x.shape[:axis], x.shape[axis + 1 :]) != (xs[0].ndim, before, after) for x in xs):
        raise ValueError(f"the shapes must be equal on every axis but {axis}")
    return TensorSpec((*before, sum(x.shape[axis] for x in xs), *after), common_dtype(ANY, *xs))


@operator("Concat", shape=_joined)
def concat(*xs: Array, axis: int = 0) -> Any:
    """Join tensors along `axis`."""
    return np.concatenate(xs, axis)


def _gathered(x: TensorSpec, indices: TensorSpec, *, axis: int) -> TensorSpec:
    axis = checked_axis(axis, x.ndim)
    if indices.dtype not in (np.int32, np.int64):
        raise ValueError("the indices must be int32 or int64; cast them first")
    return TensorSpec((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)


@operator("Gather", shape=_gathered)
def gather(x: Array, indices: Array, *, axis: int = 0) -> Any:
    """Take `indices` along `axis`. Negative ones count from the end.

    One that is out of range is an error, or in the mode SUPPORT_OUT_OF_BOUND_INDEX gives zeros.
    """
    extent = x.shape[axis]
    for index in indices[(indices < -extent) | (indices >= extent)].flat:
        raise LaunchError(f"index {index} is out of range; give indices from {-extent} to {extent - 1}")
    return np.take(x, indices, axis)


@gather.formula_in(OpImplMode.SUPPORT_OUT_OF_BOUND_INDEX)
def _gather_or_zero(x: Array, indices: Array, *, axis: int) -> Any:
    extent = x.shape[axis]
    with_zeros = np.insert(x, extent, 0, axis)
    is_inside = (-extent <= indices) & (indices < extent)
    return np.take(with_zeros, np.where(is_inside, indices % max(extent, 1), extent), axis)
