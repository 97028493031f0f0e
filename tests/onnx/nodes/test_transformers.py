"""Attention in all its forms, and the rotary embedding."""

import numpy as np
import pytest
from hypothesis import strategies as st
from onnx import parser

from support.node_draws import FLAGS, code_of, exact, rounded, run_node, shapes_within
from support.nodes import node_test, tensors

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SIDES = st.integers(1, 3)


def packed(x):
    """From [batch, heads, sequence, depth] to [batch, sequence, heads * depth]."""
    return x.transpose(0, 2, 1, 3).reshape(x.shape[0], x.shape[2], x.shape[1] * x.shape[3])


def softmax(scores):
    """A row that is wholly masked gives zeros."""
    return np.nan_to_num(np.exp(scores - np.logaddexp.reduce(scores, -1, keepdims=True)))


def rarely(values):
    """Most nodes lack each rare option, so that many lack them all, and run on the attention operator."""
    return st.tuples(st.integers(0, 4), st.sampled_from(values)).map(
        lambda pair: pair[1] if pair[0] == 4 else None
    )


def draw_scale(draw, form):
    """ONNX's function bodies take the scale's root in float32, so for float64 that root is kept exact."""
    return 0.25 if form.dtype == float else draw(st.sampled_from([None, 0.25]))


def draw_queries_keys_and_values(draw, dtype):
    batch, shared_heads, queries, keys, depth, value_depth = (draw(SIDES) for _ in range(6))
    q = draw(tensors(dtype, (batch, shared_heads * draw(st.integers(1, 2)), queries, depth)))
    k = draw(tensors(dtype, (batch, shared_heads, keys + draw(st.integers(0, 2)), depth)))
    return q, k, draw(tensors(dtype, (*k.shape[:3], value_depth)))


@node_test("Attention", examples=3)
def test_attention(draw, form):
    q, k, v = draw_queries_keys_and_values(draw, form.dtype)
    (batch, heads, queries, depth), keys = q.shape, k.shape[2]
    past = draw(st.integers(0, keys - 1))
    lengths = None
    if form.opset >= 24 and not past and draw(rarely([True])):
        lengths = np.int64([draw(st.integers(1, keys)) for _ in range(batch)])
    attrs = {
        "scale": draw_scale(draw, form),
        "is_causal": draw(FLAGS),
        "softcap": draw(rarely([2.0])),
        "softmax_precision": draw(rarely([code_of(np.float32)])) if form.dtype != float else None,
        "qk_matmul_output_mode": draw(rarely(range(4))),
    }
    if form.has("left_window_size"):
        attrs["left_window_size"] = draw(rarely([-1, 0, 1]))
        attrs["right_window_size"] = None if attrs["is_causal"] else draw(rarely([-1, 0, 1]))

    bias, mask = np.zeros((batch, heads, queries, keys)), None
    if mask_dtype := draw(st.sampled_from([None, "bool", form.dtype.name])):
        shortest = 1 if lengths is None else int(lengths.max())
        width = draw(st.sampled_from([keys, 1]) if form.opset < 24 else st.integers(shortest, keys))
        mask = draw(tensors(mask_dtype, (*draw(shapes_within(bias.shape[:3])), width)))
        addend = np.where(mask, 0, -np.inf) if mask_dtype == "bool" else exact(mask)
        bias[..., : keys if form.opset < 24 else width] += addend
        bias[..., keys if form.opset < 24 else width :] = -np.inf
    for sample, _, query, key in np.ndindex(batch, 1, queries, keys):
        position = query + (past if lengths is None else lengths[sample] - queries)
        left, right = (
            attrs.get("left_window_size"),
            0 if attrs["is_causal"] else attrs.get("right_window_size"),
        )
        is_outside = (left not in (None, -1) and key < position - left) or (
            right not in (None, -1) and key > position + right
        )
        if is_outside or (lengths is not None and key >= lengths[sample]):
            bias[sample, :, query, key] = -np.inf

    all_keys, all_values = (exact(x).repeat(heads // k.shape[1], 1) for x in (k, v))
    scores = exact(q) @ all_keys.mT * (attrs["scale"] or depth**-0.5)
    capped = attrs["softcap"] * np.tanh(scores / attrs["softcap"]) if attrs["softcap"] else scores
    steps = scores, capped, capped + bias, softmax(capped + bias)
    y, new = steps[3] @ all_values, [q, k[:, :, past:], v[:, :, past:]]
    if draw(st.booleans()):
        y, new = packed(y), [*map(packed, new)]
        attrs |= {"q_num_heads": heads, "kv_num_heads": k.shape[1]}
    caches = [k[:, :, :past], v[:, :, :past]] if past else [None, None]
    wanted = [y, k, v] if past else [y]
    if past and attrs["qk_matmul_output_mode"] is not None:
        wanted.append(steps[attrs["qk_matmul_output_mode"]])
    departure = None
    if mask is not None and mask.shape[-2:] != (queries, keys):
        departure = "it refuses most masks that broadcast over the queries or are short of keys"
    elif attrs["is_causal"] and past and queries == 1:
        departure = "it lets a lone query that follows a past see every key"
    elif len(wanted) == 4 and np.isinf(wanted[3]).any():
        departure = "its masked scores are the lowest finite number"
    node = form.node(*new, mask, *caches, lengths, outputs=len(wanted), **attrs)
    return node.giving(*(rounded(x, q.dtype) for x in wanted), unlike_runtime=departure).with_scale(4)


@node_test("ai.onnx.preview.FlexAttention")
def test_flex_attention(draw, form):
    q, k, v = draw_queries_keys_and_values(draw, form.dtype)
    scale = draw_scale(draw, form)
    kind = "double" if form.dtype == float else "float"
    doubling = parser.parse_graph(f"doubling ({kind}[b,h,q,k] x) => ({kind}[b,h,q,k] y) {{ y = Add(x, x) }}")
    score_mod, prob_mod = (draw(st.sampled_from([None, doubling])) for _ in range(2))
    all_keys, all_values = (exact(x).repeat(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = exact(q) @ all_keys.mT * (scale or q.shape[3] ** -0.5) * (2 if score_mod else 1)
    y = rounded(softmax(scores) * (2 if prob_mod else 1) @ all_values, q.dtype)
    node = form.node(q, k, v, scale=scale, score_mod=score_mod, prob_mod=prob_mod)
    return node.giving(y, unlike_runtime="it lacks the op type").with_scale(4)


@node_test("LinearAttention", examples=0.5)
def test_linear_attention(draw, form):
    batch, length, key_heads, depth, value_depth = (draw(st.integers(1, 2)) for _ in range(5))
    has_value_heads = form.has("v_num_heads") and draw(st.booleans())
    heads = key_heads * draw(st.integers(1, 2))
    query_heads, value_heads = (key_heads, heads) if has_value_heads else (heads, key_heads)
    rule = draw(st.sampled_from([None, "linear", "gated", "delta", "gated_delta"]))

    def per_token(count, width):
        return draw(tensors(form.dtype, (batch, count, length, width), ["ties"])) / form.dtype.type(2)

    q, k, v = per_token(query_heads, depth), per_token(key_heads, depth), per_token(value_heads, value_depth)
    decay = (
        -abs(per_token(value_heads, draw(st.sampled_from([1, depth]))))
        if "gated" in (rule or "gated")
        else None
    )
    beta = per_token(draw(st.sampled_from([1, value_heads])), 1) if "delta" in (rule or "delta") else None
    past = draw(st.none() | tensors(form.dtype, (batch, value_heads, depth, value_depth)))
    state = np.zeros((batch, value_heads, depth, value_depth)) if past is None else exact(past)
    y, scale = np.zeros((batch, heads, length, value_depth)), draw(st.sampled_from([None, 0.25]))
    for t in range(length):
        key, update = exact(k)[:, :, t, :, None].repeat(value_heads // key_heads, 1), exact(v)[:, :, t, None]
        state = state if decay is None else np.exp(exact(decay)[:, :, t, :, None]) * state
        update = update if beta is None else exact(beta)[:, :, t, None] * (update - key.mT @ state)
        state = state + key @ update
        query = exact(q)[:, :, t, None].repeat(heads // query_heads, 1)
        y[:, :, t] = (scale or depth**-0.5) * (query @ state.repeat(heads // value_heads, 1))[:, :, 0]
    attrs = {"q_num_heads": query_heads, "kv_num_heads": key_heads, "update_rule": rule, "scale": scale}
    gates = (None if gate is None else packed(gate) for gate in (decay, beta))
    node = form.node(
        *map(packed, (q, k, v)),
        past,
        *gates,
        outputs=2,
        v_num_heads=heads if has_value_heads else None,
        **attrs,
    )
    return node.giving(rounded(packed(y), q.dtype), rounded(state, q.dtype)).with_scale(4)


@node_test("RotaryEmbedding")
def test_rotary_embedding(draw, form):
    batch, heads, length, pairs = (draw(SIDES) for _ in range(4))
    spare, interleaved = draw(st.sampled_from([0, 2])), draw(FLAGS)
    x = draw(tensors(form.dtype, (batch, heads, length, 2 * pairs + spare)))
    positions = draw(st.none() | tensors(np.int64, (batch, length)).map(lambda numbers: numbers % 4))
    cos, sin = (
        draw(tensors(form.dtype, (batch, length, pairs) if positions is None else (4, pairs))) for _ in "cs"
    )
    turns = exact(cos) + 1j * exact(sin)
    turns, y = (turns if positions is None else turns[positions])[:, None], exact(x)
    for pair in range(pairs):
        first, second = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + pairs)
        turned = (y[..., first] + 1j * y[..., second]) * turns[..., pair]
        y[..., first], y[..., second] = turned.real, turned.imag
    attrs = {"interleaved": interleaved, "rotary_embedding_dim": 2 * pairs if spare else None}
    if draw(st.booleans()):
        x, y, attrs["num_heads"] = packed(x), packed(y), heads
    return form.node(x, cos, sin, positions, **attrs).giving(rounded(y, x.dtype)).with_scale(8)


@pytest.mark.parametrize(("opset", "wanted"), [(23, 2), (24, 1)])
def test_a_mask_of_one_key_broadcasts_in_opset_23_and_is_padded_later(opset, wanted):
    q, v = np.zeros((1, 1, 3, 1), np.float32), np.float32([1, 2, 3]).reshape(1, 1, 3, 1)
    (y,) = run_node("cpu_ref", "Attention", opset, q, q, v, np.ones((1, 1, 3, 1), bool))
    np.testing.assert_allclose(y, wanted, 1e-6)
