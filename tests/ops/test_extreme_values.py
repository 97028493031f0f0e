"""Values at the edges of their dtypes: sums and squares out of range, ties, and odd bytes for true."""

import decimal
import itertools
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opdock as od
from opdock import ops
from opdock.plugin import DTYPES, dtype_of, kind_of
from support import assert_close
from support.graphs import normal

FLOATS = [name for name in DTYPES if kind_of(dtype_of(name)) == "f"]
SLOW = pytest.mark.slow


@pytest.fixture(
    scope="module",
    params=["cpu_ref", "checked_library", "checked_tuned", pytest.param("numba_fast", marks=SLOW)],
)
def dev(request):
    """The formulas, the library and the tuned kernels. The quick tier spares the compiler."""
    with od.open(request.param, fallback="error") as device:
        yield device


def run(dev, op, *arrays, **attrs):
    return op(*map(dev.tensor, arrays), **attrs).numpy()


def exactly(function, x):
    """Compute on decimals, whose exponents have all the room that is needed, and round to the dtype."""
    decimals = np.vectorize(lambda value: decimal.Decimal(float(value)), otypes=[object])(x)
    return np.asarray(function(decimals), np.float64).astype(x.dtype)


def rms_norm(rows, epsilon):
    return rows / np.sqrt((rows * rows).mean(-1, keepdims=True) + decimal.Decimal(epsilon))


def scaled_rows(dtype, length):
    """A row of each of many magnitudes, from nearly the smallest of the dtype to its largest."""
    info, rows = ml_dtypes.finfo(dtype), normal(12, length).astype(np.float64)
    exponents = np.linspace(info.minexp + 4, info.maxexp - 1, len(rows)).astype(int)
    return np.ldexp(1.9 * rows / np.abs(rows).max(-1, keepdims=True), exponents[:, None]).astype(dtype)


@pytest.mark.parametrize("epsilon", [0, 1e-5])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("op", [ops.layer_norm, ops.rms_norm], ids=repr)
def test_a_norm_takes_rows_of_any_magnitude(dev, op, dtype, epsilon):
    x, scale = scaled_rows(dtype_of(dtype), 21), np.full(21, 2, dtype)
    centre = (lambda rows: rows.mean(-1, keepdims=True)) if op is ops.layer_norm else lambda rows: 0
    wanted = exactly(lambda rows: 2 * rms_norm(rows - centre(rows), epsilon), x)
    for got_row, wanted_row in zip(run(dev, op, x, scale, epsilon=epsilon), wanted, strict=True):
        assert_close(got_row, wanted_row, 8 * np.finfo(dtype).eps)


def test_compiled_norms_of_large_values(real):
    x, scale = np.float32([[1e20, -1e20] * 8, [3e38, -3e38] * 8]), np.ones(16, np.float32)
    assert run(real, ops.layer_norm, x, scale).tolist() == [[1, -1] * 8] * 2


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_layer_norm_of_a_constant_or_spoilt_row(dev, dtype):
    x = np.array([[np.finfo(dtype).max] * 3, [1, np.inf, 2], [np.nan, 0, 0]], dtype)
    got = run(dev, ops.layer_norm, x, np.ones(3, dtype), np.full(3, 5, dtype), epsilon=1e-300)
    np.testing.assert_array_equal(got, [[5] * 3, [np.nan] * 3, [np.nan] * 3])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        pytest.param((37, 5), (1,), id="short rows"),
        pytest.param((2, 700), (1,), id="rows"),
        pytest.param((3, 5, 7), (0, 2), id="broken rows"),
        pytest.param((2, 6, 19), (1,), id="short columns"),
        pytest.param((70, 19), (0,), id="columns"),
        pytest.param((17_000,), (0,), id="a row in parts"),
        pytest.param((6000, 3), (0,), id="columns in parts"),
    ],
)
def test_a_mean_is_finite_though_its_sum_is_not(dev, dtype, shape, axes):
    fractions = np.random.default_rng(0).uniform(0.6, 1, shape).astype(dtype)
    exponent = np.finfo(dtype).maxexp - 1
    wanted = np.ldexp(fractions.mean(axes, np.float64), exponent).astype(dtype)
    got = run(dev, ops.reduce_mean, np.ldexp(fractions, exponent), axes=axes)
    np.testing.assert_allclose(got, wanted, rtol=1e-6 if dtype == "float32" else 1e-13)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_sum_overflows_only_if_its_result_does(dev, dtype, axis):
    large = 2.0 ** (np.finfo(dtype).maxexp - 1)
    rows = [[*signs, 0] for signs in itertools.product([large, -large], repeat=4)]
    x = np.array([*rows, [1, 2, 3, 4, 5], [np.inf, 1, 1, 1, 1], [np.inf, -np.inf, 0, 0, 0]], dtype)
    with np.errstate(all="ignore"):
        wanted = (x / 8).sum(1) * 8
    np.testing.assert_array_equal(run(dev, ops.reduce_sum, x if axis else x.T.copy(), axes=[axis]), wanted)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_an_average_pool_of_large_values(dev, dtype):
    x = np.ones((1, 2, 4, 3), dtype)
    x[0, :, :2, 1], x[0, 0, 3, 2] = np.ldexp(1.5, np.finfo(dtype).maxexp - 1), np.inf
    got = run(dev, ops.avg_pool2d, x, window=(2, 2), strides=(2, 2), layout="NHWC")
    assert got.tolist() == [[[[1, x[0, 0, 0, 1], 1], [1, 1, np.inf]]]]


@pytest.mark.parametrize(("dtype", "queries"), [("float32", 1), ("float32", 11), ("float64", 2)])
def test_attention_averages_values_whose_sum_overflows(dev, dtype, queries):
    q, k = (normal(1, 2, rows, 3).astype(dtype) / 8 for rows in (queries, 9))
    v = np.random.default_rng(0).uniform(0.6, 1, (1, 2, 9, 5)).astype(dtype)
    v[0, 1, 4, 2], mask = np.nan, np.zeros((queries, 9), dtype)
    mask[:, 0], mask[1:2] = -np.inf, -np.inf
    exponent = np.finfo(dtype).maxexp - 1
    got = run(dev, ops.attention, q, k, np.ldexp(v, exponent), mask)
    np.testing.assert_allclose(got, np.ldexp(ops.attention.formula(q, k, v, mask), exponent), rtol=1e-6)


@pytest.mark.parametrize("bias", [0, 1])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_lrn_takes_values_of_any_magnitude(dev, dtype, bias):
    x = scaled_rows(dtype_of(dtype), 2)  # a window of 3 covers both channels
    power = decimal.Decimal("0.75")
    wanted = exactly(lambda rows: rows / (bias + (rows * rows).sum(1, keepdims=True)) ** power, x)
    got = run(dev, ops.lrn, x, size=3, alpha=3, bias=bias)
    np.testing.assert_allclose(got, wanted, rtol=8 * np.finfo(dtype).eps)


@pytest.mark.parametrize("weight", [np.nan, np.inf])
def test_a_depthwise_weight_that_is_not_finite_meets_the_padding(dev, weight):
    x, w = np.ones((1, 2, 3, 3), np.float32), np.ones((2, 1, 2, 2), np.float32)
    w[1, 0, 0, 1] = weight
    padded = np.pad(x, [(0, 0), (0, 0), (1, 0), (1, 1)])
    with np.errstate(invalid="ignore"):
        wanted = (np.lib.stride_tricks.sliding_window_view(padded, (2, 2), (2, 3)) * w[:, None]).sum((4, 5))
    np.testing.assert_array_equal(run(dev, ops.conv2d, x, w, groups=2, pads=(1, 1, 0, 1)), wanted)


# Casts


def nearest(value, dtype):
    """The float nearest to an exact number, with ties to even."""
    info, size = ml_dtypes.finfo(dtype), abs(Fraction(value))
    exponent = size.numerator.bit_length() - size.denominator.bit_length()  # the latter is a power of two
    unit = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    rounded = round(size / unit) * unit
    return (np.inf if rounded > float(info.max) else float(rounded)) * (-1 if value < 0 else 1)


def near_ties(source, target):
    """Values of `source` on the ties between neighbours of `target`, and a little to each side."""
    info, random = ml_dtypes.finfo(target), np.random.default_rng(0)
    if kind_of(source) == "f":
        exponents = np.linspace(info.minexp - 1, info.maxexp - 1, 20).astype(int).tolist()
        halves = [Fraction(2) ** (exponent - info.nmant - 1) for exponent in exponents]
        odds = [2 ** (info.nmant + 1) + 2 * int(n) + 1 for n in random.integers(2**info.nmant, size=3)]
        ties = [odd * half for half in halves for odd in [*odds, 2 ** (info.nmant + 2) - 1]]
        ties += [odd * Fraction(2) ** (info.minexp - info.nmant - 1) for odd in (1, 3, 5)]  # subnormal
        values = [tie * (1 + Fraction(step, 2**50)) for tie in ties for step in (-1, 0, 1)]
        finite = [float(value) for value in values if value < float(ml_dtypes.finfo(source).max)]
        return np.array([0, *finite, *(-value for value in finite)]).astype(source)
    limits = np.iinfo(source)
    odds = [2 ** (info.nmant + 1) + odd for odd in (1, 3)]
    values = [
        sign * ((odd << shift) + step)
        for sign, odd, shift, step in itertools.product((1, -1), odds, range(64), (-1, 0, 1))
    ]
    return np.array([limits.min, limits.max, *(n for n in values if limits.min <= n <= limits.max)], source)


ROUNDED_TWICE = [("int64", "float32"), ("uint64", "bfloat16"), ("float64", "float16")]


@pytest.mark.parametrize("target", FLOATS)
def test_every_cast_to_a_float_rounds_once(dev, target):
    for source in sorted(set(DTYPES) - {"bool"}):
        if dev.backend == "numba_fast" and dtype_of(source).itemsize < 4:
            continue  # float32 holds these exactly, and the conformance kit compiles them
        x = near_ties(dtype_of(source), dtype_of(target))
        wanted = [nearest(float(n) if kind_of(x.dtype) == "f" else int(n), dtype_of(target)) for n in x]
        assert run(dev, ops.cast, x, dtype=target).astype(np.float64).tolist() == wanted, source


@pytest.mark.parametrize(("source", "target"), ROUNDED_TWICE)
@settings(max_examples=10)
@given(seed=st.integers(0, 2**16))
def test_compiled_casts_give_what_numpy_does(source, target, seed):
    bits = np.random.default_rng(seed).integers(2**64, size=20_000, dtype=np.uint64)
    special = np.array([np.inf, -np.inf, np.nan, -0.0, 1e308]).view(source)
    x = np.concatenate([bits.view(source), special, near_ties(dtype_of(source), dtype_of(target))])
    with od.open("numba_fast") as dev, np.errstate(all="ignore"):
        got, wanted = (
            y.astype("f8") for y in (run(dev, ops.cast, x, dtype=target), x.astype(dtype_of(target)))
        )
    np.testing.assert_array_equal(got, wanted)
    assert (np.signbit(got) == np.signbit(wanted))[~np.isnan(wanted)].all()


# Bools

BYTES = np.uint8([[255, 0, 2, 1], [1, 0, 128, 0], [2, 0, 1, 255]])
OTHERS = np.uint8([[1, 4, 0, 2], [255, 0, 127, 0], [1, 0, 64, 254]])
INDICES = np.array([[0, 1, 2, 0], [0, 0, 2, 1], [2, 1, 2, 0]])
BOOL_CALLS = [
    *((op, [BYTES, OTHERS], {}) for op in (ops.equal, ops.bitwise_and, ops.bitwise_or, ops.bitwise_xor)),
    *((op, [BYTES], {}) for op in (ops.bitwise_not, ops.nonzero, ops.unique, ops.transpose)),
    *((op, [BYTES], {"axes": [0]}) for op in (ops.reduce_max, ops.reduce_min)),
    *((ops.cast, [BYTES], {"dtype": dtype}) for dtype in ("float32", "bfloat16", "int8", "uint64", "bool")),
    (ops.unique, [BYTES], {"axis": 0}),
    (ops.where, [BYTES, OTHERS, BYTES], {}),
    (ops.compress, [INDICES, BYTES[0]], {"axis": 1}),
    *(
        (ops.scatter_elements, [BYTES, INDICES, OTHERS], {"reduction": reduction})
        for reduction in ("add", "mul", "max", "min")
    ),
]


@pytest.mark.parametrize(("op", "arrays", "attrs"), BOOL_CALLS, ids=[repr(call[0]) for call in BOOL_CALLS])
def test_any_byte_but_zero_is_true(dev, op, arrays, attrs):
    def holding(array):
        tensor = dev.tensor(array != 0 if array.dtype == np.uint8 else array)
        if array.dtype == np.uint8:
            np.from_dlpack(tensor).view(np.uint8)[...] = array
        return tensor

    canonical = [array != 0 if array.dtype == np.uint8 else array for array in arrays]
    results = op(*map(holding, arrays), **attrs), op.formula(*canonical, **attrs)
    for got, wanted in zip(*(x if isinstance(x, tuple) else [x] for x in results), strict=True):
        assert got.numpy().tolist() == wanted.tolist()


@pytest.mark.parametrize(("reduction", "combine"), [("add", any), ("max", any), ("mul", all), ("min", all)])
def test_scatters_reduce_bools_logically(dev, reduction, combine):
    triples = np.array(list(itertools.product([False, True], repeat=3)))
    x, updates, places = triples[:, 0].copy(), triples[:, 1:].ravel(), np.arange(16) // 2
    for op, indices in [(ops.scatter_elements, places), (ops.scatter_nd, places[:, None])]:
        assert run(dev, op, x, indices, updates, reduction=reduction).tolist() == [*map(combine, triples)]


@pytest.mark.parametrize(("dtype", "value"), [("float16", 1e6), ("uint64", -1), ("int8", 0.5), ("bool", 2)])
def test_pad_refuses_a_value_that_its_dtype_lacks(dtype, value):
    with pytest.raises(od.ArgumentError, match="value"):
        ops.pad.formula(np.zeros(1, dtype), before=[1], after=[0], value=value)


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_sign_of_either_zero_is_the_positive_one(dev, dtype):
    assert not np.signbit(run(dev, ops.sign, np.array([-0.0, 0.0], dtype_of(dtype)))).any()
