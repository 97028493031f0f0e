"""ONNX's own interface to a runtime, which its test suite drives."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from opdock.graph.model import Model
from opdock.onnx.loading import load
from opdock.onnx.reader.types import type_proto
from opdock.operators.definition import spec_of
from opdock.opset.nodes import type_of
from opdock.plugin import ArgumentError, UnsupportedError
from opdock.runtime import device as devices


class _Prepared(base.BackendRep):
    def __init__(self, model: Model) -> None:
        self._model = model

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        names = list(self._model.inputs)
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(values) != len(names):
                raise ArgumentError(f"got {len(values)} inputs; give {len(names)}, for {names}")
            inputs = dict(zip(names, values, strict=True))
        outputs, order = self._model.run(inputs), self._model.output_names
        return base.namedtupledict("Outputs", order)(*(outputs[name] for name in order))


class Backend(base.Backend):
    """`device` is "CPU", for one that `od.open` gives with the keywords that it knows; or an `od.Device`."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def prepare(
        cls, model: onnx.ModelProto, device: str | devices.Device = "CPU", **kwargs: Any
    ) -> base.BackendRep:
        if isinstance(device, str):
            if not cls.supports_device(device):
                raise UnsupportedError(f"device is {device!r}; give 'CPU' and backend=NAME, or an od.Device")
            known = "backend", "index", "fallback", "impl_mode", "deterministic"
            device = devices.open(**{name: kwargs[name] for name in known if name in kwargs})
        return _Prepared(load(model, device))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        names = [name for name in node.input if name]
        given = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=False))
        graph = helper.make_graph(
            [node],
            "node",
            [
                helper.make_value_info(name, type_proto(type_of(spec_of(np.asarray(x)))))
                for name, x in given.items()
            ],
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        opset = helper.make_opsetid("", kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
        return cls.prepare(helper.make_model(graph, opset_imports=[opset]), device, **kwargs).run(given)
