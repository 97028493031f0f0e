import json
import os
import shutil
import sys
import types

import numpy as np
import pytest

import opdock as od
import opdock.onnx
import support
from support import command, edit_json, graphs

KERNELS = "op_impl/ai_core/tbe/kernel"
CONFIG = f"{KERNELS}/config/numba_fast/sqrt.json"
HOST_CODE = "op_impl/ai_core/tbe/op_tiling/operators.py"

# Its kernels give values that no formula does, so a result shows who served the call.
SOURCE = """
import os
from pathlib import Path
import numpy as np
import opdock as od

if os.environ.get("WITNESS"):
    Path(os.environ["WITNESS"]).touch()

def marking(value):
    @od.kernel
    def mark(block: od.Block, y: od.Out) -> None:
        for i in block.range(y.size):
            y[i] = value
    return mark

def tile(call):
    return [od.Tiling(key=2**64 - 1 if call.outputs[0].size == 1 else 0, block_dim=1, args=call.outputs)]

KERNELS, EXAMPLES = {0: marking(MARK), 2**64 - 1: marking(MARK + 1)}, [od.Example((1,)), od.Example((2,))]
od.ops.sqrt.implement(KERNELS, dtypes=["f4", "f2"], examples=EXAMPLES)(tile)
od.ops.sqrt.implement({0: marking(MARK + 2)}, dtypes=["f4"], impl_mode="high_performance")(tile)
od.ops.matmul.implement({0: marking(MARK)}, dtypes=["f4"])(tile)
od.ops.concat.implement({0: marking(MARK)}, dtypes=["f4"])(tile)
od.ops.gather.implement({0: marking(MARK)}, examples=[od.Example((4,), np.array([0, 1]))])(tile)

@od.operator("../High Performance", shape=lambda x: od.TensorSpec((2,), x.dtype))
def count(x):
    return np.full(2, 5 + len(x))

@od.kernel(atomic_clean={"y": 5})
def add_one(block: od.Block, y: od.Out) -> None:
    y.atomic_add(0, 1)
    y.atomic_add(1, 1)

@count.implement({0: add_one}, dtypes=["i8"])
def tile_count(call):
    return [od.Tiling(block_dim=call.inputs[0].shape[0], args=call.outputs)]
"""


def build(folder, source):
    (folder / "source.py").write_text(source)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPDOCK_BACKEND", "numba_fast")
        command("build", folder / "source.py", "-o", folder / "package")
    return folder / "package"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return build(tmp_path_factory.mktemp("built"), "MARK = 10" + SOURCE)


@pytest.fixture
def package(built, tmp_path, monkeypatch):
    """A copy in another place, which is on the path."""
    copy = shutil.copytree(built, tmp_path / "my package")
    monkeypatch.setenv("OPDOCK_OPP_PATH", str(copy))
    monkeypatch.setenv("OPDOCK_BACKEND", "numba_fast")
    return copy


def sqrt(dtype="f4", size=2, **options):
    return od.ops.sqrt(od.open(fallback="error").tensor([4] * size, dtype), **options).numpy()[0]


def run_elsewhere(start, folder, **variables):
    program = f"""import sys, opdock as od; {start}; dev = od.open(fallback="error")
root, counted = od.ops.sqrt(dev.tensor([4, 4], "f4")), count(dev.tensor([0, 0]))
print(root.numpy()[0], counted.numpy()[0], "numba" in sys.modules)"""
    return support.output_of(
        "-c", program, cwd=folder, OPDOCK_CACHE_DIR=folder / "empty", **variables
    ).strip()


def kernel_json(package):
    """That of `sqrt()`."""
    entries = json.loads((package / CONFIG).read_text())["binList"]
    return package / KERNELS / entries[1]["binInfo"]["jsonFilePath"]


@pytest.mark.usefixtures("package")
def test_it_overrides_the_calls_that_it_serves_and_no_others():
    assert [sqrt(), sqrt(size=1), sqrt("f2"), sqrt("f8")] == [10, 11, 10, 2]
    assert [sqrt(dtype, impl_mode="high_performance") for dtype in ("f4", "f2")] == [12, 10]
    dev = od.open(fallback="error")
    x, indices = dev.tensor([1, 2], np.float32), dev.tensor([0, 7])
    assert [od.ops.concat(*[x] * n).numpy()[0] for n in (1, 3)] == [10, 10]
    assert od.ops.gather(x, indices).numpy().tolist() == [10, 10]
    assert od.ops.gather(x, indices, impl_mode="support_out_of_bound_index").numpy().tolist() == [1, 0]


def test_building_and_using_it_changes_nothing_for_other_devices(package, monkeypatch):
    assert sqrt() == 10
    monkeypatch.delenv("OPDOCK_OPP_PATH")
    assert sqrt() == 2


def test_the_first_package_that_serves_a_call_wins(package, tmp_path, monkeypatch):
    other = build(
        tmp_path,
        "MARK = 20"
        + SOURCE.partition("od.ops.sqrt.implement({0: marking(MARK + 2)}")[0].replace(', "f2"', ""),
    )
    for first, second, wanted in [(package, other, [10, 10]), (other, package, [20, 10])]:
        monkeypatch.setenv("OPDOCK_OPP_PATH", os.pathsep.join(["", f" {first}", str(second), ""]))
        assert [sqrt(), sqrt("f2")] == wanted


@pytest.mark.usefixtures("package")
def test_a_model_does_not_pack_its_weights_away_from_it():
    graph = graphs.one_node("MatMul", x := graphs.normal(2, 3), graphs.normal(3, 4))
    assert (opdock.onnx.load(graph).run({"x": x})["y"] == 10).all()


def test_an_operator_that_it_defines_is_cleaned_as_its_kernel_json_says(package):
    count, x = od.find_operator("../High Performance"), od.open(fallback="error").tensor([0, 0, 0])
    plan = count.plan(x)
    assert [plan.run().numpy()[0], plan.run().numpy()[0], count.formula([0, 0, 0])[0]] == [8, 8, 8]
    with pytest.raises(od.UnsupportedError, match=r"\.o: deterministic is true, but it takes false"):
        count(x, deterministic=True)
    (described,) = package.glob(f"{KERNELS}/numba_fast/high*/*.json")
    edit_json(described, lambda document: document["kernelList"][0]["parameters"][0].update(init_value=100))
    assert count(od.open().tensor([0, 0, 0])).numpy()[0] == 103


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


def test_a_backend_that_it_is_not_for_says_so(package):
    with pytest.warns(od.FallbackWarning, match="my package is for backend 'numba_fast'"):
        assert od.ops.sqrt(od.open("cpu_ref").tensor([4.0])).numpy() == 2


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


def test_nobody_else_may_write_to_a_package_whatever_the_umask(tmp_path):
    earlier = os.umask(0)
    try:
        package = build(tmp_path, STEP.replace("DTYPE", "f4"))
    finally:
        os.umask(earlier)
    assert {path.stat().st_mode & 0o777 for path in (package, *package.rglob("*"))} == {0o755, 0o644}


STEP = """
import enum
import opdock as od

class Way(enum.Enum):
    UP = 1
    DOWN = -1

@od.operator("Step", shape=lambda x, way: x)
def step(x, *, way: Way = Way.UP):
    return x + way.value

od.operator("OnlyFormula", shape=lambda x: x)(lambda x: -x)

def adding(scale, atomically):
    def write(block: od.Block, x: od.In, y: od.Out, addend: int) -> None:
        y[0] = x[0] + addend * scale
    def accumulate(block: od.Block, x: od.In, y: od.Out, addend: int) -> None:
        y.atomic_add(0, x[0] + addend * scale)
    return od.kernel(atomic_clean={"y": 0})(accumulate) if atomically else od.kernel(write)

def tile(call):
    addend = 1 if call.attrs["way"] is Way.UP else -1
    return [od.Tiling(block_dim=1, args=(*call.inputs, *call.outputs, addend))]

step.implement({0: adding(1, False)}, dtypes=["DTYPE"])(tile)
step.implement({0: adding(100, True)}, dtypes=["DTYPE"], impl_mode="high_performance")(tile)
"""


def test_two_packages_of_one_definition_select_as_their_source_does(tmp_path_factory, monkeypatch):
    packages = [
        build(tmp_path_factory.mktemp("step"), STEP.replace("DTYPE", dtype)) for dtype in ("f4", "f8")
    ]
    monkeypatch.setenv("OPDOCK_OPP_PATH", os.pathsep.join(map(str, packages)))
    step, x = od.find_operator("Step"), od.open("numba_fast", fallback="error").tensor([5.0])
    assert step(x).numpy() == 6
    assert [step(x, impl_mode="high_performance", deterministic=flag).numpy() for flag in (False, True)] == [
        105,
        6,
    ]
    assert od.find_operator("OnlyFormula").formula([1]) == -1
    with pytest.raises(od.PackageError, match="defines Step with another formula"):
        od.operator("Step", shape=lambda x: x)(lambda x: x * 2)(x)


def test_files_as_windows_saves_them_with_unknown_keys_and_many_entries(package):
    def lengthen(config):
        config["binList"][:0] = [
            config["binList"][1] | {"outputs": [{"dtype": f"int{n}"}]} for n in range(500)
        ]

    edit_json(package / CONFIG, lengthen)
    for path in [*package.rglob("*.json"), package / HOST_CODE]:
        text = path.read_text()
        if path.suffix == ".json":
            text = json.dumps({"note": "by hand", **json.loads(text)}, indent=1)
        path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert sqrt() == 10
    assert "Sqrt, 503 binaries" in command("inspect", package)


def set_path(package, path):
    edit_json(package / CONFIG, lambda config: config["binList"][1]["binInfo"].update(jsonFilePath=path))


def link_out(package):
    binary = kernel_json(package).with_suffix(".o")
    binary.symlink_to(binary.rename(package.parent / "outside.o"))


def edit_kernel(change):
    return lambda package: edit_json(kernel_json(package), change)


def edit_manifest(change):
    return lambda package: edit_json(package / "opdock.json", change)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (shutil.rmtree, "my package, which is not a folder"),
        (lambda package: (package / "opdock.json").unlink(), "has no opdock.json"),
        (edit_manifest(lambda m: m.update(formatVersion=2, target=0)), r"opdock\.json has format version 2"),
        (edit_manifest(lambda m: m.pop("formatVersion")), r"opdock\.json, formatVersion is missing"),
        (
            edit_manifest(lambda m: m["target"].update(abi="vax/1")),
            r"opdock\.json was built for the ABI 'vax/1'",
        ),
        (
            edit_manifest(lambda m: m["target"].update(cpu="z80", features=["ldir"])),
            r"CPU z80.*lacks its ldir",
        ),
        (edit_manifest(lambda m: m["runtime"].update(name="../../x")), "leaves the package"),
        (
            lambda package: next(package.rglob("runtime_*.o")).write_bytes(b""),
            r"runtime_\w+\.o has the sha256",
        ),
        (lambda package: (package / CONFIG).write_text("{"), r"sqrt\.json is not valid JSON"),
        (lambda package: (package / CONFIG).unlink(), r"sqrt\.json, which is missing"),
        (
            lambda package: set_path(package, "../../../../../x.json"),
            r"sqrt\.json names .* leaves the package",
        ),
        (lambda package: set_path(package, "absent.json"), r"cannot read .*absent\.json"),
        (lambda package: (package / HOST_CODE).write_text(""), r"operators\.py has the sha256"),
        (link_out, r"\.o', which leaves the package"),
        (lambda package: kernel_json(package).with_suffix(".o").write_bytes(b"x"), r"_1\.o has the sha256"),
        (lambda package: kernel_json(package).with_suffix(".o").unlink(), r"cannot read .*_1\.o"),
        (edit_kernel(lambda k: k.update(magic="PLAIN")), r"_1\.json has the magic 'PLAIN'"),
        (
            edit_kernel(lambda k: k["compileInfo"]["target"].update(abi="vax/1")),
            r"_1\.o was built for the ABI",
        ),
        (edit_kernel(lambda k: k.pop("compileInfo")), r"_1\.json, compileInfo is missing"),
    ],
)
def test_damage_is_named_before_any_code_is_loaded(package, tmp_path, monkeypatch, spoil, message):
    monkeypatch.setenv("WITNESS", str(tmp_path / "witness"))
    spoil(package)
    with od.open() as dev:
        with pytest.raises(od.PackageError, match=message):
            od.ops.sqrt(x := dev.tensor([4, 4], "f4"))
        assert (dev.binaries, x.numpy().tolist()) == ([], [4, 4])
    assert not (tmp_path / "witness").exists()


def test_inspect_and_explain_load_no_code(package, tmp_path, monkeypatch):
    monkeypatch.setenv("WITNESS", str(tmp_path / "witness"))
    for path in [package, *package.rglob("*.json")]:
        assert "note" not in command("inspect", path)
    answer = json.loads(command("explain", "Sqrt", "--input", "float32", "--json"))
    assert answer["chosen"] == str(kernel_json(package).with_suffix(".o"))
    assert [[m["field"] for m in each["mismatches"]] for each in answer["candidates"]] == [
        ["impl_mode"], [], ["inputs[0].dtype", "outputs[0].dtype"], [], ["inputs[0].dtype"],
    ]  # fmt: skip
    assert not (tmp_path / "witness").exists()
    assert sqrt() == 10
    assert (tmp_path / "witness").exists()


@pytest.mark.usefixtures("package")
def test_a_key_that_no_example_of_its_mode_reached_is_named():
    with pytest.raises(od.PackageError, match=rf"needs the tiling key {2**64 - 1}.*examples"):
        sqrt(size=1, impl_mode="high_performance")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "implements no operator"),
        ("\nimport absent_module", r"source\.py:2 raised ModuleNotFoundError.*only this file"),
        ("def broken(:", "SyntaxError"),
        (
            STEP.replace(
                '["DTYPE"])', '["f4", "f8"], examples=[od.Example(od.TensorSpec((1,), "f4"))])'
            ).replace("DTYPE", "f4"),
            "first input of float64",
        ),
        (
            "MARK = 1" + SOURCE.replace(", examples=EXAMPLES", ""),
            rf"no example of Sqrt reaches .*{2**64 - 1}",
        ),
        ("MARK = 1" + SOURCE.replace("od.ops.matmul", "od.ops.conv2d"), "Conv2D refuses the default example"),
        ("MARK = [1]" + SOURCE.replace("MARK + ", "MARK * "), "outside the kernel language"),
        (
            "import opdock as od\nod.ops.relu.implement_on_host(od.host_kernel(abs))",
            "nothing but device kernels",
        ),
    ],
    ids=lambda value: value[-30:],
)
def test_a_failed_build_leaves_the_earlier_package(built, tmp_path, source, message):
    earlier = shutil.copytree(built, tmp_path / "package")
    before = {path: path.read_bytes() for path in earlier.rglob("*") if path.is_file()}
    with pytest.raises(od.Error, match=message):
        build(tmp_path, source)
    assert {path: path.read_bytes() for path in earlier.rglob("*") if path.is_file()} == before


def test_a_build_replaces_a_package_and_nothing_else(built, tmp_path):
    (shutil.copytree(built, tmp_path / "package") / "README").write_text("mine")
    package = build(tmp_path, "MARK = 10" + SOURCE.partition("od.ops.matmul")[0])
    assert sorted(path.name for path in package.iterdir()) == ["README", "op_impl", "opdock.json"]
    assert not list(package.rglob("MatMul*"))
    (package / "opdock.json").unlink()
    with pytest.raises(od.ArgumentError, match="would be lost"):
        build(tmp_path, SOURCE)
    with pytest.raises(od.UnsupportedError, match="'cpu_ref' has no kernel binaries"):
        command("build", tmp_path / "source.py", "-o", tmp_path / "other")
