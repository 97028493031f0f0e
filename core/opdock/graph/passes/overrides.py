"""Keep the operators that a user has implemented out of every pattern."""

import copy
import functools

from opdock.graph.ir.nodes import Graph, Node, Value, in_order
from opdock.graph.ir.own_operators import GRAPH_OPERATORS
from opdock.graph.passes.rewriting import with_inputs_replaced
from opdock.graph.passes.target import Target


def protect_overrides(graph: Graph, target: Target) -> Graph:
    """Make every overridden operator run just as the model calls it.

    Such an operator is replaced by a copy, which has the same kernels but which no rule recognises, since
    rules compare operators by identity. Its result is no longer a constant, nor is anything made from that.
    """
    is_overridden = functools.cache(target.is_overridden)
    replaced: dict[Value, Value] = {}
    rebuilt: dict[Node, list[Value]] = {}
    for old in in_order(graph.outputs.values()):
        # An implementation is chosen by the dtype of the first input.
        may_have_kernels = old.op and old.op not in GRAPH_OPERATORS
        op = copy.copy(old.op) if may_have_kernels and is_overridden(old.op, old.sources[0].dtype) else None
        if (op or replaced) and (new := with_inputs_replaced(old, replaced, rebuilt, op)) is not old:
            replaced[old] = new
    return graph.with_outputs(replaced.get(output, output) for output in graph.outputs.values())
