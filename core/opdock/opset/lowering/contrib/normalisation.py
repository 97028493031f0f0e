"""Rules for ONNX Runtime's normalisations, most of which first add up a residual or some embeddings."""

from functools import partial
from typing import Any

import numpy as np

from opdock import ops
from opdock.graph.ir.building import apply, cast, constant, indices_below, like, reshape, widen
from opdock.graph.ir.nodes import Value
from opdock.operators.operator import Operator
from opdock.opset.lowering.contrib.operands import (
    check_floats,
    check_input,
    check_weights,
    widen_unless_product,
)
from opdock.opset.lowering.contrib.qlinear import dequantised_per_tensor
from opdock.opset.lowering.normalisation import layer_norm, rms_norm
from opdock.opset.nodes import Node, Rule, malformed

_EPSILON = float(np.float32(1e-12))
"""The default of the nodes in `com.microsoft`. The two in ONNX's own domain have ONNX's."""


def _normalised(op: Operator, node: Node, total: Value, gamma: Value, beta: Value | None) -> Value:
    """Normalise the rows of a sum, which may be wider than the weights, and round to the weights' dtype."""
    if not (epsilon := node.attrs.get("epsilon", _EPSILON)) >= 0:
        raise malformed(node, f"its epsilon is {epsilon}, but must be 0 or more")
    weights = (cast(each, total.dtype) for each in (gamma, beta) if each)
    return cast(apply(op, total, *weights, epsilon=epsilon), gamma.dtype)


def _is_residual_stream(x: Value) -> bool:
    """Return whether a value looks like what a layer was given, rather than what its last product made."""
    return x.op in (None, ops.add, ops.layer_norm)


def _skip_norm(
    op: Operator,
    node: Node,
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
) -> list[Value | None]:
    """Normalise `x + skip + bias`, and give that sum too, as the fourth output."""
    check_weights(node, "gamma", gamma, ("hidden size",))
    check_weights(node, "beta", beta, gamma.shape)
    check_weights(node, "bias", bias, gamma.shape)
    check_floats(x, skip, gamma, beta, bias)
    check_input("input", x, ("batch", "sequence", *gamma.shape), ("tokens", *gamma.shape))
    check_input("skip", skip, x.shape, x.shape[-2:], (1, *x.shape[-2:]))
    shape = x.shape
    # Either input may be the product that the bias was taken from. Added to that one, it folds back in.
    if _is_residual_stream(x) or (skip.op is ops.matmul and x.op is not ops.matmul):
        x, skip = skip, x
    total = widen_unless_product(x)
    for term in filter(None, (bias, skip)):
        total = apply(ops.add, total, cast(term, total.dtype))
    total = reshape(total, shape)
    return [_normalised(op, node, total, gamma, beta), None, None, cast(total, gamma.dtype)]


def _skip_rms_norm(
    node: Node, x: Value, skip: Value, gamma: Value, bias: Value | None = None
) -> list[Value | None]:
    return _skip_norm(ops.rms_norm, node, x, skip, gamma, None, bias)


def _embedding_norm(
    node: Node,
    tokens: Value,
    segments: Value | None,
    word_table: Value,
    position_table: Value,
    segment_table: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    positions: Value | None = None,
) -> list[Value]:
    """Normalise the sum of BERT's embeddings, and give each row's length and that sum too."""
    check_weights(node, "gamma", gamma, ("hidden size",))
    check_weights(node, "beta", beta, gamma.shape)
    for kind, table in {"word": word_table, "position": position_table, "segment": segment_table}.items():
        check_weights(node, f"{kind}_embedding", table, ("rows", *gamma.shape))
    if bool(segments) != bool(segment_table):
        raise malformed(node, "it has one of segment_ids and segment_embedding, but needs both or neither")
    if (mask_index_type := node.attrs.get("mask_index_type", 1)) not in (0, 1):
        raise malformed(node, f"its mask_index_type is {mask_index_type}, but must be 0 or 1")
    check_floats(word_table, position_table, segment_table, gamma, beta)
    check_input("input_ids", tokens, ("batch", "sequence"))
    length, longest = tokens.shape[1], position_table.shape[0]
    check_input("segment_ids", segments, tokens.shape)
    check_input("mask", mask, tokens.shape)
    check_input("position_ids", positions, tokens.shape, (1, length))
    if not positions and length > longest:
        raise ValueError(f"its position_embedding has {longest} rows; give at most that many tokens in a row")

    total = widen(apply(ops.gather, word_table, tokens))
    for table, indices in (position_table, positions or indices_below(length)), (segment_table, segments):
        if table:
            total = apply(ops.add, total, widen(apply(ops.gather, table, indices)))
    normalised = _normalised(ops.layer_norm, node, total, gamma, beta)
    return [normalised, _lengths(mask, tokens.shape[0]), cast(total, gamma.dtype)]


def _quantised_embedding_norm(
    node: Node,
    tokens: Value,
    segments: Value | None,
    word_table: Value,
    position_table: Value,
    segment_table: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None,
    *scales_and_zero_points: Any,
) -> list[Value]:
    """Normalise the sum of BERT's embeddings, where the tables, gamma and beta are bytes."""
    given = word_table, position_table, segment_table, gamma, beta
    scales, zero_points = scales_and_zero_points[: len(given)], scales_and_zero_points[len(given) :]
    if any(each and not scale for each, scale in zip(given, scales, strict=True)):
        raise malformed(node, "it has a segment_embedding; give that a scale")
    inputs: list[Any] = [
        each and dequantised_per_tensor(node, each, scale, zero)
        for each, scale, zero in zip(given, scales, zero_points, strict=True)
    ]
    inputs.append(mask)
    normalised, lengths, _ = _embedding_norm(node, tokens, segments, *inputs)
    return [normalised, lengths]


def _lengths(mask: Value | None, batch: int) -> Value:
    """Return the number of ones in each row of a mask, or zeros if there is no mask."""
    if not mask:
        return apply(ops.expand, constant(0, np.int32), shape=(batch,))
    ones = cast(apply(ops.equal, mask, like(mask, 1)), np.int32)
    return apply(ops.reduce_sum, ones, axes=(1,), keepdims=False)


RULES: dict[str, Rule] = {
    "EmbedLayerNormalization": _embedding_norm,
    "LayerNormalization": layer_norm,
    "QEmbedLayerNormalization": _quantised_embedding_norm,
    "SimplifiedLayerNormalization": rms_norm,
    "SkipLayerNormalization": partial(_skip_norm, ops.layer_norm),
    "SkipSimplifiedLayerNormalization": _skip_rms_norm,
}
