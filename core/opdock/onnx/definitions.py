"""Answer what only the `onnx` package knows of a node: its function, its types and its reference."""

import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from opdock.graph.signature import ValueType
from opdock.onnx.reader.files import Stored
from opdock.onnx.reader.graphs import Reader
from opdock.onnx.reader.types import declared_type, type_proto
from opdock.operators.definition import Array
from opdock.opset.fallback.node_cache import cached_per_node
from opdock.opset.nodes import UNKNOWN, Definitions, Graph, Node
from opdock.plugin import UnsupportedError


class OnnxDefinitions(Definitions):
    """The definitions for the nodes of one model that was read from ONNX's own format."""

    def __init__(self, reader: Reader) -> None:
        super().__init__()
        self._reader = reader

    def function_body(self, node: Node, types: Sequence[ValueType]) -> Graph | None:
        return self._reader.standard_body(node, _message_of(node), [*map(type_proto, types)])

    def inferred_types(
        self, node: Node, types: Mapping[str, ValueType], data: Mapping[str, Array]
    ) -> list[ValueType]:
        try:
            found = onnx.shape_inference.infer_node_outputs(
                onnx.defs.get_schema(node.op_type, node.opset, node.domain),
                _message_of(node),
                {name: type_proto(each) for name, each in types.items()},
                {name: numpy_helper.from_array(array) for name, array in data.items()},
                opset_imports=[helper.make_opsetid(*pair) for pair in node.opsets.items()],
            )
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, onnx.defs.SchemaError):
            return []
        return [declared_type(found[name]) if name in found else UNKNOWN for name in node.outputs]

    def reference_results(self, node: Node, inputs: Sequence[Any]) -> tuple[Any, ...]:
        # Some of the reference's operators write to their inputs.
        feeds = {name: np.array(value) for name, value in zip(node.inputs, inputs, strict=True) if name}
        results = iter(_evaluator(node).run(None, feeds))
        return tuple(next(results) if name else None for name in node.outputs)


def definitions_without_a_model() -> OnnxDefinitions:
    """Return the definitions for the nodes of a saved model, whose weights keep their names to themselves."""
    empty = onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 17]> empty (float x) => (float x) {}')
    return OnnxDefinitions(Reader(Stored(empty), {}, name_prefix=f"{uuid.uuid4().hex}/"))


def _message_of(node: Node) -> onnx.NodeProto:
    """Return a node's message. For a saved model's node, it is made again from the attributes."""
    if node.serialised:
        message = onnx.NodeProto.FromString(node.serialised)
    else:
        message = helper.make_node(node.op_type, node.inputs, node.outputs, node.name)
        message.attribute.extend(_attribute(node, name, value) for name, value in node.attrs.items())
    message.domain = node.domain
    return message


def _attribute(node: Node, name: str, value: Any) -> onnx.AttributeProto:
    if isinstance(value, Graph):
        raise UnsupportedError(
            f"the saved model lacks ONNX's definition of {node} for these inputs; "
            "run the ONNX model on such inputs, and save it again"
        )
    if isinstance(value, np.ndarray | ValueType):
        value = numpy_helper.from_array(value) if isinstance(value, np.ndarray) else type_proto(value)
    elif isinstance(value, list) and not value:
        declared: Any = onnx.defs.get_schema(node.op_type, node.opset, node.domain).attributes[name]
        return helper.make_attribute(name, value, attr_type=declared.type.value)
    return helper.make_attribute(name, value)


@cached_per_node
def _evaluator(node: Node) -> Any:
    from onnx.reference import ReferenceEvaluator  # slow to import

    inputs, outputs = (
        [helper.make_empty_tensor_value_info(name) for name in dict.fromkeys(names) if name]
        for names in (node.inputs, node.outputs)
    )
    graph = helper.make_graph([_message_of(node)], "node", inputs, outputs)
    return ReferenceEvaluator(graph, opsets={"": onnx.defs.onnx_opset_version(), **node.opsets})
