"""Turn a decoder's `Concat(past, new)` into an update in place.

A session stores a cache with its growing axis first. What it holds is then a contiguous tensor at the start
of its memory, and the new rows are another right behind that. So no kernel needs to know of a cache or
of its capacity, and the update works on every backend.
"""

from opdock import ops
from opdock.graph.building import apply, transposed
from opdock.graph.ir import Graph, Value
from opdock.graph.own_operators import append, base_of
from opdock.graph.passes.rewriting import Uses, rewritten
from opdock.graph.passes.target import Target


def to_stored_order(rank: int, axis: int) -> tuple[int, ...]:
    """Return the transpose that brings a cache's growing axis to the front."""
    return axis, *range(axis), *range(axis + 1, rank)


def from_stored_order(rank: int, axis: int) -> tuple[int, ...]:
    """Return the transpose that gives a stored cache the order of axes that the model knows."""
    return *range(1, axis + 1), 0, *range(axis + 1, rank)


def update_caches_in_place(graph: Graph, target: Target) -> Graph:
    """Replace the first concatenation that extends each cache by `Append`, and output it as stored."""
    if not graph.caches:
        return graph
    with_room = dict(graph.caches)
    stored_as: dict[Value, Value] = {}

    def appended(value: Value, uses: Uses) -> Value | None:
        past, *new = value.inputs
        stored = past.inputs[0] if past.op is ops.transpose else past
        axis = value.attrs["axis"] % value.rank
        order = from_stored_order(value.rank, axis)
        is_as_stored = past.attrs["perm"] == order if past.op is ops.transpose else not axis
        if len(new) != 1 or with_room.get(stored) != axis or not is_as_stored:
            return None
        del with_room[stored]
        longer = apply(append, stored, transposed(new[0], to_stored_order(value.rank, axis)))
        stored_as[result := transposed(longer, order)] = longer
        return result

    graph = rewritten(graph, {ops.concat: [appended]})
    outputs = {name: stored_as.get(value, value) for name, value in graph.outputs.items()}
    stored = {name for name, value in graph.outputs.items() if value in stored_as}
    return Graph(graph.inputs, outputs, graph.scope, graph.caches, stored)


def copy_appended_rows(graph: Graph, target: Target) -> Graph:
    """Add a copy before each `Append` whose new rows cannot be computed straight into the cache.

    Those are rows that lie elsewhere already, or that an output or another cache needs in its own memory.
    """
    if not graph.caches:
        return graph
    placed = {base_of(output) for output in graph.outputs.values()}
    needs_copy = []
    for value in graph.computed:
        if value.op is append:
            base = base_of(value.inputs[1])
            is_own_work = base.is_computed and not base.follows_from_sizes and base.op is not append
            needs_copy.append(not is_own_work or base in placed)
            placed.add(base)
    answers = iter(needs_copy)  # the rule meets the appends in the same order

    def with_copy(value: Value, uses: Uses) -> Value | None:
        return apply(append, value.inputs[0], apply(ops.concat, value.inputs[1])) if next(answers) else None

    return rewritten(graph, {append: [with_copy]})
