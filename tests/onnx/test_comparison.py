import json

import numpy as np
import onnx
import pytest

import opdock as od
import opdock.onnx
from support import assert_close, command, graphs, python

NETWORK = """(float[batch, 8] x) => (float[batch, 8] y) {
    a = Tanh(x)  b = MatMul(a, w)  c = Add(b, bias)  d = Relu(c)  e = Sigmoid(d)  y = Neg(e)
}"""


def network():
    return graphs.model_from(NETWORK, w=graphs.normal(8, 8), bias=graphs.normal(8))


@pytest.fixture
def planted(monkeypatch):
    """Compares cpu_ref with a backend that has the named fault."""

    def compare(fault, model=None, **options):
        monkeypatch.setenv("PLANTED_FAULT", fault)
        with od.open("cpu_ref", fallback="allow") as first, od.open("planted", fallback="allow") as second:
            return opdock.onnx.compare(model or network(), first, second, **options)

    return compare


def test_our_backends_agree_even_on_what_is_random():
    noisy = graphs.model_from(
        "(float[9] x) => (float[9] y) { p = Sigmoid(x)  a = Bernoulli(p)  y = Add(a, x) }"
    )
    with od.open("cpu_ref", fallback="allow") as first, od.open("numba_fast", fallback="allow") as second:
        assert opdock.onnx.compare(network(), first, second) is None
        assert opdock.onnx.compare(noisy, first, second) is None


def test_it_names_the_faulty_node_and_saves_a_model_that_shows_the_fault(planted, tmp_path):
    x = graphs.normal(3, 8)
    difference = planted("Sigmoid", inputs={"x": x})
    assert (difference.node, difference.op_type, difference.output) == ("e", "Sigmoid", "e")
    assert difference.error == pytest.approx(0.01, rel=1e-3)

    difference.save(tmp_path / "small.onnx")
    onnx.checker.check_model(tmp_path / "small.onnx", full_check=True)
    assert [node.op_type for node in onnx.load(tmp_path / "small.onnx").graph.node] == ["Sigmoid"]
    assert_close(
        graphs.oracle(tmp_path / "small.onnx")({})["e"], -graphs.oracle(network())({"x": x})["y"], 1e-6
    )
    assert planted("Sigmoid", tmp_path / "small.onnx").error == difference.error
    assert planted("Sigmoid", tolerance=0.02) is None


def test_a_fault_of_fused_nodes_is_narrowed_down_to_them(planted):
    difference = planted("fused")
    assert [node.op_type for node in difference.reproducer.graph.node] == ["MatMul", "Add", "Relu"]
    assert planted("fused", difference.reproducer).node == difference.node == "d"


def test_a_failure_of_the_second_device_is_a_difference(planted):
    assert "node 'a' (Tanh) fails on the second device" in str(planted("raises"))


def test_the_command_keeps_a_nodes_name_out_of_the_path(tmp_path):
    model = network()
    model.graph.node[4].name = "../é/\x1b[2J"
    onnx.save(model, tmp_path / "my net.onnx")
    arguments = "-m", "opdock", "compare", "my net.onnx", "--backends", "cpu_ref, planted", "--dim", "batch=5"
    done = python(*arguments, cwd=tmp_path, PLANTED_FAULT="Sigmoid")
    assert (done.returncode, done.stderr) == (1, "")
    assert "x float32[5, 8]" in done.stdout
    assert "(Sigmoid): 'e' differs by 1.0e-02" in done.stdout
    assert "\x1b" not in done.stdout
    (saved,) = {*tmp_path.iterdir()} - {tmp_path / "my net.onnx"}
    assert saved.name == "my net._______2J.onnx"
    assert "saved in the model" in command("run", saved, "--trace", tmp_path / "t.json", "--profile")
    assert json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert "within the tolerance" in command("compare", saved)
    with pytest.raises(od.ArgumentError, match="give two names"):
        command("compare", saved, "--backends", "cpu_ref")


def test_integers_must_be_equal_however_large(planted):
    model = graphs.model_from("(int64[1] x) => (int64[1] y) { y = Abs(x) }")
    assert planted("Abs", model, inputs={"x": np.array([2**62])}, tolerance=0.5).node == "y"


QUANTISED = """(float[batch, 8] x) => (float[batch, 8] y) {
    near_ties = Sigmoid(x)  q = QuantizeLinear(near_ties, step)  steps = Cast<to=1>(q)  a = Sin(steps)
    b = MatMul(a, w)  c = Add(b, bias)  y = Relu(c)
}"""


def test_a_tie_that_rounds_the_other_way_is_no_difference_and_hides_none(planted):
    """The planted Sigmoid is off by a hundredth, which is within the tolerance but flips some roundings."""
    weights = {"step": np.float32(1 / 10), "w": graphs.normal(8, 8), "bias": graphs.normal(8)}
    model, inputs = graphs.model_from(QUANTISED, **weights), {"x": graphs.normal(40, 8)}
    assert planted("Sigmoid", model, inputs=inputs, tolerance=0.02) is None
    assert planted("fused", model, inputs=inputs).node == "y"

    # At this step no byte differs by more than 1, but too many do.
    finer = graphs.model_from(QUANTISED, **weights | {"step": np.float32(1 / 90)})
    assert planted("Sigmoid", finer, inputs=inputs, tolerance=0.02).node == "q"
