"""Both backends on the emitter run real models, cache their binaries, and can ship them."""

import logging
import re
from pathlib import Path

import numpy as np
import pytest

import models
import opdock as od
import opdock.onnx
import support
from support import assert_close, decoders, graphs, kernels

pytestmark = pytest.mark.extras
EXAMPLE = support.ROOT / "examples/operator_package"


@pytest.fixture(params=["my_backend", "opencl"])
def backend(request):
    return request.param


@pytest.fixture
def dev(backend):
    with od.open(backend, fallback="error") as device:
        yield device


def scaled(dev):
    y = dev.empty(3)
    dev.launch(kernels.scale, dev.tensor([1, 2, 3], np.float32), y, 2.0, block_dim=2)
    return y.numpy().tolist()


def test_minilm(dev, minilm_path):
    model, oracle = opdock.onnx.load(minilm_path, dev), graphs.oracle(minilm_path)
    for size in [(1, 16), (3, 7), (2, 33)]:
        inputs = models.minilm_inputs(*size, padded=True)
        assert_close(*(run(inputs)["last_hidden_state"] for run in (model.run, oracle)), 1e-4)
    with pytest.raises(
        od.LaunchError, match=r"index 40000 is out of range.*\n  in block \d+, at .*gather\.py:"
    ):
        model.run(inputs | {"input_ids": inputs["input_ids"] * 0 + 40000})
    assert_close(*(run(inputs)["last_hidden_state"] for run in (model.run, oracle)), 1e-4)


def test_resnet50(dev):
    network, inputs = models.network("resnet50"), models.resnet50_inputs()
    ((name, wanted),) = graphs.oracle(network)(inputs).items()
    assert_close(opdock.onnx.load(network, dev).run(inputs)[name], wanted, 1e-4)


def test_a_decoders_session(dev):
    model, counts = decoders.decoder(), [5, 1, 1, 9]
    with od.open("cpu_ref") as reference:
        sessions = [opdock.onnx.load(model, each).session(capacity=16) for each in (dev, reference)]
        for new in counts:
            inputs = decoders.step(sessions[0].length, new, 2, [0, 3])
            got, wanted = (session.run(inputs)["logits"] for session in sessions)
            assert_close(got[:, -1], wanted[:, -1], 2e-5)


def test_a_second_device_compiles_nothing(backend, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("OPDOCK_CACHE_DIR", str(tmp_path))
    caplog.set_level(logging.INFO, "opdock.compile")
    for _ in range(2):
        with od.open(backend) as dev:
            assert scaled(dev) == [2, 4, 6]
    assert caplog.messages == ["compiling kernel scale"]
    for path in tmp_path.glob(f"{backend}/*.o"):
        path.write_bytes(path.read_bytes()[:-100])
    with od.open(backend) as dev:
        assert scaled(dev) == [2, 4, 6]
    assert len(caplog.messages) == 2


def test_a_package_runs_with_an_empty_cache(backend, tmp_path):
    variables = {"OPDOCK_BACKEND": backend}
    support.output_of(
        "-m", "opdock", "build", EXAMPLE / "my_operators.py", "--output", tmp_path / "package", **variables
    )
    variables |= {
        "OPDOCK_OPP_PATH": tmp_path / "package",
        "OPDOCK_CACHE_DIR": tmp_path / "empty",
        "CC": "none",
    }
    printed = support.output_of(EXAMPLE / "application.py", **variables)
    assert printed.splitlines()[:2] == ["Relu: [0. 2. 0.] by relu_of_any_length", "Histogram: [1 0 2]"]
    assert not [*tmp_path.glob("empty/*/*")]


@pytest.mark.parametrize(
    ("compiler", "message"),
    [
        ("no-such-compiler", "the compiler 'no-such-compiler' cannot be run: No such file"),
        ("cc -Dod_int=", "(?s)the compiler 'cc' ended with status 1:.*error:"),
        ("cc -ffast-math", "leave out -ffast-math"),
        ("cc -fvisibility=hidden", "no C library with the kernels.*undefined symbol"),
        ("true", "No such file.*kernel.so"),
    ],
)
def test_a_missing_or_failing_compiler_gives_its_message_and_the_source(
    compiler, message, tmp_path, monkeypatch
):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with od.open("my_backend") as dev:
        with pytest.raises(od.CompileError, match=message) as failure:
            scaled(dev)
        assert dev.tensor([1, 2]).numpy().tolist() == [1, 2]
        with pytest.raises(od.CompileError, match=message):
            opdock.onnx.load(models.network("squeezenet"), dev).run({"data_0": graphs.normal(1, 3, 224, 224)})
    assert "f_scale(" in Path(re.search(r"built from (.*?): ", str(failure.value))[1]).read_text()
    assert len([*tmp_path.glob("opdock-*")]) == 2


def test_a_store_of_a_model_with_chains_serves_a_batch_of_one(dev, backend, tmp_path, monkeypatch):
    model = graphs.model_from(
        "(float[n, m] x, float[1, m] b) => (float[n, m] y) { a = Add(x, b)  y = Tanh(a) }"
    )
    with opdock.onnx.load(model, dev) as loaded:
        loaded.run({"x": graphs.normal(4, 32), "b": graphs.normal(1, 32)})
        loaded.save_kernels(tmp_path / "store")
    monkeypatch.setenv("OPDOCK_CACHE_DIR", str(tmp_path / "empty"))
    with od.open(backend) as other:
        loaded = opdock.onnx.load(model, other, kernels=tmp_path / "store")
        for n, m in [(1, 32), (5, 1), (1, 1)]:
            x, b = graphs.normal(n, m), graphs.normal(1, m)
            assert_close(loaded.run({"x": x, "b": b})["y"], np.tanh(x + b), 1e-6)
    assert not [*tmp_path.glob("empty/*/*")]


def test_it_says_that_it_checks_no_bounds(backend, monkeypatch, caplog):
    monkeypatch.setenv("OPDOCK_CHECK", "bounds")
    od.open(backend).close()
    assert "does not check bounds" in caplog.text
