"""A node whose shapes break the specification is refused, even where some result could be computed."""

import numpy as np
import pytest
from onnx import TensorProto

import opdock as od
import opdock.onnx
from support import graphs


@pytest.mark.parametrize(
    ("node", "shape", "second", "message"),
    [
        ("Squeeze", (0, 3), [1], "only axes of size 1"),
        ("AffineGrid", (2, 2, 3), [5, 1, 2, 2], "needs .its batch"),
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
