import json
import re

import numpy as np
import onnx
import pytest

import support
from support import graphs
from support.graphs import normal


def opdock(*arguments, **options):
    return support.python("-m", "opdock", *arguments, **options)


def fields(done):
    assert done.returncode == 0, done.stderr
    return dict(line.split(maxsplit=1) for line in done.stdout.splitlines())


def difference(shown):
    return float(re.search(r"by (\S+) of", shown["agreement"])[1])


@pytest.fixture
def folder(tmp_path):
    model = graphs.model_from("(float[n,3] x) => (float[] file) { file = Relu(x) }")
    onnx.save(model, tmp_path / "my model.onnx")
    onnx.save(graphs.model_from("(float[n,3] x) => (float[] y) { y = Det(x) }"), tmp_path / "det.onnx")
    onnx.save(
        graphs.model_from("() => (float[] y) { y = ConstantOfShape(s) }", s=[10**15]), tmp_path / "huge.onnx"
    )
    (tmp_path / "cut.onnx").write_bytes(model.SerializeToString()[:30])
    for name, array in {
        "x": normal(2, 3),
        "wide": normal(2, 4),
        "complex": np.zeros((2, 3), complex),
    }.items():
        np.save(tmp_path / name, array)
    (tmp_path / "cut.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:-4])
    (tmp_path / "empty.npy").touch()
    return tmp_path


@pytest.fixture
def broken_backend(tmp_path):
    (tmp_path / "broken_plugin.py").write_text("print('hello'); raise OSError('no [driver]')")
    support.install(tmp_path, "broken_plugin", broken="broken_plugin")
    return tmp_path


def test_the_built_in_model_runs_on_the_default_backend():
    shown = fields(opdock("run"))
    assert list(shown) == ["backend", "model", "inputs", "output", "time", "agreement"]
    assert shown["backend"].startswith("cpu_ref")
    assert sum(map(float, re.search(r"= \[(.*)\]", shown["output"])[1].split())) == pytest.approx(1, abs=1e-3)
    assert difference(shown) < 1e-5


def test_a_cold_run_shows_progress_and_a_warm_one_never_imports_numba(tmp_path):
    options = {"OPDOCK_BACKEND": "numba_fast", "OPDOCK_CACHE_DIR": tmp_path}
    cold, warm = (support.python("-X", "importtime", "-m", "opdock", "run", **options) for _ in range(2))
    for done, compiles in [(cold, True), (warm, False)]:
        assert ("compiling kernel gemm" in done.stderr) == compiles
        assert bool(re.search(r"\| +numba$", done.stderr, re.MULTILINE)) == compiles
        assert fields(done)["backend"].startswith("numba_fast")
        assert "fallback" not in fields(done)
        assert difference(fields(done)) < 1e-5


def test_fallbacks_are_shown():
    assert "Conv2D x7" in fields(opdock("run", OPDOCK_BACKEND="bare"))["fallback"]


@pytest.mark.parametrize("saved", [np.asarray, np.asfortranarray, lambda x: x.astype(">f4")])
def test_a_users_model_inputs_and_output(folder, saved):
    np.save(folder / "a=b é.npy", saved(normal(2, 3)))
    fields(opdock("run", "my model.onnx", "--input", "x=a=b é.npy", "--output", "out.npz", cwd=folder))
    np.testing.assert_array_equal(
        np.load(folder / "out.npz")["file"], np.maximum(normal(2, 3), 0), strict=True
    )


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        ([], {"OPDOCK_BACKEND": "nope"}, "'nope'.*cpu_ref"),
        ([], {"OPDOCK_BACKEND": "numba_fast", "OPDOCK_THREADS": "many"}, "OPDOCK_THREADS is 'many'"),
        (["absent.onnx"], {}, "'absent.onnx'"),
        (["cut.onnx"], {}, "cut short"),
        (["det.onnx", "--dim", "n=3", "--no-fallback"], {}, "Det.*no operator for it"),
        (["huge.onnx"], {}, "no room"),
        (["my model.onnx", "--input", "x=absent.npy"], {}, "'absent.npy'"),
        (["my model.onnx", "--input", "x=cut.npy"], {}, "cut short"),
        (["my model.onnx", "--input", "x=empty.npy"], {}, "cut short"),
        (["my model.onnx", "--input", "x=wide.npy"], {}, r"float32\[2, 4\].*float32\[n, 3\]"),
        (["my model.onnx", "--input", "x=complex.npy"], {}, "complex128"),
        (["my model.onnx", "--input", "x=x.npy", "--output", "no/out.npz"], {}, "cannot write"),
    ],
)
def test_bad_input_gives_one_line_and_a_failing_exit(folder, arguments, variables, message):
    done = opdock("run", *arguments, cwd=folder, **variables)
    assert done.returncode == 1
    assert re.fullmatch(f"error: .*{message}.*\n", done.stderr)


def test_a_broken_backend_is_listed_with_its_cause_and_never_replaced(broken_backend):
    listed = json.loads(opdock("backends", "--json", cwd=broken_backend, OPDOCK_BACKEND="numba_fast").stdout)
    by_name = {entry["name"]: entry for entry in listed}
    assert [by_name[name]["ok"] for name in ("broken", "cpu_ref", "numba_fast")] == [False, True, True]
    assert [entry["name"] for entry in listed if entry["chosen"]] == ["numba_fast"]
    assert "OSError: no [driver]" in by_name["broken"]["error"]
    assert "[driver]" in opdock("backends", cwd=broken_backend).stdout
    done = opdock("run", cwd=broken_backend, OPDOCK_BACKEND="broken")
    assert done.returncode == 1
    assert re.fullmatch(r"error: .*no \[driver\].*\n", done.stderr)
