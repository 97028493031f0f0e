"""Rules for ONNX Runtime's forms of GELU, and the activations that it fuses into products."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from opdock import ops
from opdock.graph.ir.building import apply, cast, like
from opdock.graph.ir.nodes import Value
from opdock.operators.operator import Operator
from opdock.opset.lowering.contrib.operands import check_floats, check_weights, widen_unless_product
from opdock.opset.lowering.elementwise import SELU_DEFAULTS, selu
from opdock.opset.nodes import Node, Rule


class Activation(NamedTuple):
    """A function that a fused node can end with."""

    function: Callable[..., Value]
    """It takes a value, and each parameter by name."""
    defaults: Mapping[str, float] = {}
    """Its parameters in order, with ONNX's defaults."""


def _softsign(x: Value) -> Value:
    return apply(ops.div, x, apply(ops.add, apply(ops.abs, x), like(x, 1)))


def _thresholded_relu(x: Value, alpha: float) -> Value:
    return apply(ops.where, apply(ops.greater, x, like(x, alpha)), x, like(x, 0))


_IN_BOTH = {
    "Relu": Activation(partial(apply, ops.relu)),
    "LeakyRelu": Activation(partial(apply, ops.leaky_relu), {"alpha": 0.01}),
    "Sigmoid": Activation(partial(apply, ops.sigmoid)),
    "HardSigmoid": Activation(partial(apply, ops.hard_sigmoid), {"alpha": 0.2, "beta": 0.5}),
    "Tanh": Activation(partial(apply, ops.tanh)),
}
CONV_ACTIVATIONS = _IN_BOTH | {
    "Clip": Activation(partial(apply, ops.clip), {"low": -np.inf, "high": np.inf}),
    "HardSwish": Activation(partial(apply, ops.hard_swish)),
}
GEMM_ACTIVATIONS = _IN_BOTH | {
    "Elu": Activation(partial(apply, ops.elu), {"alpha": 1.0}),
    "Selu": Activation(selu, SELU_DEFAULTS),
    "Softplus": Activation(partial(apply, ops.softplus)),
    "Softsign": Activation(_softsign),
    "ThresholdedRelu": Activation(_thresholded_relu, {"alpha": 1.0}),
}


def _gelu(op: Operator, node: Node, x: Value, bias: Value | None = None) -> Value:
    if not bias:
        return apply(op, x)
    check_weights(node, "bias", bias, ("hidden size",))
    check_floats(x, bias)
    if x.shape[-1:] != bias.shape:
        raise ValueError(f"its input is {x.spec}; give one whose last axis has the bias's {bias.shape[0]}")
    wide = widen_unless_product(x)
    return cast(apply(op, apply(ops.add, wide, cast(bias, wide.dtype))), x.dtype)


def _quick_gelu(node: Node, x: Value) -> Value:
    return apply(ops.swish, x, alpha=node.attrs.get("alpha", float(np.float32(1.702))))


RULES: dict[str, Rule] = {
    "BiasGelu": partial(_gelu, ops.gelu),
    "FastGelu": partial(_gelu, ops.gelu_tanh),
    "Gelu": partial(_gelu, ops.gelu),
    "QuickGelu": _quick_gelu,
}
