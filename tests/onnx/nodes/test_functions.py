"""Functions of one element, and activations."""

import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import strategies as st

from support.node_draws import (
    BACKENDS,
    EVERY_KIND,
    FLAGS,
    each,
    exact,
    is_float,
    rounded,
    run_node,
    shapes_within,
)
from support.nodes import TENSOR_DTYPES, node_test, shapes, tensors

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

FLOAT8 = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")


def by_math(function):
    """Extend a function of `math` to arrays, with IEEE's results in place of Python's errors."""

    def total(x):
        try:
            return function(x)
        except OverflowError:
            return math.copysign(math.inf, function(math.copysign(1, x)))
        except ValueError:
            return x * math.inf if function is math.atanh and abs(x) == 1 else math.nan

    return lambda x: each(total, x).astype(np.float64)


def logistic(x):
    return 1 / (1 + np.exp(-x))


def gelu(x, approximate="none"):
    if approximate == "tanh":
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x / 2 * (1 + by_math(math.erf)(x / math.sqrt(2)))


IN_MATH = ("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Sinh", "Tan")
FORMULAS = {
    **{name: by_math(getattr(math, name.lower())) for name in (*IN_MATH, "Sin", "Cos", "Tanh", "Erf")},
    "Abs": abs,
    "Ceil": np.ceil,
    "Celu": lambda x, alpha=1.0: np.maximum(0, x) + np.minimum(0, alpha * np.expm1(x / alpha)),
    "Elu": lambda x, alpha=1.0: np.where(x < 0, alpha * np.expm1(x), x),
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Floor": np.floor,
    "Gelu": gelu,
    "HardSigmoid": lambda x, alpha=0.20000000298023224, beta=0.5: np.clip(alpha * x + beta, 0, 1),
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "LeakyRelu": lambda x, alpha=0.009999999776482582: np.where(x < 0, alpha * x, x),
    "Log": np.log,
    "Log1p": np.log1p,
    "Mish": lambda x: x * np.tanh(np.log1p(np.exp(x))),
    "Neg": lambda x: -x,
    "Reciprocal": lambda x: 1 / x,
    "Relu": lambda x: np.maximum(x, 0),
    "Round": np.rint,
    "Selu": lambda x, alpha=1.67326319217681884765625, gamma=1.05070102214813232421875: (
        gamma * np.where(x > 0, x, alpha * np.expm1(x))
    ),
    "Sigmoid": logistic,
    "Sign": np.sign,
    "Softplus": lambda x: np.maximum(x, 0) + np.log1p(np.exp(-abs(x))),
    "Softsign": lambda x: x / (1 + abs(x)),
    "Sqrt": np.sqrt,
    "Swish": lambda x, alpha=1.0: x * logistic(alpha * x),
    "ThresholdedRelu": lambda x, alpha=1.0: np.where(x > alpha, x, 0),
}
ATTRIBUTES = {
    **dict.fromkeys(("alpha", "beta", "gamma"), st.sampled_from([0.5, 2.0, 0.125])),
    "approximate": st.sampled_from(["none", "tanh"]),
}
DEPARTS_AT_EXTREMES = {"Sign": "the sign of a float16 NaN is 0"}
"""How ONNX Runtime departs from the specification for NaN, the infinities or the largest numbers."""


def draw_attributes(draw, form):
    return {name: draw(ATTRIBUTES[name]) for name in form.schema.attributes if draw(st.booleans())}


@node_test(*FORMULAS, examples=0.5)
def test_functions(draw, form):
    kind, attrs = draw(st.sampled_from(EVERY_KIND)), draw_attributes(draw, form)
    x = draw(tensors(form.dtype, shapes(), [kind]))
    wanted = rounded(FORMULAS[form.op_type](exact(x), **attrs), x.dtype)
    departure = DEPARTS_AT_EXTREMES.get(form.op_type) if kind == "extreme" else None
    if form.op_type == "Gelu" and x.dtype == float:
        departure = "it runs ONNX's function body, whose constants are float32"
    return form.node(x, **attrs).giving(wanted, unlike_runtime=departure)


@node_test("SwiGLU", "GeGLU")
def test_gated_activations(draw, form):
    gate, attrs = draw(tensors(form.dtype, shapes())), draw_attributes(draw, form)
    linear = draw(tensors(form.dtype, gate.shape))
    activated = FORMULAS["Swish" if form.op_type == "SwiGLU" else "Gelu"](exact(gate), **attrs)
    return form.node(gate, linear, **attrs).giving(rounded(activated * exact(linear), form.dtype))


@node_test("PRelu")
def test_prelu(draw, form):
    x = draw(tensors(form.dtype, shapes(), EVERY_KIND))
    slope = draw(tensors(form.dtype, shapes_within(x.shape)))
    return form.node(x, slope).giving(rounded(each(lambda x, s: x * s if x < 0 else x, x, slope), x.dtype))


@node_test("Shrink")
def test_shrink(draw, form):
    kind = draw(st.sampled_from(EVERY_KIND))
    x = draw(tensors(form.dtype, shapes(), [kind]))
    threshold = draw(st.sampled_from([None, 0.0, 1.5, 2.0]))
    bias = draw(st.sampled_from([None, 1.0] if kind == "extreme" else [None, 1.0, 0.5]))
    edge, shift = 0.5 if threshold is None else threshold, int(bias) if bias == 1 else bias or 0
    wanted = each(lambda x: x + shift if x < -edge else x - shift if x > edge else 0, x)
    departure = (
        "it computes in float32" if x.dtype == float or (kind == "extreme" and x.dtype.kind != "f") else None
    )
    return form.node(x, lambd=threshold, bias=bias).giving(rounded(wanted, x.dtype), unlike_runtime=departure)


@node_test("IsNaN", "IsInf", dtypes=(*TENSOR_DTYPES, *FLOAT8))
def test_nan_and_infinity_are_found(draw, form):
    x = draw(tensors(form.dtype, shapes(), ["extreme"]))
    if form.op_type == "IsNaN":
        return form.node(x).giving(exact(x) != exact(x))
    negative, positive = draw(FLAGS), draw(FLAGS)
    wanted = (exact(x) == -np.inf) & (negative != 0) | (exact(x) == np.inf) & (positive != 0)
    return form.node(x, detect_negative=negative, detect_positive=positive).giving(wanted)


@node_test("Clip", examples=2)
def test_clip(draw, form):
    x = draw(tensors(form.dtype, shapes(), EVERY_KIND))
    low, high = (draw(st.none() | tensors(form.dtype, (), ["ties"])) for _ in range(2))
    limits = (ml_dtypes.finfo if is_float(x.dtype) else np.iinfo)(x.dtype)
    lowest = exact(np.array(limits.min, x.dtype) if low is None else low)
    highest = exact(np.array(limits.max, x.dtype) if high is None else high)
    wanted = rounded(np.minimum(np.maximum(exact(x), lowest), highest), x.dtype)
    if form.opset >= 11:
        return form.node(x, low, high).giving(wanted)
    low, high = (None if bound is None else float(bound) for bound in (low, high))
    departure = "it refuses bounds that cross" if lowest > highest else None
    if x.dtype == np.float16 and np.isinf(x).any():
        departure = "it takes float32's limits for absent bounds"
    return form.node(x, min=low, max=high).giving(wanted, unlike_runtime=departure)


@pytest.mark.parametrize(("opset", "constants"), [(7, ()), (13, ()), (13, [1])])
@pytest.mark.parametrize("backend", BACKENDS)
def test_an_absent_bound_is_the_largest_finite_number(backend, opset, constants):
    x = np.float32([np.inf, -np.inf, 2])
    inputs, attrs = ([x], {"min": 0.0}) if opset < 11 else ([x, np.zeros((), np.float32)], {})
    (y,) = run_node(backend, "Clip", opset, *inputs, constants=constants, **attrs)
    assert y.tolist() == [np.finfo(np.float32).max, 0, 2]


@pytest.mark.parametrize("op_type", ["Tan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"])
@pytest.mark.parametrize(("dtype", "ulps"), [(np.float32, 1), (np.float64, 8)])
@pytest.mark.parametrize("backend", BACKENDS)
def test_composed_functions_are_accurate_over_the_whole_range(backend, dtype, ulps, op_type):
    limits = np.finfo(dtype)
    sizes = 2.0 ** np.linspace(limits.minexp - limits.nmant, limits.maxexp - 1e-6, 5000)
    near_one = 2.0 ** -np.linspace(0, limits.nmant, 200)
    edges = [0, math.pi / 2, math.pi, 89.4, 710.4, 710.5, limits.max, np.inf, np.nan]
    x = np.concatenate([sizes, 1 - near_one, 1 + near_one, np.linspace(0, 40, 2000), edges]).astype(dtype)
    x = np.concatenate([x, -x])
    (y,) = run_node(backend, op_type, 22, x)
    wanted = getattr(np, op_type.lower())(x.astype(np.longdouble)).astype(dtype)
    np.testing.assert_allclose(y, wanted, ulps * limits.eps, limits.smallest_subnormal)
    assert (np.signbit(y) == np.signbit(wanted))[~np.isnan(wanted)].all()
