"""Files of format version 1, built for x86-64-v3. Never build them again: every release must open them."""

import platform
import sys
from pathlib import Path

import pytest

import support
from opdock_numba_fast import machine

STORED = Path(__file__).parent / "format_1"
runs_here = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64") or "+avx2" not in machine.cpu_features(),
    reason="the stored binaries are for x86-64-v3 on Linux",
)
RUN_MODEL = """
import sys, numpy as np, opdock.onnx
from support import graphs
graph = graphs.model_from("(float[2] x) => (float[] y) { y = Relu(x) }")
model = opdock.onnx.load(graph, kernels=sys.argv[1])
print(model.run({"x": np.float32([-1, 2])})["y"])
"""


@pytest.mark.parametrize("name", ["package", "relu.kernels"])
def test_inspect(name):
    summary = support.command("inspect", STORED / name)
    assert "CPU x86-64-v3, vectors of 8" in summary
    assert "note" not in summary


@runs_here
def test_the_package_runs():
    application = support.ROOT / "examples/operator_package/application.py"
    printed = support.output_of(application, OPDOCK_BACKEND="numba_fast", OPDOCK_OPP_PATH=STORED / "package")
    assert printed.splitlines()[:2] == ["Relu: [0. 2. 0.] by relu_of_any_length", "Histogram: [1 0 2]"]


@runs_here
def test_the_kernel_store_opens():
    printed = support.output_of(
        "-c", RUN_MODEL, STORED / "relu.kernels", OPDOCK_BACKEND="numba_fast", OPDOCK_CPU="x86-64-v3"
    )
    assert printed == "[0. 2.]\n"
