"""Mathematical functions of one element."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opdock.operators.definition import Array
from opdock.operators.operator import Operator, operator
from opdock.ops.rules import FLOATS, NUMBERS, elementwise, widened


def _defined(op_type: str, function: Callable[[Array], Any], kinds: str, summary: str) -> Operator:
    def formula(x: Array) -> Any:
        return function(widened(x))

    formula.__doc__ = summary
    return operator(op_type, shape=elementwise(kinds), in_place=True)(formula)


def each(function: Callable[[float], float], x: Array) -> Array:
    """For the functions that NumPy lacks."""
    return np.fromiter(map(function, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)


neg = _defined("Neg", np.negative, NUMBERS, "`-x`.")
abs = _defined("Abs", np.abs, NUMBERS, "The absolute value.")
sign = _defined("Sign", np.sign, NUMBERS, "-1, 0 or 1. NaN stays NaN.")
floor = _defined("Floor", np.floor, FLOATS, "Round down.")
ceil = _defined("Ceil", np.ceil, FLOATS, "Round up.")
round = _defined("Round", np.rint, FLOATS, "Round to the nearest whole number, and halves to the even one.")
reciprocal = _defined("Reciprocal", np.reciprocal, FLOATS, "`1 / x`.")
sqrt = _defined("Sqrt", np.sqrt, FLOATS, "The square root.")
exp = _defined("Exp", np.exp, FLOATS, "e to the power `x`.")
expm1 = _defined("Expm1", np.expm1, FLOATS, "`exp(x) - 1`.")
log = _defined("Log", np.log, FLOATS, "The natural logarithm.")
log1p = _defined("Log1p", np.log1p, FLOATS, "`log(1 + x)`.")
sin = _defined("Sin", np.sin, FLOATS, "The sine.")
cos = _defined("Cos", np.cos, FLOATS, "The cosine.")
tanh = _defined("Tanh", np.tanh, FLOATS, "The hyperbolic tangent.")
erf = _defined("Erf", lambda x: each(math.erf, x), FLOATS, "The error function.")
