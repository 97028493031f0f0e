"""A user's implementation of an operator runs in a model, wherever the operator could be fused or folded."""

import copy

import numpy as np
import pytest
from onnx import helper, numpy_helper

import opdock as od
import opdock.onnx
from support import assert_close, command, graphs, output_of
from support.graphs import normal

WEIGHTS = {
    **{name: np.float32(value) for name, value in {"half": 0.5, "one": 1, "two": 2, "root": 2**0.5}.items()},
    "w": normal(4, 4),
    "v": normal(4),
    "var": np.abs(normal(4)),
    "k": normal(4, 4, 1, 1),
    "channel": normal(4, 1, 1),
    "large": normal(70, 4, 4),
}
X = normal(1, 4, 2, 4)
GELU = "d = Div(p, root) e = Erf(d) g = Add(e, one) h = Mul(p, g) y = Mul(h, half)"
GRAPHS = {
    "epilogue": "p = MatMul(x, w) b = Add(p, v) y = Relu(b)",
    "gelu": f"p = MatMul(x, w) {GELU}",
    "layer norm": """m = ReduceMean<axes=[-1]>(x) d = Sub(x, m) s = Pow(d, two) q = ReduceMean<axes=[-1]>(s)
        e = Add(q, half) r = Sqrt(e) n = Div(d, r) y = Mul(n, v)""",
    "attention": "p = MatMul(x, t) d = Div(p, two) m = Add(d, v) s = Softmax(m) y = MatMul(s, t)",
    "convolution": """c = Conv(x, k) b = BatchNormalization(c, v, v, v, var) m = Mul(b, channel) r = Relu(m)
        y = MaxPool<kernel_shape=[1,2]>(r)""",
    "transposes": "a = Transpose<perm=[0,3,2,1]>(x) y = Transpose<perm=[0,3,2,1]>(a)",
    "small constants": "r = Relu(v) n = Neg(r) y = Add(x, n)",
    "large constants": "r = Relu(large) n = ReduceMax<axes=[0,1]>(r) y = Add(x, n)",
    "a constant output": "r = Relu(w) y = Neg(r)",
}
OPERATORS = {"Conv": "Conv2D", "BatchNormalization": "BatchNorm", "MaxPool": "MaxPool2D"}


def model_of(nodes):
    return graphs.model_from(f"(float[1,4,2,4] x, float[1,4,4,4] t) => (float[] y) {{ {nodes} }}", **WEIGHTS)


INPUTS = {"x": X, "t": normal(1, 4, 4, 4)}


@od.kernel
def sevens(block: od.Block, x: od.In, y: od.Out) -> None:
    for i in block.range(y.size):
        y[i] = 7.0


@pytest.fixture
def override(monkeypatch):
    """Gives a function that serves a built-in operator with `sevens`, for one test, and lists its calls."""

    def implement(op, dtype=np.float32):
        monkeypatch.setattr(op._definition, "implementations", [*op._definition.implementations])
        calls = []

        @op.implement({0: sevens}, dtypes=[dtype])
        def tile(call, record=calls.append):
            record(call)
            return [od.Tiling(block_dim=1, args=(call.inputs[0], *call.outputs))]

        return calls

    return implement


def with_sevens_from(model, op_type):
    """Return the model with each node of this op type followed by nodes that make all of its result 7."""
    changed = copy.deepcopy(model)
    del changed.graph.node[:]
    changed.graph.initializer.append(numpy_helper.from_array(np.float32(7), "seven"))
    for node in model.graph.node:
        changed.graph.node.append(node)
        if node.op_type == op_type:
            (name,) = node.output
            changed.graph.node[-1].output[0] = f"{name}/true"
            changed.graph.node.append(helper.make_node("Shape", [f"{name}/true"], [f"{name}/shape"]))
            changed.graph.node.append(helper.make_node("Expand", ["seven", f"{name}/shape"], [name]))
    return changed


@pytest.mark.parametrize(
    ("graph", "op_type"),
    [
        (graph, op_type)
        for graph, nodes in GRAPHS.items()
        for op_type in dict.fromkeys(node.op_type for node in model_of(nodes).graph.node)
    ],
)
def test_it_gets_each_of_its_nodes_as_the_model_has_them(override, graph, op_type):
    model = model_of(GRAPHS[graph])
    calls = override(od.find_operator(OPERATORS.get(op_type, op_type)))
    with od.open("cpu_ref") as device:
        got = opdock.onnx.load(model, device).run(INPUTS)["y"]
    assert_close(got, graphs.oracle(with_sevens_from(model, op_type))(INPUTS)["y"], 1e-5)
    assert calls
    for call in calls:
        assert (call.attrs.get("activation", "none"), call.attrs.get("layout", "NCHW")) == ("none", "NCHW")
        if op_type in ("MatMul", "Conv"):
            assert not any(call.inputs[2:])


def test_it_serves_a_pattern_that_spells_its_operator_out(override):
    override(od.ops.gelu)
    with od.open("cpu_ref") as device:
        assert (opdock.onnx.load(model_of(GRAPHS["gelu"]), device).run(INPUTS)["y"] == 7).all()


@pytest.mark.parametrize(("graph", "op"), [("epilogue", od.ops.relu), ("gelu", od.ops.gelu)])
def test_it_serves_a_model_that_has_run_before(override, graph, op):
    with od.open("cpu_ref") as device:
        model = opdock.onnx.load(model_of(GRAPHS[graph]), device)
        assert not (model.run(INPUTS)["y"] == 7).any()
        override(op)
        assert (model.run(INPUTS)["y"] == 7).all()


@pytest.mark.parametrize(("op", "wanted"), [(od.ops.softmax, 14), (od.ops.matmul, 7)])
def test_it_serves_either_node_of_float16_attention(override, op, wanted):
    override(op, np.float16)
    text = "(float16[1,2] x, float16[2,1] t) => (float16[] y) { s = Softmax(x) y = MatMul(s, t) }"
    with od.open("cpu_ref") as device:
        model = opdock.onnx.load(graphs.model_from(text), device)
        assert model.run({"x": np.ones((1, 2), "f2"), "t": np.ones((2, 1), "f2")})["y"] == wanted


def test_one_for_another_dtype_prevents_no_fusion(override):
    override(od.ops.relu, np.float16)
    with od.open("cpu_ref") as device, device.profile() as profile:
        opdock.onnx.load(model_of(GRAPHS["epilogue"]), device).run(INPUTS)
    assert [record.name for record in profile.records if record.kind == "launch"] == ["MatMul"]


def test_a_constant_that_it_makes_reaches_a_later_stage_and_a_branch(override):
    override(od.ops.relu)
    text = """(bool go) => (float[] y) { r = Relu(v) y = If(go) <
        then_branch = a () => (float[] b) { b = Neg(r) },
        else_branch = c () => (float[] d) { d = Relu(var) }> }"""
    with od.open("cpu_ref") as device:
        model = opdock.onnx.load(graphs.model_from(text, **WEIGHTS), device)
        assert [model.run({"go": go})["y"].tolist() for go in (True, False)] == [[-7] * 4, [7] * 4]


PACKAGE = """
import opdock as od

@od.kernel
def sevens(block: od.Block, x: od.In, y: od.Out) -> None:
    for i in block.range(y.size):
        y[i] = 7.0

@od.ops.relu.implement({0: sevens}, dtypes=["f4"])
def tile(call):
    return [od.Tiling(block_dim=1, args=(*call.inputs, *call.outputs))]
"""


def test_a_packages_implementation_runs_too(tmp_path, monkeypatch):
    (tmp_path / "operators.py").write_text(PACKAGE)
    monkeypatch.setenv("OPDOCK_BACKEND", "numba_fast")
    command("build", tmp_path / "operators.py", "--output", tmp_path / "package")
    monkeypatch.setenv("OPDOCK_OPP_PATH", str(tmp_path / "package"))
    with od.open() as device:
        for nodes in (GRAPHS["epilogue"], "y = Relu(w)"):
            assert (opdock.onnx.load(model_of(nodes), device).run(INPUTS)["y"] == 7).all()


def test_the_op_types_that_only_graphs_have_are_free_for_users():
    program = """
import opdock as od, opdock.onnx
for op_type in ("Append", "Iota", "Reinterpret", "QuantizeLinear", "DequantizeLinear", "PackColumns"):
    print(od.operator(op_type, shape=lambda x: x)(lambda x: x + 1).formula(1))
"""
    assert output_of("-c", program).split() == ["2"] * 6
