"""The attention nodes and the rotary embedding that ONNX Runtime defines for itself."""

from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

from support.node_draws import FLAGS
from support.nodes import node_test, tensors
from support.windows import integers

FLOATS = "float32", "float16"


class Scores(NamedTuple):
    """The shape of a node's scores."""

    batch: int
    heads: int
    queries: int
    keys: int


def small(dtype, shape):
    """Arrays that give scores of about 1, so that every key has some weight."""
    return tensors(dtype, shape).map(lambda x: x / 4)


def draw_mask(draw, scores, filter_value, has_starts=True):
    """Draw a mask of any form. It hides all of a query's keys only if what it adds is small.

    Near -10000 float32 has steps of 0.001, so such a query's weights would differ by their rounding.
    """
    batch, _, queries, keys = scores
    random = np.random.default_rng(draw(st.integers(0, 2**16)))
    may_hide_all = filter_value == -2.0
    ends = random.integers(0 if may_hide_all else 1, keys + 1, batch)
    starts = random.integers(0, keys + 1, batch) * may_hide_all
    by_query = random.integers(0, 3, (batch, queries, keys))
    by_query[..., 0] |= not may_hide_all
    totals = np.arange(batch + 1)
    masks = [by_query[:, 0], ends, by_query, np.concatenate([ends, totals * queries, totals * keys])]
    if has_starts:
        masks += [np.concatenate([ends, starts]), by_query[:, 0, :1], by_query[:1, 0, :1]]
    return draw(st.sampled_from([None, *(mask.astype(np.int32) for mask in masks)]))


def draw_score_bias(draw, dtype, scores):
    leading = [draw(st.sampled_from([size, 1])) for size in scores[:2]]
    return draw(st.none() | small(dtype, (*leading, *scores[2:])))


def draw_attributes(draw, heads):
    return {
        "num_heads": heads,
        "unidirectional": draw(FLAGS),
        "scale": draw(st.sampled_from([None, 0.3, 0.0])),
        "mask_filter_value": draw(st.sampled_from([None, -2.0, -1e9])),
    }


@node_test("com.microsoft.Attention", dtypes=FLOATS, examples=3)
def test_attention(draw, form):
    (batch, heads, length), (width, depth, value_depth) = draw(integers(3, 1, 3)), draw(integers(3, 1, 5))
    past_length, attrs = draw(st.sampled_from([None, None, 2, 0])), draw_attributes(draw, heads)
    outputs = 1 + (past_length is not None or draw(st.booleans()))
    sizes = [heads * depth, heads * depth, heads * (depth if outputs == 2 else value_depth)]
    if sizes[1] != sizes[2] or draw(st.booleans()):
        attrs["qkv_hidden_sizes"] = sizes
    shapes = (batch, length, width), (width, sum(sizes)), (sum(sizes),)
    x, weights, bias = (draw(small(form.dtype, shape)) for shape in shapes)
    past = None if past_length is None else draw(small(form.dtype, (2, batch, heads, past_length, depth)))
    scores = Scores(batch, heads, length, length + (past_length or 0))
    mask = draw_mask(draw, scores, attrs["mask_filter_value"])
    score_bias = draw_score_bias(draw, form.dtype, scores) if past is None else None
    return form.node(x, weights, bias, mask, past, score_bias, outputs=outputs, **attrs)


@node_test("com.microsoft.QAttention", dtypes=FLOATS, examples=2)
def test_quantised_attention(draw, form):
    """The weights stay within 7 bits, so that ONNX Runtime's sums do not saturate on any processor."""
    (batch, heads, length), (width, depth) = draw(integers(3, 1, 3)), draw(integers(2, 1, 5))
    past_length, attrs = draw(st.sampled_from([None, None, 2, 0])), draw_attributes(draw, heads)
    random, columns = np.random.default_rng(draw(st.integers(0, 2**16))), 3 * heads * depth
    weight_dtype, lowest = draw(st.sampled_from([(np.int8, -32), (np.uint8, 0)]))
    x = random.integers(0, 256, (batch, length, width), np.uint8)
    weights = random.integers(lowest, lowest + 64, (width, columns), weight_dtype)
    shapes = st.sampled_from([(), (columns,), (1,)])
    x_scale, weight_scale = (
        np.array(random.uniform(0.5, 1, shape) / reach, form.dtype)
        for shape, reach in [((), 256), (draw(shapes), 64)]
    )
    x_zero = draw(st.sampled_from([np.array(120, np.uint8), None]))
    weight_zero = draw(st.none() | shapes.map(lambda shape: random.integers(0, 32, shape, weight_dtype)))
    past = None if past_length is None else draw(small(form.dtype, (2, batch, heads, past_length, depth)))
    scores = Scores(batch, heads, length, length + (past_length or 0))
    return form.node(
        *(x, weights, draw(small(form.dtype, [columns])), x_scale, weight_scale),
        *(draw_mask(draw, scores, attrs["mask_filter_value"]), x_zero, weight_zero, past),
        outputs=1 + (past is not None or draw(st.booleans())),
        **attrs,
    )


@node_test("com.microsoft.MultiHeadAttention", dtypes=FLOATS, examples=3)
def test_multi_head_attention(draw, form):
    (batch, heads, queries, new_keys), (depth, value_depth) = draw(integers(4, 1, 3)), draw(integers(2, 1, 5))
    is_by_heads, has_past, attrs = draw(st.booleans()), draw(st.booleans()), draw_attributes(draw, heads)
    if attrs["unidirectional"] and queries > 1:
        new_keys = min(new_keys, queries)
    past_length = draw(st.sampled_from([2, 0])) if has_past else 0
    outputs = 3 if has_past or draw(st.booleans()) else 1
    depths = depth, depth if is_by_heads or outputs == 3 else value_depth
    q = draw(small(form.dtype, (batch, queries, heads * depth)))
    k, v = (
        draw(
            small(
                form.dtype,
                (batch, heads, new_keys, each) if is_by_heads else (batch, new_keys, heads * each),
            )
        )
        for each in depths
    )
    past = [draw(small(form.dtype, (batch, heads, past_length, each))) for each in depths if has_past]
    bias = draw(st.none() | small(form.dtype, [heads * (depth + sum(depths))]))
    scores = Scores(batch, heads, queries, past_length + new_keys)
    mask = draw_mask(draw, scores, attrs["mask_filter_value"], has_starts=False)
    score_bias = draw_score_bias(draw, form.dtype, scores)
    return form.node(q, k, v, bias, mask, score_bias, *past, outputs=outputs, **attrs)


@node_test("com.microsoft.RotaryEmbedding", dtypes=FLOATS, examples=2)
def test_rotary_embedding(draw, form):
    (batch, heads, length, pairs), unturned = draw(integers(4, 1, 3)), draw(st.sampled_from([0, 0, 2, 3]))
    depth, attrs = (
        2 * pairs + unturned,
        {"interleaved": draw(FLAGS), "scale": draw(st.sampled_from([None, 1.0]))},
    )
    if unturned or draw(st.booleans()):
        attrs |= {"num_heads": heads, "rotary_embedding_dim": 2 * pairs}
    else:
        attrs |= {"num_heads": draw(st.sampled_from([None, 0, heads]))}
    shape = draw(st.sampled_from([(batch, length, heads * depth), (batch, heads, length, depth)]))
    random = np.random.default_rng(draw(st.integers(0, 2**16)))
    offset = random.integers(0, 5, 1)
    positions = draw(st.sampled_from([random.integers(0, 7, (batch, length)), offset, offset.reshape(())]))
    angles = random.uniform(-3, 3, (7, pairs))
    caches = (function(angles).astype(form.dtype) for function in (np.cos, np.sin))
    return form.node(draw(tensors(form.dtype, shape)), positions, *caches, **attrs).with_scale(2)
