"""Elementwise nodes become the epilogue of the product before them, and keep their results."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opdock as od
import opdock.onnx
from support import assert_close, graphs
from support.graphs import normal

WEIGHTS = {"w": normal(9, 21), "k": normal(21, 9, 3, 3) / 3, "d": normal(9, 1, 3, 3), "g": normal(6, 3, 3, 3)}
WEIGHTS |= {"row": normal(21), "channel": normal(21, 1, 1), "column": normal(9, 1), "dot": normal(9)}
WEIGHTS |= {"zero": np.float32(0), "six": np.float32(6), "flat": np.int64([-1, 3, 7])}
SHAPE = 2, 9, 9, 9
PADS = "pads=[1,1,1,1]"
DEPTHWISE = f"Conv<{PADS}, group=9>"
SILU = "s = Sigmoid(p) y = Mul(p, s)"
FUSED = {
    "SiLU after a product": f"p = MatMul(x, w) {SILU}",
    "a gate from another product": "g2 = MatMul(x, w) t = Tanh(g2) p = MatMul(x, w) y = Mul(p, t)",
    "a scale by column after a bias": "m = MatMul(x, w) p = Add(m, row) r = Relu(p) y = Mul(r, row)",
    "through a reshape": f"m = MatMul(x, w) p = Reshape(m, flat) {SILU}",
    "ReLU6 after a convolution": f"p = Conv<{PADS}>(x, k) y = Clip(p, zero, six)",
    "a scale by channel": f"p = Conv<{PADS}>(x, k) e = Elu(p) y = Mul(e, channel)",
    "a depthwise residual": f"c = {DEPTHWISE}(x, d) p = {DEPTHWISE}(c, d) h = Elu(p) y = Sub(c, h)",
    "SiLU after a grouped one": f"p = Conv<{PADS}, group=3>(x, g) {SILU}",
}
NOT_FUSED = {
    "a product that is read twice": "p = MatMul(x, w) t = Tanh(p) y = Concat<axis=0>(p, t)",
    "an operand by row": "p = MatMul(x, w) t = Tanh(p) y = Mul(t, column)",
    "a result that is larger": "p = MatMul(x, column) t = Mul(p, x) y = Tanh(t)",
    "a product with a vector": "p = MatMul(x, dot) t = Tanh(p) y = Mul(t, dot)",
    "a step on scalars": "p = MatMul(x, w) y = Softplus(p)",
}


def launched(device, nodes, shapes, weights=WEIGHTS):
    """Compare a graph with ONNX Runtime at each shape, and return the op types of the last run's launches."""
    proto = graphs.model_from(
        f"(float[{','.join('abcd'[: len(shapes[0])])}] x) => (float[] y) {{ {nodes} }}", **weights
    )
    with opdock.onnx.load(proto, device) as model:
        for shape in shapes:
            inputs = {"x": normal(*shape)}
            with device.profile() as profile:
                got = model.run(inputs)["y"]
            assert_close(got, graphs.oracle(proto)(inputs)["y"], 2e-6)
    return {record.name for record in profile.records if record.kind == "launch"} - {"Transpose", "TransData"}


@pytest.fixture(scope="module")
def fast():
    with od.open("numba_fast", fallback="error") as device:
        yield device


@pytest.mark.parametrize(
    "case", [pytest.param(x, marks=[] if x.startswith("SiLU after a p") else pytest.mark.slow) for x in FUSED]
)
def test_a_chain_needs_no_launch_of_its_own(fast, case):
    assert launched(fast, FUSED[case], [SHAPE, (1, 9, 1, 9)]) <= {
        "MatMul",
        "MatMulWithChain",
        "Conv2D",
        "Conv2DWithChain",
    }


@pytest.mark.parametrize("case", NOT_FUSED)
def test_what_no_epilogue_can_do_keeps_its_result(fast, case):
    assert "MatMulWithChain" not in launched(fast, NOT_FUSED[case], [SHAPE])


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["checked_library", "checked_tuned"])
@pytest.mark.parametrize("case", [name for name in FUSED if "scale" in name or "residual" in name])
def test_an_epilogue_runs_clean_under_the_checker(backend, case):
    with od.open(backend, fallback="error") as device:
        op_types = launched(device, FUSED[case], [(1, 9, 1, 9)])
    is_nchw = backend == "checked_library" and "Conv" in FUSED[case]
    assert is_nchw or op_types <= {"MatMulWithChain", "Conv2D", "Conv2DWithChain"}


@pytest.mark.slow
@settings(max_examples=40)
@given(
    st.sampled_from([(), (3,)]),
    st.sampled_from([1, 2, 5, 6, 13, 250]),
    st.sampled_from([1, 7, 200, 500]),
    st.sampled_from([1, 15, 16, 40, 64, 131]),
    st.sampled_from(["y = Max(s, t)", "u = Tanh(s) y = Max(u, t)"]),
)
def test_an_epilogue_finds_its_operands_in_every_tile(fast, batch, rows, depth, columns, ending):
    weights = {"w": normal(*batch, depth, columns) / np.float32(depth**0.5), "row": normal(columns) / 4}
    weights["t"] = normal(*batch, rows, columns)
    nodes = f"p = MatMul(x, w) q = Abs(p) s = Mul(q, row) {ending}"
    assert launched(fast, nodes, [(*batch, rows, depth)], weights) == {"MatMulWithChain"}


@pytest.mark.slow
def test_an_epilogue_may_have_as_many_operands_as_any_chain(fast):
    weights = {f"t{i}": normal(5, 21) * np.float32(i + 1) for i in range(45)} | {"w": normal(9, 21)}
    steps = " ".join(f"p{i + 1} = Max(p{i}, t{i})" for i in range(45))
    assert launched(fast, f"p0 = MatMul(x, w) {steps} y = Neg(p45)", [(5, 9)], weights) == {"MatMulWithChain"}
