"""A node whose shapes break the specification is refused, even where some result could be computed."""

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

import opdock as od
import opdock.onnx
from support import graphs


@pytest.mark.parametrize(
    ("node", "shape", "second", "message"),
    [
        ("Squeeze", (0, 3), [1], "only axes of size 1"),
        ("AffineGrid", (2, 2, 3), [5, 1, 2, 2], "needs .its batch"),
        ("Tile", (4,), [2, 2], r"repeats is \[2, 2\], and its input has rank 1; give one for each axis"),
        ("Tile", (4,), [-1], r"repeats is \[-1\]; give integers from 0"),
        ("Expand", (4,), [-1], r"shape is \[-1\]; give integers from 0"),
        ("CumSum", (4,), [0, 0], r"axis is \[0, 0\]; give one integer"),
        ("Trilu", (2, 2), [0, 0], r"k is \[0, 0\]; give one integer"),
        ("Pad", (4,), [-3, -3], "pads -3 and -3 crop more than the 4 elements of axis 0; give"),
        ("CenterCropPad", (4,), [1, 2], r"shape is \[1, 2\], and its axes are \[0\]; give one size"),
        ("Reshape", (4,), [4, 0], r"shape is \[4, 0\], where a 0 copies .* rank 1; give the size"),
    ],
)
def test_it_is_refused(node, shape, second, message):
    proto = graphs.model_from(f"(float[] x) => (float[] y) {{ y = {node}(x, second) }}", 20, second=second)
    with od.open("cpu_ref") as device, pytest.raises(od.ArgumentError, match=message):
        opdock.onnx.load(proto, device).run({"x": np.zeros(shape, np.float32)})


@pytest.mark.parametrize("to", [TensorProto.FLOAT, TensorProto.INT64])
@pytest.mark.parametrize("text", ["1_000", "1_0.5", "\N{ARABIC-INDIC DIGIT ONE}"])
def test_cast_refuses_a_string_that_only_python_reads_as_a_number(text, to):
    x = np.array([text], object)
    with (
        od.open("cpu_ref", fallback="allow") as device,
        pytest.raises(od.ArgumentError, match="is no number"),
    ):
        opdock.onnx.load(graphs.one_node("Cast", x, to=to), device).run({"x": x})


X = np.zeros(4, np.float32)


@pytest.mark.parametrize(
    ("nodes", "x", "error", "message"),
    [
        ("y, i = TopK(x, pair)", X, od.ArgumentError, r"k is \[1, -1\]; give one integer"),
        ("y = ConstantOfShape(pair)", X, od.ArgumentError, r"shape is \[1, -1\]; give integers from 0"),
        ("y = Slice(x, pair, pair, zero)", X, od.ArgumentError, r"starts is \[1, -1\], and its axes are"),
        ("y = Pad(x, pair, x)", X, od.ArgumentError, r"constant_value is float32\[4\]; give one element"),
        ("y = Gather(x, zero)", X[:0], od.LaunchError, "index 0 is out of range; the axis is empty"),
        ("y = Neg(x)", None, od.ArgumentError, "'x' is None, but is not optional; give an array"),
        ("y = Neg(x)", numpy_helper.from_array(X), od.ArgumentError, "'x' is a TensorProto.*to_array"),
        ("y = Gelu(x)", X, od.UnsupportedError, "'Gelu', which came with opset 20 .* opset 17; export it"),
        ("y = ai.onnx.ml.Binarizer(x)", X, od.UnsupportedError, "opset 1 of ai.onnx.ml, but it imports no"),
        ("y = MaxPool<kernel_shape=[7]>(image)", X, od.ArgumentError, "the window spans 7"),
    ],
)
def test_the_error_gives_the_value_the_rule_and_the_next_step(nodes, x, error, message):
    text = f"(float[n] x) => (float[] y) {{ {nodes} }}"
    proto = graphs.model_from(text, pair=[1, -1], zero=[0], image=X[None, None])
    with od.open("cpu_ref") as device, pytest.raises(error, match=message):
        opdock.onnx.load(proto, device).run({"x": x})
