"""Rebuild a graph, letting rules replace its values, and the pieces that the rules share."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opdock.graph.ir.building import apply, folded, reshape
from opdock.graph.ir.nodes import Graph, Node, Value, count_uses, in_order, name_after
from opdock.graph.ir.own_operators import VIEWS, append
from opdock.graph.passes.target import Target
from opdock.operators.operator import Operator

MAX_PATTERN_NODES = 32
Uses = Counter[Value]
Rule = Callable[[Value, Uses], Value | None]
"""Given a value whose inputs are already rewritten, it returns an equal value, or None to keep this one."""


def rewritten(graph: Graph, rules: Mapping[Operator, Sequence[Rule]], target: Target | None = None) -> Graph:
    """Return the graph with each computed value replaced by the first of its operator's rules that matches.

    With a `target`, a match is passed over if it would turn work that has a kernel into a fallback.
    """
    if not any(value.op in rules for value in graph.computed):
        return graph
    uses = count_uses(graph.computed, graph.outputs.values())
    replaced: dict[Value, Value] = {}
    rebuilt: dict[Node, list[Value]] = {}
    for old in graph.computed:
        new = with_inputs_replaced(old, replaced, rebuilt) if replaced else old
        for rule in rules.get(old.op, ()):
            if (match := rule(new, uses)) and not (target and _loses_a_kernel(target, new, match)):
                name_after(old.node.origin if old.node else None, [match])
                new = match
                break
        if new is not old:
            replaced[old] = new
            uses[new] += uses[old]
    return graph.with_outputs(replaced.get(output, output) for output in graph.outputs.values())


def with_inputs_replaced(
    value: Value,
    replaced: Mapping[Value, Value],
    rebuilt: dict[Node, list[Value]],
    op: Operator | None = None,
) -> Value:
    """Return a node's output on other inputs, or itself if nothing changes.

    With `op`, that protected copy of its operator takes over.
    `rebuilt` remembers the new nodes, so that the outputs of one node stay together.
    """
    if (node := value.node) is None or not (op or any(source in replaced for source in node.sources)):
        return value
    if node not in rebuilt:
        inputs = tuple(replaced.get(source, source) for source in node.inputs)
        is_protected = node.is_protected or op is not None
        rebuilt[node] = folded(Node(op or node.op, inputs, node.attrs, node.specs, node.origin, is_protected))
    return rebuilt[node][value.index]


def _loses_a_kernel(target: Target, old: Value, new: Value) -> bool:
    """Return whether a replacement has a new node that would fall back, and takes away one that would not."""

    def is_new(value: Value) -> bool:
        return value.is_computed and value.node is not None and value.node.origin is None

    def runs(values: Sequence[Value]) -> list[bool]:
        working = [value for value in values if value.op not in (*VIEWS, append)]
        return [target.has_kernel(value.op, value.sources[0].dtype, value.attrs) for value in working]

    used = in_order([new], is_new)
    if all(runs([*filter(is_new, used)])):
        return False
    kept = set(used)
    # A pattern is a few nodes deep, and its other inputs are those of the replacement, or constants.
    removed: list[Value] = []
    frontier = [old]
    while frontier and len(removed) < MAX_PATTERN_NODES:
        removed += frontier
        frontier = [x for value in frontier for x in value.sources if x.is_computed and x not in kept]
    return any(runs(removed))


def altered(value: Value, *inputs: Value | None, **attrs: Any) -> Value:
    """Return the same operator on other inputs, with some attributes changed."""
    return apply(value.op, *inputs, **{**value.attrs, **attrs})


def named_inputs(value: Value) -> dict[str, Any]:
    """Return the inputs of a value's node by their names, with None for an absent one."""
    return dict(zip(value.op._definition.input_names, value.inputs, strict=True))


def with_inputs(value: Value, changes: Mapping[str, Value | None], **attrs: Any) -> Value:
    """Return the same operator with the inputs of these names, and some attributes, changed."""
    return altered(value, *{**named_inputs(value), **changes}.values(), **attrs)


def either_way(value: Value, op: Operator) -> list[tuple[Value, Value]]:
    """Return a commutative operator's two inputs in both orders, or nothing if another made the value."""
    return [value.inputs, value.inputs[::-1]] if value.op is op else []


def scalar(value: Value) -> float:
    """Return the number in a constant that has one element, and else NaN."""
    return float(value.array.item()) if value.array is not None and value.array.size == 1 else math.nan


def is_about(value: Value, number: float) -> bool:
    """Return whether a value is this constant, but for a rounding that would not show in its dtype."""
    return math.isclose(scalar(value), number, rel_tol=1e-15 if value.dtype == np.float64 else 1e-6)


def vector_along(value: Value, axis: int, of: Value) -> Value | None:
    """Return `value` as a vector, if it has one element for each position along this axis of `of`."""
    wanted = [extent if i == axis % max(of.rank, 1) else 1 for i, extent in enumerate(of.shape)]
    if not of.rank or [1] * (of.rank - value.rank) + list(value.shape) != wanted:
        return None
    return reshape(value, [of.shape[axis]])
