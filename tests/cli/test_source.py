"""`--source` gives `opdock run` and `opdock compare` the user's operators and kernels."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import opdock as od
import support
from support.graphs import model_from

SOURCE = """
import opdock as od

@od.operator("ScaleOfSource", shape=lambda x: x)
def scale(x):
    from nearby_factor import FACTOR  # only once the model runs
    return x * FACTOR

@od.kernel
def scale_kernel(block: od.Block, x: od.In, y: od.Out, factor: float):
    for i in block.range(y.size):
        y[i] = x[i] * factor

@scale.implement({0: scale_kernel})
def tile(call):
    return [od.Tiling(block_dim=1, args=(*call.inputs, *call.outputs, 3.0))]
"""
WRONG_ON_ONE_BACKEND = """
@od.ops.neg.implement({0: scale_kernel})
def tile_neg(call):
    factor = -1.0 if call.device.name == od.open("cpu_ref").info.name else -2.0
    return [od.Tiling(block_dim=1, args=(*call.inputs, *call.outputs, factor))]
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("src").mkdir()
    Path("src/ops.py").write_text(SOURCE)
    Path("src/nearby_factor.py").write_text("FACTOR = 3")
    np.save("x.npy", np.float32([1, 2]))
    text = """<ir_version: 8, opset_import: ["": 17, "my": 1]>
        graph (float[2] x) => (float[2] y) { scaled = my.ScaleOfSource(x) y = Neg(scaled) }"""
    onnx.save(onnx.parser.parse_model(text), "model.onnx")


def opdock(*arguments):
    """Run the command in a process of its own, since a source changes the operators for good."""
    return support.python("-m", "opdock", *arguments)


def test_run_uses_the_sources_operator_and_kernel():
    options = "--source", "src/ops.py", "--input", "x.npy", "--backend", "numba_fast", "--no-fallback"
    done = opdock("run", "model.onnx", *options)
    assert "y float32[2] = [-3 -6]" in done.stdout, done.stderr
    assert "differs from the NumPy formulas by 0.0e+00" in done.stdout


def test_compare_finds_a_users_kernel_that_differs():
    assert "within the tolerance" in opdock("compare", "model.onnx", "--source", "src/ops.py").stdout
    Path("src/ops.py").write_text(SOURCE + WRONG_ON_ONE_BACKEND)
    done = opdock("compare", "model.onnx", "--source", "src/ops.py")
    assert (done.returncode, "node 'y' (Neg)" in done.stdout) == (1, True), done.stderr


@pytest.mark.parametrize(("command", "target"), [("run", "--output"), ("compare", "--save")])
def test_mistakes_are_explained_and_the_source_is_never_overwritten(command, target):
    Path("broken.py").write_text("\n1 / 0")
    Path("empty.py").write_text("# nothing")
    plain = model_from("(float[2] x) => (float[2] y) { y = Neg(x) }")
    onnx.save(plain, "plain.onnx")
    for arguments, message in [
        (["model.onnx"], "my.ScaleOfSource.*--source"),
        (["model.onnx", "--source", "missing.py"], "missing.py"),
        (["model.onnx", "--source", "broken.py"], "broken.py:2 raised ZeroDivisionError"),
        (["plain.onnx", "--source", "empty.py", target, "empty.py"], "also uses, as the source"),
    ]:
        with pytest.raises(od.Error, match=message):
            support.command(command, *arguments)
    assert Path("empty.py").read_text() == "# nothing"
