"""Rules for the mathematical functions that no operator computes, in terms of those that one does.

They compute in float64, in forms that neither cancel near 0 nor overflow before their result does.
"""

import math
from collections.abc import Callable

import numpy as np

from opdock import ops
from opdock.graph.ir.building import apply, cast, like
from opdock.graph.ir.nodes import Value
from opdock.ops.rules import FLOATS, common_dtype
from opdock.opset.nodes import Node, Rule

_LARGE = 2.0**28
"""From here on, 1 is lost beside a square in float64."""


def _tan(x: Value) -> Value:
    return apply(ops.div, apply(ops.sin, x), apply(ops.cos, x))


def _cosh(x: Value) -> Value:
    """Return `h + 1 / (4 h)` for `h = exp(|x|) / 2`. That is made from its root, lest `exp` overflow."""
    half = like(x, 0.5)
    root = apply(ops.exp, apply(ops.mul, apply(ops.abs, x), half))
    growing = apply(ops.mul, apply(ops.mul, root, half), root)
    return apply(ops.add, growing, apply(ops.div, like(x, 0.25), growing))


def _sinh(x: Value) -> Value:
    return apply(ops.mul, apply(ops.tanh, x), _cosh(x))


def _asinh(x: Value) -> Value:
    """Return `log1p(a + a**2 / (1 + sqrt(1 + a**2)))` for `a = |x|`, with the sign of `x`."""
    size, one = apply(ops.abs, x), like(x, 1)
    square = apply(ops.mul, size, size)
    root_less_one = apply(ops.div, square, apply(ops.add, one, apply(ops.sqrt, apply(ops.add, one, square))))
    moderate = apply(ops.log1p, apply(ops.add, size, root_less_one))
    return _with_sign_of(x, _log_of_double_if_large(size, moderate))


def _acosh(x: Value) -> Value:
    """Return `log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1))`, which is NaN below 1."""
    below, above = apply(ops.sub, x, like(x, 1)), apply(ops.add, x, like(x, 1))
    root = apply(ops.mul, apply(ops.sqrt, below), apply(ops.sqrt, above))
    return _log_of_double_if_large(x, apply(ops.log1p, apply(ops.add, below, root)))


def _atanh(x: Value) -> Value:
    """Return `log1p(2 a / (1 - a)) / 2` for `a = |x|`, with the sign of `x`."""
    size = apply(ops.abs, x)
    ratio = apply(ops.div, apply(ops.add, size, size), apply(ops.sub, like(x, 1), size))
    return _with_sign_of(x, apply(ops.mul, apply(ops.log1p, ratio), like(x, 0.5)))


def _log_of_double_if_large(x: Value, otherwise: Value) -> Value:
    """Return `log(2 x)` where `x` is large. Asinh and Acosh equal that there, and their formulas overflow."""
    log_of_double = apply(ops.add, apply(ops.log, x), like(x, math.log(2)))
    return apply(ops.where, apply(ops.greater, x, like(x, _LARGE)), log_of_double, otherwise)


def _with_sign_of(x: Value, size: Value) -> Value:
    """Return an odd function of `x` from its value at `|x|`. A zero keeps its sign, and NaN stays NaN."""
    zero = like(x, 0)
    unless_positive = apply(ops.where, apply(ops.less, x, zero), apply(ops.neg, size), x)
    return apply(ops.where, apply(ops.greater, x, zero), size, unless_positive)


def _in_float64(function: Callable[[Value], Value]) -> Rule:
    def rule(node: Node, x: Value) -> Value:
        dtype = common_dtype(FLOATS, x.spec)
        return cast(function(cast(x, np.float64)), dtype)

    return rule


RULES: dict[str, Rule] = {
    "Acosh": _in_float64(_acosh),
    "Asinh": _in_float64(_asinh),
    "Atanh": _in_float64(_atanh),
    "Cosh": _in_float64(_cosh),
    "Sinh": _in_float64(_sinh),
    "Tan": _in_float64(_tan),
}
