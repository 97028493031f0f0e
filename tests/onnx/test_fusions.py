"""Each pattern keeps its results. On a backend with no kernels, the fallback counts show what ran."""

import math

import ml_dtypes
import numpy as np
import pytest

import opdock as od
import opdock.onnx
from support import assert_close, graphs
from support.graphs import normal

SCALARS = {"half": 0.5, "one": 1, "two": 2, "root": 2**0.5, "inverse_root": 0.5**0.5, "epsilon": 1e-5}
SCALARS |= {"zero": 0, "three": 3, "cubic": 0.044715, "slope": (2 / math.pi) ** 0.5}
SCALARS |= {"lowest": np.finfo(np.float32).min, "minus_infinity": -np.inf}
WEIGHTS = {name: np.float32(value) for name, value in SCALARS.items()} | {
    "w": normal(4, 4),
    "v": normal(4),
    "column": normal(4, 1),
    "k": normal(4, 4, 3, 3),
    "channel": normal(4, 1, 1),
    "pads": np.array([0, 1, 2, 0, 0, 0, 1, 3]),
    "tall": np.array([320, 4]),
    "deep": np.array([10, 1, 1, 1, 1]),
    "sees": np.tri(4, dtype=bool),
    "sees_little": np.tri(4, k=-1, dtype=bool),
    "repeating": np.tile(normal(4, 2), 2),
    **{name: np.array([at]) for name, at in {"first": 0, "middle": 2, "end": 4, "last_axis": 3}.items()},
    "var": np.abs(normal(4)),
}
CONV = "c = Conv<pads=[1,1,1,1]>(x, k)"


def layer_norm(axis=-1, square="Pow(d, two)", scale="v"):
    return f"""m = ReduceMean<axes=[{axis}]>(x) d = Sub(x, m) s = {square} q = ReduceMean<axes=[{axis}]>(s)
        e = Add(q, epsilon) r = Sqrt(e) n = Div(d, r) g = Mul(n, {scale}) y = Add(g, v)"""


def attention(scores, x="x", y="y", axis=-1):
    return f"""t = Transpose<perm=[0,1,3,2]>({x}) p = MatMul({x}, t) {scores}
        s = Softmax<axis={axis}>(m) {y} = MatMul(s, {x})"""


def rotary(table):
    return f"""low = Slice(x, first, middle, last_axis) high = Slice(x, middle, end, last_axis) n = Neg(high)
        t = Concat<axis=3>(n, low) a = Mul(x, {table}) b = Mul(t, {table}) y = Add(a, b)"""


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
    "attention with a boolean mask": (
        attention("bias = Where(sees, zero, lowest) m = Add(p, bias)"),
        {"Attention": 1},
    ),
    "attention with a bias for the positions and a mask": (
        attention("bias = Where(sees, zero, lowest) d = Add(p, w) m = Add(d, bias)"),
        {"Attention": 1},
    ),
    "attention whose masked rows are cleared": (
        """t = Transpose<perm=[0,1,3,2]>(x) a = Mul(x, half) b = Mul(t, half) p = MatMul(a, b)
        bias = Where(sees_little, zero, minus_infinity) m = Add(p, bias) s = Softmax(m)
        bad = IsNaN(s) safe = Where(bad, zero, s) y = MatMul(safe, x)""",
        {"Attention": 1},
    ),
    "no attention where a small number replaces scores": (
        attention("m = Where(sees, p, two)"),
        {"MatMul": 2, "Softmax": 1, "Transpose": 1, "Where": 1},
    ),
    "rms norm": (
        "s = Pow(x, two) q = ReduceMean<axes=[-1]>(s) e = Add(q, epsilon) r = Sqrt(e) i = Div(one, r) "
        "n = Mul(x, i) y = Mul(v, n)",
        {"RMSNorm": 1},
    ),
    "silu": ("g = Sigmoid(x) y = Mul(g, x)", {"Swish": 1}),
    "gelu by tanh": (
        "c = Pow(x, three) k3 = Mul(c, cubic) s = Add(x, k3) a = Mul(s, slope) t = Tanh(a) g = Add(t, one) "
        "p = Mul(x, half) y = Mul(p, g)",
        {"GeluTanh": 1},
    ),
    "rotary embedding": (rotary("repeating"), {"RotaryEmbedding": 1}),
    "no rotary embedding with an angle for each element": (
        rotary("w"),
        {"Slice": 2, "Neg": 1, "Concat": 1, "Mul": 2, "Add": 1},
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
        {"Conv2D": 1, "Transpose": 2},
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
    "a product of constants is not computed again for a residual": (
        "e = Expand(v, tall) p = MatMul(e, w) z = Expand(x, deep) r = Reshape(z, tall) y = Add(p, r)",
        {"Expand": 1, "Add": 1},
    ),
    "shape arithmetic runs nothing": ("s = Shape(x) r = Reshape(x, s) y = Flatten(r)", {}),
}


def run_on(device, text, inputs, **weights):
    """Return a graph's output `y` from the device, and from ONNX Runtime."""
    model = graphs.model_from(text, **weights)
    return opdock.onnx.load(model, device).run(inputs)["y"], graphs.oracle(model)(inputs)["y"]


def assert_agrees(device, nodes):
    text = f"(float[2,4,4,4] x) => (float[] y) {{ {nodes} }}"
    assert_close(*run_on(device, text, {"x": normal(2, 4, 4, 4)}, **WEIGHTS), 1e-5)


@pytest.mark.parametrize("case", CASES)
def test_what_is_fused(case):
    nodes, operators = CASES[case]
    with od.open("bare_nhwc", fallback="allow") as device:
        assert_agrees(device, nodes)
        assert device.fallbacks == operators
    with od.open("numba_fast", fallback="error") as device:
        assert_agrees(device, nodes)


def test_a_backend_that_has_no_preference_keeps_its_images_as_they_are():
    with od.open("bare", fallback="allow") as device:
        assert_agrees(device, CASES["images stay channels-last"][0])
        assert "Transpose" not in device.fallbacks


def test_no_fusion_takes_work_from_a_kernel_to_a_fallback():
    with od.open("sigmoid_only", fallback="allow") as device:
        assert_agrees(device, CASES["silu"][0])
        assert device.fallbacks == {"Mul": 1}


@pytest.mark.parametrize("hidden", [-1e9, -1e12, np.finfo(np.float32).min, -np.inf])
def test_a_wholly_masked_row_loses_its_scores_as_in_the_nodes(real, hidden):
    nodes = attention("d = Div(p, two) m = Add(d, mask)")
    inputs = {"x": normal(2, 4, 4, 4), "mask": np.zeros((4, 4), np.float32)}
    inputs["mask"][1], inputs["mask"][2, 1:] = hidden, hidden
    text = f"(float[2,4,4,4] x, float[4,4] mask) => (float[] y) {{ {nodes} }}"
    assert_close(*run_on(real, text, inputs, **WEIGHTS), 1e-5)


@pytest.mark.parametrize(
    "scores",
    [
        "m = Where(first_two, p, lowest)",
        "a = Where(sees, zero, lowest) b = Where(last_two, zero, lowest) d = Add(p, a) m = Add(d, b)",
        "a = Where(last_two, zero, lowest) d = Add(p, a) m = Where(sees, d, lowest)",
    ],
    ids=["a hidden key is NaN", "two masks hide one key", "a row is hidden in two ways"],
)
def test_masks_that_no_single_sum_could_replace_act_as_the_nodes_do(real, scores):
    nodes = f"t = Transpose<perm=[0,1,3,2]>(keys) p = MatMul(x, t) {scores} s = Softmax(m) y = MatMul(s, x)"
    inputs = {"x": normal(1, 2, 4, 4), "keys": normal(1, 2, 4, 4)}
    inputs["keys"][:, :, 3] *= np.nan if "first_two" in scores else 1
    text = f"(float[1,2,4,4] x, float[1,2,4,4] keys) => (float[] y) {{ {nodes} }}"
    masks = {"first_two": np.arange(4) < 2, "last_two": np.arange(4) >= 2}
    assert_close(*run_on(real, text, inputs, **WEIGHTS, **masks), 1e-5)


def test_a_large_bias_swallows_a_product_as_in_the_nodes(real):
    text = "(float[4,4] x, float[4,4] r) => (float[] y) { p = MatMul(x, w) b = Add(p, bias) y = Add(b, r) }"
    inputs = {"x": normal(4, 4), "r": np.full((4, 4), -1e9, np.float32)}
    assert_close(*run_on(real, text, inputs, w=normal(4, 4), bias=np.full(4, 1e9, np.float32)), 0)


@pytest.mark.parametrize(
    ("statistics", "scale", "variance", "node", "operand", "wanted"),
    [
        (np.float16, 100, 1, "Mul", 1000, [100_000, 200_000]),
        (np.float16, 100, 1, "Add", 4097, [4197, 4297]),
        (ml_dtypes.bfloat16, 100, 1, "Mul", 1001, [100_100, 200_200]),
        (np.float32, 2.0**100, 2.0**120, "Mul", 2.0**40, [2.0**80, 2.0**81]),
    ],
)
def test_nothing_is_folded_into_a_batch_norm_whose_vectors_cannot_hold_it(
    statistics, scale, variance, node, operand, wanted
):
    vectors = {
        name: np.array([x], statistics) for name, x in zip("sbmv", (scale, 0, 0, variance), strict=True)
    }
    nodes = f"n = BatchNormalization<epsilon=0.0>(x, s, b, m, v) y = {node}(n, k)"
    model = graphs.model_from(
        f"(float[2,1] x) => (float[] y) {{ {nodes} }}", k=np.float32([operand]), **vectors
    )
    got = opdock.onnx.load(model, od.open("cpu_ref")).run({"x": np.float32([[1], [2]])})["y"]
    assert got.ravel().tolist() == wanted


def test_a_gelu_of_float64_keeps_a_constant_that_was_rounded_to_float32():
    root, x = float(np.float32(2**0.5)), np.linspace(-2, 2, 9)
    text = f"(double[9] x) => (double[] y) {{ {GATE} p = Mul(x, g) y = Mul(p, half) }}"
    got = opdock.onnx.load(graphs.model_from(text, root=root, one=1.0, half=0.5), od.open("cpu_ref")).run(
        {"x": x}
    )
    assert_close(got["y"], np.array([each * (math.erf(each / root) + 1) / 2 for each in x]), 1e-14)


def test_attention_divides_by_a_number_whose_reciprocal_overflows(real):
    text = f"(float[2,4,4,4] x) => (float[] y) {{ {attention('m = Div(p, tiny)')} }}"
    assert_close(*run_on(real, text, {"x": np.zeros((2, 4, 4, 4), np.float32)}, tiny=np.float32(1e-40)), 0)


@od.operator("PreActivatedInATest", shape=lambda x, activation: x)
def pre_activated(x, *, activation: str = "none"):
    return (np.maximum(x, 0) if activation == "relu" else x) - 1


def test_no_activation_is_fused_into_a_custom_operator_that_has_an_attribute_of_that_name(dev):
    model = graphs.model_from("(float[3] x) => (float[] y) { t = my.PreActivatedInATest(x) y = Relu(t) }")
    assert opdock.onnx.load(model, dev).run({"x": np.float32([-2, 0.5, 3])})["y"].tolist() == [0, 0, 2]


@pytest.mark.parametrize("gains", [[2.0**15], [2.0**7, 2.0**8]])
@pytest.mark.parametrize("channels", [1, 1100])  # few weights are folded at once, and many later
def test_no_gain_is_folded_into_weights_that_it_would_overflow(gains, channels):
    scalings = " ".join(f"c{i + 1} = Mul(c{i}, g{i})" for i in range(len(gains)))
    text = (
        f"(float[1,{channels},1,1] x) => (float[] y) {{ c0 = Conv(x, k) {scalings} y = Neg(c{len(gains)}) }}"
    )
    weights = {f"g{i}": np.float32([gain]) for i, gain in enumerate(gains)}
    x, k = (np.full((1, channels, 1, 1), each, np.float32) for each in (2.0**-100, -(2.0**115)))
    got, wanted = run_on(od.open("cpu_ref"), text, {"x": x}, k=k, **weights)
    assert got.item() == wanted.item() == channels * 2.0**30
