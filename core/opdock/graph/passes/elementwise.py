"""Fuse elementwise operators, so that what passes between them never goes to memory."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from opdock import ops
from opdock.graph.ir.building import folded
from opdock.graph.ir.fused import ELEMENTWISE, fused_elementwise
from opdock.graph.ir.nodes import Graph, Node, Value
from opdock.graph.passes.rewriting import scalar, with_inputs_replaced
from opdock.graph.passes.target import Target
from opdock.graph.sizes.dims import are_always_equal
from opdock.library.elementwise import chains


@dataclass(eq=False)
class _Group:
    """Values of one shape, of which only the first is used by anything else. Each comes before its inputs."""

    members: list[Value]
    inputs: set[Value] = field(default_factory=set)

    def can_take(self, value: Value) -> bool:
        # A smaller value would be computed again for each element that it is broadcast to.
        return (
            are_always_equal(value.shape, self.members[0].shape)
            and len(self.members) < chains.MAX_STEPS
            and len(self.inputs.union(value.sources)) - 1 <= chains.MAX_INPUTS
        )

    def add(self, value: Value) -> None:
        self.members.append(value)
        self.inputs = self.inputs.union(value.sources) - {value}


def fuse_elementwise(graph: Graph, target: Target) -> Graph:
    """Make one node of each group of elementwise operators that the portable library serves."""
    groups = {group.members[0]: group for group in _groups(graph, target) if len(group.members) > 1}
    if not groups:
        return graph
    replaced: dict[Value, Value] = {}
    rebuilt: dict[Node, list[Value]] = {}
    for old in graph.computed:
        new = _fused(groups[old], replaced) if old in groups else with_inputs_replaced(old, replaced, rebuilt)
        if new is not old:
            replaced[old] = new
    return graph.with_outputs(replaced.get(output, output) for output in graph.outputs.values())


def _groups(graph: Graph, target: Target) -> list[_Group]:
    """Go from the outputs to the inputs. A value joins a group if that holds all of its users."""
    groups = []
    groups_of_users: dict[Value, set[_Group | None]] = defaultdict(set)
    groups_of_users |= {output: {None} for output in graph.outputs.values()}
    for value in reversed(graph.computed):
        group = None
        if _is_fusible(value, target):
            group, *others = groups_of_users[value]
            if others or not group or not group.can_take(value):
                groups.append(group := _Group([]))
            group.add(value)
        for source in value.sources:
            groups_of_users[source].add(group)
    return groups


def _is_fusible(value: Value, target: Target) -> bool:
    return (
        value.op in ELEMENTWISE
        and all(each.fits_a_tensor for each in (value, *value.sources))
        and target.is_served_by_library(value.op, value.sources[0].dtype, value.attrs)
    )


def _fused(group: _Group, replaced: dict[Value, Value]) -> Value:
    output, names = group.members[0], dict[Value, str]()
    inputs: list[Value] = []
    steps: list[chains.Step] = []
    for member in reversed(group.members):
        for source in member.sources:
            if source not in names:
                names[source] = f"{_letter_of(source)}{len(inputs)}"
                inputs.append(replaced.get(source, source))
        names[member] = f"{chains.STEP}{len(steps)}"
        operands = tuple(names[source] for source in member.sources)
        steps.append(
            chains.Step(names[member], member.dtype.name, member.op.op_type, operands, _attributes(member))
        )
    assert output.node
    attrs = {"chain": chains.chain_text(steps)}
    return folded(Node(fused_elementwise, tuple(inputs), attrs, (output.spec,), output.node.origin))[0]


def _letter_of(source: Value) -> str:
    """Return how an input's name begins. No size decides that, so a stored kernel serves all of them."""
    is_scalar = not source.rank or (source.is_constant and source.spec.size == 1)
    return chains.SCALAR if is_scalar else chains.TENSOR


def _attributes(value: Value) -> tuple[float, ...]:
    if value.op is ops.pow:
        exponent = scalar(value.inputs[1])
        return () if math.isnan(exponent) else (exponent,)
    names = () if value.op is ops.cast else value.op._definition.attribute_names
    return tuple(float(value.attrs[name]) for name in names)
