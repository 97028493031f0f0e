"""Drop needless work. Exporters spell out a mask for every layer, and slice tensors to their whole length."""

from opdock import ops
from opdock.graph.ir.evaluation import attributes_key
from opdock.graph.ir.nodes import Graph, Node, Value
from opdock.graph.passes.rewriting import Uses, rewritten, with_inputs_replaced
from opdock.graph.passes.target import Target
from opdock.graph.sizes.dims import are_always_equal, key_of


def drop_identities(graph: Graph, target: Target) -> Graph:
    """Replace by its input each slice that keeps all elements in order, and each join with empty tensors."""
    return rewritten(graph, {ops.slice: [_whole_slice], ops.concat: [_only_part]})


def _whole_slice(value: Value, uses: Uses) -> Value | None:
    is_in_order = all(step > 0 for step in value.attrs["steps"] or ())
    return value.sources[0] if is_in_order and are_always_equal(value.shape, value.sources[0].shape) else None


def _only_part(value: Value, uses: Uses) -> Value | None:
    return next((part for part in value.sources if are_always_equal(part.shape, value.shape)), None)


def merge_duplicates(graph: Graph, target: Target) -> Graph:
    """Replace each node by an earlier one that calls the same built-in operator on the same inputs."""
    replaced: dict[Value, Value] = {}
    rebuilt: dict[Node, list[Value]] = {}
    first_of: dict[object, Value] = {}
    for old in graph.computed:
        new = with_inputs_replaced(old, replaced, rebuilt) if replaced else old
        if not new.op._definition.user_shape_rule:
            key = new.op, new.index, attributes_key(new.attrs), *map(_identity, new.inputs)
            new = first_of.setdefault(key, new)
        if new is not old:
            replaced[old] = new
    return graph.with_outputs(replaced.get(output, output) for output in graph.outputs.values())


def _identity(value: Value | None) -> object:
    if value and value.sizes is not None:
        return value.spec, *map(key_of, value.sizes)
    return value and (value.key or value)
