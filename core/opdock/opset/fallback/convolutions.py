"""The relatives of convolution that no operator of ours computes."""

import math
from typing import Any

import numpy as np

from opdock.operators.definition import Array
from opdock.ops.rules import require_shape, widened
from opdock.opset.attributes.windows import explicit_window
from opdock.opset.fallback.forms import Fallback
from opdock.opset.fallback.sampling import sample
from opdock.opset.nodes import Node
from opdock.plugin import UnsupportedError


def _col2im(node: Node, columns: Array, image_shape: Array, block_shape: Array) -> Any:
    """Add each tap of each block to the pixel that it covers."""
    if columns.dtype.kind == "O":
        raise UnsupportedError("it adds strings")
    image = tuple(image_shape.tolist())
    window = explicit_window(node, len(image), block_shape.tolist())
    positions, taps = window.positions(image), math.prod(window.size)
    batch, channels = len(columns), columns.shape[1] // taps
    require_shape("the input", columns, (batch, channels * taps, math.prod(positions)))
    blocks = widened(columns).reshape(batch, channels, taps, *positions)
    padded: Any = np.zeros((batch, channels, *(np.add(image, window.before) + window.after)), blocks.dtype)
    for tap, covered in enumerate(window.tap_slices(image)):
        padded[..., *covered] += blocks[:, :, tap]
    inside = (slice(before, before + extent) for before, extent in zip(window.before, image, strict=True))
    return padded[..., *inside].astype(columns.dtype)


def _deform_conv(
    node: Node, x: Array, w: Array, offset: Array, bias: Array | None = None, mask: Array | None = None
) -> Any:
    """Convolve with each tap moved by its own offset. The channels of an offset group move together."""
    batch, channels, *image = x.shape
    filters = len(w)
    groups, offset_groups = node.attrs.get("group", 1), node.attrs.get("offset_group", 1)
    if min(groups, offset_groups) < 1 or channels % groups or filters % groups or channels % offset_groups:
        raise ValueError(
            f"group is {groups} and offset_group {offset_groups}; "
            f"both must divide the {channels} channels, and group must divide the {filters} filters"
        )
    window = explicit_window(node, len(image), w.shape[2:])
    positions, taps = window.positions(x.shape[2:]), math.prod(window.size)
    require_shape("W", w, (filters, channels // groups, *window.size))
    require_shape("offset", offset, (batch, offset_groups * taps * window.rank, *positions))
    require_shape("B", bias, (filters,))
    require_shape("mask", mask, (batch, offset_groups * taps, *positions))
    planes, points = batch * offset_groups, math.prod(positions)
    images = x.reshape(planes, channels // offset_groups, *image)
    offsets = widened(offset).reshape(planes, taps, window.rank, points)
    weights = widened(w).reshape(groups, filters // groups, channels // groups, taps)
    total = np.zeros((batch, groups, filters // groups, points))
    for tap, covered in enumerate(window.tap_slices(x.shape[2:])):
        undeformed = np.mgrid[covered].reshape(window.rank, points) - np.array(window.before)[:, None]
        values = sample(images, list(np.moveaxis(undeformed + offsets[:, tap], 1, 0)))
        if mask is not None:
            values *= widened(mask.reshape(planes, taps, 1, points)[:, tap])
        total += weights[..., tap] @ values.reshape(batch, groups, channels // groups, points)
    y = total.reshape(batch, filters, points) + (0 if bias is None else widened(bias)[:, None])
    return y.reshape(batch, filters, *positions).astype(x.dtype)


FALLBACKS: dict[str, Fallback] = {"Col2Im": _col2im, "DeformConv": _deform_conv}
