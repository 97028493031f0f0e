"""Rules for arithmetic, comparisons and activations."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from opdock import ops
from opdock.graph.ir.building import apply, cast, like
from opdock.graph.ir.nodes import Value
from opdock.operators.operator import Operator
from opdock.plugin import UnsupportedError, kind_of
from opdock.torch.lowering.calls import Call, Operand, Rule, aten, operand, working_dtype

SOFTPLUS_THRESHOLD = 20
"""From here on softplus is its input, to the last bit of a float32."""


def _operands(call: Call, *given: Operand) -> list[Value]:
    """Return operands in the dtype to compute in. Only a number keeps more precision than the result has."""
    dtype = call.dtype
    is_plain = all(isinstance(x, Value) and x.dtype == dtype for x in given) and dtype != np.bool_
    return [operand(x, dtype if is_plain else working_dtype(dtype)) for x in given]


def _direct(op: Operator, **attrs: Any) -> Rule:
    return lambda call, *given: apply(op, *_operands(call, *given), **attrs)


def _in_steps(compute: Callable[[Value], Value]) -> Rule:
    """Make the rule of a function of several steps, between which nothing may be rounded."""
    return lambda call, x: compute(cast(x, working_dtype(call.dtype)))


def _with_alpha(op: Operator) -> Rule:
    def rule(call: Call, a: Operand, b: Operand, alpha: float = 1) -> Value:
        if type(alpha) in (int, float) and alpha == 1:
            return apply(op, *_operands(call, a, b))
        first, second, factor = _operands(call, a, b, alpha)
        return apply(op, first, apply(ops.mul, second, factor))

    return rule


def _require_safe_divisor(call: Call, divisor: Operand) -> None:
    if kind_of(call.dtype) != "f" and (isinstance(divisor, Value) or not divisor):
        raise UnsupportedError("its integer divisor may be 0, for which torch raises an error")


def _divide(call: Call, a: Operand, b: Operand, rounding_mode: str | None = None) -> Value:
    _require_safe_divisor(call, b)
    dividend, divisor = _operands(call, a, b)
    quotient = apply(ops.div, dividend, divisor)
    if rounding_mode != "floor":
        return _truncate(call, cast(quotient, call.dtype)) if rounding_mode else quotient
    # As in Python, the remainder comes off first, since the rounded quotient may lie past a whole number.
    zero, rest = like(divisor, 0), apply(ops.fmod, dividend, divisor)
    whole = apply(ops.div, apply(ops.sub, dividend, rest), divisor)
    signs_differ = apply(ops.bitwise_xor, apply(ops.less, rest, zero), apply(ops.less, divisor, zero))
    is_above = apply(ops.bitwise_and, signs_differ, cast(rest, np.bool_))
    floored = _rounding(ops.round)(call, apply(ops.sub, whole, cast(is_above, whole.dtype)))
    return apply(ops.where, apply(ops.equal, divisor, zero), quotient, floored)


def _remainder(op: Operator) -> Rule:
    def rule(call: Call, a: Operand, b: Operand) -> Value:
        _require_safe_divisor(call, b)
        return apply(op, *(operand(x, call.dtype) for x in (a, b)))

    return rule


def _reciprocal_root(x: Value) -> Value:
    return apply(ops.reciprocal, apply(ops.sqrt, x))


def _power(call: Call, base: Operand, exponent: Operand) -> Value:
    x, power = _operands(call, base, exponent)
    if type(exponent) is float and abs(exponent) == 0.5:  # torch takes a root, which differs at -inf
        return apply(ops.sqrt, x) if exponent > 0 else _reciprocal_root(x)
    return apply(ops.pow, x, power)


def _rounding(op: Operator) -> Rule:
    return lambda call, x: apply(op, x) if kind_of(x.dtype) == "f" else x


def _truncate(call: Call, x: Value) -> Value:
    if kind_of(x.dtype) != "f":
        return x
    return apply(ops.where, apply(ops.less, x, like(x, 0)), apply(ops.ceil, x), apply(ops.floor, x))


def _sign(x: Value) -> Value:
    signs = apply(ops.sign, x)
    return apply(ops.where, apply(ops.isnan, x), like(x, 0), signs) if kind_of(x.dtype) == "f" else signs


def _logarithm(base: float) -> Rule:
    return _in_steps(lambda x: apply(ops.div, apply(ops.log, x), like(x, math.log(base))))


def _comparison(op: Operator, *, is_negated: bool = False) -> Rule:
    def rule(call: Call, a: Operand, b: Operand) -> Value:
        dtype = call.compared_dtype
        result = apply(
            op, *(cast(operand(x, dtype), np.uint8 if dtype == np.bool_ else dtype) for x in (a, b))
        )
        return apply(ops.bitwise_not, result) if is_negated else result

    return rule


def _bitwise(op: Operator) -> Rule:
    """Make the rule of a bitwise operator, or of a logical one, whose operands become bools."""
    return lambda call, *given: apply(op, *(operand(x, call.dtype) for x in given))


def _test_of_floats(op: Operator) -> Rule:
    return lambda call, x: apply(op, x if kind_of(x.dtype) == "f" else cast(x, np.float32))


def _clamp(call: Call, x: Value, low: Operand | None = None, high: Operand | None = None) -> Value:
    x, bounds = cast(x, call.dtype), [each for each in (low, high) if each is not None]
    if kind_of(x.dtype) == "f" and all(type(each) in (int, float) and each == each for each in bounds):
        limits: Any = {"low": low, "high": high}
        return apply(ops.clip, x, **{name: float(each) for name, each in limits.items() if each is not None})
    for op, bound in ((ops.maximum, low), (ops.minimum, high)):
        x = x if bound is None else apply(op, x, operand(bound, x.dtype))
    return x


def _elu(call: Call, x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    if input_scale != 1:
        x = cast(x, working_dtype(x.dtype))
        below = apply(ops.mul, apply(ops.expm1, apply(ops.mul, x, like(x, input_scale))), like(x, alpha))
        y = apply(ops.where, apply(ops.greater, x, like(x, 0)), x, below)
    else:
        y = apply(ops.elu, x if scale == 1 else cast(x, working_dtype(x.dtype)), alpha=float(alpha))
    return y if scale == 1 else apply(ops.mul, y, like(y, scale))


def _softplus(call: Call, x: Value, beta: float = 1, threshold: float = SOFTPLUS_THRESHOLD) -> Value:
    if (beta, threshold) == (1, SOFTPLUS_THRESHOLD) and x.dtype != np.float64:
        return apply(ops.softplus, x)
    x = cast(x, working_dtype(x.dtype))
    scaled = apply(ops.mul, x, like(x, beta))
    smooth = apply(ops.div, apply(ops.softplus, scaled), like(x, beta))
    return apply(ops.where, apply(ops.greater, scaled, like(x, threshold)), x, smooth)


def _where(call: Call, condition: Value, a: Operand, b: Operand) -> Value:
    return apply(ops.where, cast(condition, np.bool_), operand(a, call.dtype), operand(b, call.dtype))


_FOR_TENSOR_OR_NUMBER: dict[Any, Rule] = {
    aten.add: _with_alpha(ops.add),
    aten.sub: _with_alpha(ops.sub),
    aten.mul: _direct(ops.mul),
    aten.div: _divide,
    aten.true_divide: _divide,
    aten.remainder: _remainder(ops.mod),
    aten.fmod: _remainder(ops.fmod),
    aten.eq: _comparison(ops.equal),
    aten.ne: _comparison(ops.equal, is_negated=True),
    aten.lt: _comparison(ops.less),
    aten.le: _comparison(ops.less_equal),
    aten.gt: _comparison(ops.greater),
    aten.ge: _comparison(ops.greater_equal),
    aten.bitwise_and: _bitwise(ops.bitwise_and),
    aten.bitwise_or: _bitwise(ops.bitwise_or),
    aten.bitwise_xor: _bitwise(ops.bitwise_xor),
}
_OF_ONE_NAME = (
    *("abs", "cos", "erf", "exp", "expm1", "log", "log1p", "maximum", "minimum", "neg", "reciprocal"),
    *("relu", "sigmoid", "sin", "sqrt", "tanh"),
)

RULES: dict[Any, Rule] = {
    **{
        getattr(op, form): rule for op, rule in _FOR_TENSOR_OR_NUMBER.items() for form in ("Tensor", "Scalar")
    },
    **{getattr(aten, name).default: _direct(getattr(ops, name)) for name in _OF_ONE_NAME},
    **{getattr(aten, name).default: _rounding(getattr(ops, name)) for name in ("ceil", "floor", "round")},
    **dict.fromkeys((aten.pow.Tensor_Tensor, aten.pow.Tensor_Scalar, aten.pow.Scalar), _power),
    **dict.fromkeys((aten.clamp.default, aten.clamp.Tensor), _clamp),
    **dict.fromkeys((aten.bitwise_not.default, aten.logical_not.default), _bitwise(ops.bitwise_not)),
    aten.div.Tensor_mode: _divide,
    aten.elu.default: _elu,
    aten.gelu.default: lambda call, x, approximate="none": apply(
        ops.gelu if approximate == "none" else ops.gelu_tanh, x
    ),
    aten.hardsigmoid.default: _direct(ops.hard_sigmoid, alpha=1 / 6, beta=0.5),
    aten.hardswish.default: _direct(ops.hard_swish),
    aten.hardtanh.default: lambda call, x, low=-1, high=1: _clamp(call, x, low, high),
    aten.isinf.default: _test_of_floats(ops.isinf),
    aten.isnan.default: _test_of_floats(ops.isnan),
    aten.leaky_relu.default: lambda call, x, slope=0.01: apply(ops.leaky_relu, x, alpha=float(slope)),
    aten.log10.default: _logarithm(10),
    aten.log2.default: _logarithm(2),
    aten.logical_and.default: _bitwise(ops.bitwise_and),
    aten.logical_or.default: _bitwise(ops.bitwise_or),
    aten.logical_xor.default: _bitwise(ops.bitwise_xor),
    aten.rsqrt.default: _in_steps(_reciprocal_root),
    aten.sign.default: _in_steps(_sign),
    aten.silu.default: _direct(ops.swish),
    aten.softplus.default: _softplus,
    aten.trunc.default: _truncate,
    aten.where.self: _where,
    torch.ops.prims.convert_element_type.default: lambda call, x, dtype: x,
}
