"""If, Loop and Scan. The host steers, and their graphs run on the device."""

import itertools
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx

from opdock.onnx.graphs import Graph
from opdock.onnx.nodes import Deferred, Executor, Node, Rule
from opdock.onnx.reading import numpy_dtype
from opdock.onnx.values import Held, constant, plain
from opdock.operators.definition import Array


def arguments(
    node: Node, graph: Graph, held: Sequence[Held], inputs: Sequence[Held] | None = None
) -> dict[str, Held]:
    """What a graph of this node is given. `inputs` are by default the node's own, and missing ones None."""
    given = [*held[: len(node.inputs)], *[None] * len(graph.inputs)] if inputs is None else inputs
    if inputs is not None and len(inputs) != len(graph.inputs):
        raise ValueError(f"its body takes {len(graph.inputs)} inputs, but it has {len(inputs)} to give")
    around = dict(zip(node.reads, held, strict=True))
    return {name: around[name] for name in graph.captures} | dict(zip(graph.inputs, given, strict=False))


def branch(node: Node, condition: Sequence[object]) -> Graph:
    if len(condition) != 1:
        raise ValueError(f"its condition has {len(condition)} elements; give one")
    chosen: Graph = node.attrs["then_branch" if condition[0] else "else_branch"]
    return chosen


def _if(node: Node, executor: Executor, held: Sequence[Held]) -> Sequence[Held]:
    graph = branch(node, plain(held[0]).ravel())
    return executor.run_graph(graph, arguments(node, graph, held))


def _loop(node: Node, executor: Executor, held: Sequence[Held]) -> Sequence[Held]:
    body, (limit, condition, *carried) = node.attrs["body"], map(plain, held[: len(node.inputs)])
    goes_on, most = condition is None or condition.item(), math.inf if limit is None else limit.item()
    steps: list[Any] = []
    turn_shape, condition_shape = ([1] * len(_declared(each).shape.dim) for each in body.input_types[:2])
    go_on = constant(np.ones(condition_shape if condition is None else condition.shape, bool))
    while goes_on and len(steps) < most:
        given = arguments(node, body, held, [np.full(turn_shape, len(steps)), go_on, *carried])
        next_condition, *results = map(plain, executor.run_graph(body, given))
        goes_on = condition is None or next_condition.item()
        carried = results[: len(carried)]
        steps.append(results[len(carried) :])
    return [*carried, *_stacked(steps, body.output_types[1 + len(carried) :])]


def _declared(kind: bytes) -> Any:
    return onnx.TypeProto.FromString(kind).tensor_type


def _stacked(steps: Sequence[Sequence[Array]], types: Sequence[bytes]) -> list[Array]:
    if steps:
        return [np.stack(column) for column in zip(*steps, strict=True)]
    declared = [*map(_declared, types)]
    if not all(each.elem_type for each in declared):
        raise ValueError(
            "it takes no step, and its body gives a scan output no type; run onnx.shape_inference on it"
        )
    return [
        np.empty(
            [0, *(size.dim_value for size in each.shape.dim)], numpy_dtype("a scan output", each.elem_type)
        )
        for each in declared
    ]


def _scanned(
    node: Node, executor: Executor, held: Sequence[Held], states: Sequence[Any], sequences: Sequence[Array]
) -> list[Any]:
    body, attrs, steps = node.attrs["body"], node.attrs, []

    def each(name: str) -> Any:
        return attrs.get(name) or itertools.repeat(0)

    directions = each("scan_input_directions" if node.opset > 8 else "directions")
    sequences = [
        np.moveaxis(x, axis, 0)[:: -1 if is_reversed else 1]
        for x, axis, is_reversed in zip(sequences, each("scan_input_axes"), directions, strict=False)
    ]
    if len({len(x) for x in sequences}) != 1:
        raise ValueError(f"its scan inputs have the lengths {[len(x) for x in sequences]}; make them equal")
    for step in range(len(sequences[0])):
        given = arguments(node, body, held, [*states, *(x[step, ...] for x in sequences)])
        results = [*map(plain, executor.run_graph(body, given))]
        states = results[: len(states)]
        steps.append(results[len(states) :])
    outputs = _stacked(steps, body.output_types[len(states) :])
    layouts = zip(outputs, each("scan_output_axes"), each("scan_output_directions"), strict=False)
    return [
        *states,
        *(np.moveaxis(y[:: -1 if is_reversed else 1], 0, axis) for y, axis, is_reversed in layouts),
    ]


def _scan(node: Node, executor: Executor, held: Sequence[Held]) -> Sequence[Held]:
    inputs, count = [*map(plain, held[: len(node.inputs)])], node.attrs["num_scan_inputs"]
    if node.opset > 8:
        return _scanned(node, executor, held, inputs[:-count], inputs[-count:])
    # In opset 8 all have a batch axis first, and a shorter sequence leaves zeros.
    lengths, states, sequences, rows = inputs[0], inputs[1:-count], inputs[-count:], []
    for row, full in enumerate(map(len, sequences[0])):
        length = full if lengths is None else lengths[row]
        results = _scanned(
            node, executor, held, [x[row, ...] for x in states], [x[row, :length] for x in sequences]
        )
        padded = (np.pad(y, [(0, full - length)] + [(0, 0)] * (y.ndim - 1)) for y in results[len(states) :])
        rows.append([*results[: len(states)], *padded])
    return _stacked(rows, node.attrs["body"].output_types)


def _steered(run: Any) -> Rule:
    return lambda node, *values: Deferred(partial(run, node))


RULES: Mapping[str, Rule] = {"If": _steered(_if), "Loop": _steered(_loop), "Scan": _steered(_scan)}
