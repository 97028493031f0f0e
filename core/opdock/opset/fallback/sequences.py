"""Nodes that split a tensor into a sequence, or join one. The others are in `lower_sequences`."""

from collections.abc import Sequence

import numpy as np

from opdock.operators.definition import Array
from opdock.opset.fallback.forms import Fallback
from opdock.opset.nodes import Node


def _split_to_sequence(node: Node, x: Array, split: Array | None = None) -> list[Array]:
    axis = np.lib.array_utils.normalize_axis_index(node.attrs.get("axis", 0), x.ndim)
    size = x.shape[axis]
    if split is not None and split.ndim:
        lengths = split.tolist()
        if split.ndim > 1 or sum(lengths) != size or min(lengths, default=0) < 0:
            raise ValueError(f"its split is {lengths}; give lengths from 0 that add up to {size}")
    else:
        chunk = 1 if split is None else split.item()
        if chunk < 1:
            raise ValueError(f"its split is {chunk}; give a length from 1")
        lengths = [min(chunk, size - start) for start in range(0, size, chunk)]
    parts = np.split(x, np.cumsum(lengths, dtype=np.int64), axis)[:-1]
    if split is None and not node.attrs.get("keepdims", 1):
        return [part.squeeze(axis) for part in parts]
    return parts


def _concat_from_sequence(node: Node, sequence: Sequence[Array]) -> Array:
    if not len(sequence):
        raise ValueError("its sequence is empty, so the result has no shape; insert a tensor first")
    if node.attrs.get("new_axis"):
        return np.stack(list(sequence), node.attrs["axis"])
    return np.concatenate(list(sequence), node.attrs["axis"])


FALLBACKS: dict[str, Fallback] = {
    "ConcatFromSequence": _concat_from_sequence,
    "SplitToSequence": _split_to_sequence,
}
