"""Describe a model's graphs as JSON, with all that ONNX's own package would otherwise be asked about them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from opdock.graph.file.tensors import TensorTable
from opdock.graph.file.value_types import type_record
from opdock.graph.signature import ValueType
from opdock.operators.operator import find_operator
from opdock.opset.fallback.forms import TrustedForms
from opdock.opset.fallback.host import find_fallback
from opdock.opset.nodes import UNKNOWN, Definitions, Graph, Node, Schema
from opdock.opset.tracing import has_rule
from opdock.plugin import UnsupportedError


class SavableGraph(NamedTuple):
    """A model's main graph, as `Model.save` asks for it."""

    main: Graph
    definitions: Definitions

    def require_savable(self) -> None:
        """Raise `UnsupportedError` for the first node that no saved model could run."""
        for node in _all_nodes(self.main):
            if node.operator and find_operator(node.operator.op_type) is not node.operator:
                raise _unsavable(
                    node,
                    f"its operator {node.operator.op_type} has been defined again, and a file names an "
                    "operator by its op type",
                    "give each operator an op type of its own, and load the model again",
                )
            if _lacks_rule(node) and isinstance(find_fallback(node), TrustedForms):
                raise _unsavable(
                    node,
                    "onnx.reference runs it, and a saved model does without the onnx package",
                    "serve it with an operator of your own, "
                    f"as in load(operators={{{node.qualified_type!r}: yours}})",
                )

    def described(self, tensors: TensorTable) -> dict[str, Any]:
        """Return the manifest's entries for all its graphs, of which the main one is the last."""
        writer = _Writer(self.definitions, tensors)
        writer.number_of(self.main)
        return {"schemas": writer.schemas, "graphs": writer.graphs}


class _Writer:
    def __init__(self, definitions: Definitions, tensors: TensorTable) -> None:
        self.graphs: list[dict[str, Any]] = []
        self.schemas: dict[str, dict[str, Any]] = {}
        self._numbers: dict[Graph, int] = {}
        self._definitions = definitions
        self._tensors = tensors

    def number_of(self, graph: Graph) -> int:
        """Describe a graph, after those that it refers to, and return its place among the graphs."""
        if graph not in self._numbers:
            record = {
                "opsets": dict(graph.nodes[0].opsets) if graph.nodes else {},
                "inputs": graph.inputs,
                "outputs": graph.outputs,
                "inputTypes": [*map(type_record, graph.input_types)],
                "outputTypes": [*map(type_record, graph.output_types)],
                "captures": graph.captures,
                "constants": {name: self._tensors.add_weights(x) for name, x in graph.constants.items()},
                "nodes": [*map(self._node, graph.nodes)],
            }
            self._numbers[graph] = len(self.graphs)
            self.graphs.append(record)
        return self._numbers[graph]

    def _node(self, node: Node) -> dict[str, Any]:
        record = {
            "op": node.op_type,
            "domain": node.domain or None,
            "name": node.name,
            "inputs": node.inputs,
            "outputs": node.outputs,
            "attributes": {name: self._attribute(each) for name, each in node.attrs.items()} or None,
            "schema": node.schema and self._schema(node, node.schema),
            "function": node.body and self.number_of(node.body),
            "operator": node.operator and node.operator.op_type,
            "bodies": [
                {"inputTypes": [*map(type_record, types)], "graph": self.number_of(body)}
                for types, body in self._standard_bodies(node).items()
            ]
            or None,
        }
        return {key: value for key, value in record.items() if value is not None}

    def _schema(self, node: Node, schema: Schema) -> str:
        name = f"{node.qualified_type}-{schema.version}"
        self.schemas[name] = {
            "version": schema.version,
            "floatDefaults": {key: self._attribute(each) for key, each in schema.float_defaults.items()},
            "inputKinds": schema.input_kinds,
            "outputKinds": schema.output_kinds,
            "function": schema.function,
        }
        return name

    def _attribute(self, value: Any) -> Any:
        if isinstance(value, list):
            if value and all(type(item) is float for item in value):  # ONNX holds them as float32
                return {"floats": self._tensors.add_array(np.array(value, np.float32))}
            return [*map(self._attribute, value)]
        if isinstance(value, np.ndarray):
            return {"tensor": self._tensors.add_array(value)}
        if isinstance(value, Graph):
            return {"graph": self.number_of(value)}
        if isinstance(value, ValueType):
            return {"type": type_record(value)}
        return {"float": repr(value)} if isinstance(value, float) and not math.isfinite(value) else value

    def _standard_bodies(self, node: Node) -> dict[tuple[ValueType, ...], Graph]:
        """Return the functions by which ONNX defines a node, each by the loosest types that it is for."""
        definitions, used = self._definitions, self._definitions.used_bodies.get(node, {})
        if not node.schema or node.schema.function == "none" or not (used or _lacks_rule(node)):
            return {}
        if node.schema.function == "fixed":
            body = definitions.function_body(node, any_types := (UNKNOWN,) * len(node.inputs))
            return {any_types: body} if body else {}
        if node in definitions.tied_to_sizes:
            raise _unsavable(
                node, "ONNX defines it anew for each size of its inputs", "export the model with fixed sizes"
            )
        bodies = {**definitions.stored_bodies(node)}
        bodies |= {self._loosened(node, types, body): body for types, body in used.items()}
        if not bodies and not find_fallback(node):
            raise _unsavable(
                node,
                "ONNX defines it by the types of its inputs, and no run has reached it",
                "run the model on inputs that reach it, and save it then",
            )
        return bodies

    def _loosened(self, node: Node, types: Sequence[ValueType], body: Graph) -> tuple[ValueType, ...]:
        """Return the types of a node's inputs, without the sizes that make no difference to its body."""
        loosest = [*types]
        for position, kind in enumerate(types):
            for axis in range(len(kind.shape or ())):
                shape, looser = loosest[position].shape or (), [*loosest]
                looser[position] = replace(kind, shape=(*shape[:axis], "?", *shape[axis + 1 :]))
                if self._definitions.function_body(node, looser) is body:
                    loosest = looser
        return tuple(loosest)


def _all_nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for inner in node.graphs:
            yield from _all_nodes(inner)


def _lacks_rule(node: Node) -> bool:
    return not (node.operator or node.body or node.is_contrib or has_rule(node))


def _unsavable(node: Node, reason: str, next_step: str) -> UnsupportedError:
    return UnsupportedError(f"the model cannot be saved because of {node}: {reason}; {next_step}")
