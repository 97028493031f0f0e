"""Arithmetic, logic and comparisons of tensors that broadcast."""

import functools
import math
import operator
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import strategies as st

from support.node_draws import (
    EVERY_KIND,
    allowed_dtypes,
    broadcasting_shapes,
    each,
    exact,
    is_float,
    largest_finite,
    rounded,
)
from support.nodes import TENSOR_DTYPES, node_test, shapes, tensors

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

OPERATIONS = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "And": operator.and_,
    "Or": operator.or_,
    "Xor": operator.xor,
    "BitwiseAnd": operator.and_,
    "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
}
COMPARISONS = {
    "Equal": operator.eq,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
}


def draw_operands(draw, form, count=2, kinds=EVERY_KIND):
    return [draw(tensors(form.dtype, shape, kinds)) for shape in draw(broadcasting_shapes(count))]


def draw_division(draw, form):
    """Integers are not divided by 0, which is undefined, nor by -1, which overflows."""
    a, b = draw_operands(draw, form)
    return a, b if is_float(b.dtype) else np.where(np.isin(b, [0, -1]), 2, b).astype(b.dtype)


@node_test(*OPERATIONS, examples=0.5)
def test_operations(draw, form):
    a, b = draw_operands(draw, form)
    return form.node(a, b).giving(rounded(each(OPERATIONS[form.op_type], a, b), form.dtype))


@node_test(*COMPARISONS, dtypes=(*TENSOR_DTYPES, "object"), examples=0.5)
def test_comparisons(draw, form):
    a, b = draw_operands(draw, form)
    return form.node(a, b).giving(each(COMPARISONS[form.op_type], a, b).astype(bool))


@node_test("Not", "BitwiseNot", examples=0.5)
def test_inversions(draw, form):
    x = draw(tensors(form.dtype, shapes(), EVERY_KIND))
    return form.node(x).giving(rounded(each(operator.not_ if x.dtype == bool else operator.inv, x), x.dtype))


@node_test("Div")
def test_division(draw, form):
    a, b = draw_division(draw, form)
    quotient = exact(a) / exact(b) if is_float(a.dtype) else each(Fraction, a, b)
    return form.node(a, b).giving(rounded(quotient, form.dtype))


@node_test("Mod")
def test_remainders(draw, form):
    a, b = draw_division(draw, form)
    fmod = 1 if is_float(a.dtype) and form.opset < 28 else draw(st.sampled_from([None, 0, 1]))

    def remainder(x, y):
        if y == 0 or math.isnan(y) or not math.isfinite(x):
            return math.nan
        return abs(x) % abs(y) * (-1 if x < 0 else 1) if fmod else x % y

    return form.node(a, b, fmod=fmod).giving(rounded(each(remainder, a, b), form.dtype))


@node_test("Pow", examples=2)
def test_powers(draw, form):
    base_shape, exponent_shape = draw(broadcasting_shapes(2))
    others = allowed_dtypes(form.schema.inputs[1], TENSOR_DTYPES) if form.opset >= 12 else [form.dtype]
    exponent = draw(tensors(draw(st.just(form.dtype) | st.sampled_from(others)), exponent_shape, ["ties"]))
    base = draw(tensors(form.dtype, base_shape))
    if not is_float(base.dtype):  # a power that is NaN or infinite is no integer
        base = np.array(abs(base) + 1 if is_float(exponent.dtype) else np.where(base, base, 1), base.dtype)
    return form.node(base, exponent).giving(rounded(base.astype(float) ** exponent.astype(float), base.dtype))


@node_test("BitShift")
def test_shifts(draw, form):
    x, counts = draw_operands(draw, form)
    counts = np.array(exact(counts) % (8 * x.itemsize), x.dtype)
    direction = draw(st.sampled_from(["LEFT", "RIGHT"]))
    shifted = each(operator.lshift if direction == "LEFT" else operator.rshift, x, counts)
    return form.node(x, counts, direction=direction).giving(rounded(shifted, x.dtype))


@node_test("Sum", "Mean", "Max", "Min")
def test_any_number_of_operands(draw, form):
    count, is_sum = draw(st.integers(1, 4)), form.op_type in ("Sum", "Mean")
    # Wider floats may overflow on the way to a sum, in an order that the specification leaves open.
    kinds = EVERY_KIND if form.dtype == np.float16 or not is_sum else ("ordinary", "ties")
    terms = draw_operands(draw, form, count, kinds)
    if form.opset < 8:
        terms = [np.array(term) for term in np.broadcast_arrays(*terms)]
    combine = {"Max": np.maximum, "Min": np.minimum}.get(form.op_type, np.add)
    total = functools.reduce(combine, (exact(term)[None] for term in np.broadcast_arrays(*terms)))[0]
    wanted = rounded(total / count if form.op_type == "Mean" else total, form.dtype)
    return form.node(*terms).giving(wanted).with_scale(largest_finite(*terms) ** 0.5 if is_sum else 1)
