"""Models that ONNX Runtime's optimisers have rewritten, against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization

import models
import opdock as od
import opdock.onnx
from support import assert_close, graphs, output_of
from support.graphs import normal

pytestmark = pytest.mark.slow

# It adds its own folders to `sys.path`, so it gets a process of its own.
TRANSFORMERS_OPTIMISER = """
import sys
from onnxruntime.transformers import optimizer
from onnxruntime.transformers.fusion_options import FusionOptions

source, target, level, *switched_on = sys.argv[1:]
options = FusionOptions("bert")
options.enable_embed_layer_norm = False
for name in switched_on:
    setattr(options, name, True)
optimizer.optimize_model(source, "bert", 12, 384, options, int(level)).save_model_to_file(target)
"""
CNN = """(float[batch,3,height,width] x) => (float[batch,5] y) {
    a = Conv<pads=[1,1,1,1]>(x, first, bias)  b = Relu(a)
    c = Conv<pads=[1,1,1,1], group=8>(b, depthwise, bias)  d = Clip(c, zero, six)
    e = Conv(d, pointwise, bias)  f = Add(e, b)  g = Relu(f)
    h = Conv<strides=[2,2]>(g, pointwise)  i = LeakyRelu<alpha=0.1>(h)
    j = Conv(i, pointwise, bias)  k = HardSigmoid(j)  l = Mul(i, k)
    m = Sigmoid(l)  n = Mul(l, m)  o = GlobalAveragePool(n)  p = Flatten(o)
    q = Gemm(p, dense, bias)  r = Relu(q)  s = MatMul(r, head)  y = Mul(s, six)
}"""
MINILM_INPUTS = [models.minilm_inputs(*size, padded=True) for size in [(2, 19), (3, 40), (1, 7)]]


def optimise_as_a_session_does(source, target):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target)
    onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def assert_agrees(path, op_types, cases):
    assert op_types <= {node.op_type for node in onnx.load(path).graph.node}
    oracle = graphs.oracle(path)
    for backend in "cpu_ref", "numba_fast":
        with od.open(backend, fallback="error") as device, opdock.onnx.load(path, device) as model:
            for inputs in cases:
                ((name, wanted),) = oracle(inputs).items()
                assert_close(model.run(inputs)[name], wanted, 1e-4)


def test_minilm_from_a_sessions_optimiser(minilm_path, tmp_path):
    optimise_as_a_session_does(minilm_path, path := tmp_path / "model.onnx")
    assert_agrees(path, {"LayerNormalization", "FusedMatMul", "BiasGelu"}, MINILM_INPUTS)


@pytest.mark.parametrize(
    ("arguments", "op_types"),
    [
        ([2], {"Attention", "BiasGelu"}),
        ([2, "enable_gelu_approximation"], {"Attention", "FastGelu"}),
        (
            [0, "use_multi_head_attention", "enable_embed_layer_norm"],
            {"MultiHeadAttention", "EmbedLayerNormalization"},
        ),
    ],
    ids=["as Optimum's O2", "as Optimum's O3", "with its other fusions"],
)
def test_minilm_from_the_optimiser_for_transformers(minilm_path, tmp_path, arguments, op_types):
    output_of("-c", TRANSFORMERS_OPTIMISER, minilm_path, path := tmp_path / "model.onnx", *arguments)
    assert_agrees(path, op_types | {"SkipLayerNormalization"}, MINILM_INPUTS)


def test_minilm_from_that_optimiser_and_then_the_dynamic_quantiser(minilm_path, tmp_path):
    output_of(
        "-c",
        TRANSFORMERS_OPTIMISER,
        minilm_path,
        fused := tmp_path / "fused.onnx",
        0,
        "enable_embed_layer_norm",
    )
    options = {"reduce_range": True, "extra_options": {"DefaultTensorType": onnx.TensorProto.FLOAT}}
    quantization.quantize_dynamic(fused, path := tmp_path / "model.onnx", **options)
    assert {"QEmbedLayerNormalization", "QAttention"} <= {node.op_type for node in onnx.load(path).graph.node}
    inputs = MINILM_INPUTS[0]
    ((name, wanted),), exact = graphs.oracle(path)(inputs).items(), graphs.oracle(fused)(inputs)
    with od.open("numba_fast", fallback="error") as device:
        got = opdock.onnx.load(path, device).run(inputs)[name]
    assert np.linalg.norm(got - wanted) < np.linalg.norm(exact[name] - wanted) / 2


def test_a_convolutional_network_from_a_sessions_optimiser(tmp_path):
    shapes = {"first": (8, 3, 3, 3), "depthwise": (8, 1, 3, 3), "pointwise": (8, 8, 1, 1)}
    shapes |= {"bias": (8,), "dense": (8, 8), "head": (8, 5)}
    weights = {name: normal(*shape) / 3 for name, shape in shapes.items()}
    network = graphs.model_from(CNN, zero=np.float32(0), six=np.float32(6), **weights)
    optimise_as_a_session_does(network.SerializeToString(), path := tmp_path / "model.onnx")
    cases = [{"x": normal(2, 3, 9, 12)}, {"x": normal(1, 3, 16, 16)}]
    assert_agrees(path, {"FusedConv", "FusedGemm", "FusedMatMul", "QuickGelu"}, cases)
