"""Rules for the products and the convolution into which ONNX Runtime has fused their neighbours.

They are taken apart again here, and the graph passes fuse whatever our operators can take.
"""

from collections.abc import Mapping

from opdock import ops
from opdock.graph.ir.building import apply, cast, like, transposed, widen
from opdock.graph.ir.nodes import Value
from opdock.opset.lowering.contrib.activations import CONV_ACTIVATIONS, GEMM_ACTIVATIONS, Activation
from opdock.opset.lowering.contrib.operands import check_floats, check_input, check_weights
from opdock.opset.lowering.products import gemm
from opdock.opset.lowering.windows import conv
from opdock.opset.nodes import Node, Rule, malformed
from opdock.plugin import UnsupportedError

_NO_ACTIVATION = Activation(lambda x: x)
_PARAMETER_PREFIX = "activation_"


def _activation(node: Node, served: Mapping[str, Activation]) -> Activation:
    if not (name := node.attrs.get("activation")):
        return _NO_ACTIVATION
    if name not in served:
        raise UnsupportedError(f"the activation {name!r}")
    return served[name]


def _fused_conv(
    node: Node, x: Value, w: Value, bias: Value | None = None, residual: Value | None = None
) -> Value:
    function, parameters = _activation(node, CONV_ACTIVATIONS)
    given = node.attrs.get("activation_params", [])
    if len(given) != len(parameters) or not all(isinstance(each, float) for each in given):
        raise malformed(
            node, f"its activation_params is {given}, but its activation takes {len(parameters)} float(s)"
        )
    check_weights(node, "B", bias, w.shape[:1])
    check_floats(x, w, bias, residual)
    y = conv(node, widen(x), widen(w), bias and widen(bias))
    check_input("Z", residual, y.shape)
    total = apply(ops.add, y, widen(residual)) if residual else y
    return cast(function(total, **dict(zip(parameters, given, strict=True))), x.dtype)


def _fused_gemm(node: Node, a: Value, b: Value, c: Value | None = None) -> Value:
    function, defaults = _activation(node, GEMM_ACTIVATIONS)
    given = {
        name.removeprefix(_PARAMETER_PREFIX): value
        for name, value in node.attrs.items()
        if name.startswith(_PARAMETER_PREFIX)
    }
    if unknown := given.keys() - defaults.keys():
        raise malformed(node, f"it has {_PARAMETER_PREFIX}{min(unknown)}, which its activation does not take")
    check_floats(a, b, c)
    check_weights(node, "B", b, ("rows", "columns"))
    check_input("A", a, ("rows", "columns"))
    return cast(function(gemm(node, widen(a), widen(b), c and widen(c)), **{**defaults, **given}), a.dtype)


def _factor(node: Node, name: str, x: Value) -> Value:
    """Return the factor called A or B, with its axes in the order in which they are multiplied."""
    order = [*range(x.rank)]
    if node.attrs.get(f"transBatch{name}"):  # its rows come first, before the axes of the batch
        if x.rank < 3:
            raise ValueError(f"its {name} is {x.spec}; with transBatch{name}, give a rank of 3 or more")
        order = [*order[1:-1], 0, order[-1]]
    if node.attrs.get(f"trans{name}"):
        order[-2:] = reversed(order[-2:])
    return transposed(x, order)


def _fused_matmul(node: Node, a: Value, b: Value) -> Value:
    check_floats(a, b)
    a, b = _factor(node, "A", a), _factor(node, "B", b)
    if (alpha := node.attrs.get("alpha", 1.0)) == 1:
        return apply(ops.matmul, a, b)
    product = apply(ops.matmul, widen(a), widen(b))
    return cast(apply(ops.mul, product, like(product, alpha)), a.dtype)


RULES: dict[str, Rule] = {"FusedConv": _fused_conv, "FusedGemm": _fused_gemm, "FusedMatMul": _fused_matmul}
