import hashlib
import itertools
import json
import os
import warnings

import numpy as np
import onnx
import pytest

import models
import opdock as od
import opdock.onnx
import support
from opdock.kernels import KernelStore
from support import assert_close, command, graphs
from support.graphs import normal

MANIFEST = ".manifest.json"
GRAPH = graphs.model_from("(float[n,3] x) => (float[] y) { t = Relu(x) y = Softmax<axis=0>(t) }")
RUN = """
import sys, numpy as np, opdock.onnx
sys.modules["numba"] = sys.modules["opdock_numba_fast.codegen.entries"] = None  # so that compiling fails
model = opdock.onnx.load(sys.argv[1], opdock.open(fallback="error"), kernels=sys.argv[2])
np.savez("outputs.npz", **model.run(dict(np.load("inputs.npz"))))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OPDOCK_BACKEND", "numba_fast")
    monkeypatch.chdir(tmp_path)
    onnx.save(GRAPH, "model.onnx")


@pytest.fixture
def store(tmp_path):
    command("build", "model.onnx", "--shape", "x=2,3", "-o", "model.kernels")
    return tmp_path / "model.kernels"


def run_without_a_compiler(model, store, inputs):
    np.savez("inputs.npz", **inputs)
    support.output_of("-W", "error", "-c", RUN, model, store, OPDOCK_CACHE_DIR="empty")
    return dict(np.load("outputs.npz"))


@pytest.mark.slow
def test_minilm_runs_from_its_store_with_an_empty_cache(minilm_path, tmp_path):
    inputs = models.minilm_inputs(2, 24, padded=True)
    command("build", minilm_path, "-o", "minilm.kernels", *(f"--shape={name}=2x24" for name in inputs))
    ((name, wanted),) = graphs.oracle(minilm_path)(inputs).items()
    assert_close(run_without_a_compiler(minilm_path, "minilm.kernels", inputs)[name], wanted, 1e-4)
    assert not (tmp_path / "empty").exists()


def test_nobody_else_may_write_to_it_whatever_the_umask_or_the_file_that_it_replaces(store):
    store.chmod(0o666)
    earlier = os.umask(0)
    try:
        for name in ("new.kernels", store.name):
            command("build", "model.onnx", "--shape", "x=2,3", "-o", name)
            assert (store.parent / name).stat().st_mode & 0o777 == 0o644
    finally:
        os.umask(earlier)


def test_it_holds_static_sliced_and_cleaning_binaries_of_all_shapes_that_ran():
    graph = graphs.model_from(
        "(float[n,m] x) => (float[] y, float[] z) { y = Softmax<axis=0>(x) z = ReduceSum(x) }"
    )
    onnx.save(graph, "model.onnx")
    model = opdock.onnx.load(graph, od.open(impl_mode="super_performance"))
    with pytest.raises(od.ArgumentError, match="has not run"):
        model.save_kernels("model.kernels")
    inputs = {"x": normal(600, 133)}
    results = [model.run(given) for given in (inputs, {"x": normal(2, 1)})]
    model.save_kernels("model.kernels")
    assert {(held.key.prefix, held.binary.is_static) for held in model.binaries} == {
        ("_thread_", True), ("_atomic", False), ("", False), ("", True),
    }  # fmt: skip
    np.save("x.npy", inputs["x"])
    options = (
        "--kernels",
        "model.kernels",
        "--mode",
        "super_performance",
        "--input",
        "x=x.npy",
        "--output",
        "out.npz",
    )
    done = support.python("-m", "opdock", "run", "model.onnx", *options, OPDOCK_CACHE_DIR="empty")
    assert (done.returncode, done.stderr) == (0, "")
    assert_close(np.load("out.npz")["y"], results[0]["y"], 0)


@pytest.mark.slow
def test_two_kernels_that_compile_to_the_same_bytes_are_both_stored():
    graph = graphs.model_from(
        "(int32[1] a, uint32[1] b) => (int32[] y, uint32[] z) { y = Add(a, a) z = Add(b, b) }"
    )
    onnx.save(graph, "model.onnx")
    command("build", "model.onnx", "-o", "model.kernels")
    results = run_without_a_compiler("model.onnx", "model.kernels", {"a": np.int32([1]), "b": np.uint32([2])})
    assert results == {"y": 2, "z": 4}


def test_its_first_item_is_the_manifest_of_the_rest(store):
    (first, content), *rest = KernelStore.parse(store.read_bytes()).items()
    manifest = json.loads(content)
    assert (first, manifest["formatVersion"], manifest["backend"]) == (MANIFEST, 1, "numba_fast")
    assert manifest["target"].keys() == {"abi", "cpu", "features", "vectorWidth"}
    listed = {item["name"]: item["sha256"] for item in [manifest["runtime"], *manifest["binaries"]]}
    assert listed == {name: hashlib.sha256(image).hexdigest() for name, image in rest}
    assert [line.split()[0] for line in command("inspect", store).splitlines()] == [
        "store", "version", "target", "runtime", *["binary"] * len(manifest["binaries"]),
    ]  # fmt: skip


@pytest.mark.parametrize(
    "nodes",
    [
        "t = Relu(x) u = Softmax<axis=0>(t) y = ReduceSum(u)",
        pytest.param("t = Transpose(x) u = MatMul(x, t) y = ReduceMax<axes=[1]>(u)", marks=pytest.mark.slow),
    ],
)
def test_a_store_serves_other_sizes_and_numbers_of_threads(monkeypatch, nodes):
    graph = graphs.model_from(f"(float[n,m] x) => (float[] y) {{ {nodes} }}")
    onnx.save(graph, "model.onnx")
    command("build", "model.onnx", "--shape", "x=4,3", "-o", "model.kernels")
    monkeypatch.setenv("OPDOCK_THREADS", "7")
    with od.open() as dev, opdock.onnx.load(graph, dev, kernels="model.kernels") as model:
        for shape in itertools.product([1, 2, 5, 40, 300, 1500], [1, 3, 16, 70]):
            inputs = {"x": normal(*shape)}
            assert_close(model.run(inputs)["y"], model.run_formulas(inputs)["y"], 1e-5)
        assert all("model.kernels" in held.binary.origin for held in model.binaries)


def test_a_model_of_fixed_sizes_stores_only_what_it_ran():
    graph = graphs.model_from("(float[2,3] x) => (float[] y) { t = Relu(x) y = Softmax<axis=0>(t) }")
    onnx.save(graph, "model.onnx")
    command("build", "model.onnx", "-o", "model.kernels")
    assert command("inspect", "model.kernels").count("\nbinary") == 2


def test_a_kernel_that_it_lacks_is_compiled_with_one_warning(store):
    model = opdock.onnx.load(GRAPH, kernels=store)
    model.run({"x": normal(9, 3)})
    assert all("model.kernels" in held.binary.origin for held in model.binaries)
    other = opdock.onnx.load(
        graphs.model_from("(float[1] x) => (float[] y) { t = Exp(x) y = ReduceMax(t) }"), kernels=store
    )
    with pytest.warns(od.FallbackWarning, match=r"model\.kernels lacks the kernel exp") as caught:
        assert other.run({"x": np.float32([0])})["y"] == 1
    assert len(caught) == 1


def with_manifest(change):
    def spoil(data):
        items = KernelStore.parse(data)
        manifest = json.loads(items[MANIFEST])
        change(manifest)
        return bytes(KernelStore(items | {MANIFEST: json.dumps(manifest).encode()}))

    return spoil


def only(part):
    return lambda data: bytes(KernelStore(dict(list(KernelStore.parse(data).items())[part])))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[:-1], "is truncated.*lacks 1 bytes"),
        (only(slice(-1)), "is truncated: it lacks 'softmax"),
        (only(slice(1, None)), "does not start with a manifest"),
        (lambda data: b"PK" + data, "has the magic"),
        (lambda data: data[:-1] + b"\1", "has the sha256 digest"),
        (lambda data: data.replace(b'"backend":', b'"backend" '), "not valid JSON"),
        (with_manifest(lambda m: m.update(formatVersion=7)), "format version 7"),
        (with_manifest(lambda m: m.update(backend="other")), "built for backend 'other'"),
        (with_manifest(lambda m: m["target"].update(abi="vax/1")), "built for the ABI 'vax/1'"),
        (
            with_manifest(lambda m: m["target"]["features"].append("warp")),
            "built for the CPU .* lacks its warp",
        ),
        (with_manifest(lambda m: m["target"].update(vectorWidth=2)), "built for vectors of 2"),
        (with_manifest(lambda m: m["binaries"][0].update(magic="?")), r"has the magic '\?'"),
    ],
)
def test_damage_is_named_before_any_code_is_loaded(store, spoil, message):
    store.write_bytes(spoil(store.read_bytes()))
    with od.open() as dev:
        with pytest.raises(od.PackageError, match=rf"model\.kernels.* {message}|model\.kernels {message}"):
            opdock.onnx.load(GRAPH, dev, kernels=store)
        assert dev.binaries == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-o out", r"float32\[n, 3\], which leaves its shape open.*--shape x="),
        ("-o out --shape y=1", "no input 'y'; give 'x'"),
        ("-o out --shape x=2,-3", "give sizes"),
        ("-o out --shape x=2,4", r"float32\[2, 4\], but the model takes"),
        ("-o model.onnx --shape x=2,3", "which the command also uses, as the model"),
        ("-o . --shape x=2,3", r"cannot write '\.'"),
        (f"-o {'x' * 300} --shape x=2,3", "cannot write"),
        ("-o absent/out --shape x=2,3", "cannot write"),
    ],
)
def test_a_bad_build_writes_nothing(tmp_path, options, message):
    with pytest.raises(od.ArgumentError, match=message):
        command("build", "model.onnx", *options.split())
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]
    assert onnx.load("model.onnx") == GRAPH


@pytest.mark.slow
def test_it_serves_each_length_of_a_thin_transpose():
    graph = graphs.model_from("(float[n,40] x) => (float[] y) { y = Transpose(x) }")
    onnx.save(graph, "model.onnx")
    command("build", "model.onnx", "--shape", "x=50,40", "-o", "model.kernels")
    model = opdock.onnx.load(graph, od.open(), kernels="model.kernels")
    with warnings.catch_warnings(action="error"):
        for length in range(2, 7):
            assert_close(model.run({"x": normal(length, 40)})["y"], normal(length, 40).T, 0)
