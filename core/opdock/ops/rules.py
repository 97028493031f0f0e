"""Pieces that the shape rules share. Each refuses a call by raising ValueError."""

from collections.abc import Sequence

import numpy as np

from opdock.plugin import TensorSpec

FLOATS, NUMBERS, ANY = "f", "fiu", "fiub"


def common_dtype(kinds: str, *inputs: TensorSpec | None) -> np.dtype[np.generic]:
    """The one dtype of the inputs, which must be of one of these NumPy kinds."""
    first, *others = (spec.dtype for spec in inputs if spec)
    if any(other != first for other in others):
        raise ValueError("the inputs must have one dtype; cast them first")
    if first.kind not in kinds:
        wanted = "a float" if kinds == FLOATS else "a float or an integer"
        raise ValueError(f"the dtype must be {wanted}; cast it first")
    return first


def broadcast(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(str(list(shape)) for shape in shapes)
        raise ValueError(f"{listed} do not broadcast; from the right, sizes must be equal or 1") from None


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


def require_shape(name: str, spec: TensorSpec | None, shape: tuple[int, ...]) -> None:
    if spec and spec.shape != shape:
        raise ValueError(f"{name} has shape {list(spec.shape)}; give it {list(shape)}")
