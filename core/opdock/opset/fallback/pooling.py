"""The poolings that no operator of ours computes: with indices, and unpooling."""

import math
from typing import Any

import numpy as np

from opdock.operators.definition import Array
from opdock.opset.attributes.windows import explicit_window, full_extents, sliding_window
from opdock.opset.fallback.forms import Fallback
from opdock.opset.nodes import Node


def _max_pool(node: Node, x: Array) -> tuple[Array, Array]:
    """Return each window's maximum, with the index of its first occurrence. A NaN is the maximum."""
    batch, channels, *image = x.shape
    window = sliding_window(node, x.shape[2:])
    order: Any = "F" if node.attrs.get("storage_order") else "C"
    pixels = np.arange(math.prod(image)).reshape(image, order=order)[None, ..., None]
    shape = (batch, *window.positions(x.shape[2:]), channels)
    lowest = np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -np.inf
    largest, found_at = np.full(shape, lowest, np.float64), np.full(shape, -1, np.int64)
    values = np.moveaxis(x, 1, -1).astype(np.float64)
    for tap, pixel in zip(window.taps(values, 0, 0), window.taps(pixels, -1, -1), strict=True):
        is_larger = (tap > largest) | (np.isnan(tap) & ~np.isnan(largest))
        wins = (pixel >= 0) & (is_larger | (found_at < 0))
        largest, found_at = np.where(wins, tap, largest), np.where(wins, pixel, found_at)
    planes = np.arange(batch * channels).reshape(batch, *[1] * len(image), channels)
    indices = np.where(found_at < 0, -1, planes * pixels.size + found_at)
    return np.moveaxis(largest, -1, 1).astype(x.dtype), np.moveaxis(indices, -1, 1)


def _max_unpool(node: Node, x: Array, indices: Array, output_shape: Array | None = None) -> Array:
    window = explicit_window(node, x.ndim - 2)
    image = np.subtract(full_extents(window, x.shape[2:]), window.before) - window.after
    y = np.zeros((*x.shape[:2], *image) if output_shape is None else output_shape.tolist(), x.dtype)
    if indices.shape != x.shape:
        raise ValueError(f"the indices have shape {list(indices.shape)}; give them {list(x.shape)}")
    if (outside := indices[(indices < 0) | (indices >= y.size)]).size:
        raise IndexError(f"an index is {outside[0]}; give one from 0 to {y.size - 1}")
    y.put(indices, x)
    return y


FALLBACKS: dict[str, Fallback] = {
    "MaxPool": _max_pool,
    "MaxUnpool": _max_unpool,
}
