"""Convolutions that are large enough for bands, panels and several cores, against ONNX Runtime.

Their elements are small whole numbers, so every order of summing gives the same bits. Each access is checked.
"""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opdock import ops
from support import graphs
from support.exact_sums import bounds_checked_device, whole


@pytest.fixture(params=["16", pytest.param("4", marks=pytest.mark.slow)], scope="module")
def checked(request):
    with bounds_checked_device(request.param) as device:
        yield device


def pairs(high):
    return st.tuples(st.integers(1, high), st.integers(1, high))


def assert_agrees(device, draw, groups, channels, filters, window, strides, dilations):
    """Draw the rest of a convolution, and compare it."""
    spans = [(taps - 1) * gap + 1 for taps, gap in zip(window, dilations, strict=True)]
    pads = [draw(st.just(span // 2) | st.integers(0, span)) for span in spans * 2]
    spare = draw(pairs(36) | st.tuples(st.just(1), st.integers(1, 700)))
    sides = [max(spans[i] - pads[i] - pads[i + 2], 1) - 1 + spare[i] for i in (0, 1)]
    x, w = (
        whole(draw(st.integers(1, 2)), groups * channels, *sides),
        whole(groups * filters, channels, *window),
    )
    attrs, bias = {"strides": strides, "pads": pads, "dilations": dilations}, whole(groups * filters)
    wanted = graphs.oracle(graphs.one_node("Conv", x, w, bias, group=groups, **attrs))({"x": x})["y"]
    residual = whole(*wanted.shape) if draw(st.booleans()) else None
    wanted = np.maximum(wanted if residual is None else wanted + residual, 0)

    layout = draw(st.sampled_from(["NCHW", "NHWC"]))
    attrs |= {"groups": groups, "layout": layout, "activation": "relu"}

    def laid_out(image):
        return np.ascontiguousarray(image.transpose(["NCHW".index(axis) for axis in layout]))

    weights = ops.conv2d.prepack("w", device.tensor(w), **attrs) if draw(st.booleans()) else device.tensor(w)
    addends = device.tensor(bias), None if residual is None else device.tensor(laid_out(residual))
    got = ops.conv2d(device.tensor(laid_out(x)), weights, *addends, **attrs)
    np.testing.assert_array_equal(got.numpy(), laid_out(wanted), strict=True)


@pytest.mark.parametrize(
    "window",
    [(3, 3), *(pytest.param(x, marks=pytest.mark.slow) for x in [(1, 3), (1, 5), (1, 7), (5, 5), (7, 7)])],
)
@settings(max_examples=25)
@given(st.data(), st.integers(2, 90), pairs(2), st.integers(1, 2))
def test_depthwise_with_a_usual_window(checked, window, data, groups, strides, dilation):
    assert_agrees(checked, data.draw, groups, 1, 1, window, strides, (dilation, 1))


@pytest.mark.slow
@given(st.data(), st.integers(2, 70), pairs(4) | st.sampled_from([(1, 31), (15, 15)]), pairs(3), pairs(3))
def test_depthwise_with_any_window(checked, data, groups, window, strides, dilations):
    assert_agrees(checked, data.draw, groups, 1, 1, window, strides, dilations)


@pytest.mark.slow
@settings(max_examples=200)
@given(st.data(), st.sampled_from([1, 1, 2, 3, 11]), pairs(9) | pairs(40), pairs(5), pairs(3), pairs(2))
def test_groups_and_few_channels(checked, data, groups, counts, window, strides, dilations):
    assert_agrees(checked, data.draw, groups, *counts, window, strides, dilations)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.slow
def test_an_infinite_pixel_reaches_only_the_windows_that_cover_it(checked, layout, channels):
    x, w = np.ones((1, 4, 20, 21), np.float32), np.ones((4, channels, 3, 3), np.float32)
    x[0, 0, 7, 20] = np.inf
    order = ["NCHW".index(axis) for axis in layout]
    attrs = {"pads": (1, 1, 1, 1), "groups": 4 // channels, "layout": layout}
    y = ops.conv2d(checked.tensor(x.transpose(order).copy()), checked.tensor(w), **attrs).numpy()
    wanted = np.zeros(x.shape, bool)
    wanted[0, :channels, 6:9, 19:] = True
    np.testing.assert_array_equal(~np.isfinite(y), wanted.transpose(order))
