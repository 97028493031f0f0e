"""Decide which nodes opdock runs, and have torch's partitioner gather them into subgraphs."""

import itertools
import operator
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support
from torch.fx.passes.utils.fuser_utils import fuse_by_partitions
from torch.utils._pytree import tree_leaves

from opdock.graph.ir.nodes import Value, computed_in_order
from opdock.graph.ir.own_operators import GRAPH_OPERATORS
from opdock.operators.registry import Registry
from opdock.plugin import TensorSpec, UnsupportedError
from opdock.runtime.tensors.specs import checked_shape
from opdock.torch.custom_ops import CUSTOM_OPERATORS
from opdock.torch.importer import lowered
from opdock.torch.lowering.calls import example_shape
from opdock.torch.tensors import numpy_dtype

PARTITION_PREFIX = "opdock_"
_REFUSALS = UnsupportedError, ValueError, TypeError, LookupError, ArithmeticError
"""A rule raises one of these for arguments that our operators do not take."""


class Partitioned(NamedTuple):
    """A graph in which each `call_module` node is a subgraph for opdock."""

    module: fx.GraphModule
    counts: Counter[str]
    """How many nodes of each operator are left for torch to compute."""
    reasons: dict[str, str]
    """Why, for the first of each."""


def partitioned(module: fx.GraphModule, registry: Registry) -> Partitioned:
    """Gather the nodes that a device can run into as few subgraphs as can be. This changes the module."""
    ours: set[fx.Node] = set()
    counts, reasons = Counter[str](), dict[str, str]()
    for node in (node for node in module.graph.nodes if node.op == "call_function"):
        if node.target is operator.getitem:
            if node.args[0] in ours:
                ours.add(node)
        elif (reason := _refusal_of(node, registry)) is None:
            ours.add(node)
        elif not _computes_nothing(node) and node.target not in CUSTOM_OPERATORS:
            counts[name := _name_of(node.target)] += 1
            reasons.setdefault(name, reason)
    _leave_outgoing_views_to_torch(module.graph, ours)
    support = create_op_support(lambda modules, node: node in ours)
    partitioner = CapabilityBasedPartitioner(module, support, allows_single_node_partition=True)
    groups = _between_random_draws(
        module.graph, ours, [each.nodes for each in partitioner.propose_partitions()]
    )
    return Partitioned(fuse_by_partitions(module, groups, PARTITION_PREFIX), counts, reasons)


def _between_random_draws(
    graph: fx.Graph, ours: Collection[fx.Node], partitions: Iterable[Iterable[fx.Node]]
) -> list[dict[fx.Node, None]]:
    """Cut partitions at each random operator, so that those keep their order, and draw as in eager mode."""
    tags = (() if node in ours else getattr(node.target, "tags", ()) for node in graph.nodes)
    is_random = (int(torch.Tag.nondeterministic_seeded in each) for each in tags)
    draws_before = dict(zip(graph.nodes, itertools.accumulate(is_random), strict=True))
    groups: dict[tuple[int, int], dict[fx.Node, None]] = {}
    for number, nodes in enumerate(partitions):
        for node in nodes:
            groups.setdefault((number, draws_before[node]), {})[node] = None
    return [*groups.values()]


def _name_of(target: Any) -> str:
    """Return an operator's name without its overload, as in "aten.sort"."""
    return str(getattr(target, "overloadpacket", None) or getattr(target, "__name__", target))


def _refusal_of(node: fx.Node, registry: Registry) -> str | None:
    """Lower a node alone at the traced sizes, and return why opdock cannot run it, or None if it can."""
    try:
        wanted = _stand_in(node.meta.get("val"))
        result = lowered(node, {each: _stand_in(each.meta.get("val")) for each in node.all_input_nodes})
    except _REFUSALS as error:
        return str(error)
    used = [(result, wanted)]
    if isinstance(result, list):
        if any(user.target is not operator.getitem for user in node.users):
            return "its results are used as a list"
        used = [(result[user.args[1]], wanted[user.args[1]]) for user in node.users]
    if any(got is None for got, _ in used):
        return "its later results are used"
    values = [(got, each) for got, each in used if isinstance(got, Value)]
    if any(got.shape != each.shape for got, each in values):
        return "opdock's operator would give another shape"
    for value in computed_in_order(got for got, _ in values) if node.target not in CUSTOM_OPERATORS else ():
        dtype = value.sources[0].dtype
        if value.op not in GRAPH_OPERATORS and not registry.has_kernel(
            value.op._definition, dtype, value.attrs
        ):
            return f"the backend has no kernel for {value.op.op_type} of {dtype}"
    return None


def _stand_in(example: Any) -> Any:
    """Return a value or a number like one that torch has traced, or raise `UnsupportedError`."""
    if isinstance(example, tuple | list):
        return [each if each is None else _stand_in(each) for each in example]
    if not isinstance(example, torch.Tensor | torch.SymInt | torch.SymFloat | int | float):
        raise UnsupportedError("opdock has no rule for it")
    if free_unbacked_symbols(example):
        raise UnsupportedError("one of its sizes depends on the data")
    if not isinstance(example, torch.Tensor):
        return example if isinstance(example, int | float) else example.node.hint
    if example.device.type != "cpu" or example.layout != torch.strided:
        raise UnsupportedError(f"one of its tensors is {example.layout} on {example.device}")
    return Value(TensorSpec(checked_shape(example_shape(example)), numpy_dtype(example.dtype)))


def _computes_nothing(node: fx.Node) -> bool:
    """Return whether a node only gives a view of a tensor, computes on sizes, or asserts something."""
    if node.target is operator.getitem:
        return _computes_nothing(node.args[0])
    if getattr(node.target, "is_view", False):
        return True
    return not _has_tensors([node]) and (
        not _has_tensors(node.all_input_nodes) or getattr(node.target, "namespace", "") == "aten"
    )


def _has_tensors(nodes: Iterable[fx.Node]) -> bool:
    return any(isinstance(x, torch.Tensor) for node in nodes for x in tree_leaves(node.meta.get("val")))


def _leave_outgoing_views_to_torch(graph: fx.Graph, ours: set[fx.Node]) -> None:
    """Let torch make the views and sizes that it needs itself, as copies of the nodes if we need them too.

    That costs it nothing, and gives those views the strides and the sharing that they have in eager mode.
    """
    for node in reversed([*graph.nodes]):
        if node not in ours or not _computes_nothing(node) or not (theirs := _others(node.users, ours)):
            continue
        if len(theirs) == len(node.users):
            ours.remove(node)
            continue
        with graph.inserting_after(node):
            copy = graph.node_copy(node)
        for user in theirs:
            user.replace_input_with(node, copy)


def _others(nodes: Iterable[fx.Node], ours: Collection[fx.Node]) -> list[fx.Node]:
    return [node for node in nodes if node not in ours]
