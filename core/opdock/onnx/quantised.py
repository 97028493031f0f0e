"""Rules for the operators of quantised models, in terms of the float ones."""

from functools import partial, reduce

import numpy as np

from opdock import ops
from opdock.onnx.lower_shapes import cast, tensor_dtype
from opdock.onnx.nodes import Node, Rule, floating
from opdock.onnx.values import Value, apply, constant, like, reshape
from opdock.ops.rules import checked_axis

EXACT_DEPTH = 256
"""Float32 holds the sum of this many products of bytes exactly."""


def _for_each_element(node: Node, parameter: Value, x: Value) -> Value:
    if parameter.spec.size == 1:
        return reshape(parameter, ())
    axis, block = checked_axis(node.attrs.get("axis", 1), x.rank), node.attrs.get("block_size", 0)
    if block:
        return apply(ops.gather, parameter, constant(np.arange(x.shape[axis]) // block), axis=axis)
    return reshape(parameter, (x.shape[axis], *[1] * (x.rank - 1 - axis)))


def _quantise(node: Node, x: Value, scale: Value, zero: Value | None = None) -> Value:
    node.require("precision", 0)
    dtype = zero.spec.dtype if zero else tensor_dtype(node.attrs.get("output_dtype") or 2)
    steps = apply(ops.div, cast(x, floating(scale).spec.dtype), _for_each_element(node, scale, x))
    y = cast(apply(ops.round, steps), np.float32)
    y = apply(ops.add, y, _for_each_element(node, cast(zero, np.float32), x)) if zero else y
    return cast(apply(ops.clip, y, low=np.iinfo(dtype).min, high=np.iinfo(dtype).max), dtype)


def _dequantise(node: Node, x: Value, scale: Value, zero: Value | None = None) -> Value:
    y = cast(x, np.float32)
    y = apply(ops.sub, y, _for_each_element(node, cast(zero, np.float32), x)) if zero else y
    dtype = tensor_dtype(code) if (code := node.attrs.get("output_dtype")) else scale.spec.dtype
    return cast(apply(ops.mul, y, _for_each_element(node, cast(scale, np.float32), x)), dtype)


def _quantise_dynamically(node: Node, x: Value) -> list[Value]:
    low = apply(ops.clip, apply(ops.reduce_min, x), high=0)
    span = apply(ops.sub, apply(ops.clip, apply(ops.reduce_max, x), low=0), low)
    scale = apply(ops.where, cast(span, np.bool_), apply(ops.div, span, like(x, 255)), like(x, 1))
    zero = _quantise(node, apply(ops.neg, low), scale)
    return [_quantise(node, x, scale, zero), scale, zero]


def _matmul_integer(
    node: Node, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    if a_zero and a_zero.rank == 1 and a.rank > 1:
        a_zero = reshape(a_zero, (-1, 1))

    def part(x: Value, zero: Value | None, axis: int, start: int) -> Value:
        if x.shape[axis] > EXACT_DEPTH:
            x = apply(ops.slice, x, starts=[start], stops=[start + EXACT_DEPTH], axes=[axis])
        return apply(ops.sub, cast(x, np.float32), cast(zero, np.float32)) if zero else cast(x, np.float32)

    products = (
        apply(ops.matmul, part(a, a_zero, -1, start), part(b, b_zero, -min(b.rank, 2), start))
        for start in range(0, max(a.shape[-1], b.shape[-min(b.rank, 2)], 1), EXACT_DEPTH)
    )
    return reduce(partial(apply, ops.add), (cast(product, np.int32) for product in products))


RULES: dict[str, Rule] = {
    "DequantizeLinear": _dequantise,
    "DynamicQuantizeLinear": _quantise_dynamically,
    "MatMulInteger": _matmul_integer,
    "QuantizeLinear": _quantise,
}
