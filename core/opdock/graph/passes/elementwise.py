"""Fuse elementwise operators with each other and with a product, so that less passes through memory."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from opdock import ops
from opdock.graph.ir.building import folded, reshape
from opdock.graph.ir.fused import ELEMENTWISE, WITH_CHAIN, fused_elementwise
from opdock.graph.ir.nodes import Graph, Node, Value, count_uses
from opdock.graph.ir.own_operators import view
from opdock.graph.passes.rewriting import Uses, scalar, with_inputs_replaced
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
    """Make one node of each group of elementwise operators that the portable library serves.

    If a group is all that reads a product, it becomes that product's epilogue.
    """
    if not (groups := {group.members[0]: group for group in _groups(graph, target)}):
        return graph
    uses = count_uses(graph.computed, graph.outputs.values())
    replaced: dict[Value, Value] = {}
    rebuilt: dict[Node, list[Value]] = {}
    for old in graph.computed:
        group = groups.get(old)
        if group and (head := _product_before(group, uses, target)):
            new = _as_epilogue(group, head, replaced)
        elif group and len(group.members) > 1:
            new = _fused(group, replaced)
        else:
            new = with_inputs_replaced(old, replaced, rebuilt)
        if new is not old:
            replaced[old] = new
    if not replaced:
        return graph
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


def _steps(
    group: _Group, names: dict[Value, str], steps: list[chains.Step], letter_of: Callable[[Value], str]
) -> list[Value]:
    """Add a group's members to the steps, and return the inputs that had no name yet, in their order."""
    inputs: list[Value] = []
    first = len(names)
    for member in reversed(group.members):
        for source in member.sources:
            if source not in names:
                names[source] = f"{letter_of(source)}{first + len(inputs)}"
                inputs.append(source)
        names[member] = f"{chains.STEP}{len(steps)}"
        steps.append(_step(member, names[member], tuple(names[source] for source in member.sources)))
    return inputs


def _step(value: Value, name: str = "", operands: tuple[str, ...] = ()) -> chains.Step:
    return chains.Step(name, value.dtype.name, value.op.op_type, operands, _attributes(value))


def _fused(group: _Group, replaced: dict[Value, Value]) -> Value:
    output, steps = group.members[0], list[chains.Step]()
    inputs = tuple(replaced.get(source, source) for source in _steps(group, {}, steps, _letter_of))
    assert output.node
    attrs = {"chain": chains.chain_text(steps)}
    return folded(Node(fused_elementwise, inputs, attrs, (output.spec,), output.node.origin))[0]


def _product_before(group: _Group, uses: Uses, target: Target) -> Value | None:
    """Return the input of a group that is a product, or a view of one, whose epilogue the group can be."""
    output, sources = group.members[0], [source for member in group.members for source in member.sources]
    inputs = [source for source in dict.fromkeys(sources) if source not in group.members]
    for head in inputs:
        product = head.inputs[0] if head.op is view and uses[head.inputs[0]] == 1 else head
        if (
            product.op in WITH_CHAIN
            and not product.follows_from_sizes
            and product.inputs[1].rank > 1  # else its last axis has no columns
            and product.attrs.get("layout") != "NCHW"
            and uses[head] == sources.count(head)
            and are_always_equal(head.shape, output.shape)
            and all(x.dtype == np.float32 and _letter_in_epilogue(x, output, product) for x in inputs)
            and all(x.dtype == np.float32 for x in group.members)
            and target.takes_chain(product.op, product.attrs, [*map(_step, group.members)])
        ):
            return head
    return None


def _letter_in_epilogue(source: Value, output: Value, product: Value) -> str:
    """Return how the name of an epilogue's input begins, or "" if it broadcasts in a way that none can."""
    if (letter := _letter_of(source)) == chains.SCALAR or are_always_equal(source.shape, output.shape):
        return letter
    columns = product.shape[-1:]
    is_row = are_always_equal(source.shape, (1,) * (source.rank - 1) + columns)
    return chains.COLUMNS if is_row and are_always_equal(output.shape[-1:], columns) else ""


def _as_epilogue(group: _Group, head: Value, replaced: dict[Value, Value]) -> Value:
    output, product = group.members[0], head.inputs[0] if head.op is view else head
    attrs, steps = {**product.attrs}, []
    if (activation := attrs.pop("activation")) != "none":
        steps.append(chains.Step(f"{chains.STEP}0", "float32", activation.title(), (chains.PRODUCT,)))

    def letter_of(source: Value) -> str:
        return _letter_in_epilogue(source, output, product)

    operands = _steps(group, {head: steps[0].name if steps else chains.PRODUCT}, steps, letter_of)
    shapes = {chains.SCALAR: (), chains.COLUMNS: product.shape[-1:], chains.TENSOR: product.shape}
    inputs = (
        *(replaced.get(x, x) for x in product.inputs),
        *(reshape(replaced.get(x, x), shapes[letter_of(x)]) for x in operands),
    )
    assert output.node
    attrs["chain"] = chains.chain_text(steps)
    node = Node(WITH_CHAIN[product.op], inputs, attrs, (product.spec,), output.node.origin)
    return reshape(folded(node)[0], output.shape)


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
