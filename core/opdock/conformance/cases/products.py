"""Calls of products, attention and the operators that slide a window."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from hypothesis import strategies as st

from opdock import ops
from opdock.conformance.cases.drawing import ROUGH_MODES, SMALL, Case, Drawer, Family, Shape, sizes_of
from opdock.library.dtypes import BYTES, FLOATS
from opdock.operators.definition import Array
from opdock.operators.operator import Operator
from opdock.plugin import kind_of


def _product(op: Operator, d: Drawer, a: Array, b: Array, bias: Shape, attrs: Mapping[str, Any]) -> Case:
    """Each of the terms is allowed a few roundings of its size."""
    shape = op.formula(a, b, **attrs).shape
    inputs = [
        a,
        b,
        *(d.array(each, special=False) if d.draw(st.booleans()) else None for each in (bias, shape)),
    ]
    magnitude = op.formula(*(None if x is None else sizes_of(x) for x in inputs), **attrs)
    activation = d.one_of("none", "relu", *["gelu"] * (kind_of(d.dtype) == "f"))
    return Case(
        inputs,
        {**attrs, "activation": activation},
        8,
        magnitude,
        d.one_of(None, op._definition.input_names[1]),
    )


def _matmul(op: Operator, d: Drawer) -> Case:
    batch = d.one_of((), (), (2,), (3, 2), (0,))
    rows, depth, columns = d.shape(d.most * 8 // max(math.prod(batch), 1), 3, 3)
    a_shape, b_shape = (
        d.one_of(*[(*d.broadcast_part(batch), *matrix)] * 4, (depth,))
        for matrix in [(rows, depth), (depth, columns)]
    )
    return _product(op, d, d.array(a_shape), d.array(b_shape, special=False), b_shape[1:][-1:], {})


def drawn_image(d: Drawer, batch: int, channels: int, most_side: int) -> tuple[Array, Shape, dict[str, Any]]:
    """Return an image, a window that fits it, and the attributes that say how that slides."""

    def pair(low: int, high: int) -> Shape:
        return d.draw(st.tuples(st.integers(low, high), st.integers(low, high)))

    window, dilations, pads, layout = (
        pair(1, 3),
        pair(1, 2),
        pair(0, 2) + pair(0, 2),
        d.one_of("NCHW", "NHWC"),
    )
    least = [max((window[i] - 1) * dilations[i] + 1 - pads[i] - pads[i + 2], 1) for i in (0, 1)]
    sides = [side + extra for side, extra in zip(least, pair(0, most_side), strict=True)]
    x = d.array((batch, channels, *sides) if layout == "NCHW" else (batch, *sides, channels))
    return x, window, {"strides": pair(1, 3), "pads": pads, "dilations": dilations, "layout": layout}


def _rough_conv(op: Operator, d: Drawer) -> Case:
    """Winograd's method takes 3x3 windows. It spreads errors, and any NaN, over neighbouring outputs."""
    channels, filters, height, width = (d.draw(st.integers(1, 4 if d.most < SMALL else 40)) for _ in "cfhw")
    x, w = (
        d.array(shape, special=False) for shape in [(1, channels, height, width), (filters, channels, 3, 3)]
    )
    case = _product(op, d, x, w, w.shape[:1], {"pads": (1, 1, 1, 1)})
    return replace(case, ulps=64, magnitude=sizes_of(x).max() * sizes_of(w).sum(axis=(1, 2, 3)).max())


def _conv(op: Operator, d: Drawer) -> Case:
    if d.mode & ROUGH_MODES and d.draw(st.booleans()):
        return _rough_conv(op, d)
    groups, (channels, filters) = d.one_of(1, 1, 1, 2, 3), d.shape(d.most // 20, 2, 2)
    if d.one_of(False, False, False, True):  # depthwise
        groups, channels, filters = max(channels, 1), 1, 1
    x, window, attrs = drawn_image(d, d.one_of(1, 1, 1, 2, 0), channels * groups, 1 if d.most < SMALL else 18)
    if d.mode & ROUGH_MODES and (window, attrs["strides"]) == ((3, 3), (1, 1)):
        return _rough_conv(op, d)
    w = d.array((filters * groups, channels, *window), special=False)
    return _product(op, d, x, w, w.shape[:1], attrs | {"groups": groups})


def _pool(op: Operator, d: Drawer) -> Case:
    batch, channels = d.shape(9 if d.most < SMALL else 200, 2, 2)
    x, window, attrs = drawn_image(d, batch, channels, 3 if d.most < SMALL else 18)
    attrs |= {"window": window, "ceil_mode": d.draw(st.booleans())}
    if op is ops.max_pool2d:
        return Case([x], attrs)
    attrs |= {"count_pads": d.draw(st.booleans())}
    return Case([x], attrs, 4, op.formula(sizes_of(x), **attrs))


def _attention(op: Operator, d: Drawer) -> Case:
    batch, shared, sharing = d.one_of((1, 1, 1), (1, 1, 1), (2, 1, 2), (1, 2, 1), (1, 2, 3))
    queries, keys, depth = d.shape(max(d.most * 2 // (batch * shared * sharing), 1), 3, 3)
    depth, layout = min(depth, 130) or 1, d.one_of("BHSD", "BSHD")

    def array(heads: int, length: int, last: int) -> Array:
        shape = (batch, heads, length, last) if layout == "BHSD" else (batch, length, heads, last)
        return d.array(shape, special=False)

    q, k = array(shared * sharing, queries, depth), array(shared, keys, depth)
    v = array(shared, keys, d.one_of(depth, 1, 3))
    mask = d.array((*d.broadcast_part((batch, shared * sharing, queries)), keys), special=False)
    mask[mask < -1] = -np.inf
    attrs = {"causal": d.draw(st.booleans()), "offset": d.one_of(0, -2, keys - queries), "layout": layout}
    # A score is off by a few roundings of its size, and its weight by as much relative to itself.
    ulps = 16 + float(sizes_of(q).max(initial=0) * sizes_of(k).max(initial=0))
    attrs |= {"masked_out": d.one_of(0.0, np.nan)}
    return Case([q, k, v, d.one_of(None, mask)], attrs, ulps, float(sizes_of(v).max(initial=0)))


def _rotary(op: Operator, d: Drawer) -> Case:
    x = d.array(d.shape(min_rank=1))
    angles = *d.broadcast_part(x.shape[:-1]), x.shape[-1] // d.one_of(2, 2, 5)
    inputs = [x, *(d.array(angles, special=False) for _ in "cs")]
    return Case(inputs, {"interleaved": d.draw(st.booleans())}, 1)


FAMILIES = [
    Family(_matmul, ops.matmul, "fiu", effort=2),
    Family(_conv, ops.conv2d, "f", effort=2),
    Family(_pool, ops.max_pool2d, "fiu", dtypes=(*FLOATS, *BYTES)),
    Family(_pool, ops.avg_pool2d, "f"),
    Family(_attention, ops.attention, "f", effort=2),
    Family(_rotary, ops.rotary_embedding, "f"),
]
