"""Nothing overflows, underflows or stalls between the steps of one node, or of nodes that are fused."""

import numpy as np
import pytest

import opdock as od
import opdock.onnx
from support import graphs
from support.node_draws import BACKENDS, run_node

half = np.float16
LARGE, ONE = half([60000]), half([1])
ROW, COLUMN = half([[256, 256]]), half([[256], [0]])
"""Their product, 65536, is just beyond float16."""


def heads(*rows):
    return half(rows).reshape(1, 1, len(rows), -1)


CASES = {
    "Sum": ("Sum", [LARGE, LARGE, -LARGE], {}, 60000),
    "Sum of bfloat16": ("Sum", [np.array([x], "bfloat16") for x in (256, 1, 1)], {}, 258),
    "Mean": ("Mean", [LARGE, LARGE], {}, 60000),
    "Gemm with a scalar": ("Gemm", [ROW, COLUMN, half(-60000)], {}, 5536),
    "Gemm with a column": (
        "Gemm",
        [ROW.repeat(2, 0), COLUMN.repeat(2, 1), -LARGE.repeat(2)[:, None]],
        {},
        5536,
    ),
    "Gemm with alpha": ("Gemm", [ROW, COLUMN], {"alpha": 0.5}, 32768),
    "Gemm with beta": ("Gemm", [ROW, COLUMN, LARGE], {"beta": -2.0}, -54464),
    "GroupedMatMul": ("GroupedMatMul", [ROW, COLUMN[None], np.int64([[0]]), -LARGE[None]], {}, 5536),
    "Einsum of ones": ("Einsum", [np.ones((5000, 2), half)], {"equation": "ij->j"}, 5000),
    "Einsum of three": ("Einsum", [LARGE, LARGE, half([2**-16])], {"equation": "i,i,i"}, 60000**2 / 2**16),
    "ReduceSumSquare": ("ReduceSumSquare", [np.full(4096, 2**-13, half)], {}, 2**-14),
    "ReduceL2": ("ReduceL2", [half([300, 400])], {}, 500),
    "ReduceL2 of float32": ("ReduceL2", [np.float32([3e20, 4e20])], {}, 5e20),
    "ReduceMean": ("ReduceMean", [LARGE.repeat(3)], {}, 60000),
    "ReduceSum": ("ReduceSum", [half([60000, 60000, -60000])], {}, 60000),
    "ReduceProd": ("ReduceProd", [half([1024, 1024, 2**-10])], {}, 1024),
    "ReduceLogSum": ("ReduceLogSum", [LARGE.repeat(2)], {}, np.log(120000)),
    "CumSum": ("CumSum", [half([60000, 60000, -60000]), np.array(0)], {}, [60000, np.inf, 60000]),
    "CumProd": ("CumProd", [half([1024, 1024, 2**-10]), np.array(0)], {}, [1024, np.inf, 1024]),
    "ScatterElements": (
        "ScatterElements",
        [LARGE, np.int64([0, 0]), half([6e4, -6e4])],
        {"reduction": "add"},
        6e4,
    ),
    "ScatterND": ("ScatterND", [LARGE, np.int64([[0]]), LARGE], {"reduction": "mean"}, 60000),
    "Celu": ("Celu", [LARGE], {"alpha": 0.5}, 60000),
    "Selu": ("Selu", [-LARGE], {"alpha": 1e5, "gamma": 0.5}, -50000),
    "Mish": ("Mish", [half([-18])], {}, -18 * np.exp(-18)),
    "SwiGLU": ("SwiGLU", [half([-25]), LARGE], {}, -25 * np.exp(-25) * 60000),
    "GeGLU": ("GeGLU", [half([2**-24]), LARGE], {}, 2**-25 * 60000),
    "ThresholdedRelu": ("ThresholdedRelu", [half([0.3])], {"alpha": 0.3}, 0.3),
    "Pow": ("Pow", [-ONE, np.int64([2049])], {}, -1),
    "LayerNormalization": (
        "LayerNormalization",
        [half([[0, 0, 0, 0, 5]]), LARGE, -LARGE],
        {},
        [[-np.inf] * 4 + [6e4]],
    ),
    "InstanceNormalization": (
        "InstanceNormalization",
        [half([[[0, 0, 0, 0, 5]]]), LARGE, -LARGE],
        {},
        [[[-np.inf] * 4 + [6e4]]],
    ),
    "BatchNormalization": (
        "BatchNormalization",
        [half([[300]]), ONE, 0 * ONE, *np.float32([[0], [9e4]])],
        {},
        1,
    ),
    "LpNormalization": ("LpNormalization", [half([300, 400])], {}, [0.6, 0.8]),
    "LpNormalization of float32": ("LpNormalization", [np.float32([3e20, 4e20])], {}, [0.6, 0.8]),
    "MeanVarianceNormalization": (
        "MeanVarianceNormalization",
        [np.float32([-1e20, 1e20])],
        {"axes": [0]},
        [-1, 1],
    ),
    "NegativeLogLikelihoodLoss": (
        "NegativeLogLikelihoodLoss",
        [-LARGE.repeat(2)[:, None], np.int64([0, 0]), ONE],
        {},
        6e4,
    ),
    "SoftmaxCrossEntropyLoss": (
        "SoftmaxCrossEntropyLoss",
        [half([[-6e4, 6e4], [6e4, 0]]), np.int64([0, 0])],
        {},
        6e4,
    ),
    "Attention with softcap": ("Attention", [heads(300), heads(300, 400), heads(1, 3)], {"softcap": 1e5}, 3),
    "CausalConvWithState": (
        "CausalConvWithState",
        [half([[[-300]]]), half([[[300]]])],
        {"activation": "silu", "outputs": 2},
        0,
    ),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", CASES)
def test_a_finite_result_is_reached(backend, case):
    op_type, inputs, attrs, wanted = CASES[case]
    y, *_ = run_node(backend, op_type, 29, *map(np.asarray, inputs), fallback="allow", **attrs)
    assert y.dtype == inputs[0].dtype
    np.testing.assert_allclose(y.astype(float), np.array(wanted).astype(y.dtype).astype(float), 1e-3)


def test_the_mean_of_integers_is_exact():
    x = np.int64([[2**62 + 1, 2**62 + 5], [-(2**63), 2**63 - 1], [6, -1], [-6, 1]])
    (mean,) = run_node("cpu_ref", "ReduceMean", 13, x, axes=[1], keepdims=0)
    assert mean.tolist() == [2**62 + 3, 0, 2, -2]


def test_float16_softmax_weights_reach_their_product_unrounded():
    """The second weight is below the smallest float16."""
    model = graphs.model_from(
        "(float16[1,2] x, float16[2,1] v) => (float16[] y) { p = Softmax(x)  y = MatMul(p, v) }"
    )
    inputs = {"x": half([[0, -20]]), "v": half([[0], [60000]])}
    with od.open("cpu_ref", fallback="error") as device:
        y = opdock.onnx.load(model, device).run(inputs)["y"]
    assert y == graphs.oracle(model)(inputs)["y"] == half(60000 * np.exp(-20))


def assert_agrees_with_onnx_runtime(proto, inputs):
    with od.open("cpu_ref", fallback="error") as device:
        model, wanted = opdock.onnx.load(proto, device), graphs.oracle(proto)(inputs)["y"]
        for outputs in (model.run(inputs), model.run_formulas(inputs)):
            assert outputs["y"].dtype == half
            np.testing.assert_allclose(outputs["y"], wanted, 2e-3, equal_nan=False)


@pytest.mark.parametrize("square", ["Pow(x, two)", "Mul(x, x)"])
@pytest.mark.parametrize(
    "rest",
    [
        "a = Add(m, epsilon)  r = Sqrt(a)  y = Div(x, r)",
        "a = Add(epsilon, m)  r = Sqrt(a)  i = Reciprocal(r)  y = Mul(x, i)",
        "r = Sqrt(m)  y = Div(x, r)",
        "a = Add(m, epsilon)  r = Pow(a, one_half)  y = Div(x, r)",
        "a = Add(m, epsilon)  power = Neg(one_half)  r = Pow(a, power)  y = Mul(r, x)",
        "a = Max(m, epsilon)  r = Sqrt(a)  y = Div(x, r)",
        "t = ReduceSum(s)  a = Div(t, two)  r = Sqrt(a)  y = Div(x, r)",
    ],
)
@pytest.mark.parametrize(
    ("x", "epsilon"), [([300, 100, 200], 1e-5), ([300, 100, 500], 1e-5), ([3e-5, 1e-5, 5e-5], 0)]
)
def test_spelt_out_float16_rms_normalisation_survives_its_squares(square, rest, x, epsilon):
    text = f"(float16[3] x) => (float16[] y) {{ s = {square}  m = ReduceMean<axes=[-1]>(s)  {rest} }}"
    proto = graphs.model_from(text, two=half(2), one_half=half(0.5), epsilon=half(epsilon))
    assert_agrees_with_onnx_runtime(proto, {"x": half(x)})


@pytest.mark.parametrize(
    "nodes",
    [
        "a = Add(m, one)  r = Sqrt(a)  n = Div(x, r)  mean = ReduceMean<axes=[-1]>(n)  y = Sub(n, mean)",
        "a = Add(m, one)  r = Sqrt(a)  n = Div(x, r)  minus = Neg(n)  y = Add(n, minus)",
        "mean = ReduceMean<axes=[-1]>(x)  square = Mul(mean, mean)  v = Sub(m, square)  y = Sqrt(v)",
    ],
)
def test_equal_float16_values_still_cancel_after_a_mean_of_squares(nodes):
    text = f"(float16[9,1] x) => (float16[] y) {{ s = Mul(x, x)  m = ReduceMean<axes=[-1]>(s)  {nodes} }}"
    with od.open("cpu_ref", fallback="error") as device:
        model = opdock.onnx.load(graphs.model_from(text, one=half(1)), device)
        assert model.run({"x": half(np.c_[1:10] / 7)})["y"].tolist() == [[0]] * 9


def test_a_float16_sum_of_products_with_no_root_is_not_widened():
    text = "(float16[3] x, float16[3] w) => (float16[] y) { p = Mul(x, w)  s = ReduceSum(p)  y = Add(s, x) }"
    with od.open("cpu_ref", fallback="error") as device, device.profile() as profile:
        opdock.onnx.load(graphs.model_from(text), device).run({"x": half([1, 2, 3]), "w": half([4, 5, 6])})
    ran = {record.name for record in profile.records}
    assert "ReduceSum" in ran
    assert "Cast" not in ran


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("dtype", "ulp"), [("float16", 2**-10), ("bfloat16", 2**-7)])
@pytest.mark.parametrize(
    "scores",
    [
        "t = Transpose<perm=[0,1,3,2]>(k)  u = MatMul(q, t)  w = Mul(u, c)  s = Mul(w, c)",
        "t = Transpose<perm=[0,1,3,2]>(k)  a = Mul(q, c)  b = Mul(t, c)  s = MatMul(a, b)",
        "a = Mul(q, c)  b = Mul(c, k)  t = Transpose<perm=[0,1,3,2]>(b)  s = MatMul(a, t)",
    ],
)
@pytest.mark.parametrize("mean", [3, 33])
def test_spelt_out_attention_does_not_round_its_scores(backend, dtype, ulp, scores, mean):
    """With the larger mean, the products of queries and keys are beyond float16."""
    noise = np.random.default_rng(0).standard_normal((3, 1, 1, 20, 64))
    q, k, v = (x.astype(dtype) for x in (noise[0] + mean, noise[1] / mean + mean, noise[2]))
    scale = np.array(64**-0.25, dtype)
    inputs = ", ".join(f"{dtype}[1,1,20,64] {name}" for name in "qkv")
    text = f"({inputs}) => ({dtype}[] y) {{ {scores}  p = Softmax(s)  y = MatMul(p, v) }}"
    with od.open(backend, fallback="error") as device:
        y = opdock.onnx.load(graphs.model_from(text, c=scale), device).run({"q": q, "k": k, "v": v})["y"]
    exact_scores = q.astype(float) @ k.astype(float).swapaxes(2, 3) * float(scale) ** 2
    weights = np.exp(exact_scores - exact_scores.max(3, keepdims=True))
    wanted = weights @ v.astype(float) / weights.sum(3, keepdims=True)
    assert y.dtype == dtype
    np.testing.assert_allclose(y.astype(float), wanted, 0, 2 * ulp * np.abs(wanted).max())


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("mean", [0, -10_000])
def test_a_running_log_sum_exp_does_not_stall(backend, mean):
    x = np.float32(np.random.default_rng(0).normal(mean, 0.3, 20_000))
    (y,) = run_node(backend, "LogCumSumExp", 29, x)
    np.testing.assert_allclose(y, np.logaddexp.accumulate(np.float64(x)), 2**-23)


@pytest.mark.parametrize(
    "masking",
    ["u = Add(s, mask)", "d = Div(s, two)  u = Add(mask, d)", "d = Add(s, mask)  u = Mul(d, two)"],
)
@pytest.mark.parametrize("keys", [[-40, -42], [3, 0]])
def test_a_float16_mask_neither_absorbs_a_score_nor_overflows_with_it(masking, keys):
    text = f"""(float16[1,1] q, float16[1,2] k, float16[1,2] mask) => (float16[] y) {{
        s = MatMul(q, k)  {masking}  p = Softmax(u)  y = MatMul(p, v) }}"""
    proto = graphs.model_from(text, two=half(2), v=half([[1], [0]]))
    assert_agrees_with_onnx_runtime(
        proto, {"q": half([[1]]), "k": half([keys]), "mask": half([[-65504] * 2])}
    )


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("x", "weight", "gain", "wanted"),
    [
        (half(2**-10), 512, 512, 256),
        (np.float32(2.0**-80), 2.0**70, 2.0**70, 2.0**60),
        (np.float32(1), 1, np.inf, np.inf),
    ],
)
def test_a_gain_is_not_folded_into_weights_that_it_would_overflow(backend, x, weight, gain, wanted):
    kind = "float16" if x.dtype == half else "float"
    weights = {"w": np.array([weight, 0], x.dtype).reshape(1, 2, 1, 1), "gain": np.full(1, gain, x.dtype)}
    text = f"({kind}[1,2,1,1] x) => ({kind}[] y) {{ c = Conv(x, w)  y = Mul(c, gain) }}"
    with od.open(backend, fallback="error") as device:
        outputs = opdock.onnx.load(graphs.model_from(text, **weights), device).run(
            {"x": np.full((1, 2, 1, 1), x)}
        )
    assert outputs["y"].item() == wanted
