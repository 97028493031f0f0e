"""Operators that move elements without changing them."""

import builtins
from typing import Annotated, Any, Literal

import numpy as np
from annotated_types import Ge

from opdock.operators.definition import Array
from opdock.operators.operator import operator
from opdock.ops.rules import ANY, broadcast, checked_axes, checked_axis, common_dtype, with_extent
from opdock.plugin import TensorSpec
from opdock.runtime.memory.conversion import checked_array

Integers = tuple[int, ...]
Sizes = tuple[Annotated[int, Ge(0)], ...]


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


def _sliced_length(extent: int, part: builtins.slice) -> int:
    """Return `len(range(extent)[part])`, by arithmetic that a symbolic size can follow."""
    if part.step is None:
        return extent
    lowest, highest = (0, extent) if part.step > 0 else (-1, extent - 1)
    start, stop = (
        max(bound + extent, lowest) if bound < 0 else min(bound, highest) for bound in (part.start, part.stop)
    )
    length: int = max(-((start - stop) // part.step), 0)
    return length


def _sliced(x: TensorSpec, **bounds: Any) -> TensorSpec:
    return TensorSpec(tuple(map(_sliced_length, x.shape, _slices(x.ndim, **bounds))), x.dtype)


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


def _parts(x: TensorSpec, *, sizes: Sizes, axis: int) -> list[TensorSpec]:
    axis = checked_axis(axis, x.ndim)
    if not sizes or sum(sizes) != x.shape[axis]:
        raise ValueError(f"sizes is {list(sizes)}; give one or more that add up to {x.shape[axis]}")
    return [TensorSpec(with_extent(x.shape, axis, size), x.dtype) for size in sizes]


@operator("Split", shape=_parts)
def split(x: Array, *, sizes: Sizes, axis: int = 0) -> Any:
    """Cut a tensor along `axis` into parts of these sizes."""
    return tuple(np.split(x, np.cumsum(sizes[:-1], dtype=int), axis))


def _expanded(x: TensorSpec, *, shape: Sizes) -> TensorSpec:
    return TensorSpec(broadcast(x.shape, shape), x.dtype)


@operator("Expand", shape=_expanded)
def expand(x: Array, *, shape: Sizes) -> Any:
    """Broadcast with a tensor of this shape."""
    return np.broadcast_to(x, broadcast(x.shape, shape))


PadMode = Literal["constant", "edge", "reflect", "wrap"]


def _padded(x: TensorSpec, *, before: Sizes, after: Sizes, mode: PadMode, value: int | float) -> TensorSpec:
    if not len(before) == len(after) == x.ndim:
        raise ValueError(f"before and after each need a size for all {x.ndim} axes")
    shape = tuple(map(sum, zip(before, x.shape, after, strict=True)))
    if mode != "constant" and any(new and not old for new, old in zip(shape, x.shape, strict=True)):
        raise ValueError(f"an empty axis has nothing to pad with in the mode {mode!r}; use 'constant'")
    checked_array(value, x.dtype, role="value")
    return TensorSpec(shape, x.dtype)


@operator("Pad", shape=_padded)
def pad(x: Array, *, before: Sizes, after: Sizes, mode: PadMode = "constant", value: int | float = 0) -> Any:
    """Lengthen each axis at both ends, as `numpy.pad` does."""
    options: Any = {"constant_values": np.array(value).astype(x.dtype)} if mode == "constant" else {}
    return np.pad(x, [*zip(before, after, strict=True)], mode, **options) if x.ndim else x
