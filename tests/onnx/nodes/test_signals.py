"""Fourier transforms, windows and mel filter banks."""

import numpy as np
import pytest
from hypothesis import strategies as st
from onnx import TensorProto, helper

import opdock as od
import opdock.onnx
from support import graphs
from support.nodes import node_test, shapes, tensors

INDEX_DTYPES = st.sampled_from([np.int64, np.int32])
FLOAT_TYPES = st.sampled_from([None, TensorProto.FLOAT, TensorProto.DOUBLE])


def numbers_of(signal):
    return signal.astype(np.float64) @ np.array([1, 1j])[: signal.shape[-1]]


def parts_of(numbers, dtype):
    return np.stack([numbers.real, numbers.imag], -1).astype(dtype)


def summed(numbers, length, sign):
    """The transform along the last axis, by its definition."""
    kept = numbers[..., :length]
    return kept @ np.exp(sign * 2j * np.pi * np.outer(range(kept.shape[-1]), range(length)) / length)


@node_test("DFT", examples=2)
def test_dft(draw, form):
    inverse, onesided = (draw(st.sampled_from([None, 0, 1])) for _ in range(2))
    parts = (2 if inverse else 1) if onesided else draw(st.integers(1, 2))
    x = draw(tensors(form.dtype, (*draw(shapes(2, 3, min_side=2)), parts)))
    axis = draw(st.none() | st.integers(0, x.ndim - 2) | st.integers(-x.ndim, -2))
    given_length = draw(st.none() | st.builds(np.array, st.integers(1, 9), INDEX_DTYPES))
    along = (axis if axis is not None else 1 if form.opset < 20 else -2) % x.ndim
    numbers = np.moveaxis(numbers_of(x), along, -1)
    length = int(given_length or (2 * x.shape[along] - 2 if inverse and onesided else x.shape[along]))
    if inverse and onesided:
        # Each bin but the first and the middle one stands for its conjugate too.
        numbers = numbers[..., : length // 2 + 1]
        numbers = numbers * [1 if 2 * k % length == 0 else 2 for k in range(numbers.shape[-1])]
    y = summed(numbers, length, 1) / length if inverse else summed(numbers, length, -1)
    y = parts_of(
        np.moveaxis(y[..., : length // 2 + 1] if onesided and not inverse else y, -1, along), x.dtype
    )
    inputs = [] if form.has("axis") or axis is None else [np.array(axis)]
    attrs = {"axis": axis} if form.has("axis") else {}
    node = form.node(x, given_length, *inputs, inverse=inverse, onesided=onesided, **attrs)
    has_spare_bins = inverse and onesided and x.shape[along] > length // 2 + 1
    departure = "it mixes in the bins that the length leaves out" if has_spare_bins else None
    if inverse and form.dtype == np.float64:
        departure = "it divides by the length in single precision"
    return node.giving(y[..., :1] if inverse and onesided else y, unlike_runtime=departure).with_scale(10)


@node_test("STFT", examples=2)
def test_stft(draw, form):
    onesided, samples = draw(st.sampled_from([None, 0, 1])), draw(st.integers(1, 24))
    # torch exports a real signal with no last axis.
    last_axis = draw(st.sampled_from([(), (1,), (2,)] if onesided == 0 else [(), (1,)]))
    x = draw(tensors(form.dtype, (draw(st.integers(1, 3)), samples, *last_axis)))
    length, step, index = draw(st.integers(1, samples)), draw(st.integers(1, 7)), draw(INDEX_DTYPES)
    window = draw(st.none() | tensors(form.dtype, [length]))
    is_implied = (window is not None or length == samples) and draw(st.booleans())
    numbers = numbers_of(x if last_axis else x[..., None])
    frames = np.stack(
        [numbers[:, start : start + length] for start in range(0, samples - length + 1, step)], 1
    )
    y = summed(frames if window is None else frames * window.astype(np.float64), length, -1)
    node = form.node(
        x, np.array(step, index), window, None if is_implied else np.array(length, index), onesided=onesided
    )
    wanted = parts_of(y if onesided == 0 else y[..., : length // 2 + 1], x.dtype)
    departure = "it needs a window or a length" if is_implied and window is None else None
    return node.giving(wanted, unlike_runtime=departure).with_scale(30)


@pytest.mark.parametrize("length", [16, 20, 400])
def test_a_negative_mean_lies_on_the_same_side_of_the_real_axis_as_in_onnx_runtime(length):
    """The side decides between the phases pi and -pi."""
    x = graphs.normal(1, 500) / 50 - np.float32(0.1)
    proto = graphs.one_node("STFT", x, np.array(7), np.hanning(length + 1)[:-1].astype(np.float32))
    with od.open("cpu_ref", fallback="allow") as device:
        got = opdock.onnx.load(proto, device).run({"x": x})["y"][0, :, 0]
    assert np.array_equal(np.sign(got), np.sign(graphs.oracle(proto)({"x": x})["y"][0, :, 0]))
    assert np.abs(got[:, 1]).max() < 1e-15


@node_test("HannWindow", "HammingWindow", "BlackmanWindow")
def test_windows(draw, form):
    periodic, kind = draw(st.sampled_from([None, 0, 1])), draw(FLOAT_TYPES)
    size = draw(st.sampled_from([0, 2, 3, 4, 7, 20, 400]))
    symmetric = np.blackman if form.op_type == "BlackmanWindow" else np.hanning
    window, attrs = symmetric(size + (periodic != 0))[:size], {}
    if form.op_type == "HammingWindow":
        alpha, beta = (0.54, 0.46) if form.has("alpha") else (25 / 46, 21 / 46)
        if form.has("alpha") and draw(st.booleans()):
            alpha, beta = (attrs := {"alpha": 0.75, "beta": 0.125}).values()
        window = alpha - beta + 2 * beta * window
    node = form.node(np.array(size, form.dtype), periodic=periodic, output_datatype=kind, **attrs)
    is_rounded = kind == TensorProto.DOUBLE and form.op_type != "HannWindow"
    departure = "its coefficients are in single precision" if is_rounded else None
    dtype = helper.tensor_dtype_to_np_dtype(kind or TensorProto.FLOAT)
    return node.giving(window.astype(dtype), unlike_runtime=departure)


@node_test("MelWeightMatrix")
def test_mel_weight_matrix(draw, form):
    bands, length = draw(st.integers(1, 40)), draw(st.sampled_from([8, 15, 64, 400]))
    rate = draw(st.sampled_from([8000, 16000, 22050]))
    lower, upper = draw(st.sampled_from([0, 20, 125.5])), draw(st.sampled_from([3000, 3800.5, rate // 2 - 1]))
    sizes = [np.array(each, form.dtype) for each in (bands, length, rate)]
    edges = [np.array(each, np.float32) for each in (lower, upper)]
    return form.node(*sizes, *edges, output_datatype=draw(FLOAT_TYPES))
