"""Rules for ONNX Runtime's Attention and QAttention, which project their input, and MultiHeadAttention.

All work on BHSD, as exporters do. The graph passes then cancel the transposes, and append to caches in place.
"""

import math
from collections.abc import Sequence

from opdock import ops
from opdock.graph.ir.building import apply, cast, reshape, widen
from opdock.graph.ir.nodes import Value
from opdock.opset.lowering.contrib.masks import additive_mask
from opdock.opset.lowering.contrib.operands import check_floats, check_input, check_weights
from opdock.opset.lowering.quantised import scaled_integer_product
from opdock.opset.lowering.shapes import parts_along
from opdock.opset.lowering.transformers import merge_heads, split_heads, swap_heads_and_rows
from opdock.opset.nodes import Node, Rule, malformed
from opdock.plugin import UnsupportedError


def _head_count(node: Node) -> int:
    heads: int = node.attrs["num_heads"]
    if heads < 1:
        raise malformed(node, f"its num_heads is {heads}, but must be 1 or more")
    return heads


def _as_bhsd(x: Value, heads: int) -> Value:
    if not x.shape[2] or x.shape[2] % heads:
        raise ValueError(f"it is given {x.spec} for {heads} heads; give a last axis that they divide")
    return swap_heads_and_rows(split_heads(x, heads))


def _columns(x: Value, sizes: Sequence[int]) -> list[Value]:
    """Cut the last axis into parts of these sizes."""
    return parts_along(x, x.rank - 1, sizes)


def _attended(
    node: Node, q: Value, k: Value, v: Value, mask: Value | None, score_bias: Value | None, past_length: int
) -> Value:
    """Attend on BHSD, where the keys and values include the past, and return [batch, sequence, hidden]."""
    queries, keys = q.shape[2], k.shape[2]
    is_causal = node.attrs.get("unidirectional", 0) == 1
    if is_causal and keys > past_length + queries:
        # ONNX Runtime shows the last query every key. For several queries, that is no causal mask.
        if queries > 1:
            raise UnsupportedError("unidirectional=1 with several queries and more new keys than that")
        is_causal = False
    added = additive_mask(node, q, keys, mask, score_bias)
    operands = (cast(x, added.dtype if added else q.dtype) for x in (q, k, v))
    scale = node.attrs.get("scale") or None  # 0 stands for the default
    offset = past_length if is_causal else 0
    y = apply(
        ops.attention, *operands, added, scale=scale, causal=is_causal, offset=offset, masked_out=math.nan
    )
    return cast(merge_heads(y), q.dtype)


def _hidden_sizes(node: Node, weights: Value) -> list[int]:
    """Return how many columns of the merged weights make the queries, the keys and the values."""
    check_weights(node, "weights", weights, ("input size", "columns"))
    heads, columns = _head_count(node), weights.shape[1]
    sizes: list[int] = node.attrs.get("qkv_hidden_sizes") or [columns // 3] * 3
    are_whole_heads = all(
        not isinstance(size, float | str) and size > 0 and not size % heads for size in sizes
    )
    if len(sizes) != 3 or not are_whole_heads or sizes[0] != sizes[1] or sum(sizes) != columns:
        raise malformed(
            node,
            f"the {columns} columns of its weights split into {sizes}, but must make three multiples of its "
            f"{heads} heads, of which the first two are equal",
        )
    return sizes


def _self_attention(
    node: Node, projections: Sequence[Value], mask: Value | None, past: Value | None, score_bias: Value | None
) -> list[Value]:
    """Attend with a cache that holds both the keys and the values, along a first axis of 2."""
    q, k, v = (_as_bhsd(x, _head_count(node)) for x in projections)
    if not past and not any(node.outputs[1:]):
        return [_attended(node, q, k, v, mask, score_bias, 0)]
    if k.shape[3] != v.shape[3]:
        raise malformed(node, "it has a past or a present, which needs its qkv_hidden_sizes to be equal")
    batch, heads, _, depth = k.shape
    check_input("past", past, (2, batch, heads, "past length", depth))
    present = apply(ops.concat, *(reshape(x, (1, *x.shape)) for x in (k, v)), axis=0)
    if past:
        present = apply(ops.concat, past, present, axis=3)
        halves = (apply(ops.slice, present, starts=[half], stops=[half + 1]) for half in range(2))
        k, v = (reshape(half, present.shape[1:]) for half in halves)
    return [_attended(node, q, k, v, mask, score_bias, past.shape[3] if past else 0), present]


def _attention(
    node: Node,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    score_bias: Value | None = None,
) -> list[Value]:
    sizes = _hidden_sizes(node, weights)
    check_weights(node, "bias", bias, weights.shape[1:])
    check_floats(x, weights, bias, past, score_bias)
    check_input("input", x, ("batch", "sequence", weights.shape[0]))
    if weights.is_constant:  # they are cut only once, while a product's result would be cut in each run
        biases = _columns(bias, sizes) if bias else [None] * 3
        parts = zip(_columns(weights, sizes), biases, strict=True)
        projections = [apply(ops.matmul, x, *part) for part in parts]
    else:
        projections = _columns(apply(ops.matmul, x, weights, bias), sizes)
    return _self_attention(node, projections, mask, past, score_bias)


def _quantised_attention(
    node: Node,
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: Value | None = None,
) -> list[Value]:
    """Lower QAttention, in which only the projection is a product of integers."""
    sizes = _hidden_sizes(node, weights)
    check_weights(node, "bias", bias, weights.shape[1:])
    for name, each in {"weight_scale": weight_scale, "weight_zero_point": weight_zero}.items():
        if each and each.shape not in ((), (1,)):
            check_weights(node, name, each, weights.shape[1:])
    for name, each in {"input_scale": x_scale, "input_zero_point": x_zero}.items():
        check_input(name, each, (), (1,))
    check_floats(bias, x_scale, weight_scale, past)
    check_input("input", x, ("batch", "sequence", weights.shape[0]))

    def projected(matrix: Value, shift: Value, scale: Value, zero: Value | None = None) -> Value:
        product = scaled_integer_product(node, x, matrix, x_scale, scale, x_zero, zero)
        return cast(apply(ops.add, product, widen(shift)), bias.dtype)

    by_column = [weights, bias, weight_scale, *filter(None, [weight_zero])]
    if weights.is_constant:
        parts = (_columns(each, sizes) if each.spec.size > 1 else [each] * 3 for each in by_column)
        projections = [*map(projected, *parts)]
    else:
        projections = _columns(projected(*by_column), sizes)
    return _self_attention(node, projections, mask, past, None)


def _with_biases(node: Node, q: Value, k: Value, v: Value, bias: Value) -> tuple[Value, Value, Value]:
    """Add the merged bias. Keys and values that are BHSD come from a cache, and have had theirs added."""
    value_size = v.shape[2] if v.rank == 3 else v.shape[1] * v.shape[3]
    sizes = q.shape[2], q.shape[2], value_size
    check_weights(node, "bias", bias, ("columns",))
    check_input("bias", bias, (sum(sizes),))
    pairs = zip((q, k, v), _columns(bias, sizes), strict=True)
    q, k, v = (apply(ops.add, x, part) if x.rank == 3 else x for x, part in pairs)
    return q, k, v


def _multi_head_attention(
    node: Node,
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    score_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
) -> list[Value]:
    if not k or not v:
        raise UnsupportedError(f"its values packed into its {'key' if k else 'query'}")
    if bool(past_key) != bool(past_value):
        raise malformed(node, "it has one of past_key and past_value, but needs both or neither")
    heads = _head_count(node)
    check_floats(q, k, v, bias, score_bias, past_key, past_value)
    check_input("query", q, ("batch", "sequence", "hidden size"))
    batch, _, hidden = q.shape
    check_input("key", k, (batch, "length", hidden), (batch, heads, "length", hidden // heads))
    check_input("value", v, (*k.shape[:-1], "value size"))
    if bias:
        q, k, v = _with_biases(node, q, k, v, bias)
    q, k, v = (_as_bhsd(x, heads) if x.rank == 3 else x for x in (q, k, v))
    if past_key and past_value:
        check_input("past_key", past_key, (batch, heads, "past length", k.shape[3]))
        check_input("past_value", past_value, (*past_key.shape[:3], v.shape[3]))
        k, v = apply(ops.concat, past_key, k, axis=2), apply(ops.concat, past_value, v, axis=2)
    return [_attended(node, q, k, v, mask, score_bias, past_key.shape[2] if past_key else 0), k, v]


RULES: dict[str, Rule] = {
    "Attention": _attention,
    "MultiHeadAttention": _multi_head_attention,
    "QAttention": _quantised_attention,
}
