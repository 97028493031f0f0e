"""Kernels that only large or special calls reach, against NumPy and the float64 formulas."""

import math

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import opdock as od
from opdock import ops
from opdock.library import access
from support import assert_close
from support.graphs import normal


@pytest.fixture
def fast(monkeypatch):
    monkeypatch.setenv("OPDOCK_THREADS", "3")
    with od.open("numba_fast", fallback="error") as device:
        yield device


def kernel_names(plan):
    return {function.name for task in plan.tasks for binary in task.binaries for function in binary.functions}


@settings(max_examples=30)
@given(
    image=st.tuples(st.integers(1, 2), st.integers(16, 80), *[st.integers(13, 35)] * 2)
    | st.just((3, 70, 45, 50)),  # several slabs
    filters=st.integers(16, 80),
    pads=st.tuples(*[st.integers(0, 2)] * 4),
    layout=st.sampled_from(["NCHW", "NHWC"]),
    activation=st.sampled_from(["none", "relu", "gelu"]),
    is_packed=st.booleans(),
)
@pytest.mark.slow
def test_winograd_keeps_to_its_stated_error(fast, image, filters, pads, layout, activation, is_packed):
    attrs = {"pads": pads, "layout": layout}
    x = normal(*image).transpose(["NCHW".index(axis) for axis in layout]).copy()
    w = normal(filters, image[1], 3, 3)
    arrays = x, w, normal(filters), normal(*ops.conv2d.formula(x, w, **attrs).shape)
    tensors = [*map(fast.tensor, arrays)]
    tensors[1] = ops.conv2d.prepack("w", tensors[1]) if is_packed else tensors[1]
    for mode, tolerance in [("default", 1e-6), ("high_performance", 3e-5)]:
        plan = ops.conv2d.plan(*tensors, activation=activation, impl_mode=mode, **attrs)
        assert ("winograd_multiply" in kernel_names(plan)) == (mode != "default")
        assert_close(
            plan.run().numpy(), ops.conv2d.formula(*arrays, activation=activation, **attrs), tolerance
        )


@given(
    shape=st.lists(st.sampled_from([1, 2, 7, 300]), max_size=3) | st.just([100_003]),
    density=st.sampled_from([0, 1e-3, 0.5, 1]),
    dtype=st.sampled_from(["f4", "i8", "?"]),
)
def test_nonzero(fast, shape, density, dtype):
    x = np.asarray(
        np.random.default_rng(0).random(shape[-2:] if np.prod(shape) > 1e6 else shape) < density, dtype
    )
    np.testing.assert_array_equal(ops.nonzero(fast.tensor(x)).numpy(), np.argwhere(x).T, strict=True)


def test_nan_is_nonzero_and_minus_zero_is_not(fast):
    assert ops.nonzero(fast.tensor(np.float32([-0.0, np.nan, 1e-45]))).numpy().tolist() == [[1, 2]]


@given(
    outer=st.integers(20_000, 20_020),
    inner=st.sampled_from([((3,), (3,)), ((5, 7), (5, 1)), ((2, 1, 9), (2, 1, 1)), ((16,), (16,))]),
    is_first=st.booleans(),
)
def test_a_short_cycle_broadcast_over_many_rows(fast, outer, inner, is_first):
    pair = [normal(outer, *inner[0]), normal(*inner[1])][:: -1 if is_first else 1]
    np.testing.assert_array_equal(ops.sub(*map(fast.tensor, pair)).numpy(), np.subtract(*pair))


@pytest.mark.parametrize("offset", [0, 3])
@pytest.mark.parametrize("columns", [128, 131])
def test_outputs_that_bypass_the_cache_have_the_same_bits(monkeypatch, offset, columns):
    def results():
        with od.open("numba_fast") as dev:
            x, row = dev.tensor(normal(columns, columns)), dev.tensor(normal(columns))
            out = dev.empty(offset + x.size)[offset:].reshape(x.shape)
            calls = [
                (ops.add, x, x),
                (ops.gelu, x),
                (ops.softmax, x),
                (ops.layer_norm, x, row),
                (ops.transpose, x),
            ]
            return [op(*inputs, out=out).numpy() for op, *inputs in calls]

    cached = results()
    monkeypatch.setattr(access, "MAX_USEFUL_CACHE", 1024)
    np.testing.assert_array_equal(results(), cached)


@pytest.mark.parametrize("length", [49, 64, 131, 1024, 2**17 + 37])
def test_a_softmax_row_takes_nothing_from_its_neighbours(fast, length):
    x = normal(19, length) + 40 * np.arange(19, dtype=np.float32)[:, None]
    x[np.arange(19), np.arange(19) * (length - 1) // 18] += 200  # overflows unless it is found as the peak
    x[::2] = normal(10, length)
    x[4, 7], x[8, : length // 2] = np.nan, -np.inf
    weights = np.exp(x.astype(np.float64) - x.max(axis=1, keepdims=True))
    expected = weights / weights.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(ops.softmax(fast.tensor(x)).numpy(), expected, rtol=2e-6, atol=1e-30)


@settings(max_examples=25)
@given(
    queries=st.sampled_from([1, 17, 70, 140]),
    keys=st.sampled_from([1, 131, 133, 300]),
    mask_rows=st.booleans(),
    offset=st.none() | st.integers(-80, 200),
)
def test_attention_over_several_runs_of_keys(fast, queries, keys, mask_rows, offset):
    mask = normal(queries if mask_rows else 1, keys)
    mask[:, : keys // 2] = -np.inf  # so the first run may have no peak yet
    arrays = normal(1, 2, queries, 9), normal(1, 1, keys, 9), normal(1, 1, keys, 7), mask
    attrs = {} if offset is None else {"causal": True, "offset": offset}
    got = ops.attention(*map(fast.tensor, arrays), **attrs).numpy()
    assert_close(got, ops.attention.formula(*arrays, **attrs), 2e-6)


@given(st.sampled_from([1, 2, 7, 241]), st.sampled_from([1, 3, 385]), st.sampled_from([2, 17, 33, 65, 77]))
@example(1, 3, 2)
@example(1, 385, 77)
def test_packing_beforehand_changes_no_bit(fast, rows, depth, columns):
    a, b = normal(rows, depth), normal(depth, columns)
    left, right = fast.tensor(a), fast.tensor(b)
    plain, packed = (ops.matmul(left, each).numpy() for each in (right, ops.matmul.prepack("b", right)))
    np.testing.assert_array_equal(plain, packed)
    assert np.all(np.abs(plain - a.astype(np.float64) @ b) <= 1e-6 * (np.abs(a) @ np.abs(b)))


@given(st.integers(1, 3), st.integers(60, 700), st.integers(2, 90))
@pytest.mark.slow
def test_narrow_columns_are_summed_several_rows_at_a_time(fast, planes, terms, columns):
    x = np.round(8 * normal(planes, terms, columns))
    for op, oracle in [(ops.reduce_sum, np.sum), (ops.reduce_max, np.max)]:
        np.testing.assert_array_equal(op(fast.tensor(x), axes=[1]).numpy(), oracle(x, 1))


@given(st.sampled_from([(), (1,), (3, 1), (2, 50)]), st.sampled_from([15, 16, 33, 100_001]), st.booleans())
def test_a_product_with_one_column(fast, leading, depth, is_batched):
    a, b = np.abs(normal(*leading, depth)), np.abs(normal(*leading[:-1] * is_batched, depth, 1))
    got = ops.matmul(fast.tensor(a), fast.tensor(b), fast.tensor(np.float32([2]))).numpy()
    np.testing.assert_allclose(got, a.astype(np.float64) @ b + 2, rtol=3e-7)


@pytest.mark.parametrize("queries", [1, 20])
def test_attention_takes_large_values(fast, queries):
    q, k = np.zeros((1, 1, queries, 4), np.float32), np.zeros((1, 1, 128, 4), np.float32)
    got = ops.attention(*map(fast.tensor, (q, k, k + 2.0**115))).numpy()
    np.testing.assert_array_equal(got, q + 2.0**115)


@pytest.mark.parametrize("mean", [0, 1e6])
@pytest.mark.parametrize("place", [0, 1, -1])
def test_an_outlier_costs_layer_norm_no_accuracy(fast, mean, place):
    x, ones = normal(64, 1024) + np.float32(mean), np.ones(1024, np.float32)
    x[:, place] += 1000
    results = ops.layer_norm(fast.tensor(x), fast.tensor(ones)).numpy(), ops.layer_norm.formula(x, ones)
    assert_close(*(np.delete(y, place, axis=1) for y in results), 1e-6)


def test_long_float64_sums_lose_nothing(fast):
    x = np.full(100_000, -30.1)
    x[0] = 0
    weights = np.exp(x) / math.fsum(np.exp(x))
    one, column = fast.tensor(np.ones((1, 1, 1, 1))), fast.tensor(x.reshape(1, 1, -1, 1))
    np.testing.assert_allclose(ops.attention(one, column, column).numpy(), math.fsum(weights * x), rtol=2e-15)
    for softmax in (ops.softmax.formula, lambda x, axis: ops.softmax(fast.tensor(x), axis=axis).numpy()):
        np.testing.assert_allclose(softmax(np.stack([x, x], 1), axis=0)[:, 0], weights, rtol=1e-14)
    centred = x - math.fsum(x) / x.size
    normalised = ops.layer_norm(fast.tensor(x), fast.tensor(np.ones(x.size)), epsilon=0).numpy()
    assert_close(normalised, centred / math.sqrt(math.fsum(centred**2) / x.size), 1e-15)


@given(
    shape=st.tuples(
        st.integers(1, 5), st.integers(2, 300), st.sampled_from([255, 256, 515, 1100, 4100, 9000])
    ),
    op=st.sampled_from([(ops.reduce_sum, np.sum), (ops.reduce_max, np.max)]),
)
@settings(max_examples=25)
def test_wide_columns_are_cut_into_strips_for_the_cores(fast, shape, op):
    x = np.round(normal(*shape) * 8)  # so that a sum is exact in any order
    np.testing.assert_array_equal(op[0](fast.tensor(x), axes=[1]).numpy(), op[1](x, axis=1), strict=True)


@given(
    sides=st.permutations([st.integers(1, 5), st.integers(1, 40), st.integers(300, 2500)]).flatmap(
        lambda each: st.tuples(*each)
    ),
    perm=st.permutations(range(3)),
)
def test_thin_and_long_transposes(fast, sides, perm):
    x = np.arange(math.prod(sides), dtype=np.float32).reshape(sides)
    np.testing.assert_array_equal(ops.transpose(fast.tensor(x), perm=perm).numpy(), x.transpose(perm))


@given(rows=st.integers(1, 300), columns=st.integers(120, 700), by_row=st.booleans())
def test_long_rows_that_start_anywhere_in_a_vector(fast, rows, columns, by_row):
    x, other = normal(rows, columns), normal(rows, 1) if by_row else normal(columns)
    np.testing.assert_array_equal(ops.sub(fast.tensor(x), fast.tensor(other)).numpy(), x - other)


def test_exp_is_within_two_units_over_all_of_float32(fast):
    x = np.arange(0, 2**32, 4099).astype(np.uint32).view(np.float32)
    got = ops.exp(fast.tensor(x)).numpy()
    with np.errstate(all="ignore"):
        exact = np.exp(x.astype(np.float64))
        rounded = exact.astype(np.float32)
    is_finite = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~is_finite], rounded[~is_finite])
    assert (abs(got[is_finite] - exact[is_finite]) <= 2 * np.spacing(rounded[is_finite]).astype(float)).all()
