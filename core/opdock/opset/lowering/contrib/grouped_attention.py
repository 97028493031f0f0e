"""The rule for GroupQueryAttention: rotate the queries and keys, extend the cache, and attend.

Each sequence of a batch has a length of its own, and its new rows follow its last valid one. Usually all fill
their cache, so the new rows are simply joined to it, which a session does in place. The lengths are data,
so telling that takes a graph break, which the layers of a model share.
"""

import math

import numpy as np

from opdock import ops
from opdock.graph.ir.building import apply, cast, from_sizes, indices_below, like, reshape
from opdock.graph.ir.nodes import Value
from opdock.graph.ir.shape_arithmetic import MAX_ELEMENTS
from opdock.opset.lowering.shapes import padded, parts_along
from opdock.opset.lowering.transformers import merge_heads, swap_heads_and_rows
from opdock.opset.nodes import Node, Rule, malformed, numbers


def _by_heads(node: Node, query: Value, key: Value | None, value: Value | None) -> list[Value]:
    """Return the queries, keys and values as BSHD. Without the last two, `query` holds all three."""
    heads, shared_heads = node.attrs["num_heads"], node.attrs["kv_num_heads"]
    if min(heads, shared_heads) < 1 or heads % shared_heads or bool(key) != bool(value):
        raise malformed(
            node,
            f"it has num_heads={heads} and kv_num_heads={shared_heads}; give a positive multiple of the "
            "second for the first, and both its key and its value, or neither",
        )
    heads_in_query = heads if key else heads + 2 * shared_heads
    if query.rank != 3 or query.shape[2] % heads_in_query:
        raise ValueError(f"its query is {query.spec}; give [batch, sequence, {heads_in_query} * head size]")
    depth, counts = query.shape[2] // heads_in_query, (heads, shared_heads, shared_heads)
    parts = [query, key, value] if key and value else parts_along(query, 2, [n * depth for n in counts])
    return [
        reshape(part, (*query.shape[:2], count, depth)) for part, count in zip(parts, counts, strict=True)
    ]


def _ragged_starts(last_positions: Value, new: int, old: int, total: int) -> Value | None:
    """Return where the new rows of each sequence begin, as [batch, 1], or None if all begin at row `old`."""
    # The numbers in a longer vector would each need a graph of their own.
    if last_positions.spec.size <= MAX_ELEMENTS:
        lengths = [last + 1 for last in numbers(last_positions)]
        if not all(new <= length <= total for length in lengths):
            raise ValueError(
                f"its sequences have the lengths {[*map(int, lengths)]}; give each one from {new} "
                f"to {total}, by an attention mask that is 1 for each valid position"
            )
        # This is one comparison, so that one graph serves whichever sequences are short.
        if sum(lengths) == len(lengths) * (old + new):
            return None
    lasts = reshape(cast(last_positions, np.int64), (last_positions.spec.size, 1))
    starts = apply(ops.sub, lasts, from_sizes([new - 1], ()))
    latest = from_sizes([total - new], ())
    is_valid = apply(
        ops.equal, starts, apply(ops.minimum, apply(ops.maximum, starts, like(starts, 0)), latest)
    )
    return apply(ops.where, is_valid, starts, like(starts, -(2**40)))  # a gather then refuses a bad length


def _given_positions(given: Value, batch: int, new: int, is_prompt: bool) -> Value:
    """Read `position_ids` as ONNX Runtime does, for which a prompt's positions count up from the first."""
    if given.rank != 2 or given.shape[0] != batch or given.shape[1] < new:
        raise ValueError(f"its position_ids is {given.spec}; give the shape {[batch, new]}")
    rows, columns = (1, 1) if is_prompt else (batch, new)
    read = apply(ops.slice, reshape(given, [given.spec.size]), starts=[0], stops=[rows * columns], axes=[0])
    read = reshape(read, (rows, columns))
    return apply(ops.add, read, indices_below(new)) if is_prompt else read


def _rotated(node: Node, x: Value, cos: Value, sin: Value, positions: Value) -> Value:
    """Turn BSHD queries or keys by the angles at their positions, which are [batch or 1, sequence]."""
    angles = (
        reshape(apply(ops.gather, table, positions), (*positions.shape, 1, table.shape[1]))
        for table in (cos, sin)
    )
    return apply(ops.rotary_embedding, x, *angles, interleaved=bool(node.attrs.get("rotary_interleaved")))


def _written_at(past: Value, rows: Value, starts: Value, length: int) -> Value:
    """Return a BHSD cache this long: each sequence's old rows up to its start, the new ones, and zeros."""
    (batch, heads, old, depth), new = past.shape, rows.shape[2]
    joined = padded(apply(ops.concat, past, rows, axis=2), [0] * 4, [0, 0, 1, 0])
    places = indices_below(length)
    among_new = apply(ops.minimum, apply(ops.sub, places, starts), from_sizes([new], ()))
    after_old = apply(
        ops.where,
        apply(ops.less, starts, like(starts, 0)),
        starts,
        apply(ops.add, among_new, from_sizes([old], ())),
    )
    sources = apply(ops.where, apply(ops.less, places, starts), places, after_old)
    firsts = apply(ops.mul, indices_below(batch * heads), from_sizes([old + new + 1], ()))
    row_numbers = apply(ops.add, reshape(firsts, (batch, heads, 1)), reshape(sources, (batch, 1, length)))
    return apply(ops.gather, reshape(joined, (batch * heads * (old + new + 1), depth)), row_numbers)


def _mask(positions: Value, keys: int, window: int, template: Value) -> Value:
    """Return what hides from each query the later keys, and those before a window that ends with its own."""
    distances = apply(
        ops.sub, reshape(positions, (positions.shape[0], 1, positions.shape[1], 1)), indices_below(keys)
    )
    is_seen = apply(ops.greater_equal, distances, like(distances, 0))
    if window >= 0:
        is_seen = apply(ops.bitwise_and, is_seen, apply(ops.less, distances, like(distances, window)))
    return apply(ops.where, is_seen, like(template, 0), like(template, -math.inf))


def _group_query_attention(
    node: Node,
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_positions: Value,
    total_length: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    given_positions: Value | None = None,
) -> list[Value]:
    q, k, v = _by_heads(node, query, key, value)
    (batch, new, _, _), total = q.shape, node.integer("total_sequence_length", total_length)
    old = past_key.shape[2] if past_key and past_value else 0
    if last_positions.spec.size != batch or not new <= total <= old + new:
        raise ValueError(
            f"it has {old} old and {new} new positions in a batch of {batch}, a total length of {total}, and "
            f"{last_positions.spec.size} lengths; give an attention mask of shape {[batch, old + new]}"
        )
    # A prompt has no valid old rows, and any padding follows it, where no valid query looks.
    is_prompt = total == new
    first = 0 if is_prompt else old
    starts = None if is_prompt else _ragged_starts(last_positions, new, old, total)
    positions = apply(ops.add, starts or from_sizes([first], (1, 1)), indices_below(new))
    if node.attrs.get("do_rotary"):
        if not cos or not sin or cos.rank != 2:
            raise malformed(
                node, "it has do_rotary; give it a cos_cache and a sin_cache of shape [positions, pairs]"
            )
        turns = _given_positions(given_positions, batch, new, is_prompt) if given_positions else positions
        q, k = (_rotated(node, x, cos, sin, turns) for x in (q, k))
    q, k, v = map(swap_heads_and_rows, (q, k, v))

    def present(past: Value | None, rows: Value) -> Value:
        if past and starts:
            return _written_at(past, rows, starts, max(total, old))
        # A model may leave the head size open, so that an empty cache does not have it.
        if not past or (is_prompt and (old or past.shape[3] != rows.shape[3])):
            return padded(rows, [0] * 4, [0, 0, max(old - new, 0), 0])
        return apply(ops.concat, past, rows, axis=2)

    k, v, window = present(past_key, k), present(past_value, v), node.attrs.get("local_window_size", -1)
    mask = _mask(positions, k.shape[2], window, q) if starts or 0 <= window < total else None
    y = apply(ops.attention, q, k, v, mask, scale=node.attrs.get("scale") or None, causal=True, offset=first)
    return [merge_heads(y), k, v]


RULES: dict[str, Rule] = {"GroupQueryAttention": _group_query_attention}
