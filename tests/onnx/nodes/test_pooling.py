"""Pooling, and unpooling."""

import math

import numpy as np
import pytest
from hypothesis import assume
from hypothesis import strategies as st

import opdock as od
import opdock.onnx
from support.nodes import Form, assert_agrees, model_of, node_test, shapes, tensors
from support.windows import BATCHES, RANKS, integers, slidings, spelt

ALL_KINDS = "ordinary", "ties", "extreme"


def images(draw, form, sliding):
    return draw(tensors(form.dtype, (draw(BATCHES), draw(st.integers(1, 2)), *sliding.image), ALL_KINDS))


def pooled(x, sliding, summarise):
    """`summarise` takes the pixels under a window, along the last axis, and the count of padding there."""
    y = np.zeros((*x.shape[:2], *sliding.positions))
    for position in np.ndindex(*sliding.positions):
        pixels = [pixel for _, pixel in sliding.covered(position)]
        inside = [x[..., *pixel].astype(np.float64) for pixel in pixels if pixel]
        assume(inside)  # the specification does not say what a window of only padding gives
        with np.errstate(all="ignore"):
            y[..., *position] = summarise(np.stack(inside, -1), len(pixels) - len(inside))
    with np.errstate(over="ignore"):
        return y.astype(x.dtype)


def is_extreme(x):
    return "float" in x.dtype.name and not (abs(x.astype(np.float64)) < 100).all()


def norm(values, p):
    """The Lp norm over the last axis. Long doubles have room for the powers of any float64."""
    return (abs(values.astype(np.longdouble)) ** p).sum(-1) ** (1 / np.longdouble(p))


@node_test("MaxPool", examples=2)
def test_max_pool(draw, form):
    sliding = draw(slidings(form, RANKS | st.integers(1, 4)))
    x, attrs = images(draw, form, sliding), {"kernel_shape": sliding.size, **sliding.attrs}
    y = pooled(x, sliding, lambda values, padding: values.max(-1))
    departure = "it drops a NaN, and makes -inf finite" if is_extreme(x) else sliding.departure
    if not form.has("storage_order") or draw(st.booleans()):
        return form.node(x, **attrs).giving(y, unlike_runtime=departure)
    storage_order = draw(st.sampled_from([None, 0, 1]))
    indices, planes = np.zeros(y.shape, np.int64), np.arange(math.prod(x.shape[:2])).reshape(x.shape[:2])
    for position in np.ndindex(*sliding.positions):
        pixels = [pixel for _, pixel in sliding.covered(position) if pixel]
        first = np.stack([x[..., *pixel].astype(np.float64) for pixel in pixels], -1).argmax(-1)
        flat = np.ravel_multi_index(np.transpose(pixels), sliding.image, order="F" if storage_order else "C")
        indices[..., *position] = planes * math.prod(sliding.image) + flat[first]
    node = form.node(x, outputs=2, storage_order=storage_order, **attrs)
    return node.giving(y, indices, unlike_runtime=departure)


@node_test("AveragePool", examples=2)
def test_average_pool(draw, form):
    sliding, count_pads = draw(slidings(form)), draw(st.sampled_from([None, 0, 1, 1]))
    x = draw(tensors(form.dtype, (draw(BATCHES), 2, *sliding.image)))
    if x.size and draw(st.booleans()):
        x.flat[draw(st.integers(0, x.size - 1))] = draw(st.sampled_from([np.nan, np.inf]))
    # One of ONNX's node cases decides this form, and disagrees with ONNX Runtime.
    assume(
        not (
            count_pads
            and x.ndim > 4
            and min(sliding.dilations) > 1
            and sliding.attrs["ceil_mode"]
            and not any(sliding.pads)
        )
    )
    y = pooled(
        x, sliding, lambda values, padding: values.sum(-1) / (values.shape[-1] + padding * bool(count_pads))
    )
    node = form.node(x, kernel_shape=sliding.size, count_include_pad=count_pads, **sliding.attrs)
    return node.giving(y, unlike_runtime=sliding.departure)


@node_test("LpPool")
def test_lp_pool(draw, form):
    sliding, p = draw(slidings(form)), draw(st.sampled_from([None, 1, 2, 3, 7]))
    x = images(draw, form, sliding)
    node = form.node(x, kernel_shape=sliding.size, p=p, **sliding.attrs)
    y = pooled(x, sliding, lambda values, padding: norm(values, p or 2))
    return node.giving(y, unlike_runtime="its powers overflow" if is_extreme(x) else sliding.departure)


@node_test("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def test_global_pools(draw, form):
    shape = (draw(BATCHES), *draw(shapes(2, 4, min_side=1)))
    is_mean = form.op_type == "GlobalAveragePool"  # in which large terms would cancel
    x = draw(tensors(form.dtype, shape) if is_mean else tensors(form.dtype, shape, ALL_KINDS))
    p = draw(st.sampled_from([None, 1, 2, 3])) if form.has("p") else None
    pixels = x.reshape(*shape[:2], *[1] * (x.ndim - 2), math.prod(shape[2:])).astype(np.float64)
    with np.errstate(all="ignore"):
        y = (
            (norm(pixels, p or 2) if form.has("p") else pixels.mean(-1) if is_mean else pixels.max(-1))
            .astype(np.float64)
            .astype(x.dtype)
        )
    departure = "it drops a NaN, and its powers overflow" if is_extreme(x) else None
    return form.node(x, p=p).giving(y, unlike_runtime=departure)


@node_test("MaxUnpool")
def test_max_unpool(draw, form):
    rank = draw(RANKS)
    size, strides, image = draw(integers(rank, 2, 3)), draw(integers(rank, 1, 3)), draw(integers(rank, 2, 3))
    pads = draw(integers(2 * rank, 0, 1)) if min(strides) > 1 else [0] * 2 * rank
    x = draw(tensors(form.dtype, (*draw(integers(2, 1, 2)), *image), ALL_KINDS))
    shape = [*x.shape[:2], *(np.subtract(image, 1) * strides + size - pads[:rank] - pads[rank:])]
    output_shape = None
    if draw(st.booleans()):
        shape = output_shape = np.add(shape, [0, 0, *draw(integers(rank, 0, 1))])
    # Overlapping windows repeat an index, and the last one stays.
    indices = np.random.default_rng(x.size).integers(0, math.prod(shape), x.shape)
    y = np.zeros(shape, x.dtype)
    for index, value in zip(indices.flat, x.flat, strict=True):
        y[np.unravel_index(index, shape)] = value
    attrs = {"kernel_shape": size, "strides": spelt(draw, strides, 1), "pads": spelt(draw, pads, 0)}
    return form.node(x, indices, output_shape, **attrs).giving(y)


@pytest.fixture
def device():
    with od.open("cpu_ref", fallback="allow") as device:
        yield device


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(
    ("op_type", "x", "size", "stride", "attrs", "wanted"),
    [
        ("AveragePool", [1, 2, 3, 4, 5, 6, 7], 3, 3, {"ceil_mode": 1}, [2, 5, 7]),
        ("AveragePool", [1, 2, 3, 4, 5, 6, 7], 3, 3, {"ceil_mode": 1, "count_include_pad": 1}, [2, 5, 7]),
        ("AveragePool", [1, np.nan, 3, 4], 3, 3, {"ceil_mode": 1}, [np.nan, 4]),
        ("LpPool", [1, 2, 3, 4, 5, 6, 7], 3, 3, {"ceil_mode": 1, "p": 1}, [6, 15, 7]),
        ("LpPool", [1, np.nan, 3, 4], 3, 3, {"ceil_mode": 1}, [np.nan, 4]),
        ("LpPool", np.float16([300, 400]), 2, 1, {}, [500]),
        ("LpPool", [1, 2, 3, 4], 1, 2, {"auto_pad": "SAME_UPPER"}, [1, 3]),
        ("MaxPool", [0, 1, 2, 3, 4], 2, 2, {"auto_pad": "SAME_LOWER"}, [0, 2, 4]),
        ("MaxPool", [0, 1, 2, 3, 4], 2, 2, {"auto_pad": "", "ceil_mode": 1}, [1, 3, 4]),
    ],
)
def test_known_values(device, rank, op_type, x, size, stride, attrs, wanted):
    x, ones = np.asarray(x, getattr(x, "dtype", np.float32)), [1] * (rank - 1)
    node = Form(op_type, 22, x.dtype).node(
        x.reshape(1, 1, *ones, -1), kernel_shape=[*ones, size], strides=[*ones, stride], **attrs
    )
    assert_agrees(device, node.giving(np.array(wanted, x.dtype).reshape(1, 1, *ones, -1)))


@pytest.mark.parametrize("outputs", [1, 2])
def test_a_window_of_only_padding_gives_the_lowest_integer(device, outputs):
    node = Form("MaxPool", 22, np.dtype(np.int8)).node(
        np.int8([[[5]]]), outputs=outputs, kernel_shape=[2], dilations=[2], pads=[1, 1]
    )
    assert assert_agrees(device, node)


@pytest.mark.parametrize("index", [-1, 4])
def test_unpooling_refuses_an_index_outside_its_result(device, index):
    x = np.float32([[[1, 2]]])
    node = Form("MaxUnpool", 22, x.dtype).node(x, np.array([[[0, index]]]), kernel_shape=[2], strides=[2])
    model, feeds = model_of(node)
    with pytest.raises(od.Error, match=f"an index is {index}"):
        opdock.onnx.load(model, device).run(feeds)
