"""ONNX Runtime's own nodes on bytes.

Its kernels take their steps in another order, so a result near a tie may be the neighbouring byte. Most
scales here are therefore powers of two, which leave nothing to round but the result.
"""

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import opdock as od
import opdock.onnx
from support import graphs
from support.node_draws import BACKENDS, FLAGS, broadcasting_shapes
from support.nodes import Form, axes, model_of, node_test, shapes, tensors

BYTES = "uint8", "int8"
SEEDS = st.integers(0, 2**16).map(np.random.default_rng)


def any_bytes(draw, dtype, shape=(), margin=0):
    limits = np.iinfo(dtype)
    return np.array(draw(SEEDS).integers(limits.min + margin, limits.max + 1 - margin, shape), dtype)


def scale_of(draw, shape=(), choices=(2**-4, 2**-3, 2**-6)):
    return np.array(draw(SEEDS).choice(choices, shape), np.float32)


def quantised(draw, dtype, shape):
    return any_bytes(draw, dtype, shape), scale_of(draw), any_bytes(draw, dtype)


def result_grid(draw, dtype):
    """ONNX Runtime adds the zero point before it rounds, so only an even one sends ties the same way."""
    return scale_of(draw, choices=(2**-3, 0.5)), np.array(any_bytes(draw, dtype) // 2 * 2, dtype)


@node_test("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul", dtypes=BYTES)
def test_arithmetic(draw, form):
    first, second = (quantised(draw, form.dtype, shape) for shape in draw(broadcasting_shapes(2)))
    return form.node(*first, *second, *result_grid(draw, form.dtype))


@node_test("com.microsoft.QLinearConcat", dtypes=BYTES)
def test_concat(draw, form):
    shape, grid = draw(shapes(1, 3, 1)), result_grid(draw, form.dtype)
    parts = [quantised(draw, form.dtype, shape) for _ in range(draw(st.integers(1, 3)))]
    parts[0] = draw(st.sampled_from([parts[0], (parts[0][0], *grid)]))
    return form.node(*grid, *(x for part in parts for x in part), axis=draw(axes(len(shape))))


@node_test("com.microsoft.QLinearWhere", dtypes=BYTES)
def test_where(draw, form):
    shape = draw(shapes(1, 3, 1))
    first, second = (quantised(draw, form.dtype, shape) for _ in range(2))
    return form.node(draw(tensors(bool, shape)), *first, *second, *result_grid(draw, form.dtype))


@node_test(
    "com.microsoft.QuantizeLinear", "com.microsoft.DequantizeLinear", dtypes=[*BYTES, "uint16", "int16"]
)
def test_quantising_and_back(draw, form):
    shape = draw(shapes(2, 3, 1))
    axis = draw(st.none() | axes(len(shape)))
    each = () if axis is None else (shape[axis],)
    x = draw(tensors(np.float32, shape)) if ".Q" in form.op_type else any_bytes(draw, form.dtype, shape)
    return form.node(x, scale_of(draw, each, (0.1, 0.5, 0.037)), any_bytes(draw, form.dtype, each), axis=axis)


def weights_of(draw, dtype, depth, columns):
    """Return weights of 7 bits, at which ONNX Runtime never saturates, their scale and zero point."""
    each = draw(st.sampled_from([(), (columns,)]))
    zero = draw(st.sampled_from([np.zeros(each, dtype), any_bytes(draw, dtype, each, 120)]))
    return any_bytes(draw, dtype, (depth, columns), 65), scale_of(draw, each, (2**-7, 2**-9)), zero


@node_test("com.microsoft.QGemm", dtypes=BYTES, examples=2)
def test_gemm(draw, form):
    rows, depth, columns = (draw(st.sampled_from(x)) for x in [(3, 1, 7), (10, 1, 70), (5, 1, 19)])
    a, a_scale, a_zero = quantised(draw, form.dtype, (rows, depth))
    b, b_scale, b_zero = weights_of(draw, draw(st.sampled_from(["int8", form.dtype])), depth, columns)
    attrs = {"transA": draw(FLAGS), "transB": draw(FLAGS), "alpha": draw(st.sampled_from([None, 0.5]))}
    a, b = (np.ascontiguousarray(x.T) if attrs[flag] else x for x, flag in ((a, "transA"), (b, "transB")))
    addend = draw(
        st.none() | tensors(np.int32, st.sampled_from([(columns,), (rows, columns), (rows, 1), ()]))
    )
    grid = draw(st.sampled_from([(), (scale_of(draw), any_bytes(draw, form.dtype))]))
    return form.node(
        a,
        a_scale,
        a_zero,
        b,
        b_scale,
        b_zero,
        None if addend is None else np.array(100 * addend),
        *grid,
        **attrs,
    )


@node_test(
    "com.microsoft.MatMulIntegerToFloat", "com.microsoft.DynamicQuantizeMatMul", dtypes=BYTES, examples=2
)
def test_products_that_give_floats(draw, form):
    depth, columns = (draw(st.sampled_from(x)) for x in [(10, 1, 70), (5, 1, 19)])
    shape = (*draw(st.sampled_from([(3,), (2, 5), (1,)])), depth)
    b, b_scale, b_zero = weights_of(draw, form.dtype, depth, columns)
    bias = draw(st.none() | tensors(np.float32, [columns]))
    if "Dynamic" in form.op_type:
        return form.node(draw(tensors(np.float32, shape, ["ordinary"])), b, b_scale, b_zero, bias).with_scale(
            depth
        )
    a, a_scale, a_zero = quantised(draw, draw(st.sampled_from(["uint8", form.dtype])), shape)
    return form.node(a, b, a_scale, b_scale, a_zero, b_zero, bias).with_scale(depth)


ROUNDING_NODES = {
    "QLinearSigmoid": ({}, 2**-8),
    "QLinearLeakyRelu": ({"alpha": 0.3}, 0.11),
    "QLinearGlobalAveragePool": ({}, 0.07),
    "QLinearAveragePool": ({"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "strides": [2, 1]}, 0.07),
    "QLinearSoftmax": ({"opset": 13, "axis": 1}, 2**-8),
    "QLinearSoftmax before opset 13": ({"opset": 11, "axis": 2}, 2**-8),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", ROUNDING_NODES)
@hypothesis.settings(max_examples=8)
@hypothesis.given(data=st.data(), dtype=st.sampled_from(BYTES))
def test_functions_differ_only_near_ties(backend, case, data, dtype):
    attrs, scale = ROUNDING_NODES[case]
    x, _, x_zero = quantised(data.draw, dtype, (2, 40, *data.draw(shapes(2, 2, 3))))
    zero = np.array(np.iinfo(dtype).min, dtype) if scale == 2**-8 else any_bytes(data.draw, dtype, margin=90)
    form = Form(f"com.microsoft.{case.split()[0]}", 1, np.dtype(dtype))
    node = form.node(x, np.array(0.0613, np.float32), x_zero, np.array(scale, np.float32), zero, **attrs)
    model, feeds = model_of(node, range(1, 9))
    with od.open(backend, fallback="error") as device:
        got, wanted = opdock.onnx.load(model, device).run(feeds)["y0"], graphs.oracle(model)(feeds)["y0"]
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    assert np.abs(got.astype(int) - wanted).max() <= 1
    assert np.mean(got != wanted) < 0.02
