"""Test that a package's binaries are used in place of compiling, unless their source has changed."""

import shutil
import sys
import types

import pytest

import opdock as od
import support
from support import edit_json
from support.packages import KERNELS, SOURCE, STEP, build, sqrt

TILED = """
import opdock as od
import tile_settings

@od.kernel
def add_one(block: od.Block, x: od.In, y: od.Out) -> None:
    for i in range(block.index * tile_settings.TILE, min((block.index + 1) * tile_settings.TILE, y.size)):
        y[i] = tile_settings.changed(x[i])

@od.ops.sign.implement({0: add_one})
def tile(call):
    blocks = -(-call.outputs[0].size // tile_settings.TILE)
    return [od.Tiling(block_dim=blocks, args=(*call.inputs, *call.outputs))]
"""


def run_elsewhere(start, folder, **variables):
    program = f"""import sys, opdock as od; {start}; dev = od.open(fallback="error")
root, counted = od.ops.sqrt(dev.tensor([4, 4], "f4")), count(dev.tensor([0, 0]))
print(root.numpy()[0], counted.numpy()[0], not {{"numba", "opdock.kernels.ir"}}.isdisjoint(sys.modules))"""
    return support.output_of(
        "-c", program, cwd=folder, OPDOCK_CACHE_DIR=folder / "empty", **variables
    ).strip()


@pytest.mark.parametrize(
    ("start", "printed"),
    [
        ("count = od.find_operator('../High Performance')", "10.0 7 False"),
        ("from source import count", "10.0 7 False"),
        ("from edited import count", "30.0 7 True"),
    ],
)
def test_another_process_needs_no_compiler_for_source_that_is_unchanged(package, tmp_path, start, printed):
    (tmp_path / "source.py").write_text("# moved down\n\nMARK = 10" + SOURCE)
    (tmp_path / "edited.py").write_text("MARK = 30" + SOURCE)
    before = set(package.rglob("*"))
    assert run_elsewhere(start, tmp_path) == printed
    assert set(package.rglob("*")) == before


def test_it_runs_at_its_own_vector_width_with_no_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("OPDOCK_VECTOR_WIDTH", "4")
    package = build(
        tmp_path, "MARK = 10" + SOURCE.replace("size == 1", "size == 1 or call.device.vector_width != 4")
    )
    for start in ("count = od.find_operator('../High Performance')", "from source import count"):
        variables = {"OPDOCK_OPP_PATH": package, "OPDOCK_VECTOR_WIDTH": 8, "OPDOCK_BACKEND": "numba_fast"}
        assert run_elsewhere(start, tmp_path, **variables) == "10.0 7 False"


def test_a_rebuild_never_pairs_one_builds_tiling_with_anothers_binary(package, tmp_path):
    dev = od.open()
    assert od.ops.sqrt(dev.tensor([4, 4], "f4")).numpy()[0] == 10
    shutil.rmtree(package)
    build(tmp_path, "MARK = 20" + SOURCE.replace("size == 1", "size in (1, 3)")).rename(package)
    assert (od.ops.sqrt(dev.tensor([4] * 3, "f4")).numpy()[0], sqrt(size=3)) == (10, 21)
    with pytest.raises(od.PackageError, match="another build"):
        od.ops.concat(dev.tensor([4], "f4"))


def test_a_changed_import_never_pairs_a_new_tiling_with_an_old_binary(tmp_path, monkeypatch):
    settings = types.ModuleType("tile_settings")
    settings.TILE, settings.changed = 2, lambda value: value + 1
    monkeypatch.setitem(sys.modules, "tile_settings", settings)
    monkeypatch.setenv("OPDOCK_OPP_PATH", str(build(tmp_path, TILED)))
    dev = od.open("numba_fast")
    x, out = dev.tensor([1] * 8, "f4"), dev.empty(8)

    def served():
        dev.memset(out, 0)
        values = set(od.ops.sign(x, out=out).numpy().tolist())
        return values, bool(od.ops.sign.plan(x).tasks[0].binaries[0].origin)

    assert served() == served() == ({2}, True)
    settings.TILE = 8
    with pytest.warns(od.FallbackWarning, match="Sign in the package .* build the package again"):
        assert served() == ({2}, False)
    settings.TILE = 2
    assert served() == ({2}, True)
    settings.changed = lambda value: value + 2
    assert served() == ({3}, False)


@pytest.mark.parametrize(
    ("start", "builder", "is_stored"),
    [
        ("", None, False),
        ("", "opdock 0.0, cpython-39", True),
        ("if __name__ == '__main__':\n    import sys\n", "opdock 0.0, cpython-39", True),
        ("from os import environ\n", "opdock 0.0, cpython-39", False),
    ],
)
def test_another_versions_binary_is_used_only_if_its_source_cannot_have_changed(
    tmp_path, monkeypatch, recwarn, start, builder, is_stored
):
    def as_of_another_version(kernel):
        kernel["kernelList"][0]["sourceId"] = "another"
        kernel["compileInfo"].update({"builder": builder} if builder else {})

    package = build(tmp_path, start + STEP.replace("DTYPE", "f4").replace('"Step"', '"Stride"'))
    for path in package.glob(f"{KERNELS}/numba_fast/stride/*.json"):
        edit_json(path, as_of_another_version)
    monkeypatch.setenv("OPDOCK_OPP_PATH", str(package))
    plan = od.find_operator("Stride").plan(od.open("numba_fast").tensor([5], "f4"))
    assert (plan.run().numpy(), bool(plan.tasks[0].binaries[0].origin)) == (6, is_stored)
    assert [each.category for each in recwarn] == [od.FallbackWarning] * (not is_stored)
