"""If, Loop and Scan. The host steers, and their graphs run on the device."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from opdock.graph.ir.building import constant
from opdock.graph.ir.nodes import Value
from opdock.graph.running.values import HostConstant, RunValue, to_host
from opdock.operators.definition import Array
from opdock.ops.rules import BOOL, INT64
from opdock.opset.nodes import Deferred, Executor, Graph, Node, Rule, element_type_of, sizes_of
from opdock.plugin import TensorSpec

T = TypeVar("T")


def arguments(
    node: Node, graph: Graph, values: Sequence[T], inputs: Sequence[T] | None = None
) -> dict[str, T | None]:
    """Return what a graph of this node is given. Its `inputs` are by default the node's own, or None."""
    given = [*values[: len(node.inputs)], *[None] * len(graph.inputs)] if inputs is None else inputs
    if inputs is not None and len(inputs) != len(graph.inputs):
        raise ValueError(f"its body takes {len(graph.inputs)} inputs, but it has {len(inputs)} to give")
    around = dict(zip(node.reads, values, strict=True))
    return {**{name: around[name] for name in graph.captures}, **dict(zip(graph.inputs, given, strict=False))}


def branch(node: Node, condition: Sequence[object]) -> Graph:
    if len(condition) != 1:
        raise ValueError(f"its condition has {len(condition)} elements; give one")
    chosen: Graph = node.attrs["then_branch" if condition[0] else "else_branch"]
    return chosen


def _if(node: Node, executor: Executor, values: Sequence[RunValue]) -> Sequence[RunValue]:
    graph = branch(node, to_host(values[0]).ravel())
    return executor.run_graph(graph, arguments(node, graph, values))


def turn_and_condition(node: Node) -> list[Value]:
    """Return values that stand for the first two inputs of a Loop's body: scalars, or vectors of one."""
    ranks = (len(sizes_of(x) or ()) for x in node.attrs["body"].input_types[:2])
    return [Value(TensorSpec((1,) * rank, dtype)) for rank, dtype in zip(ranks, (INT64, BOOL), strict=False)]


def _loop(node: Node, executor: Executor, values: Sequence[RunValue]) -> Sequence[RunValue]:
    body, (limit, condition) = node.attrs["body"], map(to_host, values[:2])
    carried = _as_data(values[2 : len(node.inputs)])
    first = 1 + len(carried)
    on_host = {*body.outputs[:1], *body.outputs[first:]}
    goes_on, most = condition is None or condition.item(), math.inf if limit is None else limit.item()
    steps: list[Any] = []
    turn, declared_condition = turn_and_condition(node)
    go_on = constant(np.ones(declared_condition.shape if condition is None else condition.shape, bool))
    while goes_on and len(steps) < most:
        inputs: list[RunValue] = [np.full(turn.shape, len(steps)), go_on, *carried]
        given = arguments(node, body, values, inputs)
        results = executor.run_graph(body, given, on_host)
        goes_on = condition is None or to_host(results[0]).item()
        carried = _as_data(results[1:first])
        steps.append([*map(to_host, results[first:])])
    if not steps:
        return [*carried, *_empty_stacks(node, executor, values, [turn, go_on, *carried], first)]
    return [*carried, *_stacked(steps, body.outputs[first:])]


def _as_data(values: Sequence[RunValue]) -> list[RunValue]:
    """Return carried values with arrays for constants, which would tie a turn's graph to their elements."""
    return [to_host(value) if isinstance(value, Value | HostConstant) else value for value in values]


def _stacked(steps: Sequence[Sequence[Array]], names: Sequence[str]) -> list[Array]:
    """Stack what each turn gave for the body's outputs of these names."""
    columns = [*zip(*steps, strict=True)]
    for name, column in zip(names, columns, strict=True):
        for turn, array in enumerate(column):
            if array.shape != column[0].shape:
                raise ValueError(
                    f"its scan output {name!r} has the shape {list(column[0].shape)} in turn 0, but "
                    f"{list(array.shape)} in turn {turn}; keep one shape, or collect it in a sequence"
                )
    return [*map(np.stack, columns)]


def _empty_stacks(
    node: Node, executor: Executor, values: Sequence[RunValue], inputs: Sequence[RunValue], first: int
) -> list[Array]:
    """Return the scan outputs of no turns, which are the body's outputs from `first` on.

    They have the shapes that a turn on `inputs` would give. As in ONNX Runtime, a size that cannot be known
    is 0, and a value of unknown rank counts as a scalar.
    """
    body, stacks = node.attrs["body"], []
    types = body.output_types[first:]
    if any((sizes := sizes_of(each)) is None or None in sizes for each in types):
        scanned = body.outputs[first:]
        part = replace(body, outputs=scanned, output_types=types, nodes=body.nodes_needed_for(scanned))
        types = executor.output_types(part, arguments(node, body, values, inputs))
    for name, kind in zip(body.outputs[first:], types, strict=True):
        if (dtype := element_type_of(kind)) is None:
            raise ValueError(f"it takes no turn, and its scan output {name!r} has no type; declare one")
        stacks.append(np.empty([0, *(size or 0 for size in sizes_of(kind) or ())], dtype))
    return stacks


def listed(node: Node, name: str) -> Iterable[int]:
    """Return a Scan's list of axes or directions, which by default has 0 for each input or output."""
    return node.attrs.get(name) or itertools.repeat(0)


def _scanned(
    node: Node,
    executor: Executor,
    values: Sequence[RunValue],
    states: Sequence[Any],
    sequences: Sequence[Array],
) -> list[Any]:
    body, steps, each = node.attrs["body"], [], partial(listed, node)
    directions = each("scan_input_directions" if node.opset > 8 else "directions")
    sequences = [
        np.moveaxis(x, axis, 0)[:: -1 if is_reversed else 1]
        for x, axis, is_reversed in zip(sequences, each("scan_input_axes"), directions, strict=False)
    ]
    if len({len(x) for x in sequences}) != 1:
        raise ValueError(f"its scan inputs have the lengths {[len(x) for x in sequences]}; make them equal")
    for step in range(len(sequences[0])):
        given = arguments(node, body, values, [*states, *(x[step, ...] for x in sequences)])
        results = [*map(to_host, executor.run_graph(body, given, body.outputs))]
        states = results[: len(states)]
        steps.append(results[len(states) :])
    if steps:
        outputs = _stacked(steps, body.outputs[len(states) :])
    else:
        slices = [Value(TensorSpec(x.shape[1:], x.dtype)) for x in sequences]
        stacks = _empty_stacks(node, executor, values, [*states, *slices], len(states))
        outputs = [*map(_with_room_for_axis, stacks, each("scan_output_axes"))]
    layouts = zip(outputs, each("scan_output_axes"), each("scan_output_directions"), strict=False)
    return [
        *states,
        *(np.moveaxis(y[:: -1 if is_reversed else 1], 0, axis) for y, axis, is_reversed in layouts),
    ]


def _with_room_for_axis(stack: Array, axis: int) -> Array:
    """Give an empty stack, whose rank may be unknown, at least the rank that has this axis."""
    missing = max(axis + 1, -axis) - stack.ndim
    return stack.reshape(stack.shape + (0,) * missing)


def _scan(node: Node, executor: Executor, values: Sequence[RunValue]) -> Sequence[RunValue]:
    inputs, count = [*map(to_host, values[: len(node.inputs)])], node.attrs["num_scan_inputs"]
    if node.opset > 8:
        return _scanned(node, executor, values, inputs[:-count], inputs[-count:])
    # In opset 8 all have a batch axis first, and a shorter sequence leaves zeros.
    lengths, states, sequences, rows = inputs[0], inputs[1:-count], inputs[-count:], []
    if not len(sequences[0]):
        slices = [Value(TensorSpec(x.shape[1:], x.dtype)) for x in states]
        slices += [Value(TensorSpec(x.shape[2:], x.dtype)) for x in sequences]
        stacks = _empty_stacks(node, executor, values, slices, len(states))
        return [*states, *(y.reshape(*sequences[0].shape[:2], *y.shape[1:]) for y in stacks)]
    for row, full in enumerate(map(len, sequences[0])):
        length = full if lengths is None else lengths[row]
        results = _scanned(
            node, executor, values, [x[row, ...] for x in states], [x[row, :length] for x in sequences]
        )
        padded = (np.pad(y, [(0, full - length)] + [(0, 0)] * (y.ndim - 1)) for y in results[len(states) :])
        rows.append([*results[: len(states)], *padded])
    return _stacked(rows, node.attrs["body"].outputs)


def _steered(run: Any, on_host: slice) -> Rule:
    return lambda node, *values: Deferred(partial(run, node), on_host)


RULES: Mapping[str, Rule] = {
    "If": _steered(_if, on_host=slice(1)),
    "Loop": _steered(_loop, on_host=slice(2)),
    "Scan": _steered(_scan, on_host=slice(None)),
}
