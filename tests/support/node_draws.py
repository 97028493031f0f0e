"""What the tests of arithmetic and movement nodes share: common draws, and the specification's rounding."""

import numpy as np
import onnx
import pytest
from hypothesis import strategies as st

import opdock as od
import opdock.onnx
from support.nodes import TENSOR_DTYPES, Form, axes, model_of, shapes

BACKENDS = ["cpu_ref", pytest.param("numba_fast", marks=pytest.mark.slow)]
EVERY_KIND = ("ordinary", "ties", "extreme")
MOVED_DTYPES = (*TENSOR_DTYPES, "object", "object", "float8_e4m3fn", "int4")
"""What movement nodes are tried on. Strings are there twice, since they take a path of their own."""
FLAGS = st.sampled_from([None, 0, 1])
INDEX_DTYPES = st.sampled_from([np.int64, np.int32])


def is_float(dtype):
    return "float" in np.dtype(dtype).name


def code_of(dtype):
    """Return ONNX's number for a dtype."""
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def allowed_dtypes(formal, dtypes):
    """Return those of the dtypes that a schema's input or output may have."""
    names = {dtype: onnx.TensorProto.DataType.Name(code_of(dtype)).lower() for dtype in dtypes}
    return [np.dtype(dtype) for dtype in dtypes if f"tensor({names[dtype]})" in formal.types]


def zeros(dtype):
    """Return the scalar that ONNX fills with: 0, false or the empty string."""
    return np.array("" if dtype.kind == "O" else 0, dtype)


def exact(x):
    """Return floats as float64, and integers as Python's, which never overflow."""
    return x.astype(np.float64 if is_float(x.dtype) else object)


def rounded(values, dtype):
    """Round exact values once to a dtype. An integer loses its fraction, and wraps around."""
    values = np.asarray(values)
    if is_float(dtype) or dtype == np.bool_:
        return values.astype(np.float64).astype(dtype)
    return (
        np.array([int(value) % 2**64 for value in values.flat], np.uint64).astype(dtype).reshape(values.shape)
    )


def each(function, *arrays):
    """Apply a function of Python's numbers to the broadcast elements of arrays."""
    return np.vectorize(function, otypes=[object])(*map(exact, arrays))


def largest_finite(*arrays):
    """Return the size of the largest finite element, or 1 if that is more."""
    sizes = np.abs(np.concatenate([[1.0], *(np.asarray(x, np.float64).ravel() for x in arrays)]))
    return sizes[np.isfinite(sizes)].max()


@st.composite
def shapes_within(draw, shape):
    """Shapes that broadcast to this one."""
    kept = shape[draw(st.integers(0, len(shape))) :]
    return tuple(draw(st.sampled_from([side, side, 1])) for side in kept)


@st.composite
def broadcasting_shapes(draw, count):
    whole = draw(shapes())
    return [draw(shapes_within(whole)) for _ in range(count)]


def axis_of(form, rank):
    """Axes for a node, which before opset 11 are never negative."""
    return axes(rank) if form.opset >= 11 else st.integers(0, rank - 1)


@st.composite
def some_axes(draw, form, rank, min_size=0):
    """Lists of distinct axes in any order."""
    chosen = draw(st.permutations(range(rank)))[: draw(st.integers(min_size, rank))]
    return [axis - rank * (form.opset >= 11 and draw(st.booleans())) for axis in chosen]


def run_node(backend, op_type, opset, *inputs, constants=(), fallback="error", **attrs):
    """Run one node on a backend, and return the list of its outputs."""
    model, feeds = model_of(Form(op_type, opset, inputs[0].dtype).node(*inputs, **attrs), constants)
    with od.open(backend, fallback=fallback) as device, opdock.onnx.load(model, device) as loaded:
        return list(loaded.run(feeds).values())
