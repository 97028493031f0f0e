"""Some nodes of a model as a model of their own, which holds its inputs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from opdock.graph.running.values import RunValue, spec_of_value, to_host
from opdock.onnx.reader.files import embed_external_data
from opdock.onnx.reader.types import type_proto
from opdock.opset.nodes import Graph, type_of
from opdock.opset.sources import SAVED_INPUTS

FIRST_IR_WITH_CONSTANT_WEIGHTS = 4
_TAKE_OPTIONALS = "OptionalHasElement", "OptionalGetElement"


def excerpt(
    model: onnx.ModelProto,
    path: Path | None,
    span: Graph,
    values: Mapping[str, RunValue],
    results: Mapping[str, RunValue],
) -> onnx.ModelProto:
    """Return a model of some nodes. What was computed stays an input with a default, and so is not folded."""
    graph = onnx.GraphProto(name="excerpt")
    optionals = {node.inputs[0] for node in span.nodes if node.op_type in _TAKE_OPTIONALS and node.inputs}
    made = {name for node in span.nodes for name in node.outputs}
    for name in dict.fromkeys(
        name for node in span.nodes for name in node.reads if name and name not in made
    ):
        value = values[name] if name in values else span.constants[name]
        if value is not None and name in optionals:
            _hold(graph, f"{name}/element", value)
            graph.node.append(helper.make_node("Optional", [f"{name}/element"], [name]))
        else:
            _hold(graph, name, value)
    by_outputs = {tuple(node.output): node for node in model.graph.node}
    graph.node.extend(by_outputs[node.outputs] for node in span.nodes)
    graph.output.extend(
        helper.make_value_info(name, type_proto(type_of(spec_of_value(results[name]))))
        for name in span.outputs
    )
    small = helper.make_model(
        graph,
        opset_imports=model.opset_import,
        functions=model.functions,
        ir_version=max(model.ir_version, FIRST_IR_WITH_CONSTANT_WEIGHTS),
    )
    embed_external_data(small, path)
    helper.set_model_props(small, {SAVED_INPUTS: "1"})
    return small


def _hold(graph: onnx.GraphProto, name: str, value: Any) -> None:
    if value is None:
        kind = helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None)
        graph.node.append(helper.make_node("Optional", [], [name], type=kind))
    elif isinstance(value, Sequence):
        items = [f"{name}/{position}" for position in range(len(value))]
        for item, each in zip(items, value, strict=True):
            _hold(graph, item, each)
        graph.node.append(helper.make_node("SequenceConstruct" if items else "SequenceEmpty", items, [name]))
    else:
        graph.initializer.append(numpy_helper.from_array(to_host(value), name))
        if isinstance(value, np.ndarray):
            graph.input.append(helper.make_value_info(name, type_proto(type_of(spec_of_value(value)))))
