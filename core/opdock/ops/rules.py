"""Pieces that the shape rules share. Each refuses a call by raising ValueError.

A model calls the built-in shape rules with symbolic sizes. Arithmetic and comparisons keep those open, but
`range`, NumPy or a hash would tie the model's graph to one size.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opdock.operators.definition import Array, ShapeRule
from opdock.plugin import TensorSpec, kind_of

FLOATS, NUMBERS, INTEGERS, BITS, ANY = "f", "fiu", "iu", "iub", "fiub"
_WANTED = {
    FLOATS: "a float",
    NUMBERS: "a float or an integer",
    INTEGERS: "an integer",
    BITS: "an integer or bool",
}
BOOL, INT64 = np.dtype(np.bool_), np.dtype(np.int64)
BYTES = np.dtype(np.int8), np.dtype(np.uint8)


def common_dtype(kinds: str, *inputs: TensorSpec | None) -> np.dtype[np.generic]:
    """The one dtype of the inputs, which must be of one of these NumPy kinds."""
    first, *others = (spec.dtype for spec in inputs if spec)
    if any(other != first for other in others):
        raise ValueError("the inputs must have one dtype; cast them first")
    if kind_of(first) not in kinds:
        raise ValueError(f"the dtype must be {_WANTED[kinds]}; cast it first")
    return first


def broadcast(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape that these broadcast to, as in NumPy."""
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size != 1 and size != result[axis]:
                listed = " and ".join(str(list(shape)) for shape in shapes)
                raise ValueError(f"{listed} do not broadcast; from the right, sizes must be equal or 1")
    return tuple(result)


def checked_axis(axis: int, rank: int) -> int:
    """The axis counted from the front."""
    if not -rank <= axis < rank:
        allowed = f"give one from {-rank} to {rank - 1}" if rank else "a tensor of rank 0 has none"
        raise ValueError(f"axis {axis} is out of range; {allowed}")
    return axis % rank


def checked_axes(axes: Sequence[int] | None, rank: int) -> tuple[int, ...]:
    """Distinct axes counted from the front. None stands for all of them."""
    checked = tuple(range(rank) if axes is None else (checked_axis(axis, rank) for axis in axes))
    if len(set(checked)) != len(checked):
        raise ValueError(f"the axes {list(axes or ())} repeat; name each one once")
    return checked


def require_shape(name: str, given: TensorSpec | Array | None, shape: tuple[int, ...]) -> None:
    """Raise ValueError unless the input of this name is absent or has this shape."""
    if given is not None and given.shape != shape:
        raise ValueError(f"{name} has shape {list(given.shape)}; give it {list(shape)}")


def elementwise(kinds: str, result: np.dtype[Any] | None = None) -> ShapeRule:
    def rule(*inputs: TensorSpec, **attrs: Any) -> TensorSpec:
        dtype = common_dtype(kinds, *inputs)
        return TensorSpec(broadcast(*(spec.shape for spec in inputs)), dtype if result is None else result)

    return rule


def widened(x: Array) -> Array:
    """Return floats as float64, in which the formulas compute, and bools with 1 for every true.

    Memory that is shared or filled may hold another byte for true, and NumPy sorts bools by their bytes.
    """
    if x.dtype == BOOL:
        return np.asarray(x.view(np.uint8) != 0)
    return x.astype(np.float64) if kind_of(x.dtype) == "f" else x


def rounded_as_computed(wide: Any, dtype: np.dtype[Any]) -> Any:
    """Round a float64 result as an operator of its own would, which computes in float32 at the least.

    A formula that stands for several operators uses this where one large term can absorb the others.
    """
    if kind_of(dtype) != "f" or dtype == np.float64:
        return wide
    return np.asarray(wide).astype(np.float32).astype(np.float64)


def with_extent(shape: tuple[int, ...], axis: int, *extents: int) -> tuple[int, ...]:
    """The shape with these extents in place of one axis."""
    axis = checked_axis(axis, len(shape))
    return (*shape[:axis], *extents, *shape[axis + 1 :])


def along_axis(kinds: str) -> ShapeRule:
    """For an operator that keeps the shape. A tensor of rank 0 counts as one of one element."""

    def rule(x: TensorSpec, *, axis: int, **attrs: Any) -> TensorSpec:
        checked_axis(axis, max(x.ndim, 1))
        return TensorSpec(x.shape, common_dtype(kinds, x))

    return rule
