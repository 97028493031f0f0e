"""A package keeps a kernel's defaults, its bools, its shapes and an infinite atomic clean."""

import json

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


def test_they_run_from_a_package_with_no_compiler(tmp_path, monkeypatch):
    package = build(tmp_path, SOURCE)
    printed = support.output_of("-c", RUN, OPDOCK_OPP_PATH=package, OPDOCK_CACHE_DIR=tmp_path / "empty")
    assert printed == "[-5.0, -28.0, -2.0]\n"
    constants = []
    for path in package.rglob("*.json"):
        json.loads(path.read_text(), parse_constant=constants.append)
    assert constants == []  # strict JSON has no Infinity
