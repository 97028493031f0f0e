"""Find the rotary embedding, as exporters spell it out."""

from opdock import ops
from opdock.graph.ir.building import apply, inverse_permutation, reshape, transposed
from opdock.graph.ir.evaluation import evaluate
from opdock.graph.ir.nodes import Graph, Value
from opdock.graph.ir.own_operators import view
from opdock.graph.passes.rewriting import Uses, altered, either_way, rewritten
from opdock.graph.passes.target import Target

MAX_TABLE_STEPS = 8
"""A table of angles is followed back through this many nodes, to see that its two halves are equal."""


def match_rotary_embeddings(graph: Graph, target: Target) -> Graph:
    """Replace `x * cos + concat(-x[half:], x[:half]) * sin` by its operator."""
    if not any(value.op is ops.neg for value in graph.computed):
        return graph
    halves: dict[Value, Value | None] = {}  # all layers share their tables

    def half_of(table: Value) -> Value | None:
        if table not in halves:
            halves[table] = _repeated_half(table, MAX_TABLE_STEPS)
        return halves[table]

    def rotary(value: Value, uses: Uses) -> Value | None:
        for straight, crossed in either_way(value, ops.add):
            for turned, sines in either_way(crossed, ops.mul):
                x = _source_of_turned_halves(turned)
                for same, cosines in either_way(straight, ops.mul) if x else ():
                    fits = same is x and value.shape == x.shape and cosines.shape == sines.shape
                    if fits and cosines.shape[-1:] == same.shape[-1:] and same.dtype.kind not in "iu":
                        cos, sin = half_of(cosines), half_of(sines)
                        return _rotated(same, cos, sin) if cos and sin else None
        return None

    return rewritten(graph, {ops.add: [rotary]}, target)


def _rotated(x: Value, cos: Value, sin: Value) -> Value:
    """Apply the operator before any transpose of the heads, which may then cancel with a later one."""
    if x.op is not ops.transpose or (perm := x.attrs["perm"])[-1] != x.rank - 1:
        return apply(ops.rotary_embedding, x, cos, sin)
    inverse = inverse_permutation(perm)
    tables = (transposed(reshape(y, (1,) * (x.rank - y.rank) + y.shape), inverse) for y in (cos, sin))
    return transposed(apply(ops.rotary_embedding, x.inputs[0], *tables), perm)


def _is_along_last_axis(joined: Value) -> bool:
    return bool(joined.op is ops.concat and joined.attrs["axis"] in (-1, joined.rank - 1))


def _source_of_turned_halves(value: Value) -> Value | None:
    """Return `x`, if the value is `concat(-x[..., half:], x[..., :half])`."""
    if not _is_along_last_axis(value) or len(value.inputs) != 2 or value.inputs[0].op is not ops.neg:
        return None
    upper, lower = value.inputs[0].inputs[0], value.inputs[1]
    if upper.op is not ops.slice or lower.op is not ops.slice or upper.inputs != lower.inputs:
        return None
    x: Value = upper.inputs[0]
    half = lower.shape[-1]
    for part, start in ((lower, 0), (upper, half)):
        is_in_order = part.attrs["axes"] in ((-1,), (x.rank - 1,)) and part.attrs["steps"] in (None, (1,))
        if not is_in_order or part.attrs["starts"] != (start,) or 2 * part.shape[-1] != x.shape[-1]:
            return None
    return x


def _repeated_half(table: Value, steps: int) -> Value | None:
    """Return the first half of a table's last axis, if the second half is sure to repeat it."""
    half = table.shape[-1] // 2
    if table.is_constant:
        (array,) = evaluate([table])
        is_repeated = array[..., :half].tobytes() == array[..., half:].tobytes()
        return apply(ops.slice, table, starts=[0], stops=[half], axes=[-1]) if is_repeated else None
    if _is_along_last_axis(table) and table.inputs == table.inputs[:1] * 2:
        return table.sources[0]
    if not steps or not table.is_computed:
        return None
    source, *others = table.inputs
    keeps_columns = (
        table.op in (view, ops.cos, ops.sin, ops.cast)
        or (table.op is ops.mul and others[0].spec.size == 1)
        or (table.op is ops.gather and table.attrs["axis"] == 0 and source.rank > 1)
        or (table.op is ops.slice and table.attrs["axes"] and source.rank - 1 not in table.attrs["axes"])
    )
    if not keeps_columns or source.shape[-1:] != table.shape[-1:]:
        return None
    if (halved := _repeated_half(source, steps - 1)) is None:
        return None
    return reshape(halved, (*table.shape[:-1], half)) if table.op is view else altered(table, halved, *others)
