"""The bytes of a model file: what a release wrote stays readable, and anything else is a quick error.

The helpers here follow `docs/model-format.md`, and use none of the product's code.
"""

import json
import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from xxhash import xxh3_64_intdigest

import opdock as od
import opdock.onnx
import support
from support import assert_close, graphs

VERSION_1 = Path(__file__).with_name("version_1.opdock")
"""numba_fast saved this from `first_model`, on x86-64-v3. It must never be written again."""


def first_model():
    text = """(float[n,128] x, bool flag) => (float[n,128] y, string[] label) {
        a = Gemm<transB=1>(x, w, c)  b = Mish(a)  limited = Clip(b, , top)
        y = If(flag) <then_branch = yes () => (float[] s) { s = Softmax(limited) },
                      else_branch = no () => (float[] e) { e = Elu<alpha=0.5>(limited) }>
        label = Identity(name)
    }"""
    w = np.sin(np.arange(128 * 128) % 97, dtype="f4").reshape(128, 128) / 9
    weights = {
        "w": w,
        "c": np.linspace(-1, 1, 128, dtype="f4"),
        "top": np.float32(2),
        "name": np.array("één", object),
    }
    return graphs.model_from(text, opset=18, **weights)


def manifest_of(content):
    (start,) = struct.unpack_from("<Q", content, 16)
    return json.loads(zlib.decompress(content[start:]))


def with_manifest(content, manifest):
    """Return a file with another manifest, and with checksums that fit."""
    start, _, data_checksum = struct.unpack_from("<QQQ", content, 16)
    packed = zlib.compress(manifest if isinstance(manifest, bytes) else json.dumps(manifest).encode())
    fields = content[:16] + struct.pack(
        "<QQQQ8x", start, start + len(packed), data_checksum, xxh3_64_intdigest(packed)
    )
    return fields + struct.pack("<Q", xxh3_64_intdigest(fields)) + content[64:start] + packed


def written(folder, content):
    (path := folder / "m.opdock").unlink(missing_ok=True)
    path.write_bytes(content)
    return path


def assert_is_first_model(model):
    for flag in (True, False):
        inputs = {"x": graphs.normal(3, 128), "flag": np.array(flag)}
        got, wanted = model.run(inputs), graphs.oracle(first_model())(inputs)
        assert_close(got["y"], wanted["y"], 1e-5)
        assert got["label"].item() == "één"


def test_version_1_opens(real):
    assert [*manifest_of(VERSION_1.read_bytes())["tensors"][0]] == ["dtype", "shape", "data", "unpack"]
    assert_is_first_model(od.load_model(VERSION_1, real))


def test_the_docs_name_every_key_of_a_manifest(tmp_path):
    with od.open("numba_fast") as device:
        opdock.onnx.load(first_model(), device).save(tmp_path / "m.opdock")
    manifest = manifest_of((tmp_path / "m.opdock").read_bytes())
    binary, nodes = (
        manifest["kernels"]["binaries"][0],
        [x for each in manifest["graphs"] for x in each["nodes"]],
    )
    records = manifest, manifest["kernels"], binary, binary["functions"][0], *nodes, *manifest["graphs"]
    records += (*manifest["tensors"], *manifest["forms"], *manifest["schemas"].values())
    page = (support.ROOT / "docs/model-format.md").read_text()
    assert [key for record in records for key in record if f"`{key}`" not in page] == []


def test_code_for_a_processor_with_more_features_is_never_loaded(tmp_path):
    with od.open("numba_fast") as device:
        opdock.onnx.load(first_model(), device).save(path := tmp_path / "m.opdock")
    content = path.read_bytes()
    for extra, is_used in (([], True), (["avx9000"], False)):
        manifest = manifest_of(content)
        manifest["kernels"]["target"]["features"] += extra
        with od.open("numba_fast") as device:
            assert_is_first_model(
                model := od.load_model(written(tmp_path, with_manifest(content, manifest)), device)
            )
            assert {bool(each.binary.origin) for each in model.binaries} == {is_used}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: b"", "cut short: it has 0 bytes"),
        (lambda x: x[:40], "cut short: it has 40 bytes"),
        (lambda x: x[:-1], "cut short"),
        (lambda x: x + b"\n", "is damaged: it has"),
        (lambda x: x[:8] + b"\x02" + x[9:], "format version 2.*upgrade opdock"),
        (lambda x: x[:17] + b"\xff" + x[18:], "its header does not match"),
        (lambda x: x[:-9] + bytes(9), "its manifest does not match"),
        (lambda x: x[:70_000] + bytes([x[70_000] ^ 1]) + x[70_001:], "its weights and kernels do not match"),
        (lambda x: x.replace(b"\n", b"\r\n"), "transfer as text"),
        (lambda x: x.decode(errors="replace").encode(), "transfer as text"),
        (lambda x: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda x: first_model().SerializeToString(), r"no saved model.*opdock\.onnx\.load"),
        (lambda x: with_manifest(x, b"[" * 100_000), "no JSON"),
        (lambda x: with_manifest(x, {}), "malformed manifest"),
    ],
)
def test_the_cause_is_named(tmp_path, change, cause):
    path = written(tmp_path, change(VERSION_1.read_bytes()))
    with pytest.raises(od.ModelError, match=cause):
        od.load_model(path)
    with pytest.raises(od.ModelError, match=cause):
        support.command("inspect", path)


def test_what_is_no_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path, cause in (
        (tmp_path / "pipe", "regular"),
        (tmp_path, "regular"),
        (tmp_path / "no", "No such file"),
    ):
        with pytest.raises(od.ModelError, match=cause):
            od.load_model(path)
    with pytest.raises(od.ArgumentError, match="give its path"):
        od.load_model(VERSION_1.read_bytes())
    with pytest.raises(od.ModelError, match=r"a saved model; open it with od\.load_model"):
        opdock.onnx.load(VERSION_1)


@pytest.fixture(scope="module")
def device():
    with od.open("cpu_ref") as opened:
        yield opened


@settings(max_examples=5 * settings().max_examples)
@given(data=st.data())
def test_any_damage_is_an_error(tmp_path, device, data):
    content = VERSION_1.read_bytes()
    at = data.draw(st.integers(0, 63) | st.integers(0, len(content) - 1) | st.integers(-3000, -1)) % len(
        content
    )
    damaged = content[:at] + data.draw(st.binary(max_size=9)) + content[at + data.draw(st.integers(0, 9)) :]
    if damaged != content:
        with pytest.raises(od.ModelError):
            od.load_model(written(tmp_path, damaged), device)


def places_in(document):
    """Yield each list or dict within a JSON document, with each of its indices or keys."""
    for key in document if isinstance(document, dict) else range(len(document)):
        yield document, key
        if isinstance(document[key], dict | list):
            yield from places_in(document[key])


ODD_VALUES = (
    None,
    True,
    -1,
    0,
    3,
    2**70,
    1.5,
    "",
    "x",
    "float64",
    "object",
    [],
    [[]],
    [-5, 9],
    {},
    {"graph": 0},
)


@settings(max_examples=10 * settings().max_examples)
@given(data=st.data())
def test_a_wrong_manifest_with_right_checksums_gives_an_error_of_ours_or_runs(tmp_path, device, data):
    manifest = manifest_of(content := VERSION_1.read_bytes())
    del manifest["kernels"]["binaries"][1:], manifest["kernels"]["target"]["features"][1:]
    holder, key = data.draw(st.sampled_from([*places_in(manifest)]))
    if data.draw(st.integers(0, 4)):
        holder[key] = data.draw(st.sampled_from(ODD_VALUES))
    else:
        del holder[key]
    path = written(tmp_path, with_manifest(content, manifest))
    try:
        support.command("inspect", path)
        results = od.load_model(path, device).run({"x": graphs.normal(3, 128), "flag": np.array(True)})
    except od.Error as error:
        assert str(error)  # noqa: PT017 - either outcome is right
    else:
        assert [*results] == ["y", "label"]
