"""The interpreter and the compiler must give the same bits."""

import contextlib
import functools
import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import opdock as od
from opdock import lang
from opdock.plugin import DTYPES, dtype_of

SIZE = 37  # whole vectors and a tail, at every width
EDGES = [
    0.0,
    -0.0,
    0.5,
    -1.5,
    2.5,
    1.0,
    -1.0,
    2.0**63,
    -(2.0**63),
    2.0**-149,
    65520.0,
    math.inf,
    -math.inf,
    math.nan,
]


def floats(width):
    return hnp.arrays(
        f"f{width // 8}",
        SIZE,
        elements=st.floats(width=width) | st.sampled_from(EDGES) | st.floats(-8, 8, width=width),
        fill=st.nothing(),
    )


def integers(low, high):
    return hnp.arrays(np.int64, SIZE, elements=st.integers(low, high) | st.integers(-3, 3), fill=st.nothing())


@contextlib.contextmanager
def both_backends(width):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPDOCK_VECTOR_WIDTH", str(width))
        devices = od.open("cpu_ref"), od.open("numba_fast")
    with devices[0], devices[1]:
        yield devices


@pytest.fixture(
    scope="module",
    params=[8, pytest.param(4, marks=pytest.mark.slow), pytest.param(16, marks=pytest.mark.slow)],
)
def pair(request):
    with both_backends(request.param) as devices:
        yield devices


@pytest.fixture(scope="module")
def scalar_pair():
    """Scalars do not depend on the width."""
    with both_backends(8) as devices:
        yield devices


# The start of a kernel, and the statement that stores one expression in its row of the output. One kernel
# has many expressions, which then share a compilation and the drawn inputs.
SCALAR_LOOP = (
    """
def kernel(block: od.Block, xs: od.In, ys: od.In, zs: od.In, out: od.Out):
    for i in block.range(xs.size):
        a, b, c = xs[i], ys[i], zs[i]
""",
    "        out[{} * xs.size + i] = {}\n",
)
VECTOR_LOOP = (
    """
def kernel(block: od.Block, xs: od.In, ys: od.In, zs: od.In, out: od.Out):
    for i in block.range(xs.size, block.width):
        n = xs.size - i
        a, b, c, s = xs.load(i, n), ys.load(i, n, 1.5), zs.load_strided(zs.size - 1 - i, -1, n), zs[i] / 3
""",
    "        out.store({} * xs.size + i, {}, n)\n",
)


@functools.cache
def kernel_for(loop, *expressions):
    (start, statement), names = loop, {"od": od, "math": math, "lang": lang}
    exec(start + "".join(statement.format(*each) for each in enumerate(expressions)), names)
    return od.kernel(names["kernel"])


def outcome(dev, kernel, inputs, dtype, rows=1):
    out = dev.empty(rows * len(inputs[0]), dtype)
    dev.launch(kernel, *map(dev.tensor, inputs), out, block_dim=3)
    return out.numpy()


def comparable(array):
    """NumPy's assertions do not know bfloat16's NaN."""
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def assert_same_bits(pair, loop, expressions, inputs, dtype):
    kernel, rows = kernel_for(loop, *expressions), len(expressions)
    results = [comparable(outcome(dev, kernel, inputs, dtype, rows)).reshape(rows, -1) for dev in pair]
    for expression, interpreted, compiled in zip(expressions, *results, strict=True):
        np.testing.assert_array_equal(compiled, interpreted, strict=True, err_msg=expression)
        numbers = ~np.isnan(interpreted)
        assert (np.signbit(compiled[numbers]) == np.signbit(interpreted[numbers])).all(), expression


def guarded(operator):
    return f"a {operator} b if b != 0 else c"


FLOAT_EXPRESSIONS = [
    "a * b + c",
    "a - b",
    "float(a > b)",
    *map(guarded, ["/", "//", "%"]),
    "min(a, b)",
    "max(a, b, c)",
    "abs(a)",
    "-a",
    "(a < b) + 2 * (a == c) + 4 * (a != b) + 8 * bool(a)",
    "math.isnan(a) + 2 * math.isinf(b) + 4 * math.isfinite(c)",
    *(f"math.{name}(a)" for name in ("sqrt", "exp", "log", "sin", "cos", "tanh", "erf", "fabs")),
    *(f"math.{name}(a)" for name in ("log1p", "expm1")),
    *(f"math.{name}(a, b)" for name in ("pow", "fmod")),
    "math.copysign(a, b) if b == b else c",
]


@settings(max_examples=30)
@given(st.tuples(floats(64), floats(64), floats(64)))
def test_float_scalars(scalar_pair, inputs):
    assert_same_bits(scalar_pair, SCALAR_LOOP, FLOAT_EXPRESSIONS, inputs, np.float64)
    roundings = "int(a)", "round(a)", "math.floor(a)", "math.ceil(a)"
    assert_same_bits(scalar_pair, SCALAR_LOOP, roundings, inputs, np.int64)


INTEGER_EXPRESSIONS = [
    *map(guarded, ["//", "%"]),
    "(a & b) ^ (~a | c)",
    "a >> (b & 63)",
    "(a & 255) << (b & 31)",
    "min(a, b)",
    "abs(a)",
    "lang.wrapping_mul(a, b)",
    "lang.wrapping_add(a, b)",
    "lang.wrapping_sub(a, b)",
    "int(float(a))",
]


@settings(max_examples=30)
@given(st.tuples(*[integers(-(2**63) + 1, 2**63 - 1)] * 3))
def test_integer_scalars(scalar_pair, inputs):
    assert_same_bits(scalar_pair, SCALAR_LOOP, INTEGER_EXPRESSIONS, inputs, np.int64)


@pytest.mark.parametrize(("expression", "divisor"), [("a / b", 0.0), ("a / b", -0.0), ("a // b", 0)])
def test_scalar_division_by_zero_fails(scalar_pair, expression, divisor):
    for dev in scalar_pair:
        with pytest.raises(od.LaunchError, match="ZeroDivisionError"):
            outcome(dev, kernel_for(SCALAR_LOOP, expression), [np.array([2, divisor])] * 3, np.float64)


@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=10)
@given(st.data())
def test_loads_widen_and_stores_round_or_wrap(scalar_pair, dtype, data):
    is_float = "float" in dtype
    bits = data.draw(hnp.arrays(f"u{dtype_of(dtype).itemsize}", SIZE, fill=st.nothing()))
    narrow = bits > 0 if dtype == "bool" else bits.view(dtype)
    wide = data.draw(floats(64) if is_float else integers(-(2**63), 2**63 - 1))
    for dev in scalar_pair:
        with np.errstate(all="ignore"):
            widened = narrow.astype(wide.dtype)
            stored = (wide.astype(np.float32) if dtype.endswith("float16") else wide).astype(dtype)
        copy = kernel_for(SCALAR_LOOP, "a")
        np.testing.assert_array_equal(outcome(dev, copy, [narrow] * 3, wide.dtype), widened)
        np.testing.assert_array_equal(comparable(outcome(dev, copy, [wide] * 3, dtype)), comparable(stored))


def test_float16_is_stored_through_float32(scalar_pair):
    just_above_a_tie = np.full(SIZE, 1 + 2.0**-11 + 2.0**-40)
    for dev in scalar_pair:
        assert set(outcome(dev, kernel_for(SCALAR_LOOP, "a"), [just_above_a_tie] * 3, np.float16)) == {1}


VECTOR_FORMS = [
    "({} + {})",
    "({} - {})",
    "({} * {})",
    "({} / {})",
    "(s * {} - 0.1 / {})",
    "(-{} + abs({}))",
    "lang.fma({}, {}, c)",
    "lang.fma({}, s, {})",
    "lang.maximum({}, {})",
    "lang.minimum({}, {})",
    "(lang.interleave({}, b)[0] - lang.interleave(c, {})[1])",
    "lang.sqrt({})",
    "lang.exp({})",
    "lang.erf({})",
    "lang.where({} < {}, a, s)",
    "lang.where(({} >= b) & ~({} == c) | (a != s), 1, b)",
    "lang.where(block.mask(n - 2), {}, {})",
    "block.splat(lang.sum_lanes({}))",
    "block.splat(lang.max_lanes({}))",
]


@settings(max_examples=30)
@given(st.tuples(floats(32), floats(32), floats(32)))
def test_vectors(pair, inputs):
    assert_same_bits(pair, VECTOR_LOOP, [form.format("a", "b") for form in VECTOR_FORMS], inputs, np.float32)


@settings(max_examples=25)
@given(
    st.recursive(
        st.sampled_from("abc"),
        lambda part: st.builds(str.format, st.sampled_from(VECTOR_FORMS), part, part),
        max_leaves=8,
    ),
    st.tuples(floats(32), floats(32), floats(32)),
    st.sampled_from(["float32", "float16", "bfloat16"]).map(dtype_of),
)
def test_generated_vector_programs(pair, expression, inputs, dtype):
    with np.errstate(all="ignore"):
        inputs = [array.astype(dtype) for array in inputs]
    assert_same_bits(pair, VECTOR_LOOP, [expression], inputs, dtype)


@od.kernel
def shuffle(block: od.Block, a: od.In, b: od.In, y: od.Out, offset: int) -> None:
    low, high = lang.interleave(a.load(0), b.load(0))
    y.stream(offset, low)
    y.stream(offset + block.width, high)


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_interleaved_lanes_are_streamed_to_any_place(pair, offset, dtype):
    for dev in pair:
        lanes = np.arange(2 * dev.info.vector_width, dtype=dtype)
        y = dev.empty(offset + lanes.size, dtype)
        dev.launch(shuffle, dev.tensor(lanes[::2]), dev.tensor(lanes[1::2]), y, offset, block_dim=1)
        np.testing.assert_array_equal(y[offset:].numpy(), lanes)


def test_fma_rounds_once(pair):
    a, b, c = np.float32([2**-24 * (1 + 2**-23), 1 - 2**-23, 1 + 2**-23])
    exact = Fraction(float(a)) * Fraction(float(b)) + Fraction(float(c))
    assert exact < Fraction(float(c)) + Fraction(1, 2**24)  # just below a tie, so it rounds down to c
    assert np.float32(float(exact)) != c  # where rounding twice goes up
    for dev in pair:
        inputs = [np.full(SIZE, value) for value in (a, b, c)]
        assert set(outcome(dev, kernel_for(VECTOR_LOOP, "lang.fma(a, b, c)"), inputs, np.float32)) == {c}


@pytest.mark.parametrize(("name", "oracle", "reach"), [("exp", math.exp, 104), ("erf", math.erf, 5)])
def test_elementary_functions_are_within_two_units_in_the_last_place(pair, name, oracle, reach):
    tiny = np.geomspace(1e-30, 1, 20_000)
    x = np.concatenate([np.linspace(-reach, min(reach, 88.7), 400_001), tiny, -tiny]).astype(np.float32)
    got = outcome(pair[1], kernel_for(VECTOR_LOOP, f"lang.{name}(a)"), [x] * 3, np.float32)
    wanted = np.array([oracle(value) for value in x.tolist()])
    assert (np.abs(got - wanted) / np.spacing(np.abs(wanted).astype(np.float32))).max() <= 2
