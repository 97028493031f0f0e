"""Define the operators that stand for a chain of elementwise ones, alone or after a product."""

from typing import Any

from opdock import ops
from opdock.library.elementwise import chains
from opdock.operators.definition import Array
from opdock.operators.operator import Operator, operator
from opdock.ops import activations, elementwise, functions, products
from opdock.ops.rules import broadcast
from opdock.ops.windows import Layout, Pads, Pair, Positive
from opdock.plugin import TensorSpec, dtype_of

ELEMENTWISE = {
    op
    for module in (activations, elementwise, functions)
    for op in vars(module).values()
    if isinstance(op, Operator)
}
"""The built-in operators that compute each element from the same one of their broadcast inputs."""
_BY_OP_TYPE = {op.op_type: op for op in ELEMENTWISE}


def _last_result(*inputs: TensorSpec, chain: str) -> TensorSpec:
    return TensorSpec(broadcast(*(x.shape for x in inputs)), dtype_of(chains.steps_of(chain)[-1].dtype))


@operator(chains.OP_TYPE, shape=_last_result)
def fused_elementwise(*inputs: Array, chain: str) -> Any:
    """Apply the steps of a chain in turn. Each rounds its result to its own dtype."""
    results: dict[str, Any] = {}
    for name, dtype, op_type, operands, attributes in chains.steps_of(chain):
        op = _BY_OP_TYPE[op_type]
        values = [dtype] if op is ops.cast else attributes
        attrs: dict[str, Any] = dict(zip(op._definition.attribute_names, values, strict=False))
        arrays = (results[each] if each in results else inputs[int(each[1:])] for each in operands)
        results[name] = op.formula(*arrays, **attrs)
    return results[name]


def _of_matmul(a: TensorSpec, b: TensorSpec, *others: TensorSpec | None, chain: str) -> TensorSpec:
    return TensorSpec(products.product_shape(a, b), a.dtype)


@operator("MatMulWithChain", shape=_of_matmul)
def matmul_with_chain(
    a: Array, b: Array, bias: Array | None = None, residual: Array | None = None, *operands: Array, chain: str
) -> Any:
    """Apply a chain whose first input is the result of `matmul`, and whose others are the operands."""
    return fused_elementwise.formula(ops.matmul.formula(a, b, bias, residual), *operands, chain=chain)


def _of_conv(x: TensorSpec, w: TensorSpec, *others: TensorSpec | None, **attrs: Any) -> TensorSpec:
    return TensorSpec(products.convolved_shape(x, w, attrs), x.dtype)


@operator("Conv2DWithChain", shape=_of_conv)
def conv2d_with_chain(
    x: Array,
    w: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    *operands: Array,
    strides: Pair,
    pads: Pads,
    dilations: Pair,
    groups: Positive,
    layout: Layout,
    chain: str,
) -> Any:
    """Apply a chain whose first input is the result of `conv2d`, and whose others are the operands."""
    window: dict[str, Any] = {"strides": strides, "pads": pads, "dilations": dilations}
    product = ops.conv2d.formula(x, w, bias, residual, groups=groups, layout=layout, **window)
    return fused_elementwise.formula(product, *operands, chain=chain)


WITH_CHAIN = {ops.matmul: matmul_with_chain, ops.conv2d: conv2d_with_chain}
"""For each product, the operator that ends it with a chain."""
