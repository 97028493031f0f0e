"""A source may import the modules near it, whether the command is `opdock` or `python -m opdock`."""

import sys
from pathlib import Path

import pytest

import opdock as od
from support import command

SOURCE = """
import opdock as od
from nearby_helper import FACTOR

@od.operator("{op_type}", shape=lambda x: x)
def scale(x):
    return x * FACTOR

@od.kernel
def scale_kernel(block: od.Block, x: od.In, y: od.Out):
    for i in block.range(y.size):
        y[i] = x[i] * FACTOR

@scale.implement({{0: scale_kernel}}, dtypes=["float32"])
def tile(call):
    return [od.Tiling(block_dim=1, args=(*call.inputs, *call.outputs))]
"""
BUILD = "build", "src/ops.py", "--output", "package"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OPDOCK_BACKEND", "numba_fast")
    monkeypatch.chdir(tmp_path)
    Path("src").mkdir()
    Path("src/ops.py").write_text(SOURCE.format(op_type="NearbyScale"))
    yield
    sys.modules.pop("nearby_helper", None)


@pytest.mark.parametrize(
    "helper", ["src/nearby_helper.py", "nearby_helper.py", "src/nearby_helper/__init__.py"]
)
def test_build_imports_a_helper_and_says_that_the_package_lacks_it(helper):
    Path(helper).parent.mkdir(exist_ok=True)
    Path(helper).write_text("FACTOR = 3.0")
    search_path = list(sys.path)
    assert command(*BUILD).count("does not carry the module nearby_helper") == 1
    assert sys.path == search_path


def test_a_helper_that_is_nowhere_must_be_installed():
    with pytest.raises(od.PackageError, match=r"nearby_helper.*install what it imports"):
        command(*BUILD)


def test_explain_imports_a_helper():
    Path("src/ops.py").write_text(SOURCE.format(op_type="ExplainedNearbyScale"))
    Path("src/nearby_helper.py").write_text("FACTOR = 3.0")
    assert "chosen" in command("explain", "ExplainedNearbyScale", "--source", "src/ops.py")
