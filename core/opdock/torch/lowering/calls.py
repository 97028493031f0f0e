"""What a rule is told of its node, and the helpers that many rules share."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from opdock.graph.ir.building import cast, constant, from_sizes
from opdock.graph.ir.nodes import Value
from opdock.graph.sizes.dims import is_symbolic
from opdock.torch.tensors import example_size, numpy_dtype

aten = torch.ops.aten


class Call(NamedTuple):
    """A node of an FX graph. torch has worked out the dtypes of its results, so no rule promotes types."""

    node: torch.fx.Node

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of its result, or of the first of several."""
        result = self.node.meta["val"]
        return numpy_dtype((result[0] if isinstance(result, tuple | list) else result).dtype)

    @property
    def compared_dtype(self) -> np.dtype[Any]:
        """The dtype that torch brings its first two arguments to."""
        examples = [x.meta["val"] if isinstance(x, torch.fx.Node) else x for x in self.node.args[:2]]
        plain = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
        return numpy_dtype(torch.result_type(*(plain.get(type(x), x) for x in examples)))


Rule = Callable[..., Any]
"""Takes the `Call` and the node's arguments, with a `Value` for each tensor and an integer for each size.

It returns a value, or a list with None for each output that it cannot give. The caller casts those to the
node's dtypes. `UnsupportedError` says why the node must stay with torch.
"""
Operand = Value | float
"""A tensor or a number, where an integer may be symbolic."""


def working_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype that a result is computed in: float32 for narrow floats, and bytes for bools."""
    if dtype.name in ("float16", "bfloat16"):
        return np.dtype(np.float32)
    return np.dtype(np.uint8) if dtype == np.bool_ else dtype


def operand(x: Operand, dtype: np.dtype[Any]) -> Value:
    """Return a tensor or a number as a value of this dtype. An integer wraps around, as in torch."""
    if isinstance(x, Value):
        return cast(x, dtype)
    if is_symbolic([x]) or (type(x) is int and dtype.kind in "iu"):
        return cast(from_sizes([x], ()), dtype)  # type: ignore[list-item]
    with np.errstate(over="ignore"):
        return constant(x, dtype)


def axis_of(x: Value, dim: int) -> int:
    """Return a dimension as an axis from 0. torch lets a scalar have the dimensions 0 and -1."""
    return dim % max(x.rank, 1)


def axes_of(x: Value, dims: Sequence[int] | int | None) -> list[int]:
    """Return the axes that a reduction runs over, which for no dimensions are all."""
    listed = [dims] if isinstance(dims, int) else dims
    return [dim % x.rank for dim in listed] if listed and x.rank else [*range(x.rank)]


def example_shape(example: torch.Tensor) -> tuple[int, ...]:
    """Return the shape that a tensor had in the call that torch traced."""
    return tuple(map(example_size, example.shape))
