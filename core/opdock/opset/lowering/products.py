"""Rules for ONNX's matrix products."""

import math

import numpy as np

from opdock import ops
from opdock.graph.ir.building import apply, cast, constant, is_narrow, like, reshape, widen
from opdock.graph.ir.nodes import Value
from opdock.ops.rules import broadcast
from opdock.opset.lowering.shapes import expanded, with_attributes
from opdock.opset.nodes import Node, Rule
from opdock.plugin import kind_of


def gemm(node: Node, a: Value, b: Value, c: Value | None = None) -> Value:
    """Multiply and add as a Gemm with this node's attributes does."""
    a = _transposed(a) if node.attrs.get("transA") else a
    b = _transposed(b) if node.attrs.get("transB") else b
    alpha, beta = node.attrs.get("alpha", 1.0), node.attrs.get("beta", 1.0)
    if beta == 0:
        c = None  # so that a NaN in it does not reach the result
    dtype = a.dtype
    product = apply(ops.matmul, a, b)
    if c and (broadcast(c.shape, product.shape) != product.shape or c.dtype != dtype):
        raise ValueError(
            f"C is {c.spec}, but must be {dtype}, and broadcast to the product's shape, {list(product.shape)}"
        )
    if is_narrow(a):
        if alpha == 1 and (not c or beta == 1):
            return _product_plus(a, b, c, product.shape) if c else product
        product, c = apply(ops.matmul, widen(a), widen(b)), c and widen(c)
    elif kind_of(dtype) != "f" and not (alpha.is_integer() and (not c or beta.is_integer())):
        product, c = cast(product, np.float64), c and cast(c, np.float64)
    scaled = _scaled(product, alpha)
    return cast(apply(ops.add, scaled, _scaled(c, beta)) if c else scaled, dtype)


def _transposed(matrices: Value) -> Value:
    if matrices.rank < 2:
        return matrices
    *leading, row, column = range(matrices.rank)
    return apply(ops.transpose, matrices, perm=(*leading, column, row))


def _scaled(x: Value, factor: float) -> Value:
    if factor == 1:
        return x
    is_float = kind_of(x.dtype) == "f"
    return apply(ops.mul, x, like(x, factor) if is_float else cast(constant(factor), x.dtype))


def _product_plus(a: Value, b: Value, c: Value, shape: tuple[int, ...]) -> Value:
    """Return `a @ b + c` from one operator, which adds before it rounds, so `a @ b` alone may overflow."""
    if math.prod(c.shape[:-1]) == 1:
        return apply(ops.matmul, a, b, expanded(reshape(c, [c.spec.size]), shape[-1:]))
    return apply(ops.matmul, a, b, None, expanded(c, shape))


RULES: dict[str, Rule] = {"Gemm": gemm, "MatMul": with_attributes(ops.matmul)}
