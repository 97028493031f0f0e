"""A model's kernels are compiled by several processes at once, or else one by one."""

import logging
import shutil
import sys

import pytest

import opdock as od
import opdock.onnx
from opdock_numba_fast.codegen import objects
from support import assert_close, graphs

GRAPH = "(float[n,40] x) => (float[] y) { h = MatMul(x, w) y = LayerNormalization(h, scale) }"
WEIGHTS = {"w": graphs.normal(40, 24), "scale": graphs.normal(24)}


@pytest.fixture
def compiled_here(tmp_path, monkeypatch, caplog, request):
    """Give a function that runs the model with no kernel cached, and lists those compiled in-process."""
    monkeypatch.setenv("OPDOCK_THREADS", "2")
    with od.open("numba_fast") as dev:  # this leaves the thread pool in the tests' cache
        od.ops.relu(dev.ones(1)).numpy()
        runtime = dev._context.toolchain.compile_runtime()
    monkeypatch.setenv("OPDOCK_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(type(dev._context.toolchain), "compile_runtime", lambda _: runtime)
    texts, object_of = [], objects.object_of
    monkeypatch.setattr(objects, "object_of", lambda text, cpu: texts.append(text) or object_of(text, cpu))

    def run():
        model, inputs = graphs.model_from(GRAPH, **WEIGHTS), {"x": graphs.normal(30, 40)}
        with od.open("numba_fast", fallback="error") as dev, caplog.at_level(logging.INFO, "opdock.compile"):
            assert_close(
                opdock.onnx.load(model, dev).run(inputs)["y"], graphs.oracle(model)(inputs)["y"], 1e-5
            )
        return [name for name in ("gemm", "layer_norm") if any(f"@opdock_{name}_" in text for text in texts)]

    return run


def test_workers_compile_the_large_kernels_once(compiled_here, caplog, tmp_path, monkeypatch):
    (tmp_path / "struct.py").write_text("raise SystemExit('the current folder must not count')")
    monkeypatch.chdir(tmp_path)
    assert compiled_here() == []
    assert compiled_here() == []
    assert caplog.messages.count("compiling kernel gemm") == 1


@pytest.mark.parametrize(
    "python", ["", "/no/such/python", shutil.which("false") or "", shutil.which("echo") or ""]
)
def test_without_workers_this_process_compiles_them(compiled_here, monkeypatch, python):
    monkeypatch.setattr(sys, "executable", python)
    assert compiled_here() == ["gemm", "layer_norm"]
