"""Gathers and scatters. A negative index counts from the end, and one that is out of range is an error.

On bools, the reductions "add" and "max" are `or`, and "mul" and "min" are `and`.
"""

from typing import Any, Literal

import numpy as np

from opdock.operators.definition import Array
from opdock.operators.operator import operator
from opdock.ops.rules import ANY, checked_axis, common_dtype, require_shape, with_extent
from opdock.plugin import LaunchError, OpImplMode, TensorSpec

Reduction = Literal["none", "add", "mul", "max", "min"]
_REDUCTIONS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def _require_indices(indices: TensorSpec) -> None:
    if indices.dtype not in (np.int32, np.int64):
        raise ValueError("the indices must be int32 or int64; cast them first")


def _in_range(indices: Array, extent: int) -> Array:
    for index in indices[(indices < -extent) | (indices >= extent)].flat:
        advice = (
            f"give indices from {-extent} to {extent - 1}" if extent else "the axis is empty, so give none"
        )
        raise LaunchError(f"index {index} is out of range; {advice}")
    return indices


def _gathered(x: TensorSpec, indices: TensorSpec, *, axis: int) -> TensorSpec:
    _require_indices(indices)
    return TensorSpec(with_extent(x.shape, axis, *indices.shape), x.dtype)


@operator("Gather", shape=_gathered)
def gather(x: Array, indices: Array, *, axis: int = 0) -> Any:
    """Take `indices` along `axis`. In the mode SUPPORT_OUT_OF_BOUND_INDEX, one out of range gives zeros."""
    return np.take(x, _in_range(indices, x.shape[axis]), axis)


@gather.formula_in(OpImplMode.SUPPORT_OUT_OF_BOUND_INDEX)
def _gather_or_zero(x: Array, indices: Array, *, axis: int) -> Any:
    extent = x.shape[axis]
    with_zeros = np.insert(x, extent, 0, axis)
    is_inside = (-extent <= indices) & (indices < extent)
    return np.take(with_zeros, np.where(is_inside, indices % max(extent, 1), extent), axis)


def _elements_taken(x: TensorSpec, indices: TensorSpec, *, axis: int) -> TensorSpec:
    _require_indices(indices)
    axis = checked_axis(axis, x.ndim)
    if indices.ndim != x.ndim or any(n > x.shape[i] for i, n in enumerate(indices.shape) if i != axis):
        raise ValueError(f"the indices need the rank of x, and no more than its size on all axes but {axis}")
    return TensorSpec(indices.shape, x.dtype)


def _element_places(x: Array, indices: Array, axis: int) -> tuple[Array, ...]:
    places: list[Array] = list(np.indices(indices.shape, sparse=True))
    places[axis] = _in_range(indices, x.shape[axis])
    return tuple(places)


@operator("GatherElements", shape=_elements_taken)
def gather_elements(x: Array, indices: Array, *, axis: int = 0) -> Any:
    """For each index, the element of `x` at the same place, but for that index along `axis`."""
    return x[_element_places(x, indices, axis)]


def _slices_taken(x: TensorSpec, indices: TensorSpec, *, batch_dims: int = 0) -> TensorSpec:
    _require_indices(indices)
    if not 0 <= batch_dims < indices.ndim or indices.shape[:batch_dims] != x.shape[:batch_dims]:
        raise ValueError(f"the indices must begin with the first {batch_dims} sizes of x, and have one more")
    if not 1 <= indices.shape[-1] <= x.ndim - batch_dims:
        raise ValueError(
            f"the last axis of the indices must have from 1 to {x.ndim - batch_dims} coordinates"
        )
    return TensorSpec((*indices.shape[:-1], *x.shape[batch_dims + indices.shape[-1] :]), x.dtype)


def _slice_places(x: Array, indices: Array, batch_dims: int = 0) -> tuple[Array, ...]:
    coordinates = map(_in_range, np.moveaxis(indices, -1, 0)[..., None], x.shape[batch_dims:])
    return (
        *np.indices(indices.shape[:-1], sparse=True)[:batch_dims],
        *(each[..., 0] for each in coordinates),
    )


@operator("GatherND", shape=_slices_taken)
def gather_nd(x: Array, indices: Array, *, batch_dims: int = 0) -> Any:
    """The slices of `x` whose coordinates, after the first `batch_dims`, lie along the indices' last axis."""
    return x[_slice_places(x, indices, batch_dims)]


def _updated(x: TensorSpec, updates: TensorSpec, taken: TensorSpec) -> TensorSpec:
    require_shape("updates", updates, taken.shape)
    return TensorSpec(x.shape, common_dtype(ANY, x, updates))


def _scattered(x: Array, places: tuple[Array, ...], updates: Array, reduction: Reduction) -> Array:
    result = x.copy()
    if reduction == "none":
        result[places] = updates
    else:
        _REDUCTIONS[reduction].at(result, places, updates)
    return result


def _elements_updated(
    x: TensorSpec, indices: TensorSpec, updates: TensorSpec, *, axis: int, reduction: Reduction
) -> TensorSpec:
    return _updated(x, updates, _elements_taken(x, indices, axis=axis))


@operator("ScatterElements", shape=_elements_updated)
def scatter_elements(
    x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: Reduction = "none"
) -> Any:
    """A copy of `x`, with the updates applied in order to the elements that `gather_elements` reads."""
    return _scattered(x, _element_places(x, indices, axis), updates, reduction)


def _slices_updated(
    x: TensorSpec, indices: TensorSpec, updates: TensorSpec, *, reduction: Reduction
) -> TensorSpec:
    return _updated(x, updates, _slices_taken(x, indices))


@operator("ScatterND", shape=_slices_updated)
def scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: Reduction = "none") -> Any:
    """A copy of `x`, with the updates applied in order to the slices that `gather_nd` reads."""
    return _scattered(x, _slice_places(x, indices), updates, reduction)
