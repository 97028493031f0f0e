"""The built-in model: a small residual image classifier, with seeded weights."""

import math
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from opdock.operators.definition import Array

CLASSES = 10


class _Builder:
    def __init__(self) -> None:
        self.random = np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []

    def node(self, op_type: str, *inputs: str | Array, **attrs: Any) -> str:
        names = [item if isinstance(item, str) else self._weight(item) for item in inputs]
        self.nodes.append(helper.make_node(op_type, names, [f"{op_type}_{len(self.nodes)}"], **attrs))
        return self.nodes[-1].output[0]

    def normal(self, *shape: int) -> Array:
        return self.random.normal(0, math.prod(shape[1:]) ** -0.5, shape)

    def conv(self, x: str, channels: int, filters: int, size: int, stride: int = 1) -> str:
        weights = self.normal(filters, channels, size, size)
        y = self.node("Conv", x, weights, strides=[stride] * 2, pads=[size // 2] * 4)
        scale, variance = self.random.uniform(0.5, 1.5, (2, filters))
        bias, mean = self.random.normal(0, 0.1, (2, filters))
        return self.node("BatchNormalization", y, scale, bias, mean, variance)

    def residual_block(self, x: str, channels: int, filters: int) -> str:
        y = self.node("Relu", self.conv(x, channels, filters, 3, stride=2))
        shortcut = self.conv(x, channels, filters, 1, stride=2)
        return self.node("Relu", self.node("Add", self.conv(y, filters, filters, 3), shortcut))

    def _weight(self, array: Array) -> str:
        self.weights.append(numpy_helper.from_array(array.astype(np.float32), f"weight_{len(self.weights)}"))
        return self.weights[-1].name


def sample_model() -> onnx.ModelProto:
    net = _Builder()
    x = net.node("Relu", net.conv("image", 3, 32, 3))
    x = net.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    x = net.residual_block(net.residual_block(x, 32, 64), 64, 128)
    x = net.node("Flatten", net.node("GlobalAveragePool", x))
    net.node("Softmax", net.node("Gemm", x, net.normal(CLASSES, 128), np.zeros(CLASSES), transB=1))
    net.nodes[-1].output[0] = "probabilities"
    image = helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", 3, "height", "width"])
    output = helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, ["batch", CLASSES])
    graph = helper.make_graph(net.nodes, "sample", [image], [output], net.weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
