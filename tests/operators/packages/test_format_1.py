"""Files of format version 1, built for x86-64-v3. Never build them again: every release must open them.

Those in `first_release` were written by release 0.1.0 under Python 3.11, from its `scaling.py`.
"""

import json
import platform
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import opdock as od
import opdock.onnx
import support
from opdock.kernels import KernelStore
from opdock.kernels.binaries.manifest import read_store
from opdock_numba_fast import machine
from support import graphs

STORED = Path(__file__).parent / "format_1"
RELEASED = Path(__file__).parent / "first_release"
runs_here = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64") or not machine.processor().has("avx2"),
    reason="the stored binaries are for x86-64-v3 on Linux",
)
same_python = pytest.mark.skipif(
    sys.implementation.cache_tag != "cpython-311", reason="a kernel's source id depends on Python's bytecode"
)

WITHOUT_COMPILERS = (
    "import sys; sys.modules['numba'] = sys.modules['opdock_numba_fast.codegen.entries'] = None"
)
RUN_PACKAGE = """
import opdock as od
print(od.find_operator("StoredScale")(od.open("numba_fast").tensor([1, 2], "float32")).numpy())
"""
RUN_STORE = """
import numpy as np, onnx.parser, opdock.onnx, scaling
graph = onnx.parser.parse_model(
    '<ir_version: 8, opset_import: ["": 17, "my": 1]> g (float[2] x) => (float[] y) { y = my.Scale(x) }'
)
dev = opdock.open("numba_fast")
model = opdock.onnx.load(graph, dev, operators={"my.Scale": scaling.scale}, kernels=sys.argv[1])
print(model.run({"x": np.float32([1, 2])})["y"])
"""


@pytest.fixture
def settings(monkeypatch):
    """The module that `scaling.py` imports, as it was for the build."""
    module = types.ModuleType("scaling_settings")
    module.FACTOR = 3.0
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


def images_in(package):
    return {path.read_bytes() for path in package.rglob("*.o")}


@pytest.mark.parametrize(
    "path",
    [STORED / "package", STORED / "relu.kernels", RELEASED / "package", RELEASED / "scale.kernels"],
    ids=lambda path: f"{path.parent.name}/{path.name}",
)
def test_inspect(path):
    summary = support.command("inspect", path)
    assert "CPU x86-64-v3, vectors of 8" in summary
    assert "note" not in summary


@runs_here
def test_each_binary_of_the_package_runs(monkeypatch):
    monkeypatch.setenv("OPDOCK_OPP_PATH", str(STORED / "package"))
    dev, histogram = od.open("numba_fast", fallback="error"), od.find_operator("Histogram")
    cases = [
        *(
            (od.ops.relu.plan(dev.tensor([-1, 2] * pairs, dtype)), [0, 2] * pairs)
            for dtype in ("float32", "float16")
            for pairs in (1, 8)  # one for each tiling key
        ),
        *((histogram.plan(dev.tensor([0, 2, 2, 9], dtype), bins=3), [1, 0, 2]) for dtype in ("u1", "i8")),
    ]
    used = set()
    for plan, wanted in cases:
        assert plan.run().numpy().tolist() == plan.run().numpy().tolist() == wanted
        used |= {binary.image for binary in plan.tasks[0].binaries}
    assert used == images_in(STORED / "package") - {
        path.read_bytes() for path in (STORED / "package").rglob("_shared/*.o")
    }


@runs_here
@same_python
def test_a_package_that_imports_a_constant_uses_its_binary_until_that_changes(settings, monkeypatch):
    monkeypatch.setenv("OPDOCK_OPP_PATH", str(RELEASED / "package"))
    scale, x = od.find_operator("StoredScale"), od.open("numba_fast").tensor([1, 2], np.float32)
    plan = scale.plan(x)
    assert plan.run().numpy().tolist() == [3, 6]
    assert plan.tasks[0].binaries[0].image in images_in(RELEASED / "package")
    # It has taken the name over with `from`, so the change is made where it now lies.
    monkeypatch.setitem(scale._definition.formulas[od.OpImplMode.DEFAULT].__globals__, "FACTOR", 4.0)
    with pytest.warns(od.FallbackWarning, match="build the package again"):
        assert scale(x).numpy().tolist() == [4, 8]


@runs_here
@same_python
@pytest.mark.usefixtures("settings")
def test_a_model_runs_the_binary_of_a_kernel_store(monkeypatch):
    monkeypatch.setenv("OPDOCK_VECTOR_WIDTH", "8")
    source = (RELEASED / "scaling.py").read_text().replace("StoredScale", "ImportedScale")
    exec(source, namespace := {"__name__": "scaling"})
    graph = graphs.model_from("(float[2] x) => (float[] y) { y = my.Scale(x) }")
    graph.opset_import.add(domain="my", version=1)
    store = RELEASED / "scale.kernels"
    operators = {"my.Scale": namespace["scale"]}
    model = opdock.onnx.load(graph, od.open("numba_fast"), operators=operators, kernels=store)
    assert model.run({"x": np.float32([1, 2])})["y"].tolist() == [3, 6]
    (used,) = model.binaries
    assert used.binary.image in KernelStore.parse(store.read_bytes()).values()


@runs_here
@same_python
@pytest.mark.parametrize("program", [RUN_PACKAGE, RUN_STORE], ids=["package", "store"])
def test_what_the_first_release_built_runs_without_numba(program, tmp_path):
    (tmp_path / "scaling_settings.py").write_text("FACTOR = 3.0")
    source = (RELEASED / "scaling.py").read_text()
    (tmp_path / "scaling.py").write_text(source.replace("StoredScale", "ImportedScale"))
    printed = support.output_of(
        *("-W", "error", "-c", WITHOUT_COMPILERS + program, RELEASED / "scale.kernels"),
        cwd=tmp_path,
        OPDOCK_OPP_PATH=RELEASED / "package" if program == RUN_PACKAGE else "",
        OPDOCK_VECTOR_WIDTH=8,
    )
    assert printed == "[3. 6.]\n"


@runs_here
def test_a_thread_pool_with_another_layout_is_never_started():
    program = "\nimport opdock as od; od.ops.relu(od.open('numba_fast').tensor([1, 2], 'float32'))"
    done = support.python("-c", WITHOUT_COMPILERS + program, OPDOCK_OPP_PATH=STORED / "package")
    assert "needs Numba to compile the thread pool" in done.stderr


@runs_here
@pytest.mark.usefixtures("settings")
def test_with_numba_the_thread_pool_is_this_releases(monkeypatch, tmp_path):
    monkeypatch.setenv("OPDOCK_OPP_PATH", str(RELEASED / "package"))
    graph = graphs.model_from("(float[2] x) => (float[] y) { y = Relu(x) }")
    with opdock.onnx.load(graph, od.open("numba_fast")) as model:
        model.run({"x": np.float32([1, 2])})
        model.save_kernels(store := tmp_path / "model.kernels")
    assert images_in(RELEASED / "package").isdisjoint(KernelStore.parse(store.read_bytes()).values())


@runs_here
def test_a_store_of_a_kernel_that_has_since_changed_opens_and_its_binary_still_runs(monkeypatch):
    monkeypatch.setenv("OPDOCK_VECTOR_WIDTH", "8")
    dev, store = od.open("numba_fast"), STORED / "relu.kernels"
    graph = graphs.model_from("(float[2] x) => (float[] y) { y = Relu(x) }")
    with pytest.warns(od.FallbackWarning, match="lacks the kernel relu"):
        assert opdock.onnx.load(graph, dev, kernels=store).run({"x": [-1, 2]})["y"].tolist() == [0, 2]
    ((binary, _),) = read_store(store)[1]._functions.values()
    dev.launch(binary.kernel("relu"), dev.tensor([-3, 4, 5], np.float32), y := dev.empty(3))
    assert y.numpy().tolist() == [0, 4, 5]


def test_a_dump_has_all_that_the_first_release_wrote(dev, tmp_path):
    earlier = dict(np.load(stored := RELEASED / "000000.Cast.npz"))
    with dev.dump(tmp_path) as files:
        x = dev.tensor(earlier["input_0"], "bfloat16")
        od.ops.cast(x, dtype="float32", config=od.LaunchConfig(dump=True))
    assert [path.name for path in files] == [stored.name]
    now = dict(np.load(files[0]))
    old_header, new_header = (json.loads(entries.pop("header").item()) for entries in (earlier, now))
    for varying in ("time", "launched_at"):
        assert type(new_header.pop(varying)) is type(old_header.pop(varying))
    assert (new_header, now.keys()) == (old_header, earlier.keys())
    for name, array in earlier.items():
        np.testing.assert_array_equal(now[name], array, strict=True)
