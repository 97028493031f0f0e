"""Rules for ONNX Runtime's own nodes on bytes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from opdock import ops
from opdock.graph.ir.building import apply, call, cast, like, reshape, transposed
from opdock.graph.ir.nodes import Value
from opdock.operators.operator import Operator
from opdock.ops.rules import broadcast
from opdock.opset.lowering import windows
from opdock.opset.lowering.quantisation import dequantised, quantised
from opdock.opset.lowering.quantised import (
    integer_sums,
    one_element,
    requantised,
    scale_of_product,
    scaled_integer_product,
)
from opdock.opset.lowering.shapes import as_matrix
from opdock.opset.nodes import Node, Rule, malformed


def dequantised_per_tensor(node: Node, x: Value, scale: Value, zero: Value | None) -> Value:
    """Dequantise an input that has one scale and one zero point."""
    return dequantised(replace(node, attrs={}), x, one_element(node, "scale", scale), zero)


def _bytes(node: Node, y: Value, scale: Value, zero: Value | None, template: Value) -> Value:
    """Quantise a result with one scale and one zero point, by default a 0 of the template's dtype."""
    return quantised(replace(node, attrs={}), y, one_element(node, "scale", scale), zero or like(template, 0))


def _unary(compute: Callable[[Node, Value], Any]) -> Rule:
    """Make the rule of a node that computes on its dequantised input, and quantises the result."""

    def rule(
        node: Node,
        x: Value,
        x_scale: Value,
        x_zero: Value | None,
        y_scale: Value,
        y_zero: Value | None = None,
    ) -> Value:
        return _bytes(
            node, compute(node, dequantised_per_tensor(node, x, x_scale, x_zero)), y_scale, y_zero, x
        )

    return rule


def _binary(op: Operator, node: Node, *inputs: Value) -> Value:
    first, second, (scale, zero, *_) = inputs[:3], inputs[3:6], (*inputs[6:], None)
    assert scale
    return _bytes(
        node,
        apply(op, dequantised_per_tensor(node, *first), dequantised_per_tensor(node, *second)),
        scale,
        zero,
        first[0],
    )


def _softmax(node: Node, x: Value) -> Value:
    axis = node.attrs.get("axis", -1)
    if node.attrs["opset"] >= 13:
        return apply(ops.softmax, x, axis=axis)
    return reshape(apply(ops.softmax, as_matrix(x, axis)), x.shape)


def _concat(node: Node, scale: Value, zero: Value, *inputs: Value) -> Value:
    if not inputs or len(inputs) % 3:
        raise malformed(node, f"it has {len(inputs)} inputs after the first two; give three for each part")
    parts = (dequantised_per_tensor(node, *inputs[first : first + 3]) for first in range(0, len(inputs), 3))
    return _bytes(node, apply(ops.concat, *parts, axis=node.attrs["axis"]), scale, zero, zero)


def _where(node: Node, condition: Value, *inputs: Value) -> Value:
    chosen = apply(
        ops.where,
        condition,
        dequantised_per_tensor(node, *inputs[:3]),
        dequantised_per_tensor(node, *inputs[3:6]),
    )
    return _bytes(node, chosen, inputs[6], inputs[7], inputs[7])


def _gemm(
    node: Node,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    addend: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
) -> Value:
    if a.rank != 2 or b.rank != 2:
        raise ValueError(f"its factors are {a.spec} and {b.spec}; give two matrices")
    a, b = (
        transposed(x, (1, 0)) if node.attrs.get(flag) else x for x, flag in ((a, "transA"), (b, "transB"))
    )
    is_bias = addend is not None and addend.shape == b.shape[1:]
    sums = integer_sums(node, a, b, a_zero, b_zero, addend if is_bias else None)
    if addend and not is_bias:
        if broadcast(addend.shape, sums.shape) != sums.shape:
            raise ValueError(f"C is {addend.spec}; give one that broadcasts to {list(sums.shape)}")
        sums = apply(ops.add, sums, addend)
    weighted = apply(ops.mul, like(a_scale, node.attrs.get("alpha", 1.0)), a_scale)
    scale = scale_of_product(node, a, b, weighted, b_scale)
    if bool(y_scale) != bool(y_zero):
        raise malformed(node, "it has only one of y_scale and y_zero_point; give both or neither")
    if y_scale and y_zero:
        return requantised(node, sums, scale, y_scale, y_zero)
    return apply(ops.mul, cast(sums, np.float32), scale)


def _integer_to_float(
    node: Node,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    product = scaled_integer_product(node, a, b, a_scale, b_scale, a_zero, b_zero)
    return cast(apply(ops.add, product, cast(bias, np.float32)) if bias else product, a_scale.dtype)


def _dynamic_product(
    node: Node, a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    a_bytes, a_scale, a_zero = call(ops.dynamic_quantize, a)
    return _integer_to_float(node, a_bytes, b, a_scale, b_scale, a_zero, b_zero, bias)


RULES: dict[str, Rule] = {
    "DequantizeLinear": dequantised,
    "DynamicQuantizeMatMul": _dynamic_product,
    "MatMulIntegerToFloat": _integer_to_float,
    "QGemm": _gemm,
    "QLinearAdd": partial(_binary, ops.add),
    "QLinearAveragePool": _unary(windows.RULES["AveragePool"]),
    "QLinearConcat": _concat,
    "QLinearGlobalAveragePool": _unary(windows.RULES["GlobalAveragePool"]),
    "QLinearLeakyRelu": _unary(lambda node, x: apply(ops.leaky_relu, x, alpha=node.attrs.get("alpha", 0.01))),
    "QLinearMul": partial(_binary, ops.mul),
    "QLinearSigmoid": _unary(lambda node, x: apply(ops.sigmoid, x)),
    "QLinearSoftmax": _unary(_softmax),
    "QLinearWhere": _where,
    "QuantizeLinear": quantised,
}
