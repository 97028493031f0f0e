import contextlib
import importlib.metadata
import json
import re
import subprocess
import sys
import warnings

import numpy as np
import onnx
import pytest

import opdock as od
import support
from opdock import cli
from support import graphs
from support.graphs import normal


@pytest.fixture
def opdock(capsys):
    """Run the command's `main` in this process, which saves starting one, and give what a process would."""

    def run(*arguments, cwd=".", **variables):
        with pytest.MonkeyPatch.context() as patch, contextlib.chdir(cwd):
            for name, value in variables.items():
                patch.setenv(name, str(value))
            patch.setattr(sys, "argv", ["opdock", *map(str, arguments)])
            patch.setattr(warnings, "formatwarning", warnings.formatwarning)
            with pytest.raises(SystemExit) as ending:
                cli.main()
        out, err = capsys.readouterr()
        if isinstance(status := ending.value.code, str):  # Python prints it, and exits with 1
            status, err = 1, f"{err}{status}\n"
        return subprocess.CompletedProcess(arguments, status, out, err)

    return run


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


def test_the_built_in_model_runs_on_the_default_backend(opdock):
    shown = fields(opdock("run"))
    assert list(shown) == ["backend", "model", "inputs", "output", "time", "agreement"]
    assert shown["backend"].startswith("cpu_ref")
    assert sum(map(float, re.search(r"= \[(.*)\]", shown["output"])[1].split())) == pytest.approx(1, abs=1e-3)
    assert difference(shown) < 1e-5


def test_a_warm_run_of_the_built_in_model_never_imports_numba(opdock):
    first = opdock("run", "--backend", "numba_fast")
    warm = support.python("-X", "importtime", "-m", "opdock", "run", OPDOCK_BACKEND="numba_fast")
    assert "compiling" not in warm.stderr
    imported = re.findall(r"\| +(\S+)$", warm.stderr, re.MULTILINE)
    assert ("llvmlite" in imported, "numba" in imported) == (True, False)
    for done in (first, warm):
        assert fields(done)["backend"].startswith("numba_fast")
        assert "fallback" not in fields(done)
        assert difference(fields(done)) < 1e-5


def test_a_cold_run_shows_progress(opdock, folder):
    od.ops.relu(od.open("numba_fast").tensor([1.0])).numpy()  # so that only the model's kernel is cold
    options = {"cwd": folder, "OPDOCK_BACKEND": "numba_fast", "OPDOCK_CACHE_DIR": folder / "empty"}
    cold, warm = (opdock("run", "my model.onnx", **options) for _ in range(2))
    assert ("compiling kernel" in cold.stderr, warm.stderr) == (True, "")


def test_fallbacks_are_shown(opdock):
    assert (
        "Conv2D x7"
        in fields(opdock("run", "--no-check", "--dim=height=8", "--dim=width=8", "--backend", "bare"))[
            "fallback"
        ]
    )


@pytest.mark.parametrize(("is_training", "start"), [(False, "differs"), (True, "not compared")])
def test_dropout_counts_as_random_only_in_training(opdock, tmp_path, is_training, start):
    text = "(float[9] x) => (float[] y) { y = Dropout(x, ratio, mode) }"
    onnx.save(graphs.model_from(text, ratio=np.float32(0.5), mode=is_training), tmp_path / "dropout.onnx")
    assert fields(opdock("run", tmp_path / "dropout.onnx"))["agreement"].startswith(start)


def test_random_nodes_without_a_seed_are_not_compared(opdock, tmp_path):
    for attribute, start in [("", "not compared"), ("<seed=1.0>", "differs from the NumPy formulas by 0.0")]:
        model = graphs.model_from(f"(float[9] x) => (float[] y) {{ y = RandomUniformLike{attribute}(x) }}")
        onnx.save(model, tmp_path / "random.onnx")
        assert fields(opdock("run", tmp_path / "random.onnx"))["agreement"].startswith(start)


def test_help_and_version(opdock):
    for command in ([], ["run"], ["spawn"]):
        short, long = (opdock(*command, flag) for flag in ("-h", "--help"))
        assert (short.returncode, short.stdout, "Usage" in short.stdout) == (0, long.stdout, True)
    assert od.__version__ == importlib.metadata.version("opdock")
    assert fields(opdock("--version")) == {"opdock": od.__version__}
    assert not hasattr(od, "version")


@pytest.mark.parametrize(
    "arguments",
    [["run"], ["build", "my model.onnx", "-o", "store"], ["explain", "Relu"], ["conform"]],
    ids=lambda arguments: arguments[0],
)
def test_the_backend_option_comes_before_the_variable(opdock, folder, arguments):
    done = opdock(*arguments, "--backend", "nope", cwd=folder, OPDOCK_BACKEND="cpu_ref")
    assert (done.returncode, "'nope'" in done.stdout + done.stderr) == (1, True)


def test_spawn_gives_its_backend_to_the_pes(opdock, tmp_path):
    (tmp_path / "pe.py").write_text("import os; open('seen', 'w').write(os.environ['OPDOCK_BACKEND'])")
    opdock("spawn", "-n", 1, "--backend", "bare", "pe.py", cwd=tmp_path, OPDOCK_BACKEND="cpu_ref")
    assert (tmp_path / "seen").read_text() == "bare"


@pytest.mark.parametrize("name", ["m.onnx", "M.ONNX", "no suffix"])
def test_inspect_summarises_a_model(opdock, tmp_path, name):
    text = "(float[n,3] x) => (float[n,3] y) { a = Add(x, w) b = Relu(a) y = Relu(b) }"
    external = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    onnx.save(graphs.model_from(text, w=normal(3)), tmp_path / name, "protobuf", **external)
    shown = fields(opdock("inspect", tmp_path / name))
    assert [shown[label] for label in ("input", "output", "nodes", "data")] == [
        "x float32[n, 3]", "y float32[n, 3]", "Relu x2, Add x1", "weights",
    ]  # fmt: skip
    (tmp_path / "weights").unlink()
    assert "'weights' is missing" in fields(opdock("inspect", tmp_path / name))["note"]


@pytest.mark.parametrize(
    ("content", "cause"), [(b"", "no graph"), (b"\x08\x08:\x20", "cut short"), (b"<html>", "a web page")]
)
def test_inspect_says_what_is_wrong_with_a_model(opdock, tmp_path, content, cause):
    (tmp_path / "m.onnx").write_bytes(content)
    assert re.fullmatch(f"error: .*{cause}.*\n", opdock("inspect", tmp_path / "m.onnx").stderr)


@pytest.mark.parametrize(
    ("name", "op_type"),
    [
        ("softmax", "Softmax"),
        ("Conv", "Conv2D"),
        ("Gemm", "MatMul"),
        ("LayerNormalization", "LayerNorm"),
        ("layer_norm", "LayerNorm"),
        ("maximum", "Max"),
        ("ATTENTION", "Attention"),
    ],
)
def test_explain_knows_an_operator_by_its_other_names(opdock, name, op_type):
    spelt, exact = (opdock("explain", each, "--backend", "numba_fast") for each in (name, op_type))
    assert (spelt.stdout, spelt.stderr) == (exact.stdout, f"note: {name} is the operator {op_type}\n")
    assert re.search("^chosen +numba_fast's", exact.stdout, re.MULTILINE)


def test_explain_lists_the_op_types_for_an_unknown_name(opdock):
    assert re.fullmatch("error: .*'Convolve'.*Conv2D.*\n", opdock("explain", "Convolve").stderr)


@pytest.mark.parametrize("saved", [np.asarray, np.asfortranarray, lambda x: x.astype(">f4")])
def test_a_users_model_inputs_and_output(opdock, folder, saved):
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
def test_bad_input_gives_one_line_and_a_failing_exit(opdock, folder, arguments, variables, message):
    done = opdock("run", *arguments, cwd=folder, **variables)
    assert done.returncode == 1
    assert re.fullmatch(f"error: .*{message}.*\n", done.stderr)


def test_a_broken_backend_is_listed_with_its_cause_and_never_replaced(opdock, broken_backend, monkeypatch):
    monkeypatch.syspath_prepend(broken_backend)
    listed = json.loads(opdock("backends", "--json", cwd=broken_backend, OPDOCK_BACKEND="numba_fast").stdout)
    by_name = {entry["name"]: entry for entry in listed}
    assert [by_name[name]["ok"] for name in ("broken", "cpu_ref", "numba_fast")] == [False, True, True]
    assert [entry["name"] for entry in listed if entry["chosen"]] == ["numba_fast"]
    assert "OSError: no [driver]" in by_name["broken"]["error"]
    assert "[driver]" in opdock("backends", cwd=broken_backend).stdout
    done = support.python("-m", "opdock", "run", cwd=broken_backend, OPDOCK_BACKEND="broken")
    assert done.returncode == 1
    assert re.fullmatch(r"error: .*no \[driver\].*\n", done.stderr)
