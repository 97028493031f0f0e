"""The error of a float32 sum does not grow with its length, in any operator that takes one.

Terms of one sign are the hard case, since their roundings do not cancel. The oracle is NumPy in float64.
"""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import opdock as od
from opdock import ops

EPSILON = float(np.finfo(np.float32).eps)
PRODUCT_ULPS = 10
"""A product of only 192 equal terms is already 7 off, and the passes between two carries add 2 more."""


def tenths(*shape):
    return np.full(shape, 0.1, np.float32)


def sawtooth(*shape):
    return np.float32(np.arange(np.prod(shape)) % 100 + 1).reshape(shape)


def uniform(*shape):
    return np.random.default_rng(len(shape)).random(shape, np.float32)


FILLS = tenths, sawtooth, uniform


@pytest.fixture(scope="module")
def fast():
    with od.open("numba_fast", fallback="error") as dev:
        yield dev


def run(dev, op, *arrays, **attrs):
    return op(*map(dev.tensor, arrays), **attrs).numpy()


def assert_within(ulps, got, wanted):
    np.testing.assert_allclose(got, wanted, rtol=ulps * EPSILON)


def attention_in_float64(q, k, v, mask=0):
    scores = np.float64(q) @ np.float64(k).swapaxes(-1, -2) + mask
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights @ v / weights.sum(-1, keepdims=True)


@pytest.mark.parametrize(("rows", "columns"), [(1, 3), (7, 19)])
@pytest.mark.parametrize("depth", [3072, 3073, 3300, 6145, 77_165, 400_000])
def test_a_product(fast, rows, depth, columns):
    for fill in FILLS:
        a, b = fill(rows, depth), fill(depth, columns)
        got = run(fast, ops.matmul, a, b)
        assert_within(PRODUCT_ULPS, got, np.float64(a) @ b)
        assert np.array_equal(
            ops.matmul(fast.tensor(a), ops.matmul.prepack("b", fast.tensor(b))).numpy(), got
        )


@pytest.mark.parametrize("place", [0, 5000, -1])
@pytest.mark.parametrize("rows", [1, 2])
def test_a_long_product_keeps_an_infinity(fast, rows, place):
    b = tenths(10_000, 3)
    b[place] = np.inf, -np.inf, np.nan
    np.testing.assert_equal(run(fast, ops.matmul, tenths(rows, 10_000), b), [b[place]] * rows)


@pytest.mark.parametrize("window", [(1, 50_000), (50_000, 1), (200, 33)])
@pytest.mark.parametrize("group_channels", [1, 2])
def test_a_convolution(fast, window, group_channels):
    for fill in FILLS:
        x, w = fill(1, 2 * group_channels, *window), fill(2, group_channels, *window)
        padded = np.pad(np.float64(x), [(0, 0), (0, 0), (1, 0), (2, 0)]).reshape(
            2, group_channels, -1, window[1] + 2
        )
        wanted = np.einsum("gcyxij,gcij->gyx", sliding_window_view(padded, window, (2, 3)), np.float64(w))
        assert_within(PRODUCT_ULPS, run(fast, ops.conv2d, x, w, groups=2, pads=(1, 2, 0, 0))[0], wanted)


@pytest.mark.parametrize("window", [(1, 200_000), (200_000, 1), (500, 500)])
def test_an_average_pool(fast, window):
    for fill in FILLS:
        x = fill(1, 3, *window)
        assert_within(
            4, run(fast, ops.avg_pool2d, x, window=window), np.float64(x).mean((2, 3), keepdims=True)
        )


@pytest.mark.parametrize("queries", [1, 19])
@pytest.mark.parametrize("keys", [2112, 2113, 2300, 200_000])
def test_attention_to_many_keys(fast, queries, keys):
    for fill in FILLS:
        q, k, v = fill(1, 2, queries, 4) / 100, fill(1, 2, keys, 4) / 100, fill(1, 2, keys, 3)
        assert_within(16, run(fast, ops.attention, q, k, v, scale=1.0), attention_in_float64(q, k, v))


@pytest.mark.parametrize("queries", [1, 19])
def test_attention_whose_peak_keeps_rising_after_a_masked_start(fast, queries):
    q, k, v = tenths(1, 1, queries, 4), uniform(1, 1, 20_000, 4), sawtooth(1, 1, 20_000, 3)
    mask = np.linspace(0, 2, 20_000, dtype=np.float32)
    mask[:5000] = -np.inf
    assert_within(16, run(fast, ops.attention, q, k, v, mask, scale=1.0), attention_in_float64(q, k, v, mask))


@pytest.mark.parametrize("depth", [193, 3072, 65_536])
def test_attention_across_channels_whose_depth_is_an_image(fast, depth):
    q, k = tenths(1, 1, 19, depth), tenths(1, 1, 5, depth) * np.float32(np.c_[1:6] * 40 / depth)
    v = sawtooth(1, 1, 5, 3)
    assert_within(16, run(fast, ops.attention, q, k, v, scale=1.0), attention_in_float64(q, k, v))
