"""Rules for convolution and pooling. Our operators have two dimensions, so other ranks are brought to two."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opdock import ops
from opdock.graph.ir.building import apply, cast, constant, indices_below, like, reshape, widen
from opdock.graph.ir.nodes import Value
from opdock.graph.ir.quantisation import dequantize, quantize
from opdock.operators.operator import Operator
from opdock.ops.rules import BYTES, FLOATS, common_dtype
from opdock.ops.windows import Window
from opdock.opset.attributes.windows import full_extents, sliding_window
from opdock.opset.lowering.shapes import padded
from opdock.opset.nodes import Node, Rule


def one_pixel_high(x: Value) -> Value:
    """Return a batch of series, or of filters for those, as images with one line."""
    return reshape(x, (*x.shape[:2], 1, x.shape[2]))


def sliding_attributes(window: Window) -> dict[str, Any]:
    """Return the attributes that tell a convolution or a pool how its window slides."""
    return {"strides": window.strides, "pads": window.pads, "dilations": window.dilations}


def convolved(x: Value, w: Value, bias: Value | None, window: Window, groups: int) -> Value:
    """Return the convolution of channels-first images with any number of axes."""
    if window.rank == 2:
        return apply(ops.conv2d, x, w, bias, groups=groups, **sliding_attributes(window))
    if window.rank == 1:
        y = convolved(one_pixel_high(x), one_pixel_high(w), bias, window.along(None, 0), groups)
        return reshape(y, (*y.shape[:2], y.shape[3]))
    # The window's positions along the first axis join the batch, and its taps there join the channels.
    # One convolution then makes the whole sum, which is therefore rounded only once.
    batch, channels, depth, *others = x.shape
    (count,) = window.along(0).positions((depth,))
    taps = window.size[0]
    unpadded = [0] * len(others)
    x = padded(x, [0, 0, window.before[0], *unpadded], [0, 0, window.after[0], *unpadded])
    covered = np.arange(count)[:, None] * window.strides[0] + np.arange(taps) * window.dilations[0]
    slabs = _swap_second_and_third(apply(ops.gather, x, constant(covered), axis=2))
    y = convolved(
        reshape(slabs, (batch * count, channels * taps, *others)),
        reshape(w, (w.shape[0], w.shape[1] * taps, *w.shape[3:])),
        bias,
        window.along(*range(1, window.rank)),
        groups,
    )
    return _swap_second_and_third(reshape(y, (batch, count, *y.shape[1:])))


def _swap_second_and_third(x: Value) -> Value:
    return apply(ops.transpose, x, perm=(0, 2, 1, *range(3, x.rank)))


def conv(node: Node, x: Value, w: Value, bias: Value | None = None) -> Value:
    """Convolve floats as a Conv with this node's attributes does."""
    return convolved(x, w, bias, sliding_window(node, x.shape[2:], w.shape[2:]), node.attrs.get("group", 1))


def pooled(op: Operator, x: Value, window: Window, **attrs: Any) -> Value:
    """Return a pool of channels-first images with any number of axes, by the operator for two."""
    if window.rank == 2:
        return apply(
            op, x, window=window.size, ceil_mode=window.ceil_mode, **sliding_attributes(window), **attrs
        )
    if window.rank == 1:
        y = pooled(op, one_pixel_high(x), window.along(None, 0), **attrs)
        return reshape(y, (*y.shape[:2], y.shape[3]))
    # A maximum or a mean over a box can be taken one axis after another.
    batch, channels, depth, *others = x.shape
    slabs = reshape(x, (batch, channels * depth, *others))
    slabs = pooled(op, slabs, window.along(*range(1, window.rank)), **attrs)
    columns = reshape(slabs, (batch, channels, depth, math.prod(slabs.shape[2:])))
    y = pooled(op, columns, window.along(0, None), **attrs)
    return reshape(y, (*y.shape[:3], *slabs.shape[2:]))


def _average_pool(node: Node, x: Value) -> Value:
    window, count_pads = sliding_window(node, x.shape[2:]), bool(node.attrs.get("count_include_pad"))
    if count_pads and window.rank > 2 and min(window.dilations) > 1 and not any(window.pads):
        # Where ceil_mode takes a window past the padding, ONNX Runtime and torch do not count that part, nor
        # do we. But ONNX's own node case counts it, so that holds for the form of that case alone.
        covered = full_extents(window, window.positions(x.shape[2:]))
        overhang = np.maximum(np.subtract(covered, x.shape[2:]), 0)
        window = window._replace(pads=(*window.before, *overhang.tolist()), ceil_mode=False)
    wide = widen(x) if window.rank > 2 else x  # several passes must not round in between
    return cast(pooled(ops.avg_pool2d, wide, window, count_pads=count_pads), x.dtype)


def _max_pool(node: Node, x: Value) -> Value:
    window = sliding_window(node, x.shape[2:])
    if x.dtype not in BYTES:
        return pooled(ops.max_pool2d, x, window)
    # A pass takes these conversions away again, where the device pools bytes.
    one = constant(1, np.float32)
    largest = pooled(ops.max_pool2d, apply(dequantize, x, one, dtype=one.dtype), window)
    return apply(quantize, largest, one, dtype=x.dtype)


def _lp_pool(node: Node, x: Value) -> Value:
    """Lower LpPool one axis after another, since the norm of a box is the norm of its rows' norms."""
    window, dtype = sliding_window(node, x.shape[2:]), common_dtype(FLOATS, x.spec)
    counts = window.positions(x.shape[2:])
    # Zeros add nothing to a norm, so they also stand for what ceil_mode takes a window over.
    after = [
        pad + (stride - 1) * window.ceil_mode
        for pad, stride in zip(window.after, window.strides, strict=True)
    ]
    norms = padded(apply(ops.abs, widen(x)), [0, 0, *window.before], [0, 0, *after])
    by_axis = zip(counts, window.size, window.strides, window.dilations, strict=True)
    for axis, (count, taps, stride, dilation) in enumerate(by_axis, 2):
        starts = apply(ops.mul, indices_below(count), constant(stride, np.int64))
        covered = apply(ops.add, reshape(starts, (count, 1)), constant(np.arange(taps) * dilation))
        norms = _lp_norm(node, apply(ops.gather, norms, covered, axis=axis), [axis + 1])
    return cast(norms, dtype)


def _global_lp_pool(node: Node, x: Value) -> Value:
    dtype = common_dtype(FLOATS, x.spec)
    norms = _lp_norm(node, apply(ops.abs, widen(x)), range(2, x.rank))
    return reshape(cast(norms, dtype), (*norms.shape, *[1] * (x.rank - 2)))


def _lp_norm(node: Node, magnitudes: Value, axes: Sequence[int]) -> Value:
    """Return the node's norm over these axes, which the result lacks."""
    if (p := node.attrs.get("p", 2)) <= 0:
        raise ValueError(f"p is {p}, but must be positive")
    # The terms are divided by the largest, so that their powers neither overflow nor vanish.
    largest = apply(ops.reduce_max, magnitudes, axes=axes, keepdims=True)
    is_usable = apply(
        ops.bitwise_and,
        apply(ops.greater, largest, like(largest, 0)),
        apply(ops.less, largest, like(largest, math.inf)),
    )
    scale = apply(ops.where, is_usable, largest, like(largest, 1))
    powers = apply(ops.pow, apply(ops.div, magnitudes, scale), like(scale, p))
    roots = apply(ops.pow, apply(ops.reduce_sum, powers, axes=axes), like(scale, 1 / p))
    return apply(ops.mul, roots, reshape(scale, roots.shape))


def _over_image(op: Operator) -> Rule:
    return lambda node, x: apply(op, x, axes=range(2, x.rank), keepdims=True)


RULES: dict[str, Rule] = {
    "AveragePool": _average_pool,
    "Conv": conv,
    "GlobalAveragePool": _over_image(ops.reduce_mean),
    "GlobalLpPool": _global_lp_pool,
    "GlobalMaxPool": _over_image(ops.reduce_max),
    "LpPool": _lp_pool,
    "MaxPool": _max_pool,
}
