"""ONNX Runtime's own nodes within graphs: fusion, open sizes, sessions, control flow and users' operators."""

import numpy as np
import onnx
import pytest
from onnx import helper, parser

import opdock as od
import opdock.onnx
from support import assert_close, command, graphs, output_of
from support.graphs import normal


def model_from(text, **weights):
    """Return a model in which `ms.` stands for ONNX Runtime's domain."""
    model = graphs.model_from(text.replace("ms.", "com.microsoft."), **weights)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def assert_agrees(model, proto, inputs):
    wanted = graphs.oracle(proto)(inputs)
    for name, got in model.run(inputs).items():
        assert_close(got, wanted[name], 1e-5)


def encoder_layer(skip_inputs="p, x"):
    text = f"""(float[batch, length, 8] x, int32[batch] lengths) => (float[batch, length, 8] y) {{
        a = ms.Attention<num_heads=2>(x, qkv, qkv_bias, lengths)  p = MatMul(a, w)
        n = ms.SkipLayerNormalization({skip_inputs}, row, row, row)
        h = MatMul(n, w)  y = ms.BiasGelu(h, row) }}"""
    return model_from(text, qkv=normal(8, 24) / 3, qkv_bias=normal(24), w=normal(8, 8), row=normal(8))


def encoder_inputs(batch, length):
    return {"x": normal(batch, length, 8), "lengths": np.arange(length, length - batch, -1, np.int32)}


@pytest.mark.parametrize("skip_inputs", ["p, x", "x, p"])
def test_an_encoder_layer_has_no_additions_slices_or_transposes_of_its_own(skip_inputs):
    proto = encoder_layer(skip_inputs)
    with od.open("bare", fallback="allow") as device:
        assert_agrees(opdock.onnx.load(proto, device), proto, encoder_inputs(2, 5))
        for_the_mask = {"Cast": 1, "Less": 1, "Where": 1}
        assert device.fallbacks == {"MatMul": 5, "Attention": 1, "LayerNorm": 1} | for_the_mask


def test_a_fused_convolution_is_one_operator():
    text = '(float[1,2,4,4] x) => (float[] y) { y = ms.FusedConv<activation="Relu">(x, w, b, x) }'
    proto = model_from(text, w=normal(2, 2, 1, 1), b=normal(2))
    with od.open("bare", fallback="allow") as device:
        assert_agrees(opdock.onnx.load(proto, device), proto, {"x": normal(1, 2, 4, 4)})
        assert device.fallbacks == {"Conv2D": 1}


def test_one_model_serves_many_sizes(real):
    model = opdock.onnx.load(proto := encoder_layer(), real)
    for sizes in (2, 5), (3, 9), (2, 4), (1, 1), (4, 4):
        assert_agrees(model, proto, encoder_inputs(*sizes))


def test_attention_needs_no_bias(real):
    def attention(inputs):
        text = f"(float[1,3,8] x) => (float[] y) {{ y = ms.Attention<num_heads=2>({inputs}) }}"
        return model_from(text, w=normal(8, 24), zeros=np.zeros(24, np.float32))

    model = opdock.onnx.load(attention("x, w"), real)
    assert_agrees(model, attention("x, w, zeros"), {"x": normal(1, 3, 8)})


SEPARATE_CACHES = """(float[batch,new,8] x, int64[1] at,
    float[batch,2,old,4] past_k, float[batch,2,old,4] past_v)
    => (float[batch,new,8] y, float[batch,2,all,4] present_k, float[batch,2,all,4] present_v) {
    q = ms.RotaryEmbedding(x, at, cos, sin)  k = Neg(q)  v = Tanh(x)
    y, present_k, present_v = ms.MultiHeadAttention<num_heads=2, unidirectional=1>(
        q, k, v, "", "", "", past_k, past_v) }"""
JOINT_CACHE = """(float[batch,new,8] x, int64[1] at, float[2,batch,2,old,4] past_kv)
    => (float[batch,new,8] y, float[2,batch,2,all,4] present_kv) {
    turned = ms.RotaryEmbedding(x, at, cos, sin)
    y, present_kv = ms.Attention<num_heads=2, unidirectional=1>(turned, w, bias, "", past_kv) }"""


def assert_decodes(device, text, caches):
    """Hold a session to ONNX Runtime with its caches fed back, over a prompt and later steps."""
    angles = normal(9, 2)
    proto = model_from(text, cos=np.cos(angles), sin=np.sin(angles), w=normal(8, 24) / 3, bias=normal(24))
    carry = {name.replace("past", "present"): name for name in caches}
    session, oracle = opdock.onnx.load(proto, device).session(9, carry=carry), graphs.oracle(proto)
    for step, new in enumerate([3, 1, 1, 2]):
        inputs = {"x": normal(2, new, 8) + step, "at": np.int64([session.length])}
        wanted = oracle(inputs | caches)
        assert_close(session.run(inputs)["y"], wanted["y"], 1e-5)
        caches = {past: wanted[present] for present, past in carry.items()}


def test_a_session_decodes_with_either_kind_of_cache(real):
    assert_decodes(real, SEPARATE_CACHES, dict.fromkeys(["past_k", "past_v"], normal(2, 2, 0, 4)))
    assert_decodes(real, JOINT_CACHE, {"past_kv": normal(2, 2, 2, 0, 4)})


def test_a_session_appends_to_separate_caches_in_place():
    with od.open("bare", fallback="allow") as device:
        assert_decodes(device, SEPARATE_CACHES, dict.fromkeys(["past_k", "past_v"], normal(2, 2, 0, 4)))
        assert "Concat" not in device.fallbacks


IN_A_LOOP = """(float[2,4] x, int64 turns, bool choice) => (float[] y) {
    y = Loop(turns, "") <body = turn (int64 i, bool go) => (bool on, float[] o) {
        on = Identity(go)  n = SimplifiedLayerNormalization(x, row)
        o = If(choice) <then_branch = a () => (float[] t) { t = ms.BiasGelu(n, row) },
                        else_branch = b () => (float[] e) { e = ms.QuickGelu(n) }> }> }"""


@pytest.mark.parametrize("choice", [True, False])
def test_they_run_in_loops_and_branches(real, choice):
    model = opdock.onnx.load(proto := model_from(IN_A_LOOP, row=normal(4)), real)
    inputs = {"x": normal(2, 4), "choice": np.array(choice)}
    assert_agrees(model, proto, inputs | {"turns": np.array(2)})
    assert model.run(inputs | {"turns": np.array(0)})["y"].shape == (0, 2, 4)


def test_a_loop_of_no_turns_copes_with_one_whose_input_depends_on_data():
    text = """(float[4] x, int64 turns) => (float[] y) {
        y = Loop(turns, "") <body = turn (int64 i, bool go) => (bool on, float[?] o) {
            on = Identity(go)  distinct = Unique(x)  o = ms.Gelu(distinct) }> }"""
    with od.open("cpu_ref") as device:
        (y,) = opdock.onnx.load(model_from(text), device).run({"x": normal(4), "turns": np.array(0)}).values()
    assert (y.dtype, y.shape) == (np.float32, (0, 0))


@od.operator("TripledInATest", shape=lambda x, **attrs: x)
def tripled(x, *, odd: int = 0):
    return 3 * x


def only_node(call):
    return model_from(f"(float[1] x) => (float[] y) {{ y = {call}(x) }}")


def run_on_one(proto, **options):
    with od.open("cpu_ref", fallback="allow") as device:
        return opdock.onnx.load(proto, device, **options).run({"x": np.float32([1])})["y"]


@pytest.mark.parametrize("op_type", ["com.microsoft.Gelu", "SimplifiedLayerNormalization"])
def test_an_operator_that_load_is_given_comes_first_and_is_not_held_to_the_signature(op_type):
    assert run_on_one(only_node(f"{op_type}<odd=1>"), operators={op_type: tripled}) == 3


def test_a_users_operator_of_the_same_op_type_comes_first(tmp_path):
    """This runs in a process of its own, since an op type stays defined."""
    source = 'import opdock as od\n@od.operator("QuickGelu", shape=lambda x: x)\ndef mine(x): return 1234 * x'
    (tmp_path / "mine.py").write_text(source)
    onnx.save(only_node("ms.QuickGelu"), tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", np.float32([1]))
    arguments = "run", "model.onnx", "--source", "mine.py", "--input", "x.npy"
    assert "1234" in output_of("-m", "opdock", *arguments, cwd=tmp_path)


def test_a_function_of_the_model_comes_first():
    proto = only_node("ms.Gelu")
    function = '<domain: "com.microsoft", opset_import: ["": 17]> Gelu (a) => (b) { b = Neg(a) }'
    proto.functions.append(parser.parse_function(function))
    assert run_on_one(proto) == -1


def test_compare_names_such_a_node_and_its_reproducer_runs(monkeypatch):
    monkeypatch.setenv("PLANTED_FAULT", "Sigmoid")
    text = """(float[2,4] x) => (float[] y) {
        n, "", "", total = ms.SkipLayerNormalization(x, x, row)  g = ms.FastGelu(n)
        y = ms.FusedGemm<activation="Sigmoid">(g, w, total) }"""
    with od.open("cpu_ref") as first, od.open("planted", fallback="allow") as second:
        difference = opdock.onnx.compare(model_from(text, row=normal(4), w=normal(4, 4)), first, second)
        assert (difference.node, difference.op_type) == ("y", "FusedGemm")
        assert_agrees(opdock.onnx.load(difference.reproducer, first), difference.reproducer, {})


def test_inspect_lists_them(tmp_path):
    onnx.save(encoder_layer(), tmp_path / "model.onnx")
    assert "com.microsoft.Attention x1" in command("inspect", tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("name", "operator"), [("FastGelu", "GeluTanh"), ("SkipSimplifiedLayerNormalization", "RMSNorm")]
)
def test_explain_knows_which_operator_does_the_work_of_one(name, operator):
    assert command("explain", name) == command("explain", operator)
