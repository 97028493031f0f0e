"""Make a model's graphs from the JSON that `writing` has made of them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opdock.graph.file.tensors import StoredTensors
from opdock.graph.file.value_types import stored_type
from opdock.graph.signature import ValueType
from opdock.operators.definition import Array
from opdock.operators.operator import Operator, find_operator
from opdock.opset.attributes.contrib import SIGNATURES
from opdock.opset.nodes import UNKNOWN, Definitions, Graph, Node, Schema
from opdock.plugin import ArgumentError, UnsupportedError


class StoredDefinitions(Definitions):
    """What a model file has recorded of ONNX's definitions.

    Args:
        ask_onnx: Makes the definitions that answer what the file does not, as for a rare form of a node in a
            branch that saving did not reach. Only that imports the onnx package.
    """

    def __init__(self, ask_onnx: Callable[[], Definitions]) -> None:
        super().__init__()
        self.bodies: dict[Node, dict[tuple[ValueType, ...], Graph]] = {}
        self._ask_onnx = functools.cache(ask_onnx)

    def stored_bodies(self, node: Node) -> Mapping[tuple[ValueType, ...], Graph]:
        return self.bodies.get(node, {})

    def function_body(self, node: Node, types: Sequence[ValueType]) -> Graph | None:
        bodies = self.stored_bodies(node).items()
        stored = next((body for patterns, body in bodies if all(map(_matches, patterns, types))), None)
        return stored or self._ask_onnx().function_body(node, types)

    def inferred_types(
        self, node: Node, types: Mapping[str, ValueType], data: Mapping[str, Array]
    ) -> list[ValueType]:
        return self._ask_onnx().inferred_types(node, types, data)

    def reference_results(self, node: Node, inputs: Sequence[Any]) -> tuple[Any, ...]:
        return self._ask_onnx().reference_results(node, inputs)


def _matches(pattern: ValueType, kind: ValueType) -> bool:
    if pattern == UNKNOWN:
        return True
    wanted, given = pattern.shape or (), kind.shape or ()
    fits = len(wanted) == len(given) and all(a in ("?", b) for a, b in zip(wanted, given, strict=True))
    return fits and pattern.dtype == kind.dtype


class GraphReader:
    """Reads the graphs of a manifest. One that is malformed raises ValueError, KeyError or the like."""

    def __init__(
        self, manifest: Mapping[str, Any], tensors: StoredTensors, ask_onnx: Callable[[], Definitions]
    ) -> None:
        self.definitions = StoredDefinitions(ask_onnx)
        self._tensors = tensors
        self._graphs: list[Graph] = []
        self._schemas = {name: self._schema(each) for name, each in manifest["schemas"].items()}
        for record in manifest["graphs"]:
            self._graphs.append(self._graph(record))
        self.main = self._graphs[-1]
        if self.main.captures:
            raise ValueError(f"nothing makes {self.main.captures[0]!r}")

    def _schema(self, record: Mapping[str, Any]) -> Schema:
        defaults = {name: self._attribute(each) for name, each in record["floatDefaults"].items()}
        return Schema(
            int(record["version"]), defaults, record["inputKinds"], record["outputKinds"], record["function"]
        )

    def _graph(self, record: Mapping[str, Any]) -> Graph:
        opsets = {domain: int(version) for domain, version in record["opsets"].items()}
        graph = Graph(
            inputs=[*record["inputs"]],
            outputs=[*record["outputs"]],
            input_types=[*map(stored_type, record["inputTypes"])],
            output_types=[*map(stored_type, record["outputTypes"])],
            constants={name: self._tensors.weights(each) for name, each in record["constants"].items()},
            nodes=[self._node(each, opsets) for each in record["nodes"]],
            captures=tuple(record["captures"]),
        )
        _require_wired(graph)
        return graph

    def _node(self, record: Mapping[str, Any], opsets: Mapping[str, int]) -> Node:
        attrs = {name: self._attribute(each) for name, each in record.get("attributes", {}).items()}
        body = self._graphs[record["function"]] if "function" in record else None
        node = Node(
            op_type=str(record["op"]),
            domain=str(record.get("domain", "")),
            name=str(record["name"]),
            inputs=tuple(record["inputs"]),
            outputs=tuple(record["outputs"]),
            attrs=attrs,
            opsets=opsets,
            serialised=b"",
            graphs=(body,) if body else tuple(each for each in attrs.values() if isinstance(each, Graph)),
            body=body,
            operator=None,
            schema=self._schemas[record["schema"]] if "schema" in record else None,
        )
        if "operator" in record:
            node.operator = _users_operator(node, record["operator"])
        node.is_contrib = not (node.schema or node.operator or body)
        if node.is_contrib and node.qualified_type not in SIGNATURES:
            raise UnsupportedError(f"this release cannot run {node} of the saved model; upgrade opdock")
        if bodies := record.get("bodies"):
            self.definitions.bodies[node] = {
                tuple(map(stored_type, each["inputTypes"])): self._graphs[each["graph"]] for each in bodies
            }
        return node

    def _attribute(self, value: Any) -> Any:
        match value:
            case int() | float() | str():
                return value
            case [*items]:
                return [*map(self._attribute, items)]
            case {"floats": number}:
                return self._tensors.array(number).tolist()
            case {"tensor": number}:
                return self._tensors.array(number)
            case {"graph": number}:
                return self._graphs[number]
            case {"type": record}:
                return stored_type(record)
        return float(value["float"])


def _users_operator(node: Node, op_type: str) -> Operator:
    try:
        return find_operator(op_type)
    except ArgumentError:
        raise UnsupportedError(
            f"{node} of the saved model needs the operator {op_type!r}, and a model file holds no Python; "
            "import its definition first, or add its package to OPDOCK_OPP_PATH. "
            "On the command line, --source imports the file that defines it"
        ) from None


def _require_wired(graph: Graph) -> None:
    """Raise ValueError unless each name that a graph reads has been made by then."""
    known = {"", *graph.inputs, *graph.constants, *graph.captures}
    for node in graph.nodes:
        if not known.issuperset(node.reads):
            raise ValueError(f"{node} reads a value that nothing has made")
        known.update(node.outputs)
    if not known.issuperset(graph.outputs):
        raise ValueError("nothing makes one of a graph's outputs")
