"""Rules for attention and the rotary embedding. Their rarer options are left to ONNX's function bodies."""

import math

import numpy as np

from opdock import ops
from opdock.graph.ir.building import apply, like, reshape
from opdock.graph.ir.nodes import Value
from opdock.opset.lowering.shapes import expanded, padded
from opdock.opset.nodes import Node, Rule
from opdock.plugin import UnsupportedError


def split_heads(x: Value, heads: int) -> Value:
    """Reshape from [batch, sequence, hidden] to BSHD."""
    return reshape(x, (*x.shape[:2], heads, x.shape[2] // heads))


def swap_heads_and_rows(x: Value) -> Value:
    """Transpose between BSHD and BHSD."""
    return apply(ops.transpose, x, perm=(0, 2, 1, 3))


def merge_heads(x: Value) -> Value:
    """Turn BHSD into [batch, sequence, hidden]."""
    batch, heads, length, depth = x.shape
    return reshape(swap_heads_and_rows(x), (batch, length, heads * depth))


def _additive(node: Node, mask: Value, q: Value, keys: int) -> Value:
    """Return the mask as numbers to add to the scores, with one along its last axis for each key."""
    if mask.dtype == np.bool_:
        mask = apply(ops.where, mask, like(q, 0), like(q, -math.inf))
    if mask.dtype != q.dtype:
        raise UnsupportedError(f"its mask is {mask.dtype}")
    if node.opset < 24 or not mask.rank:  # only from opset 24 on does a short mask hide the later keys
        return expanded(mask, [keys])
    after = [0] * (mask.rank - 1) + [max(keys - mask.shape[-1], 0)]
    return padded(mask, [0] * mask.rank, after, value=-math.inf)


def _attention(
    node: Node,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
) -> list[Value]:
    for name, default in {"softcap": 0.0, "left_window_size": -1, "right_window_size": -1}.items():
        node.require(name, default)
    if lengths or v.dtype != q.dtype:
        raise UnsupportedError("it has nonpad_kv_seqlen, or values of another dtype")
    is_flat = q.rank == 3
    if is_flat:
        heads = node.attrs["q_num_heads"], *[node.attrs["kv_num_heads"]] * 2
        q, k, v = map(swap_heads_and_rows, map(split_heads, (q, k, v), heads))
    if past_key and past_value:
        k, v = apply(ops.concat, past_key, k, axis=2), apply(ops.concat, past_value, v, axis=2)
    causal, offset = node.attrs.get("is_causal", 0), past_key.shape[2] if past_key else 0
    mask = mask and _additive(node, mask, q, k.shape[2])
    y = apply(ops.attention, q, k, v, mask, scale=node.attrs.get("scale"), causal=causal, offset=offset)
    return [merge_heads(y) if is_flat else y, k, v]


def _rotary(node: Node, x: Value, cos: Value, sin: Value, positions: Value | None = None) -> Value:
    by_heads = x if x.rank == 4 else split_heads(x, node.attrs["num_heads"])
    pairs = (node.attrs.get("rotary_embedding_dim") or by_heads.shape[3]) // 2
    if cos.shape[-1] != pairs:
        raise ValueError(
            f"the caches have {cos.shape[-1]} angles; give half of rotary_embedding_dim, {pairs}"
        )

    def angles(cache: Value) -> Value:
        batch, length, count = (cache := apply(ops.gather, cache, positions) if positions else cache).shape
        return reshape(cache, (batch, 1, length, count) if x.rank == 4 else (batch, length, 1, count))

    interleaved = node.attrs.get("interleaved", 0)
    return reshape(
        apply(ops.rotary_embedding, by_heads, angles(cos), angles(sin), interleaved=interleaved), x.shape
    )


RULES: dict[str, Rule] = {"Attention": _attention, "RotaryEmbedding": _rotary}
