"""Graphs inside graphs, and the nodes that no operator of ours serves."""

import cProfile
import itertools

import numpy as np
import pytest
from onnx import numpy_helper, parser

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


def test_loops_branches_and_scans_agree_with_onnx_runtime(real):
    proto = graphs.model_from(
        NESTED, yes=True, one=np.float32(1), many=np.float32(9), zeros=np.zeros(2, "f4")
    )
    model, oracle = opdock.onnx.load(proto, real), graphs.oracle(proto)
    for rows, turns in itertools.product(range(1, 5), range(1, 7)):
        inputs = {"x": graphs.normal(rows, 2), "turns": np.array(turns)}
        for got, wanted in zip(model.run(inputs).values(), oracle(inputs).values(), strict=True):
            assert_close(got, wanted, 1e-6)


def test_a_loop_that_takes_no_step_gives_what_it_was_given_and_empty_stacks(real):
    text = """(float[2] x, int64 turns, bool go) => (float[] last, float[] all) {
        last, all = Loop(turns, go, x) <body = b (int64 i, bool on, float[2] old)
            => (bool still, float[2] new, float[2] each) {
            still = Identity(on) new = Neg(old) each = Neg(new) }> }"""
    model = opdock.onnx.load(graphs.model_from(text), real)
    for turns, go in [(0, True), (3, False), (-1, True)]:
        last, stacked = model.run({"x": np.float32([1, 2]), "turns": turns, "go": go}).values()
        assert (last.tolist(), stacked.shape, stacked.dtype) == ([1, 2], (0, 2), np.float32)


def run_on_cpu_ref(proto, inputs, **options):
    with od.open("cpu_ref", fallback="allow") as device:
        return opdock.onnx.load(proto, device, **options).run(inputs)["y"]


def loop_of(nodes, declared="float[]", shape="2, 3"):
    text = f"""(float[{shape}] x, int64 turns) => (float[] y) {{
        y = Loop(turns, yes) <body = b (int64 i, bool go) => (bool on, {declared} o) {{
            on = Identity(go)  {nodes} }}> }}"""
    return graphs.model_from(text, yes=True, two=[2], zero=0)


NO_TURN = {"x": graphs.normal(2, 3), "turns": np.array(0)}
BODIES = {
    "traced": "o = Neg(x)",
    "fallback": "t = Tan(x)  o = Transpose(t)",
    "between stages": "o, where = TopK(x, two)",
    "row of the turn": "o = Gather(x, i)",
    "data-dependent": "n = NonZero(x)  o = Cast<to=1>(n)",
    "sequence": "s = SequenceConstruct(x, x)  o = SequenceAt(s, i)",
    "if": """c = Equal(i, zero)  o = If(c) <then_branch = t () => (float[] p) { p = Neg(x) },
        else_branch = e () => (float[] q) { q = Abs(x) }>""",
    "loop": """o = Loop(i, yes, x) <body = l (int64 j, bool g, float[2, 3] p) => (bool h, float[2, 3] q) {
        h = Identity(g)  q = Neg(p) }>""",
    "scan": "o = Scan(x) <num_scan_inputs = 1, body = s (float[] p) => (float[] q) { q = Neg(p) }>",
}


@pytest.mark.parametrize("body", BODIES)
def test_a_loop_of_no_turns_gives_scan_outputs_of_the_bodys_shape(body):
    proto = loop_of(BODIES[body])
    with_a_turn = graphs.oracle(proto)(NO_TURN | {"turns": np.array(1)})["y"].shape[1:]
    wanted = (2, 0) if body == "data-dependent" else with_a_turn
    assert run_on_cpu_ref(proto, NO_TURN).shape == (0, *wanted)


@pytest.mark.parametrize("declared", ["float[?, ?]", "float[a, b]", "float[2, ?]"])
def test_open_sizes_of_an_empty_scan_output_are_filled_in(declared):
    proto = loop_of("o = Neg(x)", declared)
    assert run_on_cpu_ref(proto, NO_TURN).shape == graphs.oracle(proto)(NO_TURN)["y"].shape == (0, 2, 3)


def test_a_body_that_takes_no_turn_need_not_fit_its_inputs():
    proto = loop_of("o = MatMul(x, x)", "float[?, ?]", "a, b")
    assert_close(run_on_cpu_ref(proto, NO_TURN), graphs.oracle(proto)(NO_TURN)["y"], 0)


@pytest.mark.parametrize(
    ("opset", "call", "shape", "wanted"),
    [
        (17, "(x) <", (0, 3), (0, 3)),
        (17, "(x) <scan_output_axes = [1],", (0, 3), (3, 0)),
        (17, "(x) <scan_input_axes = [1], scan_output_axes = [-1],", (2, 0, 3), (2, 3, 0)),
        (8, '("", x) <', (2, 0, 3), (2, 0, 3)),
        (8, '("", x) <', (0, 2, 3), (0, 2, 3)),
    ],
)
def test_a_scan_of_nothing_gives_scan_outputs_of_the_bodys_shape(opset, call, shape, wanted):
    text = f"""(float[] x) => (float[] y) {{
        y = Scan {call} num_scan_inputs = 1, body = b (float[] u) => (float[] o) {{ o = Neg(u) }}> }}"""
    assert run_on_cpu_ref(graphs.model_from(text, opset), {"x": np.ones(shape, "f4")}).shape == wanted


def test_a_scan_output_that_changes_its_shape_is_refused():
    proto = loop_of("r = Range(zero, i, one)  o = Cast<to=1>(r)")
    proto.graph.initializer.append(numpy_helper.from_array(np.array(1), "one"))
    with pytest.raises(
        od.ArgumentError, match=r"'o' has the shape \[0\] in turn 0, but \[1\] in turn 1; keep"
    ):
        run_on_cpu_ref(proto, NO_TURN | {"turns": 2})


def test_a_loops_turn_and_condition_may_be_vectors_of_one_element(real):
    text = """() => (float[] y) { y = Loop(two, yes) <body = g (int64[1] i, bool[1] go)
        => (bool[1] on, float[2] pair) {
            on = Identity(go)  a = Cast<to=1>(i)  b = Cast<to=1>(go)  pair = Concat<axis=0>(a, b) }> }"""
    proto = graphs.model_from(text, two=[2], yes=[True])
    assert_close(opdock.onnx.load(proto, real).run({})["y"], graphs.oracle(proto)({})["y"], 0)


def test_a_branchs_initializer_hides_an_outer_value_of_its_name(real):
    """ONNX Runtime gives the outer one."""
    text = """(bool go) => (float[] y) <float[1] w = {1}> { y = If(go) <
        then_branch = a () => (float[] b) <float[1] w = {2}> { b = Identity(w) },
        else_branch = c () => (float[] d) { d = Identity(w) }> }"""
    model = opdock.onnx.load(graphs.model_from(text), real)
    assert [model.run({"go": go})["y"][0] for go in (True, False)] == [2, 1]


def test_a_loop_appends_to_a_sequence_with_work_in_proportion_to_its_turns():
    text = """(float[2] x, int64 turns) => (float[] y) {
        empty = SequenceEmpty()
        all = Loop(turns, "", empty) <body = b (int64 i, bool go, seq(float[2]) old)
            => (bool on, seq(float[2]) new) { on = Identity(go)  new = SequenceInsert(old, x) }>
        y = ConcatFromSequence<axis=0>(all) }"""
    model = opdock.onnx.load(graphs.model_from(text), od.open("cpu_ref", fallback="allow"))

    def calls_in(turns):
        with cProfile.Profile() as profile:
            assert model.run({"x": np.float32([1, 2]), "turns": turns})["y"].tolist() == [1, 2] * turns
        return sum(entry.callcount for entry in profile.getstats())

    calls_in(3)
    assert calls_in(400) < 4.2 * calls_in(100)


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


@od.operator("LeakWithADefault", shape=lambda x, alpha: x)
def leak_with_a_default(x, *, alpha: float = 0.2):
    return np.where(x < 0, alpha * x, x)


@od.operator("LeakWithNoDefault", shape=lambda x, alpha: x)
def leak_with_no_default(x, *, alpha: float):
    return np.where(x < 0, alpha * x, x)


@od.operator("LeakWithNoAttribute", shape=lambda x: x)
def leak_with_no_attribute(x):
    return np.maximum(x, 0)


@pytest.mark.parametrize("key", ["LeakyRelu", "my.Leak"])
def test_a_users_operator_gets_the_models_defaults_of_the_attributes_that_it_has(key):
    function = """<domain: "my", opset_import: ["": 17]> Leak <alpha: float = 0.5> (a) => (b) {
        b = LeakyRelu<alpha: float = @alpha>(a) }"""
    inputs = {"x": np.float32([[-8, 1], [2, -16]])}
    for attribute, op in itertools.product(["", "<alpha=0.25>"], [leak_with_a_default, leak_with_no_default]):
        proto = custom(f"y = {key}{attribute}(x)", function)
        got = run_on_cpu_ref(proto, inputs, operators={key: op})
        assert_close(got, graphs.oracle(proto)(inputs)["y"], 0)
    got = run_on_cpu_ref(custom(f"y = {key}(x)", function), inputs, operators={key: leak_with_no_attribute})
    assert got.tolist() == [[0, 1], [2, 0]]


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
