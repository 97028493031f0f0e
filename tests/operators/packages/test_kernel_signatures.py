"""A package keeps a kernel's defaults, its bools, its shapes and an infinite atomic clean."""

import json

import onnx
import pytest
from onnx import parser

import support
from support.packages import build

SOURCE = """
import math
import opdock as od

@od.operator("RowPeaks", shape=lambda x: od.TensorSpec(x.shape[:1], x.dtype))
def row_peaks(x):
    return (-x).max(axis=1) + 2

@od.kernel(atomic_clean={"y": -math.inf})
def peaks(block: od.Block, x: od.In, y: od.Out, cap: float = math.inf, add: int = 2, negates: bool = True):
    for row in range(x.shape[0]):
        for column in block.range(x.shape[1]):
            y.atomic_max(row, min(cap, -x[row, column] if negates else x[row, column]) + add)

@row_peaks.implement({0: peaks}, dtypes=["f4"], examples=[od.Example((2, 3))])
def tile(call):
    return [od.Tiling(block_dim=2, args=(*call.inputs, *call.outputs))]
"""
RUN = """
import sys; sys.modules["numba"] = sys.modules["opdock_numba_fast.codegen.entries"] = None
import opdock as od
dev = od.open("numba_fast", fallback="error")
print(od.find_operator("RowPeaks")(dev.tensor([[9, 7], [30, 50], [4, 6]], "f4")).numpy().tolist())
"""


def test_they_run_from_a_package_with_no_compiler(tmp_path):
    package = build(tmp_path, SOURCE)
    printed = support.output_of("-c", RUN, OPDOCK_OPP_PATH=package, OPDOCK_CACHE_DIR=tmp_path / "empty")
    assert printed == "[-5.0, -28.0, -2.0]\n"
    constants = []
    for path in package.rglob("*.json"):
        json.loads(path.read_text(), parse_constant=constants.append)
    assert constants == []  # strict JSON has no Infinity


@pytest.mark.parametrize("is_from_a_package", [True, False])
def test_a_store_is_built_for_a_model_with_a_custom_node_and_an_open_size(tmp_path, is_from_a_package):
    package = build(tmp_path, SOURCE)
    graph = "graph (float[n,3] x) => (float[n] y) { y = com.example.RowPeaks(x) }"
    onnx.save(
        parser.parse_model(f'<ir_version: 8, opset_import: ["": 17, "com.example": 1]> {graph}'),
        tmp_path / "m.onnx",
    )
    options = [] if is_from_a_package else ["--source", "source.py"]
    support.output_of(
        *(
            "-m",
            "opdock",
            "build",
            "m.onnx",
            "--dim",
            "n=2",
            "-o",
            "m.kernels",
            "--backend",
            "numba_fast",
            *options,
        ),
        cwd=tmp_path,
        OPDOCK_OPP_PATH=package if is_from_a_package else "",
    )
    assert b"peaks" in (tmp_path / "m.kernels").read_bytes()
