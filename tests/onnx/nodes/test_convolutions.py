"""Convolutions of floats, and their relatives."""

import math

import numpy as np
import pytest
from hypothesis import strategies as st

import opdock as od
import opdock.onnx
from support import graphs
from support.nodes import Form, assert_agrees, model_of, node_test, tensors
from support.windows import BATCHES, RANKS, by_channel, convolved, integers, slidings, spelt

FLOAT32, FLOAT16 = np.dtype(np.float32), np.dtype(np.float16)


@node_test("Conv", examples=2)
def test_convolution(draw, form):
    sliding = draw(slidings(form, RANKS | st.integers(1, 4)))
    groups, channels, filters = draw(integers(3, 1, 3))
    x = draw(tensors(form.dtype, (draw(BATCHES), groups * channels, *sliding.image)))
    w = draw(tensors(form.dtype, (groups * filters, channels, *sliding.size)))
    bias = draw(st.none() | tensors(form.dtype, [len(w)]))
    y = convolved(x, w, sliding, groups) + (0 if bias is None else by_channel(bias, x))
    kernel_shape, group = draw(st.sampled_from([None, sliding.size])), None if groups == 1 else groups
    node = form.node(x, w, bias, kernel_shape=kernel_shape, group=group, **sliding.attrs)
    return node.with_scale(4).giving(y.astype(x.dtype), unlike_runtime=sliding.departure)


@node_test("ConvTranspose", examples=2)
def test_transposed_convolution(draw, form):
    rank, (groups, channels, filters) = draw(RANKS), draw(integers(3, 1, 2))
    image, size, strides, dilations = (np.array(draw(integers(rank, 1, most))) for most in (4, 3, 3, 2))
    extra = np.array([draw(st.integers(0, stride - 1)) for stride in strides]) * draw(st.booleans())
    full = strides * (image - 1) + extra + (size - 1) * dilations + 1
    auto_pad = draw(st.sampled_from([None, None, "", "VALID", "SAME_UPPER", "SAME_LOWER"]))
    attrs, departure = {"auto_pad": auto_pad, "group": groups}, None
    if (has_shape := draw(st.booleans())) or auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        shape = np.maximum(full - draw(integers(rank, -1, 3)), 1) if has_shape else image * strides
        attrs["output_shape"] = shape.tolist() if has_shape else None
        total = np.maximum(full - shape, 0)
        before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        if any(shape > full):
            departure = "it cuts or refuses a result that is larger than the pixels reach"
    else:
        pads = [
            0 if auto_pad is not None else draw(st.integers(0, min((each - 1) // 2, 3)))
            for each in [*full, *full]
        ]
        attrs["pads"] = None if auto_pad is not None else spelt(draw, pads, 0)
        before, shape = pads[:rank], full - pads[:rank] - pads[rank:]
    for name, items, default in (
        ("strides", strides, 1),
        ("dilations", dilations, 1),
        ("output_padding", extra, 0),
    ):
        attrs[name] = spelt(draw, items.tolist(), default)
    x = draw(tensors(form.dtype, (draw(BATCHES), groups * channels, *image)))
    w = draw(tensors(form.dtype, (groups * channels, filters, *size)))
    bias = draw(st.none() | tensors(form.dtype, [groups * filters]))
    y = np.zeros((len(x), groups * filters, *shape))
    for pixel in np.ndindex(*image):
        for tap in np.ndindex(*size):
            target = pixel * strides + tap * dilations - before
            if all(target >= 0) and all(target < shape):
                terms = x[..., *pixel, None].astype(np.float64) * w[..., *tap].astype(np.float64)
                y[..., *target] += (
                    terms.reshape(len(x), groups, channels, filters).sum(2).reshape(y.shape[:2])
                )
    y += 0 if bias is None else by_channel(bias, x)
    return form.node(x, w, bias, **attrs).with_scale(4).giving(y.astype(x.dtype), unlike_runtime=departure)


@node_test("DeformConv")
def test_deformable_convolution(draw, form):
    sliding, (groups, offset_groups, filters) = (
        draw(slidings(form, st.sampled_from([2, 2, 1, 3]))),
        draw(integers(3, 1, 2)),
    )
    rank, taps, batch = len(sliding.image), math.prod(sliding.size), draw(BATCHES)
    x = draw(tensors(form.dtype, (batch, 2, *sliding.image)))
    w = draw(tensors(form.dtype, (groups * filters, 2 // groups, *sliding.size)))
    offset = draw(tensors(form.dtype, (batch, offset_groups * taps * rank, *sliding.positions)))
    bias = draw(st.none() | tensors(form.dtype, [len(w)]))
    mask = draw(st.none() | tensors(form.dtype, (batch, offset_groups * taps, *sliding.positions)))
    y, pixels = np.zeros((batch, len(w), *sliding.positions)), np.indices(sliding.image).T
    for n, channel, *position in np.ndindex(batch, 2, *sliding.positions):
        first_filter = channel * groups // 2 * filters
        served = slice(first_filter, first_filter + filters)
        for number, tap in enumerate(np.ndindex(*sliding.size), channel * offset_groups // 2 * taps):
            at = (
                np.multiply(position, sliding.strides)
                + np.multiply(tap, sliding.dilations)
                - sliding.pads[:rank]
            )
            at = at + offset[n, number * rank : (number + 1) * rank, *position].astype(np.float64)
            # Linear interpolation weighs every pixel by a tent around the position.
            value = (np.maximum(1 - abs(pixels - at), 0).prod(-1).T * x[n, channel]).sum()
            value *= 1 if mask is None else float(mask[n, number, *position])
            y[n, served, *position] += value * w[served, channel % w.shape[1], *tap].astype(np.float64)
    y += 0 if bias is None else by_channel(bias, x)
    node = form.node(x, w, offset, bias, mask, group=groups, offset_group=offset_groups, **sliding.attrs)
    departure = "it deforms only two axes" if rank != 2 else None
    return node.with_scale(16).giving(y.astype(x.dtype), unlike_runtime=departure)


@node_test("CausalConvWithState")
def test_causal_convolution(draw, form):
    batch, channels, taps = draw(integers(3, 1, 3))
    length, dilation = draw(st.integers(0, 5)), draw(st.integers(1, 2)) if form.has("dilation") else None
    history = (taps - 1) * (dilation or 1)
    x, w = (
        draw(tensors(form.dtype, (batch, channels, length))),
        draw(tensors(form.dtype, (channels, 1, taps))),
    )
    bias = draw(st.none() | tensors(form.dtype, [channels]))
    past = draw(st.none() | tensors(form.dtype, (batch, channels, history)))
    activation = draw(st.sampled_from([None, "none", "silu", "swish"]))
    joined = np.concatenate([np.zeros((batch, channels, history), x.dtype) if past is None else past, x], 2)
    y = sum(
        w[..., j].astype(np.float64) * joined[..., j * (dilation or 1) :][..., :length] for j in range(taps)
    )
    y += 0 if bias is None else by_channel(bias, x)
    y = y / (1 + np.exp(-y)) if activation in ("silu", "swish") else y
    node = form.node(x, w, bias, past, outputs=2, activation=activation, dilation=dilation)
    departure = None if length else "its convolution refuses an input of no length"
    return node.giving(y.astype(x.dtype), joined[..., length:], unlike_runtime=departure)


@node_test("Col2Im")
def test_columns_to_image(draw, form):
    sliding, batch, channels = draw(slidings(form)), draw(BATCHES), draw(st.integers(1, 2))
    blocks = draw(tensors(form.dtype, (batch, channels, *sliding.size, *sliding.positions)))
    y = np.zeros((batch, channels, *sliding.image), np.float64 if "float" in form.dtype.name else form.dtype)
    for position in np.ndindex(*sliding.positions):
        for tap, pixel in sliding.covered(position):
            if pixel:
                y[..., *pixel] += blocks[..., *tap, *position]
    columns = blocks.reshape(batch, channels * math.prod(sliding.size), math.prod(sliding.positions))
    node = form.node(columns, np.array(sliding.image), np.array(sliding.size), **sliding.attrs)
    is_misread = len(sliding.image) != 2 and max(sliding.dilations) > 1
    departure = (
        "it reads the wrong columns for dilated blocks, unless they have two axes" if is_misread else None
    )
    return node.giving(y.astype(form.dtype), unlike_runtime=departure)


def test_a_float16_convolution_in_three_dimensions_does_not_overflow_on_the_way(strict):
    x, w = np.float16([60000, 60000, -60000]).reshape(1, 1, 3, 1, 1), np.ones((1, 1, 3, 1, 1), np.float16)
    assert_agrees(strict, Form("Conv", 22, FLOAT16).node(x, w).giving(np.full((1,) * 5, 60000, np.float16)))


@pytest.fixture
def strict():
    with od.open("cpu_ref", fallback="error") as device:
        yield device


@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
def test_an_empty_attribute_is_at_its_default(strict, op_type):
    form, x, w = Form(op_type, 22, FLOAT32), graphs.normal(1, 1, 4, 4), graphs.normal(1, 1, 2, 2)
    model, feeds = model_of(form.node(x, w))
    lists = [name for name in form.schema.attributes if name not in ("group", "auto_pad")]
    node = form.node(x, w, auto_pad="", **dict.fromkeys(lists, ()))
    assert_agrees(
        strict, node.giving(*graphs.oracle(model)(feeds).values(), unlike_runtime="it refuses them")
    )


@pytest.mark.parametrize("image", [[3], [3, 2], [1, 3, 2]])
def test_an_output_shape_may_begin_with_the_batch_and_the_channels(strict, image):
    form, x, w = Form("ConvTranspose", 22, FLOAT32), graphs.normal(1, 1, *image), graphs.normal(1, 2, *image)
    model, feeds = model_of(form.node(x, w, output_shape=image))
    node = form.node(x, w, output_shape=[1, 2, *image])
    assert_agrees(
        strict, node.giving(*graphs.oracle(model)(feeds).values(), unlike_runtime="it may refuse that")
    )


@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize(
    "attrs",
    [
        {"auto_pad": "SAME"},
        {"strides": [2]},
        {"dilations": [1, 0]},
        {"kernel_shape": [1, 1]},
        {"pads": [0, 0, 0, -1]},
    ],
)
def test_a_window_that_makes_no_sense_is_refused(strict, op_type, attrs):
    node = Form(op_type, 22, FLOAT32).node(graphs.normal(1, 1, 4, 4), graphs.normal(1, 1, 3, 3), **attrs)
    model, feeds = model_of(node)
    with pytest.raises(od.Error, match=f"{next(iter(attrs))} is"):
        opdock.onnx.load(model, strict).run(feeds)
