"""Follow the arithmetic that models do on shapes, which are small tensors of symbolic integers."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from opdock import ops
from opdock.graph.ir.evaluation import sizes_in_attributes
from opdock.graph.ir.nodes import Node, Value
from opdock.graph.ir.own_operators import view
from opdock.graph.sizes.dims import is_symbolic
from opdock.operators.operator import Operator

MAX_ELEMENTS = 32
"""A larger tensor is no shape. It is computed on the device, where comparing its elements adds no guards."""


def _truncated_quotient(a: int, b: int) -> int:
    return 0 if not b else a // b if (a < 0) == (b < 0) else -(-a // b)


_ELEMENTWISE: dict[Operator, Callable[..., Any]] = {
    ops.add: operator.add,
    ops.sub: operator.sub,
    ops.mul: operator.mul,
    ops.div: _truncated_quotient,
    ops.mod: lambda a, b: a % b if b else 0,
    ops.fmod: lambda a, b: a - b * _truncated_quotient(a, b) if b else 0,
    ops.neg: operator.neg,
    ops.abs: abs,
    ops.minimum: min,
    ops.maximum: max,
    ops.equal: operator.eq,
    ops.less: operator.lt,
    ops.less_equal: operator.le,
    ops.greater: operator.gt,
    ops.greater_equal: operator.ge,
    ops.where: lambda condition, a, b: a if condition else b,
    ops.cast: lambda x: x,
}
_REDUCTIONS: dict[Operator, Callable[[Any, Any], Any]] = {
    ops.reduce_sum: operator.add,
    ops.reduce_prod: operator.mul,
    ops.reduce_min: min,
    ops.reduce_max: max,
}
_MOVING = view, ops.gather, ops.slice, ops.concat, ops.expand, ops.transpose


def symbolic_elements(node: Node) -> list[Any] | None:
    """Return the elements of a node's output in C order, if they can be had as expressions of sizes."""
    spec = node.specs[0]
    are_integers = all(
        is_small(each.shape) and each.dtype.kind in "iub" for each in (spec, *(x.spec for x in node.sources))
    )
    is_at_hand = all(x.sizes is not None or x.array is not None for x in node.sources)
    if not are_integers or not is_at_hand or sizes_in_attributes(node.attrs):
        return None
    if node.op in _MOVING:
        return _moved(node)
    if node.op in _REDUCTIONS and spec.size == 1 and node.inputs[0].spec.size:
        elements = [reduce(_REDUCTIONS[node.op], _elements(node.inputs[0]))]
    elif node.op in _ELEMENTWISE:
        elements = [*map(_ELEMENTWISE[node.op], *(_broadcast(x, spec.shape) for x in node.inputs))]
    else:
        return None
    if spec.dtype == np.bool_:
        return [*map(bool, elements)]
    limits = np.iinfo(spec.dtype)
    return elements if all(limits.min <= x <= limits.max for x in elements) else None  # else it wraps around


def is_small(shape: Sequence[int]) -> bool:
    """Return whether a tensor of this shape is small enough to hold sizes, in every run."""
    return not is_symbolic(shape) and math.prod(shape) <= MAX_ELEMENTS


def _elements(value: Value) -> Sequence[Any]:
    return value.array.ravel().tolist() if value.array is not None else value.sizes or ()


def _broadcast(value: Value, shape: tuple[int, ...]) -> list[Any]:
    elements = _elements(value)
    return [
        elements[int(i)] for i in np.broadcast_to(np.arange(len(elements)).reshape(value.shape), shape).flat
    ]


def _moved(node: Node) -> list[Any] | None:
    """Run the operator's formula on the positions of the elements, and pick the elements by the result."""
    pool: list[Any] = []
    arrays = []
    for position, value in enumerate(node.inputs):
        if node.op is ops.gather and position:
            if value.array is None:
                return None
            arrays.append(value.array)
        else:
            arrays.append(len(pool) + np.arange(value.spec.size).reshape(value.shape))
            pool += _elements(value)
    (positions,) = node.op._definition.compute(
        arrays, node.attrs, [node.specs[0]._replace(dtype=np.dtype(int))]
    )
    return [pool[i] for i in positions.flat]
