"""A kernel store is built for other sizes too, and a size that an operator cannot serve is passed over."""

import numpy as np
import pytest

import opdock as od
import opdock.onnx
from support import graphs

GRAPH = graphs.model_from("(float[n,3] x) => (float[] y) { y = Relu(x) }")


@od.kernel
def relu_of_row(block: od.Block, x: od.In, y: od.Out, length: int) -> None:
    for i in range(block.index * length, (block.index + 1) * length):
        y[i] = max(x[i], 0.0)


def one_block_for_each_row(call):
    (x,), (y,) = call.inputs, call.outputs
    return [od.Tiling(block_dim=x.shape[0], args=(x, y, x.shape[1]))]


def refusing_many_rows(call):
    if call.inputs[0].shape[0] > 64:
        raise od.UnsupportedError("this kernel takes at most 64 rows")
    return one_block_for_each_row(call)


@pytest.mark.parametrize("tiling", [one_block_for_each_row, refusing_many_rows])
def test_a_tiling_that_cannot_serve_large_sizes_does_not_stop_the_build(tiling, tmp_path, monkeypatch):
    definition, x = od.ops.relu._definition, graphs.normal(2, 3)
    monkeypatch.setattr(definition, "implementations", [*definition.implementations])
    od.ops.relu.implement({0: relu_of_row}, dtypes=[np.float32])(tiling)
    with od.open("numba_fast") as dev:
        with opdock.onnx.load(GRAPH, dev) as model:
            model.run({"x": x})
            model.save_kernels(tmp_path / "model.kernels")
        with opdock.onnx.load(GRAPH, dev, kernels=tmp_path / "model.kernels") as model:
            assert (model.run({"x": x})["y"] == np.maximum(x, 0)).all()
