"""Which nodes may run on the host, and how the others are refused."""

import importlib.util
from pathlib import Path

import numpy as np
import onnx
import pytest

import opdock as od
import opdock.onnx
from opdock.opset.fallback.forms import TrustedForms
from opdock.opset.fallback.table import FALLBACKS
from support import graphs, nodes

REFUSED = {"ai.onnx.ml.CastMap", "ai.onnx.ml.DictVectorizer", "ai.onnx.preview.training.Gradient"}
TESTED_OTHERWISE = {
    *("Constant", "If", "Loop", "Scan", "SequenceMap"),  # in whole graphs
    *("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike"),  # by the laws of their draws
    *("RandomUniform", "RandomUniformLike"),
}


def test_every_op_type_of_onnx_is_drawn_in_a_differential_test_or_refused():
    for path in Path(__file__).with_name("nodes").glob("test_*.py"):
        spec = importlib.util.spec_from_file_location(f"drawn_{path.stem}", path)
        spec.loader.exec_module(importlib.util.module_from_spec(spec))
    defined = {f"{schema.domain}.{schema.name}".removeprefix(".") for schema in onnx.defs.get_all_schemas()}
    assert defined - nodes.TESTED_OP_TYPES - TESTED_OTHERWISE == REFUSED
    assert not REFUSED & FALLBACKS.keys()


def test_an_op_type_that_only_the_reference_has_is_refused_and_a_users_operator_serves_it(monkeypatch, dev):
    monkeypatch.delitem(FALLBACKS, "Atan")
    proto, inputs = graphs.model_from("(float[1] x) => (float[1] y) { y = Atan(x) }"), {"x": np.float32([1])}
    with pytest.raises(od.UnsupportedError, match=r"\(Atan\) of opset 17.*load\(operators=\{'Atan'"):
        opdock.onnx.load(proto, dev).run(inputs)

    @od.operator("OwnArctangent", shape=lambda x: x)
    def arctangent(x):
        return np.arctan(x)

    assert opdock.onnx.load(proto, dev, operators={"Atan": arctangent}).run(inputs)["y"] == np.float32(
        np.pi / 4
    )


@pytest.mark.parametrize(
    ("limit", "reason"),
    [
        ({"versions": [22]}, "it is the version of opset 26"),
        ({"dtypes": ["float64"]}, "its input is float32"),
        ({"ranks": [1, 3]}, "its input has rank 2"),
        ({"attributes": {"reverse": [0]}}, "its reverse is 1"),
        ({"attributes": {}}, "its reverse is 1"),
    ],
)
def test_the_reference_runs_a_node_only_in_its_trusted_forms(monkeypatch, dev, limit, reason):
    """CumProd stands in for any op type, so that each kind of limit can be set."""
    trusted = {"versions": [26], "dtypes": ["float32"], "ranks": [2], "attributes": {"reverse": [1]}}
    proto = graphs.model_from(
        "(float[1,2] x) => (float[1,2] y) { y = CumProd<reverse=1>(x, axis) }", 26, axis=1
    )
    model, inputs = opdock.onnx.load(proto, dev), {"x": np.float32([[2, 3]])}
    monkeypatch.setitem(FALLBACKS, "CumProd", TrustedForms(**trusted | limit))
    with pytest.raises(od.UnsupportedError, match=f"cannot run node 'y' .CumProd.*since {reason};"):
        model.run(inputs)
    monkeypatch.setitem(FALLBACKS, "CumProd", TrustedForms(**trusted))
    assert model.run(inputs)["y"].tolist() == [[6, 3]]


@pytest.mark.parametrize(
    ("node", "op_type", "means"),
    [("Det(x)", "Det", "onnx.reference"), ("RandomNormalLike(x)", "RandomNormalLike", "NumPy")],
)
def test_a_node_on_the_host_is_counted_shown_and_refusable(node, op_type, means):
    proto = graphs.model_from(f"(float[2,2] x) => (float[] y) {{ y = {node} }}")
    inputs = {"x": np.ones((2, 2), np.float32)}
    with (
        od.open(fallback="warn") as device,
        pytest.warns(od.FallbackWarning, match=f"so {means} runs on the host"),
    ):
        opdock.onnx.load(proto, device).run(inputs)
    assert device.fallbacks == {op_type: 1}
    with od.open(fallback="error") as device, pytest.raises(od.UnsupportedError, match="fallback is 'error'"):
        opdock.onnx.load(proto, device).run(inputs)


@od.operator("PlusHundredInATest", shape=lambda x: x)
def plus_hundred(x):
    return x + 100


@pytest.mark.parametrize("key", ["Relu", "ai.onnx.Relu"])
def test_a_key_of_operators_may_name_onnxs_own_domain_or_leave_it_out(dev, key):
    proto = graphs.model_from("(float[1] x) => (float[1] y) { y = Relu(x) }")
    model = opdock.onnx.load(proto, dev, operators={key: plus_hundred, "for.another.Model": plus_hundred})
    assert model.run({"x": np.float32([1])})["y"] == 101


@pytest.mark.parametrize(("key", "op_type"), [("relu", "Relu"), ("Scaler", "ai.onnx.ml.Scaler")])
def test_a_misspelt_key_of_operators_is_refused(dev, key, op_type):
    proto = graphs.model_from(f"(float[1] x) => (float[1] y) {{ y = {op_type}(x) }}")
    proto.opset_import.add(domain="ai.onnx.ml", version=1)
    with pytest.raises(od.ArgumentError, match=f"spell it '{op_type}'"):
        opdock.onnx.load(proto, dev, operators={key: plus_hundred})
