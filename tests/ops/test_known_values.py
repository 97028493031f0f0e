"""Values that other runtimes have got wrong, and the calls that operators refuse."""

import numpy as np
import pytest

import opdock as od
from opdock import ops


def run(dev, op, *arrays, **attrs):
    return op(*map(dev.tensor, arrays), **attrs).numpy()


@pytest.mark.parametrize(("shape", "axes"), [((20_000_000,), None), ((20_000_000, 2), [0])])
def test_a_long_float32_sum_does_not_stall(real, shape, axes):
    assert set(run(real, ops.reduce_sum, np.ones(shape, np.float32), axes=axes).flat) == {20_000_000}


def test_a_long_dot_product_does_not_stall(real):
    a, b = np.ones(3, np.float32), np.ones(300_000, np.float32)
    b[0] = 2**24
    assert run(real, ops.matmul, b, b / b) == pytest.approx(2**24 + 299_999, rel=1e-4)
    assert run(real, ops.matmul, a, a) == 3


def test_a_large_mean_does_not_swamp_the_variance(real):
    x = np.float32([-1, 1] * 20) + np.float32(2**23)
    assert run(real, ops.layer_norm, x, np.ones(40, np.float32), epsilon=0).tolist() == [-1, 1] * 20


def test_softmax_takes_infinite_masks(real):
    x = np.float32([[0, -np.inf, 0], [-3.4e38, 5, -3.4e38]])
    assert run(real, ops.softmax, x).tolist() == [[0.5, 0, 0.5], [0, 1, 0]]


def test_nan_wins_a_maximum_from_any_position(real):
    x = np.where(np.eye(9), np.nan, 1).astype(np.float32).reshape(1, 9, 3, 3)
    assert np.isnan(run(real, ops.max_pool2d, x, window=(3, 3))).all()
    assert np.isnan(run(real, ops.softmax, np.where(np.eye(37), np.nan, 1).astype(np.float32))).all()


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integer_division_never_traps(real, dtype):
    lowest = np.iinfo(dtype).min
    a, b = np.array([[7, -7, 7, -7, 5, lowest], [2, 2, -2, -2, 0, -1]], dtype)
    assert run(real, ops.div, a, b).tolist() == [3, -3, -3, 3, 0, lowest]


def test_float_to_integer_casts(real):
    x = np.array([2.9, -2.9, np.nan, np.inf, -1e30])
    assert run(real, ops.cast, x, dtype="int64").tolist() == [2, -2, 0, 2**63 - 1, -(2**63)]


def test_empty_tensors(real):
    empty = np.zeros((4, 0), np.float32)
    assert (
        run(real, ops.matmul, empty, empty.T, out=real.tensor(np.ones((4, 4), np.float32))).tolist()
        == [[0] * 4] * 4
    )
    assert run(real, ops.reduce_sum, empty, axes=[1]).tolist() == [0] * 4
    assert np.isnan(run(real, ops.reduce_mean, empty))
    assert not run(real, ops.conv2d, f32(1, 2, 2, 0), f32(1, 0, 1, 1), pads=(1, 1, 1, 1), layout="NHWC").any()


@pytest.mark.parametrize("index", [3, -4, 2**40])
def test_a_gather_out_of_range_is_an_error_with_the_index(real, index):
    with pytest.raises(od.LaunchError, match=f"index {index} is out of range; give indices from -3 to 2"):
        run(real, ops.gather, np.ones((3, 5), np.float32), np.array([0, index]))


@pytest.mark.slow
def test_more_than_two_to_the_31_elements():
    with od.open("numba_fast", fallback="error") as dev:
        x = dev.tensor(np.zeros((2**16 + 1, 2**15), np.uint8))
        ops.add(x, dev.tensor((np.arange(2**16 + 1) % 251).astype(np.uint8)[:, None]), out=x)
        assert set(ops.gather(x, dev.tensor([-1])).numpy().flat) == {2**16 % 251}


def f32(*shape):
    return np.zeros(shape, np.float32)


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "message"),
    [
        (ops.add, [f32(2, 3), f32(4)], {}, r"Add\(float32\[2, 3\], float32\[4\]\).*do not broadcast"),
        (ops.add, [f32(2), np.zeros(2)], {}, "one dtype"),
        (ops.add, [f32(2)], {}, "got 1 input.*takes a, b"),
        (ops.sqrt, [np.arange(2)], {}, "must be a float"),
        (ops.relu, [f32(2)], {"axis": 0}, "no such attribute"),
        (ops.softmax, [f32(2)], {"axis": 1}, "axis 1 is out of range; give one from -1 to 0"),
        (ops.softmax, [f32(2)], {"axis": "last"}, "axis of Softmax is 'last'"),
        (ops.cast, [f32(2)], {}, "dtype of Cast is missing"),
        (ops.cast, [f32(2)], {"dtype": "complex64"}, "complex64"),
        (ops.reduce_sum, [f32(2, 2)], {"axes": [0, -2]}, "repeat"),
        (ops.transpose, [f32(2, 2)], {"perm": [0]}, "each of the 2 axes"),
        (ops.slice, [f32(2)], {"starts": [0], "stops": [1], "steps": [0]}, "no step may be 0"),
        (ops.concat, [f32(2, 2), f32(2, 3)], {}, "every axis but 0"),
        (ops.gather, [f32(2), f32(1)], {}, "int32 or int64"),
        (ops.matmul, [f32(2, 3), f32(4, 2)], {}, "3 columns but b has 4 rows"),
        (ops.matmul, [f32(2, 3), f32(3, 2), f32(3)], {}, r"bias has shape \[3\]; give it \[2\]"),
        (ops.layer_norm, [f32(2, 3), f32(2)], {}, "scale"),
        (ops.conv2d, [f32(1, 3, 4, 4), f32(2, 2, 1, 1)], {}, "3 channels"),
        (ops.conv2d, [f32(1, 1, 2, 2), f32(1, 1, 3, 3)], {}, "add padding"),
        (ops.conv2d, [f32(1, 1, 2, 2), f32(1, 1, 1, 1)], {"strides": (0, 1)}, "greater than or equal to 1"),
        (ops.conv2d, [f32(1, 1, 2, 2), f32(1, 1, 1, 1)], {"pads": (1, 1)}, "too few items; add 2 more"),
        (ops.max_pool2d, [f32(2, 2)], {"window": (1, 1)}, "rank 4"),
    ],
)
def test_a_bad_call_says_what_is_wrong(real, op, inputs, attrs, message):
    with pytest.raises(od.ArgumentError, match=message) as refusal:
        run(real, op, *inputs, **attrs)
    assert refusal.value.code == 161002
