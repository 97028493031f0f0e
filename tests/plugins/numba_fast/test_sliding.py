"""Dense convolutions that read their image where it lies, with no padded copy."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import opdock as od
import opdock.onnx
from opdock import ops
from opdock_numba_fast import machine
from support import assert_close, graphs
from support.exact_sums import bounds_checked_device, whole
from support.graphs import normal

TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)


@pytest.fixture(params=["8", pytest.param("16", marks=pytest.mark.slow)], scope="module")
def checked(request):
    with bounds_checked_device(request.param) as device:
        yield device


def convolved(device, x, w, **attrs):
    """Convolve NCHW arrays as NHWC, and check that the sliding kernel alone does it."""
    image, packed = device.tensor(x.transpose(TO_NHWC).copy()), ops.conv2d.prepack("w", device.tensor(w))
    with device.profile() as profile:
        y = ops.conv2d(image, packed, layout="NHWC", **attrs)
    assert [record.kernel for record in profile.records] == ["conv_sliding"]
    return y.numpy().transpose(TO_NCHW)


def whole_vectors(device):
    """Return the filters of a tile of one vector, and of two if the processor has the registers."""
    width = device.info.vector_width
    return [width, 2 * width] if machine.tile_vectors(width) == 4 else [width]


def filter_counts(device):
    """Return counts that end within a vector, a tile or a panel, as far as the kernel takes them."""
    width = device.info.vector_width
    more = [2 * width - 1, 3 * width, 6 * width] if len(whole_vectors(device)) > 1 else []
    return [width // 2 + 1, width, *more]


@pytest.mark.parametrize("taps", [3, *(pytest.param(each, marks=pytest.mark.slow) for each in (5, 7))])
@settings(max_examples=40)
@given(
    data=st.data(),
    image=st.tuples(st.integers(1, 3), st.integers(24, 70), st.integers(1, 9)),
    positions=st.sampled_from([16, 32, 112, 113, 127, 250]),
    lines=st.integers(1, 3),
    stride=st.integers(1, 2),
)
def test_tiles_agree_with_onnx_runtime(checked, taps, data, image, positions, lines, stride):
    filters = data.draw(st.sampled_from(filter_counts(checked)))
    top, bottom = (data.draw(st.integers(0, lines - 1)) for _ in range(2))
    left, right = data.draw(st.integers(1, taps // 2)), data.draw(st.integers(0, taps // 2))
    batch, channels, height = image
    x = whole(batch, channels, max(height, lines), positions + taps - 1 - left - right)
    w, bias = whole(filters, channels, lines, taps), whole(filters)
    attrs = {"pads": (top, left, bottom, right), "strides": (stride, 1)}
    wanted = graphs.oracle(graphs.one_node("Conv", x, w, bias, **attrs))({"x": x})["y"]
    residual = whole(*wanted.shape)
    tensors = [checked.tensor(each.transpose(TO_NHWC).copy()) for each in (x, residual)]
    with checked.profile() as profile:
        got = ops.conv2d(
            tensors[0], checked.tensor(w), checked.tensor(bias), tensors[1], layout="NHWC", **attrs
        )
    np.testing.assert_array_equal(got.numpy().transpose(TO_NCHW), wanted + residual, strict=True)
    if filters == checked.info.vector_width:
        assert [x.kernel for x in profile.records if x.kernel] == ["pack_panels", "conv_sliding"]


@given(positions=st.integers(16, 130))
@example(positions=17)
def test_a_line_of_any_length_is_covered(checked, positions):
    for filters in filter_counts(checked)[1:3]:
        x, w = whole(1, 16, 2, positions), whole(filters, 16, 3, 3)
        wanted = graphs.oracle(graphs.one_node("Conv", x, w, pads=[1] * 4))({"x": x})["y"]
        image = checked.tensor(x.transpose(TO_NHWC).copy())
        got = ops.conv2d(image, checked.tensor(w), pads=[1] * 4, layout="NHWC", activation="relu").numpy()
        np.testing.assert_array_equal(got.transpose(TO_NCHW), np.maximum(wanted, 0))


@pytest.mark.parametrize(
    ("positions", "attrs"),
    [
        (64, {"pads": (1, 1, 1, 1), "strides": (1, 2)}),
        (34, {"pads": (1, 1, 1, 1), "dilations": (1, 2)}),
        (32, {"pads": (1, 1, 1, 1), "dilations": (2, 1)}),
        (31, {"pads": (1, 2, 1, 1)}),
        (31, {"pads": (1, 1, 1, 2)}),
        (32, {"pads": (4, 1, 1, 1)}),
        (32, {"pads": (1, 1, 4, 1)}),
        *((positions, {"pads": (1, 1, 1, 1)}) for positions in (6, 7, 13, 15)),
    ],
)
def test_a_convolution_just_beyond_its_reach_is_right(checked, positions, attrs):
    x, w = whole(1, 16, 5, positions), whole(checked.info.vector_width, 16, 3, 3)
    wanted = graphs.oracle(graphs.one_node("Conv", x, w, **attrs))({"x": x})["y"]
    got = ops.conv2d(checked.tensor(x.transpose(TO_NHWC).copy()), checked.tensor(w), layout="NHWC", **attrs)
    np.testing.assert_array_equal(got.numpy().transpose(TO_NCHW), wanted, strict=True)


def test_an_nchw_image_and_residual_are_converted_for_it(checked):
    filters, kernels = checked.info.vector_width, set()
    for channels, height, width in [(64, 2, 16), (256, 3, 16), (200, 2, 32)]:
        x, w = whole(1, channels, height, width), whole(filters, channels, 3, 3)
        residual = whole(1, filters, height, width)
        wanted = graphs.oracle(graphs.one_node("Conv", x, w, pads=[1] * 4))({"x": x})["y"] + residual
        with checked.profile() as profile:
            got = ops.conv2d(
                checked.tensor(x), checked.tensor(w), None, checked.tensor(residual), pads=[1] * 4
            )
        np.testing.assert_array_equal(got.numpy(), wanted)
        kernels |= {record.kernel for record in profile.records}
    assert "conv_sliding" in kernels


@pytest.mark.slow
def test_a_chain_finds_the_operand_of_each_filter(checked):
    filters, inputs = filter_counts(checked)[-1], {"x": normal(1, 64, 3, 32)}
    nodes = "c = Conv<pads=[1,1,1,1]>(x, k) t = Abs(c) y = Mul(t, gain)"
    weights = {"k": normal(filters, 64, 3, 3), "gain": normal(filters, 1, 1)}
    proto = graphs.model_from(f"(float[1,64,3,32] x) => (float[] y) {{ {nodes} }}", **weights)
    with opdock.onnx.load(proto, checked) as model, checked.profile() as profile:
        assert_close(model.run(inputs)["y"], graphs.oracle(proto)(inputs)["y"], 2e-6)
    assert ("Conv2DWithChain", "conv_sliding") in {(x.name, x.kernel) for x in profile.records}


@pytest.mark.parametrize("place", [(0, 0), (0, 31), (2, 15), (4, 16)])
def test_an_infinite_pixel_reaches_only_the_windows_that_cover_it(checked, place):
    x, (row, column) = np.ones((1, 16, 5, 32), np.float32), place
    x[0, 3, row, column] = np.inf
    y = convolved(checked, x, np.ones((checked.info.vector_width, 16, 3, 3), np.float32), pads=[1] * 4)
    wanted = np.zeros(y.shape, bool)
    wanted[..., max(row - 1, 0) : row + 2, max(column - 1, 0) : column + 2] = True
    np.testing.assert_array_equal(np.isposinf(y), wanted)
    assert not np.isnan(y).any()


@pytest.mark.parametrize("tap", [(0, 0), (0, 1), (1, 2), (2, 1)])
def test_an_infinite_weight_makes_nan_of_the_padding_that_it_meets(checked, tap):
    for filters in whole_vectors(checked):
        x, w = np.ones((1, 32, 3, 32), np.float32), np.ones((filters, 32, 3, 3), np.float32)
        w[-1, 5, tap[0], tap[1]] = np.inf
        met = np.pad(x[0, 5], 1)[tap[0] : tap[0] + 3, tap[1] : tap[1] + 32]
        y = convolved(checked, x, w, pads=[1] * 4)[0]
        np.testing.assert_array_equal(np.isnan(y[-1]), met == 0)
        assert np.isfinite(y[:-1]).all()


@pytest.mark.parametrize("channels", [320, 321, 385])
def test_a_sum_of_about_one_carry_is_exact(checked, channels):
    for filters in whole_vectors(checked):
        x, w = whole(1, channels, 3, 16), whole(filters, channels, 3, 3)
        wanted = graphs.oracle(graphs.one_node("Conv", x, w, pads=[1] * 4))({"x": x})["y"]
        np.testing.assert_array_equal(convolved(checked, x, w, pads=[1] * 4), wanted)


def test_a_long_sum_keeps_most_small_terms_after_a_large_one(checked):
    """Added to 2**25 one at a time, each of the 45 ones would be rounded away."""
    for filters in whole_vectors(checked):
        x, w = np.ones((1, 900, 3, 16), np.float32), np.zeros((filters, 900, 3, 3), np.float32)
        w[:, 30::60, :, 1], w[:, 0, 0, 1] = 1, 2**25
        kept = convolved(checked, x, w, pads=[1] * 4)[0, :, 1] - 2**25
        assert 24 <= kept.min() <= kept.max() <= 48


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow_floats_are_summed_as_float32_and_rounded_once(checked, dtype):
    x, w = whole(1, 70, 3, 32), whole(checked.info.vector_width, 70, 3, 3)
    exact = graphs.oracle(graphs.one_node("Conv", x, w, pads=[1] * 4))({"x": x})["y"]
    narrow = checked.empty(1, dtype).dtype
    got = convolved(checked, x.astype(narrow), w.astype(narrow), pads=[1] * 4)
    np.testing.assert_array_equal(got, exact.astype(narrow), strict=True)


@pytest.mark.slow
def test_its_blocks_run_clean_under_the_checker():
    with od.open("checked_tuned", fallback="error", threads=3) as device:
        x, w = whole(1, 8, 8, 29), whole(device.info.vector_width, 8, 3, 3)
        wanted = graphs.oracle(graphs.one_node("Conv", x, w, pads=[1] * 4))({"x": x})["y"]
        np.testing.assert_array_equal(convolved(device, x, w, pads=[1] * 4), wanted)


STORED = {
    "a chain": "c = Conv<pads=[1,1,1,1]>(x, k) s = Sigmoid(c) y = Mul(c, s)",
    "no padding": "y = Conv(x, large)",
    "a residual of another size": "r = MaxPool<kernel_shape=[3,3]>(x) c = Conv(x, k) y = Add(c, r)",
}


@pytest.mark.slow
@pytest.mark.parametrize("first_width", [8, 66])
@pytest.mark.parametrize("case", STORED)
def test_a_store_serves_every_width(case, first_width, tmp_path):
    """A kernel that the store lacks would give a `FallbackWarning`, which fails any test."""
    with od.open("numba_fast", fallback="error") as device:
        channels = device.info.vector_width
        weights = {"k": normal(channels, channels, 3, 3), "large": normal(channels, channels, 5, 5)}
        text = f"(float[1,{channels},h,w] x) => (float[] y) {{ {STORED[case]} }}"
        proto = graphs.model_from(text, **weights)
        with opdock.onnx.load(proto, device) as model:
            model.run({"x": normal(1, channels, 9, first_width)})
            model.save_kernels(tmp_path / "store")
    with od.open("numba_fast", fallback="error") as device:
        model, kernels = opdock.onnx.load(proto, device, kernels=tmp_path / "store"), set()
        for width in (7, 16, 17, 34, 36, 48, 64, 201):
            inputs = {"x": normal(1, channels, 9, width)}
            with device.profile() as profile:
                assert_close(model.run(inputs)["y"], graphs.oracle(proto)(inputs)["y"], 2e-6)
            kernels |= {record.kernel for record in profile.records}
        assert {"gemm", "conv_sliding"} <= kernels
