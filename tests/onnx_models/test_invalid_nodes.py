"""A node whose shapes break the specification is refused, even where some result could be computed."""

import numpy as np
import pytest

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
