"""Rules for the ONNX operators that compute."""

from functools import partial, reduce

import numpy as np

from opdock import ops
from opdock.onnx.lower_shapes import as_matrix, cast
from opdock.onnx.nodes import Node, Rule, floating
from opdock.onnx.values import Value, apply, constant, reshape
from opdock.operators.operator import Operator
from opdock.ops.rules import checked_axis


def _direct(op: Operator) -> Rule:
    return lambda node, *inputs: apply(op, *inputs)


def _gelu(node: Node, x: Value) -> Value:
    node.require("approximate", "none")
    return apply(ops.gelu, x)


def _reduction(op: Operator, node: Node, x: Value, axes: Value | None = None) -> Value:
    named = node.integers("axes", axes)
    if not named and node.attrs.get("noop_with_empty_axes"):
        return x
    return apply(op, x, axes=named or None, keepdims=node.attrs.get("keepdims", 1))


def _softmax(node: Node, x: Value) -> Value:
    if node.opset >= 13:
        return apply(ops.softmax, x, axis=node.attrs.get("axis", -1))
    return reshape(apply(ops.softmax, as_matrix(x, node.attrs.get("axis", 1))), x.shape)


def _layer_norm(node: Node, x: Value, scale: Value, bias: Value | None = None) -> Value:
    axis = checked_axis(node.attrs.get("axis", -1), x.rank)
    normalise = partial(apply, ops.layer_norm, x, axis=axis, epsilon=node.attrs.get("epsilon", 1e-5))
    if all(value.shape == x.shape[axis:] for value in (scale, bias or scale)):
        return normalise(scale, bias)
    scaled = apply(ops.mul, normalise(constant(np.ones(x.shape[axis:], x.spec.dtype))), scale)
    return apply(ops.add, scaled, bias) if bias else scaled


def _batch_norm(node: Node, x: Value, *statistics: Value) -> Value:
    node.require("training_mode", 0)
    wide = np.promote_types(x.spec.dtype, np.float32)  # a variance may be beyond float16
    scale, bias, mean, variance = (
        reshape(cast(value, wide), value.shape + (1,) * (x.rank - 1 - value.rank)) for value in statistics
    )
    spread = apply(ops.sqrt, apply(ops.add, variance, constant(node.attrs.get("epsilon", 1e-5), wide)))
    scaled = apply(ops.mul, apply(ops.sub, cast(x, wide), mean), apply(ops.div, scale, spread))
    return cast(apply(ops.add, scaled, bias), x.spec.dtype)


def _pow(node: Node, base: Value, exponent: Value) -> Value:
    dtype, known = floating(base).spec.dtype, exponent.array
    if exponent.spec.dtype == dtype or (
        known is not None and (ops.cast.formula(known, dtype=dtype) == known).all()
    ):
        return apply(ops.pow, base, cast(exponent, dtype))
    return cast(apply(ops.pow, cast(base, np.float64), cast(exponent, np.float64)), dtype)


def _gemm(node: Node, a: Value, b: Value, c: Value | None = None) -> Value:
    def oriented(matrix: Value, flag: str) -> Value:
        if not node.attrs.get(flag) or matrix.rank < 2:
            return matrix
        *leading, row, column = range(matrix.rank)
        return apply(ops.transpose, matrix, perm=(*leading, column, row))

    def scaled(value: Value, name: str) -> Value:
        factor = node.attrs.get(name, 1.0)
        return value if factor == 1.0 else apply(ops.mul, floating(value), constant(factor, value.spec.dtype))

    if a.spec.dtype == np.float16 and node.attrs.get("alpha", 1.0) != 1.0:  # the product alone may overflow
        return cast(_gemm(node, *(cast(value, np.float32) for value in (a, b, c) if value)), np.float16)
    product = scaled(apply(ops.matmul, oriented(a, "transA"), oriented(b, "transB")), "alpha")
    result = apply(ops.add, product, scaled(c, "beta")) if c and node.attrs.get("beta") != 0 else product
    if result.shape != product.shape:
        raise ValueError(f"C must broadcast to the product's shape, {list(product.shape)}")
    return result


RULES: dict[str, Rule] = {
    **{op.op_type: _direct(op) for op in (ops.add, ops.sub, ops.mul, ops.div, ops.matmul)},
    **{op.op_type: _direct(op) for op in (ops.sqrt, ops.exp, ops.relu)},
    "BatchNormalization": _batch_norm,
    "Erf": lambda node, x: apply(ops.erf, floating(x)),
    "Gelu": _gelu,
    "Gemm": _gemm,
    "LayerNormalization": _layer_norm,
    "Pow": _pow,
    "ReduceMean": lambda node, x, axes=None: _reduction(ops.reduce_mean, node, floating(x), axes),
    "ReduceSum": partial(_reduction, ops.reduce_sum),
    "Softmax": _softmax,
    "Sum": lambda node, *terms: reduce(partial(apply, ops.add), terms),
}
