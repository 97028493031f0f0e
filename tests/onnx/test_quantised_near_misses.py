"""Quantised graphs that differ in one thing from a pattern that is fused. Each must keep its result."""

import numpy as np
import pytest

import opdock as od
import opdock.onnx
from support import assert_close, graphs

RANDOM = np.random.default_rng(0)
CONSTANTS = {
    "w": RANDOM.integers(-128, 128, (16, 16), np.int8),
    "ws": np.float32(2**-8),
    "one": np.float32(1),
    "half": np.float32(0.5),
    "negative": np.float32(-1),
    "tiny": np.float32(2**-140),
    "z": np.uint8(128),
    "other_z": np.uint8(100),
    "signed_z": np.int8(3),
    "bias": RANDOM.integers(-3000, 3000, 16, np.int32),
    "huge_bias": np.full(16, 2**31 - 2**8, np.int32),
    "bias_zero": np.int32(700),
    "floats": np.float32(RANDOM.integers(-9, 9, 16)),
    "ws_cube": np.full((1, 1, 1), 2**-8, np.float32),
}
PRODUCT = "a = DequantizeLinear(x, one, z)  b = DequantizeLinear(w, ws)  p = MatMul(a, b)"
BYTES = f"{PRODUCT}  q = QuantizeLinear(p, one, z)"
SUMS = "sums = MatMulInteger(x, w, z)  f = Cast<to=1>(sums)"
END = "e = QuantizeLinear(t, half, z)  y = Cast<to=1>(e)"

NEAR_MISSES = {
    "a negative scale after a ReLU": f"""{PRODUCT} t = Relu(p)  e = QuantizeLinear(t, negative, z)
        y = Cast<to=1>(e)""",
    "a scale whose inverse overflows": """zeros = Sub(x, x)  a = DequantizeLinear(zeros, one)
        b = DequantizeLinear(w, ws)  p = MatMul(a, b)  e = QuantizeLinear(p, tiny, z)  y = Cast<to=1>(e)""",
    "a GELU": f"{PRODUCT} t = Gelu(p) {END}",
    "a residual of floats": f"{PRODUCT} t = Add(p, a) {END}",
    "a bias with a zero point": f"{PRODUCT} c = DequantizeLinear(bias, ws, bias_zero) t = Add(p, c) {END}",
    "a bias near the end of int32": f"{PRODUCT} c = DequantizeLinear(huge_bias, ws) t = Add(p, c) {END}",
    "a residual that is broadcast": f"""{BYTES} d = DequantizeLinear(q, one, z)  row = ReduceMax(x, first)
        r = DequantizeLinear(row, half, z)  t = Add(d, r) {END}""",
    "a residual of the other sign": f"""{BYTES} d = DequantizeLinear(q, one, z)  signed = Cast<to=3>(x)
        r = DequantizeLinear(signed, half, signed_z)  t = Add(d, r) {END}""",
    "another zero point after it": f"{BYTES} d = DequantizeLinear(q, one, other_z) t = Add(d, a) {END}",
    "a ReLU before the residual": f"""{PRODUCT} r = Relu(p)  q = QuantizeLinear(r, one, z)
        d = DequantizeLinear(q, one, z)  t = Add(d, a) {END}""",
    "two residuals": f"""{BYTES} d = DequantizeLinear(q, one, z)  s = Add(d, a)  u = QuantizeLinear(s, one, z)
        v = DequantizeLinear(u, one, z)  t = Add(v, a) {END}""",
    "a scale that adds an axis": f"{SUMS} y = Mul(f, ws_cube)",
    "a bias before the scale": f"{SUMS} g = Add(f, floats) y = Mul(g, ws)",
    "a ReLU before a negative scale": f"{SUMS} g = Relu(f) y = Mul(g, negative)",
    "a Gemm's own bias before the scale": """a = DequantizeLinear(x, one, z)  b = DequantizeLinear(w, one)
        p = Gemm(a, b, floats)  y = Mul(p, half)""",
    "two scales": f"{SUMS} g = Mul(f, ws) y = Mul(g, half)",
}


def assert_keeps_its_result(device, body, x, **constants):
    text = f"(uint8[n, k] x) => (float[] y) {{ {body} }}"
    model = graphs.model_from(text, 21, first=[0], **CONSTANTS | constants)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    assert_close(
        opdock.onnx.load(model, device).run({"x": x})["y"], graphs.oracle(model)({"x": x})["y"], 1e-6
    )


@pytest.mark.parametrize("difference", NEAR_MISSES)
def test_a_near_miss_keeps_its_result(real, difference):
    x = np.random.default_rng(1).integers(0, 256, (9, 16), np.uint8)
    # With weights of 7 bits, ONNX Runtime does not saturate.
    assert_keeps_its_result(real, NEAR_MISSES[difference], x, w=CONSTANTS["w"] // 2)


def test_a_sum_that_would_leave_int32_stays_in_floats(real):
    body = "a = DequantizeLinear(x, one)  b = DequantizeLinear(w, ws)  y = MatMul(a, b)"
    x, w = np.full((1, 2**17 + 2**10), 128, np.uint8), np.full((2**17 + 2**10, 1), -128, np.int8)
    assert_keeps_its_result(real, body, x, w=w)


def test_a_convolution_that_would_leave_int32_stays_in_floats(real):
    body = """image = Reshape(x, shape)  a = DequantizeLinear(image, one)
        b = DequantizeLinear(w, ws)  y = Conv(a, b)"""
    x, w = np.full((1, 2**17 + 2**10), 128, np.uint8), np.full((1, 2**17 + 2**10, 1, 1), -128, np.int8)
    assert_keeps_its_result(real, body, x, w=w, shape=[1, -1, 1, 1])


def test_signed_activations_that_are_an_output_stay_signed(real):
    text = """(float[n] x) => (int8[n] q, float[n] y) {
        q = QuantizeLinear(x, one, signed_z)  y = DequantizeLinear(q, one, signed_z) }"""
    got = opdock.onnx.load(graphs.model_from(text, **CONSTANTS), real).run({"x": [-200.0, 5]})
    assert_close(got["q"], np.int8([-128, 8]), 0)


def test_the_mode_for_speed_does_not_round_quantised_activations_again():
    text = """(int16[n, 16] x) => (float[n, 16] y) {
        a = DequantizeLinear(x, half)  b = DequantizeLinear(w, ws)  y = MatMul(a, b) }"""
    model = graphs.model_from(text, 21, **CONSTANTS)
    inputs = {"x": np.random.default_rng(1).integers(-9999, 9999, (3, 16), np.int16)}
    with od.open("cpu_ref", impl_mode="high_performance") as device:
        assert_close(
            opdock.onnx.load(model, device).run(inputs)["y"], graphs.oracle(model)(inputs)["y"], 1e-6
        )


@od.kernel
def largest_of_four(block: od.Block, x: od.In, y: od.Out) -> None:
    for i in block.range(y.size):
        y[i] = od.lang.max_lanes(od.lang.where(block.lane_numbers() < 4, x.load(4 * i, 4), -np.inf))


def test_a_users_max_pool_that_states_no_dtypes_is_given_only_floats(monkeypatch):
    definition = od.ops.max_pool2d._definition
    monkeypatch.setattr(definition, "implementations", [*definition.implementations])
    od.ops.max_pool2d.implement({0: largest_of_four})(
        lambda call: [od.Tiling(block_dim=1, args=(*call.inputs, *call.outputs))]
    )
    model = graphs.model_from("(int8[1,2,2,2] x) => (int8[] y) { y = MaxPool<kernel_shape=[2,2]>(x) }")
    x = np.int8([-9, -3, -128, -4, 0, 127, 1, 2]).reshape(1, 2, 2, 2)
    with od.open("cpu_ref", fallback="error") as device:
        assert opdock.onnx.load(model, device).run({"x": x})["y"].ravel().tolist() == [-3, 127]


@pytest.mark.parametrize("dtype", ["float32", np.float32, np.dtype("f4")])
def test_an_output_dtype_may_be_spelt_in_any_way(real, dtype):
    a, b = real.full((1, 2), 3, np.uint8), real.full((2, 1), -2, np.int8)
    y = od.ops.matmul_int8(a, b, None, None, real.full(1, 0.5, np.float32), output_dtype=dtype)
    assert_close(y.numpy(), np.float32([[-6]]), 0)
    with pytest.raises(od.ArgumentError, match="output_dtype is 'flaot32'; give int32, float32"):
        od.ops.matmul_int8(a, b, output_dtype="flaot32")
