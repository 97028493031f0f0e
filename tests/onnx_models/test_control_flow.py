"""Graphs inside graphs, and the nodes that no operator of ours serves."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import parser

import opdock as od
import opdock.onnx
from support import assert_close, graphs

NESTED = """(float[n, 2] x, int64 turns) => (float[n, 2] last, float[] steps, float[2] total, float[] sums) {
    last, steps = Loop(turns, yes, x) <body = turn (int64 i, bool go, float[n, 2] old)
            => (bool goes_on, float[n, 2] new, float[] peak) {
        peak = ReduceMax<keepdims=0>(old)  is_small = Less(peak, one)  goes_on = Less(peak, many)
        new = If(is_small) <
            then_branch = small () => (float[] a) { a = Sub(old, x) },
            else_branch = large () => (float[] b) { b = Add(old, old) }>
    }>
    total, sums = Scan(zeros, last) <num_scan_inputs = 1, body = add (float[2] before, float[2] row)
            => (float[2] after, float[2] copy) { after = Add(before, row)  copy = Identity(after) }>
}"""


@settings(max_examples=20)
@given(st.integers(1, 4), st.integers(1, 6))
def test_loops_branches_and_scans_agree_with_onnx_runtime(real, rows, turns):
    proto = graphs.model_from(
        NESTED, yes=True, one=np.float32(1), many=np.float32(9), zeros=np.zeros(2, "f4")
    )
    inputs = {"x": graphs.normal(rows, 2), "turns": np.array(turns)}
    ours, theirs = opdock.onnx.load(proto, real).run(inputs), graphs.oracle(proto)(inputs)
    for name, wanted in theirs.items():
        assert_close(ours[name], wanted, 1e-6)


def custom(nodes, functions=""):
    header = '<ir_version: 8, opset_import: ["": 17, "my": 1]>'
    return parser.parse_model(f"{header} g (float[2, 2] x) => (float[] y) {{ {nodes} }} {functions}")


FUNCTION = '<domain: "my", opset_import: ["": 17, "my": 1]> Leak <slope> (a) => (b) {{ b = {} }}'


def test_a_function_takes_the_attributes_of_each_call(real):
    function = FUNCTION.format("LeakyRelu<alpha: float = @slope>(a)")
    proto = custom("h = my.Leak<slope=0.5>(x)  y = my.Leak<slope=0.25>(h)", function)
    x = np.float32([[-8, 1], [2, -16]])
    assert opdock.onnx.load(proto, real).run({"x": x})["y"].tolist() == [[-1, 1], [2, -2]]
    with pytest.raises(od.ModelError, match="calls itself"):
        opdock.onnx.load(custom("y = my.Leak(x)", FUNCTION.format("my.Leak(a)")), real)


@od.operator("ShiftedInATest", shape=lambda x, by: x)
def shifted(x, *, by: float):
    return x + by


@pytest.mark.parametrize(("op_type", "operators"), [("ShiftedInATest", None), ("Up", {"my.Up": shifted})])
def test_a_users_operator_serves_a_custom_node(dev, op_type, operators):
    model = opdock.onnx.load(custom(f"y = my.{op_type}<by=2.0>(x)"), dev, operators=operators)
    assert model.run({"x": np.eye(2, dtype="f4")})["y"].tolist() == [[3, 2], [2, 3]]


def test_the_long_tail_is_a_fallback_that_is_counted_shown_and_refusable():
    proto, inputs = custom("d = Det(x)  y = Add(d, x)"), {"x": np.float32([[2, 0], [0, 3]])}
    with od.open(fallback="warn") as dev:
        model = opdock.onnx.load(proto, dev)
        with pytest.warns(od.FallbackWarning, match="Det"):
            assert model.run(inputs)["y"].tolist() == [[8, 6], [6, 9]]
        model.run(inputs)
        assert dev.fallbacks == {"Det": 2}
    with od.open(fallback="error") as dev, pytest.raises(od.UnsupportedError, match="Det"):
        opdock.onnx.load(proto, dev).run(inputs)
