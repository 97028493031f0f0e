"""Rules for the ONNX operators that compute element by element."""

import math
from functools import partial, reduce
from typing import Any

import numpy as np

from opdock import ops
from opdock.graph.ir.building import apply, cast, constant, like, reshape, widen
from opdock.graph.ir.nodes import Value
from opdock.operators.operator import Operator
from opdock.ops.rules import NUMBERS, common_dtype
from opdock.opset.element_types import limits_of
from opdock.opset.lowering.shapes import with_attributes
from opdock.opset.nodes import Node, Rule
from opdock.plugin import kind_of


def _chained(op: Operator, *terms: Value) -> Value:
    return reduce(partial(apply, op), terms)


def _wide_sum(*terms: Value) -> Value:
    common_dtype(NUMBERS, *(term.spec for term in terms))
    return _chained(ops.add, *map(widen, terms))


def _sum(node: Node, *terms: Value) -> Value:
    """Add the terms. Three or more are widened first, since a partial sum might overflow."""
    return cast(_wide_sum(*terms), terms[0].dtype) if len(terms) > 2 else _chained(ops.add, *terms)


def _mean(node: Node, *terms: Value) -> Value:
    total = _wide_sum(*terms)
    return cast(apply(ops.div, total, like(total, len(terms))), terms[0].dtype)


def _pow(node: Node, base: Value, exponent: Value) -> Value:
    dtype, known = base.dtype, exponent.array
    if exponent.dtype == dtype or (
        known is not None and (ops.cast.formula(known, dtype=dtype) == known).all()
    ):
        return apply(ops.pow, base, cast(exponent, dtype))
    wide = np.float64 if "f" in (kind_of(dtype), kind_of(exponent.dtype)) else np.int64
    return cast(apply(ops.pow, cast(base, wide), cast(exponent, wide)), dtype)


def _clip(node: Node, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    if kind_of(x.dtype) == "f":
        # An absent bound is the dtype's finite limit, so an infinity is clipped too.
        largest = float(limits_of(x.dtype).max)
        low = low or cast(constant(node.attrs.get("min", -largest)), x.dtype)
        high = high or cast(constant(node.attrs.get("max", largest)), x.dtype)
        if low.array is not None and high.array is not None:
            return apply(ops.clip, x, low=low.array.item(), high=high.array.item())
    raised = apply(ops.maximum, x, reshape(low, ())) if low else x
    return apply(ops.minimum, raised, reshape(high, ())) if high else raised


def _is_inf(node: Node, x: Value) -> Value:
    signs = [
        sign for sign, name in ((-1, "negative"), (1, "positive")) if node.attrs.get(f"detect_{name}", 1)
    ]
    if len(signs) == 2:
        return apply(ops.isinf, x)
    # With no sign to detect, the comparison is with NaN, which nothing equals.
    return apply(ops.equal, x, like(x, signs[0] * math.inf if signs else math.nan))


def _erf(node: Node, x: Value) -> Value:
    """Lower Erf, which in opset 9 takes integers too."""
    return cast(apply(ops.erf, x if kind_of(x.dtype) == "f" else cast(x, np.float64)), x.dtype)


SELU_DEFAULTS = {"alpha": 1.6732631921768188, "gamma": 1.0507010221481323}


def selu(x: Value, alpha: float, gamma: float) -> Value:
    """Return the scaled exponential linear unit of `x`, rounded once."""
    unscaled = apply(ops.elu, widen(x), alpha=alpha)
    return cast(apply(ops.mul, unscaled, like(unscaled, gamma)), x.dtype)


def _selu(node: Node, x: Value) -> Value:
    return selu(x, **{name: node.attrs.get(name, default) for name, default in SELU_DEFAULTS.items()})


def _celu(node: Node, x: Value) -> Value:
    """Lower Celu. ONNX's function body would divide positive elements by alpha too, which may overflow."""
    wide = widen(x)
    alpha = like(wide, node.attrs.get("alpha", 1.0))
    below_zero = apply(ops.mul, alpha, apply(ops.expm1, apply(ops.div, wide, alpha)))
    return apply(ops.where, apply(ops.less, x, like(x, 0)), cast(below_zero, x.dtype), x)


def _prelu(node: Node, x: Value, slope: Value) -> Value:
    return apply(ops.where, apply(ops.less, x, like(x, 0)), apply(ops.mul, x, slope), x)


def _shrink(node: Node, x: Value) -> Value:
    """Lower Shrink. ONNX's function body would round the attributes to a dtype that may be unsigned."""
    threshold, bias = node.attrs.get("lambd", 0.5), node.attrs.get("bias", 0.0)
    is_float = kind_of(x.dtype) == "f"
    real = widen(x) if is_float else cast(x, np.float64)
    operand = x if not is_float and bias.is_integer() else real  # float64 does not hold every integer
    shift = cast(constant(bias), operand.dtype)
    is_below = apply(ops.less, real, like(real, -threshold))
    is_above = apply(ops.less, like(real, threshold), real)
    unless_below = apply(ops.where, is_above, apply(ops.sub, operand, shift), like(operand, 0))
    return cast(apply(ops.where, is_below, apply(ops.add, operand, shift), unless_below), x.dtype)


def _by_attribute(name: str, default: object, choices: dict[Any, Operator]) -> Rule:
    """Make the rule of a node in which an attribute chooses the operator."""

    def rule(node: Node, *inputs: Value) -> Value:
        if (chosen := node.attrs.get(name, default)) not in choices:
            raise ValueError(f"{name} is {chosen!r}, but must be one of {list(choices)}")
        return apply(choices[chosen], *inputs)

    return rule


_SAME_NAME = (
    *(ops.add, ops.sub, ops.mul, ops.div),
    *(ops.bitwise_and, ops.bitwise_or, ops.bitwise_xor, ops.bitwise_not),
    *(ops.equal, ops.less, ops.less_equal, ops.greater, ops.greater_equal, ops.isnan),
    *(ops.neg, ops.abs, ops.sign, ops.floor, ops.ceil, ops.round, ops.reciprocal, ops.sqrt),
    *(ops.exp, ops.expm1, ops.log, ops.log1p, ops.sin, ops.cos, ops.tanh),
    *(ops.relu, ops.leaky_relu, ops.elu, ops.softplus),
    *(ops.sigmoid, ops.hard_sigmoid, ops.swish, ops.hard_swish),
)

RULES: dict[str, Rule] = {
    **{op.op_type: with_attributes(op) for op in _SAME_NAME},
    "And": with_attributes(ops.bitwise_and),
    "BitShift": _by_attribute("direction", None, {"LEFT": ops.shift_left, "RIGHT": ops.shift_right}),
    "Celu": _celu,
    "Clip": _clip,
    "Erf": _erf,
    "Gelu": _by_attribute("approximate", "none", {"none": ops.gelu, "tanh": ops.gelu_tanh}),
    "IsInf": _is_inf,
    "Max": lambda node, *terms: _chained(ops.maximum, *terms),
    "Mean": _mean,
    "Min": lambda node, *terms: _chained(ops.minimum, *terms),
    "Mod": _by_attribute("fmod", 0, {0: ops.mod, 1: ops.fmod}),
    "Not": with_attributes(ops.bitwise_not),
    "Or": with_attributes(ops.bitwise_or),
    "PRelu": _prelu,
    "Pow": _pow,
    "Selu": _selu,
    "Shrink": _shrink,
    "Sum": _sum,
    "Xor": with_attributes(ops.bitwise_xor),
}
