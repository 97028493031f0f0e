"""The error of a float32 sum does not grow with its length, in products, pools and attention.

Terms of one sign are the hard case, since their roundings do not cancel. The oracle is NumPy in float64.
"""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import opdock as od
from opdock import ops

EPSILON = float(np.finfo(np.float32).eps)
PRODUCT_ULPS = 10
"""A product of only 192 tenths is already 7 off, and the passes between two carries add 2 more."""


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


@pytest.mark.parametrize(("rows", "columns"), [(1, 3), (1, 19), (7, 19)])
@pytest.mark.parametrize("depth", [3072, 3073, 3300, 6145, 77_165, 400_000])
def test_a_product(fast, rows, depth, columns):
    for fill in FILLS:
        a, b = fill(rows, depth), fill(depth, columns)
        got = run(fast, ops.matmul, a, b)
        assert_within(PRODUCT_ULPS, got, np.float64(a) @ b)
        assert np.array_equal(
            ops.matmul(fast.tensor(a), ops.matmul.prepack("b", fast.tensor(b))).numpy(), got
        )


@pytest.mark.parametrize("rows", [1, 2])
def test_small_terms_still_count_after_a_large_one(fast, rows):
    """A float32 total of 2**24 holds only even numbers, and it takes 10,000 of these terms to make 1."""
    b = np.full((400_000, 19), 1e-4, np.float32)
    b[0] = 2**24
    assert_within(1, run(fast, ops.matmul, np.ones((rows, len(b)), np.float32), b), 2**24 + 40)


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


def test_long_windows_over_several_images_and_vectors_of_channels(fast):
    x, w = uniform(2, 19, 3, 40), sawtooth(19, 1, 2, 37)
    windows = sliding_window_view(np.float64(x), (2, 37), (2, 3))
    assert_within(4, run(fast, ops.avg_pool2d, x, window=(2, 37)), windows.mean((4, 5)))
    wanted = np.einsum("ncyxij,cij->ncyx", windows, w[:, 0])
    assert_within(PRODUCT_ULPS, run(fast, ops.conv2d, x, w, groups=19), wanted)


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


@pytest.mark.parametrize("rise", [1e-3, 2, 20])
def test_a_peak_that_rises_at_every_key_does_not_wear_down_the_early_values(fast, rise):
    keys = 1_000_000
    q, k = np.zeros((1, 1, 19, 1), np.float32), np.zeros((1, 1, keys, 1), np.float32)
    v = np.float32(np.arange(keys) < keys // 8).reshape(k.shape)
    mask = np.linspace(0, rise, keys, dtype=np.float32)
    wanted = attention_in_float64(q[:, :, :1], k, v, mask).item()
    assert_within(16, run(fast, ops.attention, q, k, v, mask, scale=1.0), wanted)


@pytest.mark.parametrize("depth", [193, 3072, 65_536])
def test_attention_across_channels_whose_depth_is_an_image(fast, depth):
    v = sawtooth(1, 1, 5, 3)
    for fill in (tenths, uniform):
        q, k = fill(1, 1, 19, depth), fill(1, 1, 5, depth)
        k *= np.float32(np.c_[1:6] * 0.4 / depth / q.mean() ** 2)  # so that the scores go up to 2
        assert_within(16, run(fast, ops.attention, q, k, v, scale=1.0), attention_in_float64(q, k, v))
