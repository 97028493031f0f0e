"""Whole models."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

import models
import zoo
from peers import libraries
from peers.contest import Run


class Network(NamedTuple):
    name: str
    path: Path
    inputs: models.Arrays
    torch_output: Any = None
    """The float64 result, for a network that comes from torch."""
    peers: tuple[str, ...] = libraries.ORT, libraries.OPENVINO

    def prepare(self, contender: str) -> Run:
        return libraries.loaded(contender, self.path, self.inputs)

    def expected(self) -> Any:
        import opdock.onnx

        if self.torch_output is not None:
            return self.torch_output
        with opdock.onnx.load(_in_float64(onnx.load(self.path)), opdock.open("cpu_ref")) as model:
            inputs = {name: x.astype(model.inputs[name].dtype) for name, x in self.inputs.items()}
            return next(iter(model.run_formulas(inputs).values()))


def _in_float64(model: onnx.ModelProto) -> onnx.ModelProto:
    attributes = [attribute for node in model.graph.node for attribute in node.attribute]
    for tensor in (*model.graph.initializer, *(attribute.t for attribute in attributes)):
        if tensor.data_type == TensorProto.FLOAT:
            tensor.CopyFrom(
                numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float64), tensor.name)
            )
    for attribute in attributes:
        if attribute.name == "to" and attribute.i == TensorProto.FLOAT:
            attribute.i = TensorProto.DOUBLE
    for kind in (item.type.tensor_type for item in model.graph.input):
        if kind.elem_type == TensorProto.FLOAT:
            kind.elem_type = TensorProto.DOUBLE
    return model


def real_models(minilm: Path, resnet: Path) -> Iterator[Network]:
    """Yield MiniLM at three sizes, and ResNet-50."""
    for batch, length in [(1, 16), (1, 128), (8, 128)]:
        yield Network(f"MiniLM {batch}x{length}", minilm, models.minilm_inputs(batch, length))
    yield Network("ResNet-50", resnet, models.resnet50_inputs())


def from_zoo(name: str) -> Network:
    """Return one of the networks that are exported from torch."""
    return Network(name, *zoo.exported(name))
