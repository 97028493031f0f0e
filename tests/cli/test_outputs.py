"""No file that a command writes takes the place of one that it reads, and each output can be read back."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import external_data_helper, numpy_helper

import opdock as od
from opdock.operators.packages import layout
from support import command, graphs

PACKAGE = Path(__file__).parents[1] / "operators/packages/format_1/package"
MODEL = """(float[2] x, float[2] z) => (float[] y) {
    branch = If(yes) <
        then_branch = a () => (float[2] t) { t = Constant<value = float[2] {1, 2}>() },
        else_branch = b () => (float[2] e) { e = Identity(x) }
    >
    y = Sum(x, z, w, branch)
}"""
INPUTS = "--input", "x=a=x.npy", "--input", "z.pb"
WRITERS = {
    "run": ["run", "models/m.onnx", *INPUTS, "--output"],
    "trace": ["run", "models/m.onnx", *INPUTS, "--trace"],
    "compare": ["compare", "models/m.onnx", *INPUTS, "--backends", "cpu_ref,bare", "--save"],
    "build": ["build", "models/m.onnx", *INPUTS, "--backend", "numba_fast", "--output"],
}


def make_external(tensor, path):
    tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor), tensor.name))
    Path(path).write_bytes(tensor.raw_data)
    external_data_helper.set_external_data(tensor, Path(path).name)
    tensor.ClearField("raw_data")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("models").mkdir()
    proto = graphs.model_from(MODEL, w=np.float32([10, 20]), yes=np.array(True))
    make_external(proto.graph.initializer[0], "models/weights")
    make_external(proto.graph.node[0].attribute[0].g.node[0].attribute[0].t, "models/constant")
    Path("models/m.onnx").write_bytes(proto.SerializeToString())
    np.save("a=x.npy", np.float32([100, 200]))
    make_external(z := numpy_helper.from_array(np.float32([1000, 2000]), "z"), "z.data")
    Path("z.pb").write_bytes(z.SerializeToString())
    Path("link").symlink_to("a=x.npy")
    Path("linked").symlink_to("models")
    Path("hard").hardlink_to("models/weights")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_refused(*arguments, message):
    before = contents()
    with pytest.raises(od.ArgumentError, match=message):
        command(*arguments)
    assert contents() == before


@pytest.mark.parametrize("writer", WRITERS.values(), ids=WRITERS)
def test_no_option_replaces_what_its_command_reads(writer):
    for target, role in {
        "models/m.onnx": "the model;",
        "~/linked/m.onnx": "the model;",
        "models/weights": "the model's external data",
        "models/../models/constant": "the model's external data",
        "hard": "the model's external data",
        "a=x.npy": "an input;",
        "link": "an input;",
        "z.data": "an input's external data",
    }.items():
        assert_refused(*writer, target, message=f"also uses, as {role}")
    for target in ("models", "absent/file"):
        assert_refused(*writer, target, message="writable folder")


def test_a_file_that_the_command_does_not_read_is_replaced():
    Path("x.npy").write_text("an earlier result")
    command(*WRITERS["run"], "x.npy")
    assert np.load("x.npy")["y"].tolist() == [1111, 2222]


def test_two_options_cannot_write_one_file():
    assert_refused(*WRITERS["run"], "models/o", "--trace", "linked/o", message="also uses, as --output")


@pytest.mark.filterwarnings("ignore::opdock.FallbackWarning")
def test_kernel_stores_and_packages_are_kept(monkeypatch):
    onnx.save(graphs.model_from("(float[2] x) => (float[] y) { y = Identity(x) }"), "same.onnx")
    command("build", "same.onnx", "--backend", "numba_fast", "-o", "store")
    run = "run", "same.onnx", "--backend", "numba_fast", "--kernels", "store", "--trace"
    assert_refused(*run, "store", message="the kernel store")
    monkeypatch.setenv("OPDOCK_OPP_PATH", str(shutil.copytree(PACKAGE, "package")))
    for part in (layout.MANIFEST, layout.HOST_CODE):
        assert_refused("run", "same.onnx", "--trace", f"package/{part}", message="a part of the package")


def test_a_build_does_not_delete_its_source():
    shutil.copytree(PACKAGE, "package")
    source = shutil.copy(f"package/{layout.HOST_CODE}", "package/op_impl/ai_core/mine.py")
    for output in ("package", source):
        assert_refused("build", source, "--backend", "numba_fast", "-o", output, message="would be lost")


def save_with_outputs(*names):
    outputs = ", ".join(f"float[] y{i}" for i in range(len(names)))
    nodes = " ".join(f"y{i} = Identity(c{i})" for i in range(len(names)))
    constants = {f"c{i}": np.float32(i) for i in range(len(names))}
    proto = graphs.model_from(f"() => ({outputs}) {{ {nodes} }}", **constants)
    for name, node, output in zip(names, proto.graph.node, proto.graph.output, strict=True):
        node.output[0] = output.name = name
    onnx.save(proto, "named.onnx")


def test_any_name_that_fits_an_npz_is_read_back():
    save_with_outputs(*(names := ["y" * 65_531, "../é", "file", "a.npy"]))
    command("run", "named.onnx", "--output", "out.npz")
    assert [np.load("out.npz")[name] for name in names] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["y" * 65_532], "65,532 bytes"),
        (["é" * 40_000], "80,000 bytes"),
        (["y", "y.npy"], "same name"),
        (["a\0", "a\\0"], "same name"),
    ],
    ids=["long", "long in bytes", "suffix", "escape"],
)
def test_a_name_that_an_npz_cannot_keep_is_refused(names, message):
    save_with_outputs(*names)
    assert_refused("run", "named.onnx", "--output", "out.npz", message=message)


def test_a_sequence_of_maps_is_saved_as_keys_and_values():
    proto = graphs.model_from(
        "(float[1,2] x) => (float[] y) { y = ai.onnx.ml.ZipMap<classlabels_int64s=[7,9]>(x) }"
    )
    proto.opset_import.add(domain="ai.onnx.ml", version=1)
    proto.graph.output[0].ClearField("type")
    onnx.save(proto, "maps.onnx")
    np.save("x.npy", np.float32([[0.25, 0.75]]))
    printed = command("run", "maps.onnx", "--input", "x.npy", "--output", "out.npz")
    saved = {name: array.tolist() for name, array in np.load("out.npz").items()}
    assert saved == {"y/0/keys": [7, 9], "y/0/values": [0.25, 0.75]}
    assert "by 0.0e+00" in printed
