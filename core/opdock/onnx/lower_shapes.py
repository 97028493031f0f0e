"""Rules for the ONNX operators that make, reshape or move tensors."""

import math

import numpy as np

from opdock import ops
from opdock.onnx.nodes import Node, Rule, require_constants, supported_dtype
from opdock.onnx.values import Value, apply, constant, reshape
from opdock.ops.rules import checked_axes, checked_axis
from opdock.plugin import UnsupportedError


def _constant_of_shape(node: Node, shape: Value) -> Value:
    fill = node.attrs.get("value", np.zeros(1, np.float32)).reshape(())
    extents = node.integers("shape", shape)
    return constant(np.broadcast_to(fill, extents or ()), key=f"{extents} of {constant(fill).key}")


def _shape(node: Node, x: Value) -> Value:
    return constant(x.shape[node.attrs.get("start") : node.attrs.get("end")], np.int64)


def _dropout(node: Node, x: Value, ratio: Value | None = None, training: Value | None = None) -> Value:
    if any(node.integers("training_mode", training) or ()):
        raise UnsupportedError("it is in training mode; export the model for inference")
    return x


def _reshape(node: Node, x: Value, shape: Value) -> Value:
    extents = node.integers("shape", shape) or []
    if not node.attrs.get("allowzero"):
        extents = [extent or x.shape[checked_axis(axis, x.rank)] for axis, extent in enumerate(extents)]
    return reshape(x, extents)


def as_matrix(x: Value, axis: int) -> Value:
    """The axes before `axis` become the rows, and the others the columns."""
    axis = axis if axis == x.rank else checked_axis(axis, x.rank)
    return reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def _squeeze(node: Node, x: Value, axes: Value | None = None) -> Value:
    named = node.integers("axes", axes)
    gone = checked_axes(named, x.rank) if named else [axis for axis in range(x.rank) if x.shape[axis] == 1]
    return reshape(x, [extent for axis, extent in enumerate(x.shape) if axis not in gone])


def _unsqueeze(node: Node, x: Value, axes: Value | None = None) -> Value:
    named = node.integers("axes", axes) or []
    shape = list(x.shape)
    for axis in sorted(checked_axes(named, x.rank + len(named))):
        shape.insert(axis, 1)
    return reshape(x, shape)


def _slice(
    node: Node,
    x: Value,
    starts: Value | None = None,
    ends: Value | None = None,
    axes: Value | None = None,
    steps: Value | None = None,
) -> Value:
    firsts = node.integers("starts", starts) or []
    sliced = checked_axes(node.integers("axes", axes) or range(len(firsts)), x.rank)
    # Going backwards from before the first element, Python takes nothing, but ONNX takes that element.
    firsts = [max(first, -x.shape[axis]) for first, axis in zip(firsts, sliced, strict=True)]
    return apply(
        ops.slice,
        x,
        starts=firsts,
        stops=node.integers("ends", ends),
        steps=node.integers("steps", steps),
        axes=sliced,
    )


def cast(x: Value, dtype: object) -> Value:
    return x if x.spec.dtype == dtype else apply(ops.cast, x, dtype=dtype)


def _cast(node: Node, x: Value) -> Value:
    return cast(x, supported_dtype("its result", node.attrs["to"]))


def _concat(node: Node, *xs: Value) -> Value:
    return apply(ops.concat, *xs, axis=node.attrs["axis"])


def _flatten(node: Node, x: Value) -> Value:
    return as_matrix(x, node.attrs.get("axis", 1))


def _gather(node: Node, x: Value, indices: Value) -> Value:
    return apply(ops.gather, x, indices, axis=node.attrs.get("axis", 0))


def _identity(node: Node, x: Value) -> Value:
    return x


def _range(node: Node, *bounds: Value) -> Value:
    require_constants(*bounds)
    return apply(ops.range, *bounds)


def _transpose(node: Node, x: Value) -> Value:
    return apply(ops.transpose, x, perm=node.attrs.get("perm", range(x.rank)[::-1]))


RULES: dict[str, Rule] = {
    "Cast": _cast,
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "Dropout": _dropout,
    "Flatten": _flatten,
    "Gather": _gather,
    "Identity": _identity,
    "Range": _range,
    "Reshape": _reshape,
    "Shape": _shape,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}

DATA_DEPENDENT = {op.op_type: op for op in (ops.compress, ops.nonzero, ops.unique)}
"""A graph is split at these. They take ONNX's own inputs and attributes."""
