"""Turn a decoder's `Concat(past, new)` into an update in place.

A session stores a cache with its growing axis first. What it holds is then a contiguous tensor at the start
of its memory, and the new rows are another right behind that. So no kernel needs to know of a cache or
of its capacity, and the update works on every backend.
"""

from opdock import ops
from opdock.graph.ir.building import apply, transposed
from opdock.graph.ir.nodes import Graph, Node, Value, name_after
from opdock.graph.ir.own_operators import append, base_of
from opdock.graph.passes.rewriting import Uses, rewritten, with_inputs_replaced
from opdock.graph.passes.target import Target


def to_stored_order(rank: int, axis: int) -> tuple[int, ...]:
    """Return the transpose that brings a cache's growing axis to the front."""
    return axis, *range(axis), *range(axis + 1, rank)


def from_stored_order(rank: int, axis: int) -> tuple[int, ...]:
    """Return the transpose that gives a stored cache the order of axes that the model knows."""
    return *range(1, axis + 1), 0, *range(axis + 1, rank)


def update_caches_in_place(graph: Graph, target: Target) -> Graph:
    """Replace the concatenation that makes each cache's next state by `Append`, and output that as stored."""
    chosen: dict[Value, Value] = {}
    for name, value in graph.outputs.items():
        if (stored := _cache_extended_by(value, graph)) and stored not in chosen.values():
            # Inside a branch, or before a break, the next state has another name.
            next_state = graph.caches[stored].output
            if name == next_state or next_state not in graph.outputs:
                chosen[value] = stored
    if not chosen:
        return graph
    replaced: dict[Value, Value] = {}
    rebuilt: dict[Node, list[Value]] = {}
    stored_as: dict[Value, Value] = {}
    for old in graph.computed:
        new = with_inputs_replaced(old, replaced, rebuilt)
        if stored := chosen.get(old):
            axis = graph.caches[stored].axis
            stored_as[old] = apply(append, stored, transposed(new.inputs[1], to_stored_order(old.rank, axis)))
            new = transposed(stored_as[old], from_stored_order(old.rank, axis))
            name_after(old.node.origin if old.node else None, [new])
        if new is not old:
            replaced[old] = new
    outputs = {name: stored_as.get(x) or replaced.get(x, x) for name, x in graph.outputs.items()}
    as_stored = {name for name, value in graph.outputs.items() if value in stored_as}
    return Graph(graph.inputs, outputs, graph.scope, graph.caches, as_stored)


def _cache_extended_by(value: Value, graph: Graph) -> Value | None:
    """Return the stored cache that a value is, with more rows behind it."""
    if value.op is not ops.concat or len(value.inputs) != 2:
        return None
    past, axis = value.sources[0], value.attrs["axis"] % value.rank
    stored = past.sources[0] if past.op is ops.transpose else past
    is_as_stored = (
        past.attrs["perm"] == from_stored_order(value.rank, axis) if stored is not past else not axis
    )
    return stored if stored in graph.caches and graph.caches[stored].axis == axis and is_as_stored else None


def copy_appended_rows(graph: Graph, target: Target) -> Graph:
    """Add a copy before each `Append` whose new rows cannot be computed straight into the cache.

    Those are rows that lie elsewhere already, or that an output or another cache needs in its own memory.
    """
    if not graph.stored_outputs:
        return graph
    placed = {base_of(output) for output in graph.outputs.values()}
    needing_a_copy = set()
    for cache, rows in (value.inputs for value in graph.computed if value.op is append):
        base = base_of(rows)
        if not base.is_computed or base.follows_from_sizes or base.op is append or base in placed:
            needing_a_copy.add(cache)
        placed.add(base)

    def with_copy(value: Value, uses: Uses) -> Value | None:
        cache, rows = value.inputs
        if cache not in needing_a_copy:
            return None
        # The copy is not folded, since it must run even if the rows are known beforehand.
        (copied,) = Node(ops.concat, (rows,), {"axis": 0}, (rows.spec,)).new_outputs()
        return apply(append, cache, copied)

    return rewritten(graph, {append: [with_copy]})
