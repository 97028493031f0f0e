"""The operators that only graphs have. None of them runs a kernel."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opdock.graph.ir.nodes import Value
from opdock.kernels import ShapeKind
from opdock.operators.definition import Array, Definition, ShapeRule
from opdock.operators.operator import Operator
from opdock.plugin import TensorSpec

GRAPH_OPERATORS: set[Operator] = set()
"""No implementation serves one of these, even if a user's operator has the same op type."""


def graph_operator(
    op_type: str, shape: ShapeRule, shape_kind: ShapeKind = ShapeKind.INPUT_SHAPES
) -> Callable[[Callable[..., Any]], Operator]:
    """Define an operator as `od.operator` does, but leave its op type free for users."""

    def define(formula: Callable[..., Any]) -> Operator:
        GRAPH_OPERATORS.add(
            defined := Operator(Definition(op_type, formula, shape, False, shape_kind), formula.__doc__)
        )
        return defined

    return define


@graph_operator("Reshape", shape=lambda x, shape: TensorSpec(shape, x.dtype))
def view(x: Array, *, shape: tuple[int, ...]) -> Array:
    """Give `x` another shape of as many elements. The result shares its memory."""
    return x.reshape(shape)


@graph_operator("Reinterpret", shape=lambda x, dtype: TensorSpec(x.shape, dtype))
def reinterpret(x: Array, *, dtype: Any) -> Any:
    """Read the bytes of `x` as another dtype of the same item size. The result shares its memory.

    Either dtype may be one that no tensor holds. So kernels can compute on the bit patterns of its elements.
    """
    return x.view(dtype)


VIEWS = view, reinterpret
"""The result of one of these operators is its input's memory."""


def base_of(value: Value) -> Value:
    """Return the value whose memory this one is a view of, or else the value itself."""
    while value.op in VIEWS and value.is_computed:
        value = value.inputs[0]
    return value


@graph_operator(
    "Iota", shape=lambda count: TensorSpec((count.item(),), count.dtype), shape_kind=ShapeKind.INPUT_VALUES
)
def iota(count: Array) -> Any:
    """Count from 0 up to but without `count`. The host does that, once for each size."""
    return np.arange(count.item())


@graph_operator(
    "Append", shape=lambda old, new: TensorSpec((old.shape[0] + new.shape[0], *old.shape[1:]), old.dtype)
)
def append(cache: Array, new: Array) -> Any:
    """Join two tensors along the first axis, in place: `new` is computed into the cache's spare room."""
    return np.concatenate([cache, new])
