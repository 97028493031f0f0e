"""Whole quantised graphs keep their results, and their activations stay bytes between layers."""

from collections import Counter

import hypothesis
import numpy as np
import onnx
import pytest
from hypothesis import strategies as st
from onnxruntime import quantization

import opdock as od
import opdock.onnx
from quantised_exports import quantise_statically
from support import assert_close, graphs
from support.graphs import normal
from support.node_draws import BACKENDS

CHANNELS = 6


class QdqGraph:
    """Writes a graph whose scales are powers of two, so that float32 computes all of it exactly."""

    def __init__(self, draw):
        self.draw, self.lines, self.weights = draw, [], {}
        self.random = np.random.default_rng(draw(st.integers(0, 2**16)))
        self.dtype = draw(st.sampled_from([np.uint8, np.int8]))

    def constant(self, array):
        self.weights[name := f"w{len(self.weights)}"] = array
        return name

    def node(self, op_type, *inputs):
        self.lines.append(f"v{len(self.lines)} = {op_type}({', '.join(inputs)})")
        return f"v{len(self.lines) - 1}"

    def grid(self, scale=None):
        scale = scale or self.draw(st.sampled_from([0.25, 0.5, 1]))
        zero = np.iinfo(self.dtype).min + self.draw(st.sampled_from([128, 0, 101]))
        return self.constant(np.float32(scale)), self.constant(self.dtype(zero))

    def rounded(self, x, grid=None):
        grid = grid or self.grid()
        return self.node("DequantizeLinear", self.node("QuantizeLinear", x, *grid), *grid), grid

    def parameters(self, x_grid, shape, axis):
        """Return dequantised weights, and a bias of int32 at the scale of the sums, or another, or none."""
        each = self.draw(st.sampled_from([(shape[axis],), ()]))
        dtype = self.draw(st.sampled_from([np.int8, np.uint8]))
        low = np.iinfo(dtype).min
        scale = np.float32(self.random.choice([2**-8, 2**-9], each))
        zero = np.array(low + 128 + self.random.integers(-9, 9, each) * self.draw(st.booleans()), dtype)
        integers = self.random.integers(low, low + 256, shape).astype(dtype)
        weights = self.node(f"DequantizeLinear<axis={axis}>", *map(self.constant, (integers, scale, zero)))
        bias, bias_scale = (
            self.random.integers(-3000, 3000, shape[axis], np.int32),
            self.weights[x_grid[0]] * scale,
        )
        match self.draw(st.sampled_from(["int32", "other scale", "floats", "absent"])):
            case "floats":
                return weights, self.constant(np.float32(bias / 256))
            case "absent":
                return (weights,)
            case kind:
                given = self.constant(bias), self.constant(bias_scale * (1 if kind == "int32" else 2))
                return weights, self.node("DequantizeLinear<axis=0>", *given)

    def conv(self, x, grid):
        groups, side = self.draw(st.sampled_from([1, 1, 2, CHANNELS])), self.draw(st.sampled_from([1, 3]))
        parameters = self.parameters(grid, (CHANNELS, CHANNELS // groups, side, side), 0)
        return self.node(f"Conv<group={groups}, pads={[side // 2] * 4}>", x, *parameters)

    def perhaps_relu(self, x):
        return self.node("Relu", x) if self.draw(st.booleans()) else x

    def model(self, y):
        text = f"(float[n, {CHANNELS}, h, w] x) => (y) {{ {'  '.join(self.lines)}  y = Identity({y}) }}"
        model = graphs.model_from(text.replace("=> (y)", "=> (float[] y)"), **self.weights)
        model.graph.output[0].type.tensor_type.ClearField("shape")
        return model


def run_and_count(backend, model, inputs):
    with od.open(backend, fallback="error") as device:
        loaded = opdock.onnx.load(model, device)
        loaded.run(inputs)
        with device.profile() as profile:
            (got,) = loaded.run(inputs).values()
    nodes = {(record.name, record.node) for record in profile.records if record.kind == "launch"}
    return got, Counter(name for name, _ in nodes)


@pytest.mark.parametrize("backend", BACKENDS)
@hypothesis.settings(max_examples=30)
@hypothesis.given(st.data())
def test_a_residual_network_is_bytes_from_its_first_layer_to_its_last(backend, data):
    graph = QdqGraph(data.draw)
    first, grid = graph.rounded("x")
    x, grid = graph.rounded(graph.perhaps_relu(graph.conv(first, grid)))
    x, grid = graph.rounded(graph.node("MaxPool<kernel_shape=[2,2], pads=[1,0,0,1]>", x), grid)
    branch, _ = graph.rounded(graph.conv(x, grid))
    x, grid = graph.rounded(graph.perhaps_relu(graph.node("Add", *data.draw(st.permutations([x, branch])))))
    x, grid = graph.rounded(graph.node("Flatten", x), grid)
    is_transposed = data.draw(st.booleans())
    shape = (CHANNELS * 20, 7)[:: -1 if is_transposed else 1]
    y = graph.node(f"Gemm<transB={int(is_transposed)}>", x, *graph.parameters(grid, shape, 1 - is_transposed))
    model, inputs = graph.model(graph.rounded(y)[0]), {"x": 20 * normal(2, CHANNELS, 4, 5)}

    got, ran = run_and_count(backend, model, inputs)

    assert_close(got, graphs.oracle(model)(inputs)["y"], 0)
    assert (ran["Conv2DInt8"], ran["MatMulInt8"], ran["MaxPool2D"]) == (2, 1, 1)
    # Only the library's kernel pools bytes, so cpu_ref quantises after the pool, as it does the input.
    assert (ran["Round"], ran["FusedElementwise"]) == ((2, 0) if backend == "cpu_ref" else (0, 2))


@pytest.mark.parametrize("backend", BACKENDS)
@hypothesis.settings(max_examples=60)
@hypothesis.given(st.data())
def test_any_mixture_of_quantised_and_float_layers_keeps_its_bits(backend, data):
    graph = QdqGraph(data.draw)
    values = [graph.rounded("x")]
    for _ in range(data.draw(st.integers(1, 6))):
        (x, grid), (other, _) = values[-1], data.draw(st.sampled_from(values))
        match data.draw(st.sampled_from(["conv", "conv", "add", "add floats", "pool", "concat", "product"])):
            case "conv":
                y = graph.conv(x, grid)
            case "add":
                y = graph.node("Add", x, other)
            case "add floats":
                y = graph.node("Add", graph.conv(x, grid), other)
            case "pool":
                y = graph.node(
                    "Transpose<perm=[0,1,3,2]>", graph.node("MaxPool<kernel_shape=[2,2], pads=[1,1,0,0]>", x)
                )
            case "concat":
                joined, grid = graph.rounded(
                    graph.node("Concat<axis=1>", x, other), data.draw(st.sampled_from([grid, None]))
                )
                y = graph.node("Gather<axis=1>", joined, graph.constant(np.arange(0, 2 * CHANNELS, 2)))
            case _:
                y = graph.node("MatMul", x, other)
        graph.dtype = data.draw(st.sampled_from([graph.dtype] * 4 + [np.int8]))
        values.append(graph.rounded(graph.perhaps_relu(y), data.draw(st.sampled_from([None, grid]))))
    model = graph.model(graph.node("Sub", values[-1][0], data.draw(st.sampled_from(values[:-1]))[0]))
    inputs = {"x": 20 * normal(1, CHANNELS, 4, 4)}
    assert_close(run_and_count(backend, model, inputs)[0], graphs.oracle(model)(inputs)["y"], 0)


def small_network():
    text = """(float[1,3,12,12] x) => (float[1,10] y) {
        a = Conv<pads=[1,1,1,1]>(x, stem, bias)  b = Relu(a)
        c = MaxPool<kernel_shape=[2,2], strides=[2,2]>(b)
        d = Conv<pads=[1,1,1,1], group=20>(c, depthwise, bias)  e = Clip(d, zero, six)
        f = Conv(e, pointwise, bias)  g = Add(f, c)  h = Sigmoid(g)  i = Mul(g, h)  j = Concat<axis=1>(i, c)
        k = GlobalAveragePool(j)  l = Flatten(k)  m = Gemm<transB=1>(l, dense)  y = MatMul(m, last) }"""
    shapes = {"stem": (20, 3, 3, 3), "depthwise": (20, 1, 3, 3), "pointwise": (20, 20, 1, 1), "bias": (20,)}
    shapes |= {"dense": (16, 40), "last": (16, 10)}
    weights = {name: normal(*shape) / 4 for name, shape in shapes.items()}
    return graphs.model_from(text, 13, zero=np.float32(0), six=np.float32(6), **weights)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    ("form", "activations", "weights"),
    [
        *(("QDQ", *signs) for signs in [("QInt8", "QInt8"), ("QUInt8", "QInt8"), ("QUInt8", "QUInt8")]),
        *(("QOperator", *signs) for signs in [("QInt8", "QInt8"), ("QUInt8", "QInt8"), ("QUInt8", "QUInt8")]),
        ("dynamic", "QUInt8", "QUInt8"),
    ],
)
def test_what_onnx_runtimes_quantiser_writes(backend, form, activations, weights, per_channel, tmp_path):
    """With weights of 7 bits ONNX Runtime never saturates, and differs only by roundings that flip."""
    network, path = small_network(), tmp_path / "model.onnx"
    options = {
        "per_channel": per_channel,
        "weight_type": quantization.QuantType[weights],
        "reduce_range": True,
    }
    if form == "dynamic":
        onnx.save(network, tmp_path / "floats.onnx")
        quantization.quantize_dynamic(tmp_path / "floats.onnx", path, **options)
    else:
        options |= {
            "quant_format": quantization.QuantFormat[form],
            "activation_type": quantization.QuantType[activations],
        }
        quantise_statically(network, path, **options)
    inputs = {"x": normal(1, 3, 12, 12)}
    wanted, exact = graphs.oracle(path)(inputs)["y"], graphs.oracle(network)(inputs)["y"]

    got, ran = run_and_count(backend, path, inputs)

    assert np.linalg.norm(got - wanted) < np.linalg.norm(exact - wanted) / 2
    assert (ran["Conv2DInt8"], ran["MatMulInt8"], ran["Conv2D"], ran["MatMul"]) == (3, 2, 0, 0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_dynamic_layer_is_one_product_with_all_that_follows_it(backend):
    text = """(float[n,40] x) => (float[n,40] y) {
        q, scale, zero = DynamicQuantizeLinear(x)  sums = MatMulInteger(q, w, zero)  f = Cast<to=1>(sums)
        s = Mul(scale, w_scale)  p = Mul(f, s)  b = Add(bias, p)  r = Add(b, x)  y = Relu(r) }"""
    w = np.random.default_rng(0).integers(-64, 64, (40, 40), np.int8)
    model, inputs = (
        graphs.model_from(text, w=w, w_scale=normal(40) / 99, bias=normal(1, 40)),
        {"x": normal(7, 40)},
    )
    got, ran = run_and_count(backend, model, inputs)
    assert_close(got, graphs.oracle(model)(inputs)["y"], 1e-6)
    assert ran == {"DynamicQuantizeLinear": 1, "Mul": 1, "MatMulInt8": 1}


@pytest.mark.parametrize("backend", BACKENDS)
def test_sums_of_the_largest_bytes_never_saturate(backend):
    text = "(uint8[5,1000] x) => (int32[5,33] y) { y = MatMulInteger(x, w) }"
    x, w = np.full((5, 1000), 255, np.uint8), np.tile(np.int8([127, -128, 64]), (1000, 11))
    assert_close(
        run_and_count(backend, graphs.model_from(text, w=w), {"x": x})[0], np.int32(x) @ np.int32(w), 0
    )


def test_a_scale_that_misses_an_open_size_is_the_fault_of_the_input():
    model = graphs.model_from(
        "(int8[2,n] x) => (float[] y) { y = DequantizeLinear(x, s) }", s=np.ones(3, "f")
    )
    with pytest.raises(od.ArgumentError, match=r"has shape \[3\]"):
        run_and_count("cpu_ref", model, {"x": np.ones((2, 4), np.int8)})


@pytest.mark.parametrize(
    ("node", "changes", "message"),
    [
        ("QuantizeLinear(x, s, z)", {"s": np.float32(0)}, "scale holds 0.0"),
        ("QuantizeLinear(x, s, z)", {"z": np.uint8([0, 0])}, r"zero point has shape \[2\]"),
        ("DequantizeLinear(w, s, z)", {"s": np.float32("inf")}, "scale holds inf"),
        ("DequantizeLinear(w, s, z)", {"z": np.int8(0)}, "zero point is int8, and belongs to uint8"),
        ("DequantizeLinear(w, s)", {"s": np.float32([1, 1, 1])}, r"has shape \[3\]; give \[\] or \[4\]"),
        ("DequantizeLinear<block_size=3>(w, s)", {"s": np.ones((4, 4), "f")}, r"block_size of 3.*\[4, 2\]"),
        ("DequantizeLinear<block_size=-1>(w, s)", {}, "block_size is -1"),
        ("MatMulInteger(w, w, z, z3)", {"z3": np.uint8([0, 0, 0])}, r"b_zero_point has shape \[3\]"),
        ("QLinearMatMul(w, s, z, w, s3, z, s, z)", {"s3": np.ones(3, "f")}, r"b_scale has shape \[3\]"),
        ("QLinearConv(i, s, z, i, s3, z, s, z)", {"s3": np.ones(3, "f")}, r"w_scale is float32\[3\]"),
    ],
)
def test_a_wrong_scale_or_zero_point_is_a_model_error_that_names_the_node(node, changes, message):
    weights = {
        "s": np.float32(1),
        "z": np.uint8(0),
        "w": np.ones((4, 4), np.uint8),
        "i": np.ones((2, 2, 1, 1), np.uint8),
    }
    model = graphs.model_from(f"(float[4] x) => (float[] y) {{ y = {node} }}", 21, **weights | changes)
    with pytest.raises(od.ModelError, match=f"node 'y' .*{message}"):
        run_and_count("cpu_ref", model, {"x": normal(4)})
