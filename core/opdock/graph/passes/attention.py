"""Find attention as exporters spell it out, and choose the layout that moves the least."""

import math
from typing import NamedTuple

from opdock import ops
from opdock.graph.ir.building import apply, reshape, transposed
from opdock.graph.ir.nodes import Graph, Value
from opdock.graph.ir.own_operators import view
from opdock.graph.passes.rewriting import Uses, altered, either_way, rewritten, scalar
from opdock.graph.passes.target import Target

SWAP_HEADS_AND_ROWS = 0, 2, 1, 3
"""This turns BHSD into BSHD, and back."""
FROM_CACHE_ORDER, TO_CACHE_ORDER = (1, 2, 0, 3), (2, 0, 1, 3)
"""A session stores keys and values with the sequence first, as SBHD."""
HIDING = -1e30
"""Adding a number at or below this to a score leaves nothing of the score."""
MAX_MASKS = 2


def match_attention(graph: Graph, target: Target) -> Graph:
    """Replace `softmax(q @ k * scale + mask) @ v`, with the heads on axis 1, by its operator."""
    return rewritten(graph, {ops.matmul: [_attention]}, target)


def choose_attention_layouts(graph: Graph, target: Target) -> Graph:
    """Let attention read keys and values where they lie: by rows, in a cache, or not yet repeated."""
    return rewritten(graph, {ops.attention: [_in_place]}, target)


class _Scores(NamedTuple):
    """Scores, as a product of queries and keys that is scaled and then has masks added."""

    product: Value
    scale: float
    masks: list[Value]


def _attention(value: Value, uses: Uses) -> Value | None:
    if not _is_plain_product(value) or value.rank != 4 or value.dtype.itemsize <= 2:
        return None
    weights, v = value.inputs[:2]
    masked_out, readers = math.nan, 1
    if uses[weights] == 1 and (unguarded := _without_nan_guard(weights)):
        weights, masked_out, readers = unguarded, 0.0, 2
    if weights.op is not ops.softmax or weights.attrs["axis"] not in (-1, 3) or uses[weights] > readers:
        return None
    if not (scores := _parsed_scores(weights.inputs[0], uses, MAX_MASKS)):
        return None
    (q, q_scale), (keys, k_scale) = map(_without_scale, scores.product.inputs[:2])
    if any(x.rank != 4 or 0 in x.shape or x.shape[0] != value.shape[0] for x in (q, keys, v)):
        return None
    k, late_scale = _without_scale(_keys_by_rows(keys))
    scale = scores.scale * q_scale * k_scale * late_scale
    if q.shape[1] != value.shape[1] or k.shape[1] != v.shape[1] or not 2.0**-126 <= abs(scale) < 2.0**126:
        return None
    mask = apply(ops.add, *scores.masks) if len(scores.masks) > 1 else next(iter(scores.masks), None)
    if mask and mask.shape[-1:] != k.shape[2:3]:
        return None
    return apply(ops.attention, q, k, v, mask, scale=scale, masked_out=masked_out)


def _without_nan_guard(weights: Value) -> Value | None:
    """Return `p` of `where(isnan(p), 0, p)`, by which torch's exporter clears a row that is wholly masked."""
    if weights.op is not ops.where:
        return None
    condition, zero, unguarded = weights.inputs
    is_guard = condition.op is ops.isnan and condition.inputs[0] is unguarded and scalar(zero) == 0
    return unguarded if is_guard and weights.rank == unguarded.rank else None


def _parsed_scores(scores: Value, uses: Uses, masks_left: int) -> _Scores | None:
    """Read scores as a product with added masks. A Where on them is none, since it also hides NaNs."""
    if uses[scores] > 1:
        return None
    product, scale = _without_scale(scores)
    if _is_plain_product(product):
        return _Scores(product, scale, []) if uses[product] == 1 else None
    for inner, mask in either_way(scores, ops.add) if masks_left else ():
        if (parsed := _parsed_scores(inner, uses, masks_left - 1)) and inner.shape == scores.shape:
            # Two masks are added to each other first, which is the same only if one of them merely hides.
            if parsed.masks and not any(map(_only_hides, (*parsed.masks, mask))):
                return None
            return parsed._replace(masks=[*parsed.masks, mask])
    return None


def _only_hides(mask: Value) -> bool:
    return mask.op is ops.where and all(scalar(x) == 0 or scalar(x) <= HIDING for x in mask.inputs[1:])


def _is_plain_product(value: Value) -> bool:
    return value.op is ops.matmul and not any(value.inputs[2:]) and value.attrs["activation"] == "none"


def _without_scale(value: Value) -> tuple[Value, float]:
    """Return a value as another of the same rank, and the number by which that is multiplied."""
    # Outside these bounds, the divisor's reciprocal is no normal float32.
    if value.op is ops.div and 2.0**-126 <= scalar(value.inputs[1]) < 2.0**126:
        pairs = [(value.inputs[0], 1 / scalar(value.inputs[1]))]
    else:
        pairs = [(x, scalar(factor)) for x, factor in either_way(value, ops.mul)]
    return next(((x, n) for x, n in pairs if math.isfinite(n) and x.rank == value.rank), (value, 1.0))


def _keys_by_rows(keys: Value) -> Value:
    """Undo the transpose of the keys. One exporter merges the batch and the heads for that."""
    inner = keys.inputs[0] if keys.op is view else keys
    if inner.op is ops.transpose and inner.attrs["perm"] == (0, 2, 1) and inner.shape[1:] == keys.shape[2:]:
        return reshape(inner.inputs[0], (*keys.shape[:2], keys.shape[3], keys.shape[2]))
    return transposed(keys, (0, 1, 3, 2))


def _without_repeated_heads(x: Value) -> Value:
    """Return keys or values as they were before each head was repeated, which the operator does by itself."""
    spread = x.inputs[0] if x.op is view else x
    if spread.op is not ops.expand or spread.inputs[0].rank != spread.rank:
        return x
    source: Value = spread.inputs[0]
    grown = [axis for axis, size in enumerate(source.shape) if size != spread.shape[axis]]
    batch, heads, rows, depth = x.shape
    if len(grown) != 1 or math.prod(spread.shape[grown[0] + 1 :]) != rows * depth:
        return x
    copies = spread.shape[grown[0]]
    return x if heads % copies else reshape(source, (batch, heads // copies, rows, depth))


def _is_transposed(x: Value, perm: tuple[int, ...]) -> bool:
    return bool(x.op is ops.transpose and x.attrs["perm"] == perm)


def _in_place(value: Value, uses: Uses) -> Value | None:
    if value.attrs["layout"] != "BHSD" or any(0 in x.shape for x in value.sources):
        return None
    q, k, v, mask = value.inputs
    shared = [_without_repeated_heads(x) for x in (k, v)]
    if shared[0].shape[1] == shared[1].shape[1]:
        k, v = shared
    if _is_transposed(k, FROM_CACHE_ORDER) and _is_transposed(v, FROM_CACHE_ORDER):
        return _on_cache(value, q, k, v, mask)
    if _is_transposed(v, SWAP_HEADS_AND_ROWS):  # then these transposes cancel with the model's
        by_rows = altered(
            value, *(transposed(x, SWAP_HEADS_AND_ROWS) for x in (q, k, v)), mask, layout="BSHD"
        )
        return transposed(by_rows, SWAP_HEADS_AND_ROWS)
    return None if (k, v) == value.inputs[1:3] else altered(value, q, k, v, mask)


def _on_cache(value: Value, q: Value, k: Value, v: Value, mask: Value | None) -> Value:
    """Attend to a cache in the order SBHD. That is BSHD with a batch of one, which has the heads of all."""
    batch, heads, queries, value_depth = value.shape

    def as_one_batch(x: Value) -> Value:
        return reshape(transposed(x, TO_CACHE_ORDER), (1, x.shape[2], batch * x.shape[1], x.shape[3]))

    if mask and batch != 1 and math.prod(mask.shape[:-2]) != 1:
        for_each_head = apply(ops.expand, mask, shape=(batch, heads, 1, 1))
        mask = reshape(for_each_head, (1, batch * heads, *mask.shape[-2:]))
    attended = altered(value, *map(as_one_batch, (q, k, v)), mask, layout="BSHD")
    return transposed(reshape(attended, (queries, batch, heads, value_depth)), FROM_CACHE_ORDER)
