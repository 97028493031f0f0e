"""The rule for ONNX Runtime's RotaryEmbedding, which is older than ONNX's and reads positions differently."""

import numpy as np

from opdock import ops
from opdock.graph.ir.building import apply, cast, indices_below, reshape
from opdock.graph.ir.nodes import Value
from opdock.opset.lowering.contrib.operands import check_input, check_weights
from opdock.opset.lowering.transformers import split_heads
from opdock.opset.nodes import Node, Rule, malformed
from opdock.plugin import UnsupportedError


def _head_count(node: Node, x: Value, pairs: int) -> int:
    """Return the number of heads, which the node may leave to the width of its caches to say."""
    stated, rotated = node.attrs.get("num_heads", 0), node.attrs.get("rotary_embedding_dim", 0)
    if min(stated, rotated) < 0 or (rotated and not stated) or rotated > 2 * pairs or not pairs:
        raise malformed(
            node,
            f"its num_heads is {stated} and its rotary_embedding_dim {rotated}, with {pairs} angles in its "
            "caches, but rotating part of a head needs the number of heads, and an angle for each pair",
        )
    if rotated not in (0, 2 * pairs):
        raise UnsupportedError(f"caches of {pairs} angles for a rotary_embedding_dim of {rotated}")
    check_input(
        "input", x, ("batch", "sequence", "hidden size"), ("batch", stated or "heads", "sequence", "size")
    )
    heads: int = x.shape[1] if x.rank == 4 else stated or x.shape[2] // (2 * pairs)
    depth, spare = (x.shape[3], 0) if x.rank == 4 else divmod(x.shape[2], max(heads, 1))
    if spare or (depth < rotated if rotated else depth != 2 * pairs):
        raise ValueError(
            f"its input is {x.spec}; give whole heads of {'at least ' if rotated else ''}{2 * pairs} elements"
        )
    return heads


def _position_of_each_row(positions: Value, batch: int, length: int) -> Value:
    """Return positions of shape [batch or 1, length]. A single number is the position of the first row."""
    check_input("position_ids", positions, (batch, length), (1,), ())
    if positions.rank == 2:
        return positions
    return apply(ops.add, cast(positions, np.int64), reshape(indices_below(length), (1, length)))


def _rotary(node: Node, x: Value, positions: Value, cos: Value, sin: Value) -> Value:
    check_weights(node, "cos_cache", cos, ("positions", "angles"))
    check_weights(node, "sin_cache", sin, cos.shape)
    pairs = cos.shape[1]
    heads, length = _head_count(node, x, pairs), x.shape[-2]
    positions = _position_of_each_row(positions, x.shape[0], length)
    for_every_head = (1, length) if x.rank == 4 else (length, 1)
    angles = (
        reshape(apply(ops.gather, cache, positions), (positions.shape[0], *for_every_head, pairs))
        for cache in (cos, sin)
    )
    by_heads = x if x.rank == 4 else split_heads(x, heads)
    is_interleaved = node.attrs.get("interleaved", 0) == 1
    return reshape(apply(ops.rotary_embedding, by_heads, *angles, interleaved=is_interleaved), x.shape)


RULES: dict[str, Rule] = {"RotaryEmbedding": _rotary}
