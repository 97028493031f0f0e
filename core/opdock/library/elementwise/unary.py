"""Define the elementwise operators that have one input."""

import math

from opdock.kernels import lang
from opdock.kernels.language.elementary import ROUNDER
from opdock.library.dtypes import (
    BOOL,
    FLOAT64,
    FLOATS,
    INTEGERS,
    ORDERED_INTEGERS,
    UINT64,
    VECTOR_DTYPES,
    Dtypes,
    Function,
)
from opdock.library.elementwise.functions import ElementFunction
from opdock.library.exponentials import exp

SQRT_HALF = math.sqrt(0.5)
GELU_SLOPE = math.sqrt(8 / math.pi)
GELU_EDGE = 6.0
NO_FRACTION = 2.0**52
"""From here on, a float64 has no fraction."""


def gelu(x: lang.Vector) -> lang.Vector:
    """Return the GELU of each lane."""
    # The tail of the normal distribution is 2 to the power of a polynomial. Both are minimax fits.
    size = lang.minimum(GELU_EDGE, abs(x))
    power = lang.fma(
        lang.fma(lang.fma(size, 8.85185273e-06, -5.76448874e-05), size, -0.0004071359), size, 0.00736334361
    )
    power = lang.fma(lang.fma(lang.fma(power, size, -0.0526667535), size, -0.459164292), size, -1.15110886)
    power = lang.fma(power, size, -1.0)
    whole = power + ROUNDER - ROUNDER
    r = power - whole
    series = lang.fma(lang.fma(lang.fma(r, 0.00132647273, 0.00967151299), r, 0.0555073358), r, 0.240222424)
    tail = lang.fma(lang.fma(series, r, 0.693147004), r, 1.0) * lang.power_of_two(whole)
    tail = lang.where(size < GELU_EDGE, tail, 0.0)
    return x * lang.where(x < 0.0, tail, 1.0 - tail)


def relu(x: lang.Vector) -> lang.Vector:
    """Return each lane, or 0 where it is negative. NaN stays NaN."""
    return lang.maximum(0.0, x)


def _clip(x: lang.Vector, low: float, high: float) -> lang.Vector:
    return lang.minimum(high, lang.maximum(low, x))


def _elu(x: lang.Vector, alpha: float) -> lang.Vector:
    series = lang.fma(lang.fma(lang.fma(x, 1 / 40320, 1 / 5040), x, 1 / 720), x, 1 / 120)
    series = lang.fma(lang.fma(lang.fma(series, x, 1 / 24), x, 1 / 6), x, 0.5)
    below = lang.where(x > -0.5, lang.fma(x * x, series, x), exp(x) - 1.0)
    return lang.where(x < 0.0, alpha * below, x)


def scalar_gelu(x: float) -> float:
    return 0.5 * x * (1.0 + math.erf(x * SQRT_HALF))


def _scalar_clip(x: float, low: float, high: float) -> float:
    raised = low if x < low or low != low else x
    return high if raised > high or high != high else raised


def _scalar_sigmoid(x: float) -> float:
    small = math.exp(-abs(x))
    return (small if x < 0.0 else 1.0) / (1.0 + small)


def _rounding(to_integer: Function) -> Function:
    return lambda x: math.copysign(float(to_integer(x)), x) if abs(x) < NO_FRACTION else x


_VECTOR_AND_SCALAR: dict[str, tuple[Function, Function]] = {
    "Abs": (abs, abs),
    "Ceil": (lambda x: -lang.floor(-x), _rounding(math.ceil)),
    "Clip": (_clip, _scalar_clip),
    "Cos": (lang.cos, math.cos),
    "Elu": (_elu, lambda x, alpha: alpha * math.expm1(x) if x < 0.0 else x),
    "Erf": (lang.erf, math.erf),
    "Exp": (exp, math.exp),
    "Floor": (lang.floor, _rounding(math.floor)),
    "Gelu": (gelu, scalar_gelu),
    "GeluTanh": (
        lambda x: x * lang.sigmoid(x * lang.fma(x * x, 0.044715 * GELU_SLOPE, GELU_SLOPE)),
        lambda x: x * _scalar_sigmoid(GELU_SLOPE * (x + 0.044715 * x * x * x)),
    ),
    "HardSigmoid": (
        lambda x, alpha, beta: _clip(lang.fma(x, alpha, beta), 0.0, 1.0),
        lambda x, alpha, beta: _scalar_clip(alpha * x + beta, 0.0, 1.0),
    ),
    "HardSwish": (
        lambda x: x * _clip(lang.fma(x, 1 / 6, 0.5), 0.0, 1.0),
        lambda x: x * _scalar_clip(x / 6 + 0.5, 0.0, 1.0),
    ),
    "LeakyRelu": (
        lambda x, alpha: lang.where(x < 0.0, alpha * x, x),
        lambda x, alpha: alpha * x if x < 0.0 else x,
    ),
    "Log": (lang.log, math.log),
    "Neg": (lambda x: -x, lambda x: -x),
    "Reciprocal": (lambda x: 1.0 / x, lambda x: 1.0 / x if x != 0.0 else math.copysign(math.inf, x)),
    "Relu": (relu, lambda x: 0.0 if x < 0.0 else x),
    "Round": (lang.round, _rounding(round)),
    "Sigmoid": (lang.sigmoid, _scalar_sigmoid),
    "Sin": (lang.sin, math.sin),
    "Sqrt": (lang.sqrt, math.sqrt),
    "Swish": (lambda x, alpha: x * lang.sigmoid(alpha * x), lambda x, alpha: x * _scalar_sigmoid(alpha * x)),
    "Tanh": (lang.tanh, math.tanh),
}

_SCALAR: list[tuple[str, Dtypes, Function]] = [
    ("Abs", ORDERED_INTEGERS, lambda x: lang.wrapping_sub(0, x) if x < 0 else x),
    ("Abs", UINT64, int),
    ("BitwiseNot", INTEGERS, lambda x: ~x),
    ("BitwiseNot", BOOL, lambda x: x == 0),
    ("Expm1", FLOATS, math.expm1),
    ("IsInf", FLOATS, math.isinf),
    ("IsNaN", FLOATS, math.isnan),
    ("Log1p", FLOATS, math.log1p),
    ("Neg", INTEGERS, lambda x: lang.wrapping_sub(0, x)),
    ("Relu", ORDERED_INTEGERS, lambda x: max(x, 0)),
    ("Relu", UINT64, int),
    # Adding 0 keeps NaN, and takes -0.0 to 0.0.
    ("Sign", (*FLOATS, *ORDERED_INTEGERS), lambda x: 1 if x > 0 else -1 if x < 0 else x + 0),
    ("Sign", UINT64, lambda x: x != 0),
    ("Softplus", FLOATS, lambda x: (x if x > 0.0 else 0.0) + math.log1p(math.exp(-abs(x)))),
]


UNARY_FUNCTIONS = [
    *(ElementFunction(name, VECTOR_DTYPES, vector, True) for name, (vector, _) in _VECTOR_AND_SCALAR.items()),
    *(ElementFunction(name, FLOAT64, scalar) for name, (_, scalar) in _VECTOR_AND_SCALAR.items()),
    *(ElementFunction(*each) for each in _SCALAR),
]
