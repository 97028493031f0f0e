"""Each pattern keeps its results. On a backend with no kernels, the fallback counts show what ran."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opdock as od
import opdock.onnx
from support import assert_close, graphs
from support.graphs import normal

SCALARS = {"half": 0.5, "one": 1, "two": 2, "root": 2**0.5, "inverse_root": 0.5**0.5, "epsilon": 1e-5}
WEIGHTS = {name: np.float32(value) for name, value in SCALARS.items()} | {
    "w": normal(4, 4),
    "v": normal(4),
    "column": normal(4, 1),
    "k": normal(4, 4, 3, 3),
    "channel": normal(4, 1, 1),
    "pads": np.array([0, 1, 2, 0, 0, 0, 1, 3]),
    "var": np.abs(normal(4)),
}
CONV = "c = Conv<pads=[1,1,1,1]>(x, k)"


def layer_norm(axis=-1, square="Pow(d, two)", scale="v"):
    return f"""m = ReduceMean<axes=[{axis}]>(x) d = Sub(x, m) s = {square} q = ReduceMean<axes=[{axis}]>(s)
        e = Add(q, epsilon) r = Sqrt(e) n = Div(d, r) g = Mul(n, {scale}) y = Add(g, v)"""


def attention(scores, x="x", y="y", axis=-1):
    return f"""t = Transpose<perm=[0,1,3,2]>({x}) p = MatMul({x}, t) {scores}
        s = Softmax<axis={axis}>(m) {y} = MatMul(s, {x})"""


SPELT_OUT = {"ReduceMean": 2, "Sub": 1, "Pow": 1, "Add": 2, "Sqrt": 1, "Div": 1, "Mul": 1}
HEADS = "Transpose<perm=[0,2,1,3]>"
GATE = "d = Div(x, root) e = Erf(d) g = Add(e, one)"
CASES = {
    "layer norm": (layer_norm(), {"LayerNorm": 1}),
    "layer norm by a product": (layer_norm(3, "Mul(d, d)"), {"LayerNorm": 1}),
    "no layer norm on another axis": (layer_norm(2), SPELT_OUT),
    "no layer norm with a scale by row": (layer_norm(scale="column"), SPELT_OUT),
    "no layer norm of another square": (layer_norm(square="Pow(x, two)"), SPELT_OUT),
    "gelu": (f"{GATE} p = Mul(x, g) y = Mul(p, half)", {"Gelu": 1}),
    "gelu halved first": (
        "d = Mul(inverse_root, x) e = Erf(d) g = Add(one, e) p = Mul(half, x) y = Mul(p, g)",
        {"Gelu": 1},
    ),
    "no gelu with another factor": (
        f"{GATE} p = Mul(x, g) y = Mul(p, two)",
        {"Div": 1, "Erf": 1, "Add": 1, "Mul": 2},
    ),
    "attention": (attention("d = Div(p, two) m = Add(v, d)"), {"Attention": 1}),
    "attention with no mask": (attention("m = Mul(half, p)"), {"Attention": 1}),
    "attention between the transposes of its heads": (
        f"h = {HEADS}(x) {attention('m = Identity(p)', 'h', 'a')} y = {HEADS}(a)",
        {"Attention": 1},
    ),
    "no attention with a softmax down the queries": (
        attention("m = Identity(p)", axis=2),
        {"MatMul": 2, "Softmax": 1, "Transpose": 1},
    ),
    "bias, residual and activation": (
        "p = MatMul(x, w) b = Add(v, p) r = Add(b, x) y = Relu(r)",
        {"MatMul": 1},
    ),
    "no bias after the activation": ("p = MatMul(x, w) r = Relu(p) y = Add(r, v)", {"MatMul": 1, "Add": 1}),
    "no bias by row": ("p = MatMul(x, w) y = Add(p, column)", {"MatMul": 1, "Add": 1}),
    "a shared product runs once": (
        "p = MatMul(x, w) r = Relu(p) y = Add(r, p)",
        {"MatMul": 1, "Relu": 1, "Add": 1},
    ),
    "batch norm": (
        f"{CONV} b = BatchNormalization(c, v, var, v, var) s = Sum(b, x) y = Relu(s)",
        {"Conv2D": 1, "Transpose": 3},
    ),
    "no folding of a constant minus a convolution": (
        f"{CONV} y = Sub(channel, c)",
        {"Conv2D": 1, "Sub": 1, "Transpose": 2},
    ),
    "no folding of a scale by column": (f"{CONV} y = Mul(c, v)", {"Conv2D": 1, "Mul": 1, "Transpose": 2}),
    "batch norm takes a scale, a shift and a rectifier": (
        "b = BatchNormalization(x, v, var, v, var) m = Mul(b, channel) a = Add(channel, m) y = Relu(a)",
        {"BatchNorm": 1},
    ),
    "joins, padding and means stay channels-last": (
        f"{CONV} s = Sigmoid(c) j = Concat<axis=1>(c, s) p = Pad(j, pads) y = GlobalAveragePool(p)",
        {"Conv2D": 1, "Sigmoid": 1, "Concat": 1, "Pad": 1, "ReduceMean": 1, "Transpose": 1},
    ),
    "images stay channels-last": (
        f"{CONV} p = MaxPool<kernel_shape=[1,2]>(c) r = Relu(p) y = Conv(r, k)",
        {"Conv2D": 2, "MaxPool2D": 1, "Relu": 1, "Transpose": 2},
    ),
    "shape arithmetic runs nothing": ("s = Shape(x) r = Reshape(x, s) y = Flatten(r)", {}),
}


def assert_agrees(device, nodes, outputs=("y",)):
    declared = ", ".join(f"float[] {name}" for name in outputs)
    model = graphs.model_from(f"(float[2,4,4,4] x) => ({declared}) {{ {nodes} }}", **WEIGHTS)
    inputs = {"x": normal(2, 4, 4, 4)}
    ours, theirs = opdock.onnx.load(model, device).run(inputs), graphs.oracle(model)(inputs)
    for name in outputs:
        assert_close(ours[name], theirs[name], 1e-5)


@pytest.mark.parametrize("case", CASES)
def test_what_is_fused(case):
    nodes, operators = CASES[case]
    with od.open("bare", fallback="allow") as device:
        assert_agrees(device, nodes)
        assert device.fallbacks == operators
    with od.open("numba_fast", fallback="error") as device:
        assert_agrees(device, nodes)


NODES = [
    "Conv<pads=[1,1,1,1]>({}, k)",
    "MatMul({}, w)",
    "BatchNormalization({}, v, var, v, var)",
    "Relu({})",
    "Add({}, {})",
    "Sub({}, {})",
    "Add(v, {})",
    "Mul({}, channel)",
    "Sub({}, channel)",
    "Transpose<perm=[0,3,1,2]>({})",
    "Transpose<perm=[0,2,3,1]>({})",
    "MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>({})",
    "Identity({})",
]


@given(st.data())
def test_any_graph_survives_fusion_and_memory_reuse(real, data):
    names, nodes = ["x"], []
    for number in range(data.draw(st.integers(1, 12))):
        operands = [data.draw(st.sampled_from([*names, *names[-1:] * 3])) for _ in "ab"]
        nodes.append(f"t{number} = {data.draw(st.sampled_from(NODES)).format(*operands)}")
        names.append(f"t{number}")
    assert_agrees(
        real,
        " ".join(nodes),
        sorted({names[-1], *data.draw(st.sets(st.sampled_from(names[1:]), max_size=2))}),
    )
