"""Show a graph as text, and check that it is well formed."""

import json
import re
from typing import Any

import numpy as np

from opdock.graph.ir import inference
from opdock.graph.ir.building import WEIGHTS_PREFIX
from opdock.graph.ir.evaluation import with_sizes
from opdock.graph.ir.nodes import Graph, Node, Value
from opdock.graph.ir.own_operators import VIEWS, iota
from opdock.graph.sizes.dims import Dim, hint_of
from opdock.plugin import TensorSpec
from opdock.runtime.tensors.specs import is_tensor_dtype

MAX_SHOWN_ELEMENTS = 8


def graph_text(graph: Graph) -> str:
    """Return a graph with a line for each input, guard, node and output."""
    names: dict[object, str] = {value: f"%{quoted(name)}" for name, value in graph.inputs.items()}

    def operand(value: Value | None) -> str:
        if value is None:
            return "None"
        return names.get((value.node, value.index) if value.is_computed else value) or _constant_text(value)

    scope = graph.scope
    lines = [f"input {names[value]}: {_spec_text(value.spec)}" for value in graph.inputs.values()]
    lines += [f"guard {scope.text_of(x)} {relation} 0" for x, relation in (*scope.solved, *scope.guards())]
    for number, node in enumerate(graph.nodes):
        results = []
        for index, spec in enumerate(node.specs):
            names[node, index] = f"%{number}" + (f".{index}" if len(node.specs) > 1 else "")
            results.append(f"{names[node, index]}: {_spec_text(spec)}")
        inputs = list(node.inputs)
        while inputs[-1] is None:
            inputs.pop()
        arguments = [*map(operand, inputs), *(f"{name}={_text(x)}" for name, x in node.attrs.items())]
        origin = f"  # {quoted(node.origin)}" if node.origin else ""
        lines.append(f"{', '.join(results)} = {quoted(node.op.op_type)}({', '.join(arguments)}){origin}")
    lines += [f"output {quoted(name)} = {operand(value)}" for name, value in graph.outputs.items()]
    return "\n".join(lines)


def quoted(name: str) -> str:
    """Return a name from a model as it is if it is one plain word, and else in quotes, with escapes."""
    return name if re.fullmatch(r"[A-Za-z_/][\w./]*", name, re.ASCII) else json.dumps(name)


def verify(before: Graph, after: Graph) -> None:
    """Raise AssertionError unless a pass has left a well-formed graph, with outputs as large as before."""
    inputs = set(after.inputs.values())
    for node in after.nodes:
        for source in node.sources:
            assert source.node or source.follows_from_sizes or source in inputs, (
                f"{node.op} has a stray input"
            )
        assert _has_specs_of_its_rule(node), f"{node.op} does not give {node.specs}"
    for name, value in after.outputs.items():
        old = before.outputs[name]
        is_alike = value.dtype == old.dtype and hint_of(value.spec.size) == hint_of(old.spec.size)
        assert is_alike, f"output {name!r} has changed"


def _has_specs_of_its_rule(node: Node) -> bool:
    def plain(spec: TensorSpec) -> TensorSpec:
        return spec._replace(shape=with_sizes(spec.shape, hint_of))

    # Inference needs the elements of Iota's input, and refuses a dtype that only a view may have.
    if node.op is iota or (node.op in VIEWS and not is_tensor_dtype(node.specs[0].dtype)):
        return True
    inputs = [value and Value(plain(value.spec)) for value in node.inputs]
    attrs = {name: with_sizes(value, hint_of) for name, value in node.attrs.items()}
    return inference.output_specs(node.op._definition, inputs, attrs) == tuple(map(plain, node.specs))


def _constant_text(value: Value) -> str:
    if value.sizes is not None:
        return f"{value.dtype}({_text(value.sizes)})"
    if value.array is not None and value.array.size <= MAX_SHOWN_ELEMENTS:
        return f"{value.dtype}({value.array.tolist()})"
    key = value.key or ""
    name = quoted(key.removeprefix(WEIGHTS_PREFIX)) if key.startswith(WEIGHTS_PREFIX) else f"folded.{key[:8]}"
    return f"{WEIGHTS_PREFIX}{name}: {_spec_text(value.spec)}"


def _spec_text(spec: TensorSpec) -> str:
    return f"{spec.dtype}{_text(spec.shape)}"


def _text(item: Any) -> str:
    if type(item) is Dim:
        return item.scope.text_of(item.polynomial)
    if type(item) is tuple:
        return f"[{', '.join(map(_text, item))}]"
    if isinstance(item, np.ndarray):
        return f"{item.dtype}{list(item.shape)}"
    return np.dtype(item).name if isinstance(item, type | np.dtype) else repr(item)
