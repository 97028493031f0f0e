"""Trace an FX graph of ATen's operators into a graph of ours."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from opdock.graph.ir import building
from opdock.graph.ir.building import cast, constant, elements_of, from_sizes, inverse_permutation, transposed
from opdock.graph.ir.nodes import Value, name_after
from opdock.graph.running.segments import Segment, SegmentInputs
from opdock.plugin import UnsupportedError
from opdock.torch.custom_ops import CUSTOM_OPERATORS
from opdock.torch.lowering.calls import Call
from opdock.torch.lowering.table import RULES, SIZE_FUNCTIONS
from opdock.torch.tensors import memory_order, numpy_dtype


def lowered(node: fx.Node, known: Mapping[fx.Node, Any]) -> Any:
    """Return what a node makes of its inputs: a value, a list of values, or a number.

    Raises:
        UnsupportedError: If no rule serves it. The message is a clause that says why.
    """
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
    example = node.meta.get("val")
    if node.target is operator.getitem:
        return args[0][args[1]]
    if node.target in SIZE_FUNCTIONS and not isinstance(example, torch.Tensor):
        return SIZE_FUNCTIONS[node.target](*args)
    if custom := CUSTOM_OPERATORS.get(node.target):
        op, inputs, attrs = custom.in_graph(args, kwargs)
        results: Any = building.call(op, *inputs, **attrs)
    elif rule := RULES.get(node.target):
        results = rule(Call(node), *args, **kwargs)
    else:
        raise UnsupportedError("opdock has no rule for it")
    if isinstance(example, torch.Tensor):
        return cast(results, numpy_dtype(example.dtype))
    return [x and cast(x, numpy_dtype(each.dtype)) for x, each in zip(results, example, strict=True)]


class FxEntry:
    """A graph in which every node has a rule, with constants for some of its inputs.

    A tensor enters and leaves with its axes in the order in which torch lays them out in memory, so that
    nothing is copied on the way, and a result has the strides that it would have had.
    """

    def __init__(self, graph: fx.Graph, constants: Mapping[fx.Node, Value]) -> None:
        self._graph = graph
        self._constants = constants
        self.outputs = [f"result {number}" for number in range(len(results_of(graph)))]

    def trace(self, inputs: SegmentInputs) -> Segment:
        """Lower every node, with a symbol of ours for each of torch's."""
        known: dict[fx.Node, Any] = dict(self._constants)
        sizes: dict[str, int] = {}
        given = [node for node in self._graph.find_nodes(op="placeholder") if node not in known]
        # Tensors come first, so that a size which is also an input is known by their symbol.
        for node in sorted(given, key=lambda node: not isinstance(node.meta["val"], torch.Tensor)):
            known[node] = _stand_in(node, inputs, sizes)
        for node in self._graph.nodes:
            if node.op == "call_function":
                known[node] = result = lowered(node, known)
                made = result if isinstance(result, list) else [result]
                name_after(node.name, [each for each in made if isinstance(each, Value)])
        results = [_as_result(known[node], node.meta["val"]) for node in results_of(self._graph)]
        return Segment(dict(zip(self.outputs, results, strict=True)))


def results_of(graph: fx.Graph) -> Sequence[fx.Node]:
    """Return the nodes whose values a graph returns, in a tuple or alone."""
    (results,) = graph.output_node().args
    return results if isinstance(results, tuple | list) else [results]


def _stand_in(node: fx.Node, inputs: SegmentInputs, sizes: dict[str, int]) -> Any:
    """Return a value or a number for an input. `sizes` has our size for each of torch's so far."""
    example = node.meta["val"]
    if not isinstance(example, torch.Tensor):
        value = inputs.stand_in(node.name)
        assert value
        (number,) = elements_of(value)
        same = sizes.setdefault(str(example), number)
        return same if number == same else number
    order = memory_order(example)
    declared = [
        size if isinstance(size, int) else str(size) for size in map(example.shape.__getitem__, order)
    ]
    value = inputs.stand_in(node.name, declared)
    assert value
    sizes.update(zip(map(str, declared), value.shape, strict=True))
    return transposed(value, inverse_permutation(order))


def _as_result(result: Any, example: Any) -> Value:
    if isinstance(example, torch.Tensor):
        return transposed(result, memory_order(example))
    return constant(result) if isinstance(result, float | bool) else from_sizes([result], ())
