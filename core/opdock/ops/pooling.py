"""Pooling over two-dimensional images."""

from functools import reduce
from typing import Any

import numpy as np

from opdock.operators.definition import Array
from opdock.operators.operator import operator
from opdock.ops.reductions import HEADROOM
from opdock.ops.rules import BYTES, FLOATS, common_dtype, widened
from opdock.ops.windows import Layout, Pads, Pair, Window, from_nhwc, nhwc_shape, shape_in, to_nhwc
from opdock.plugin import TensorSpec


def _pooled(
    x: TensorSpec,
    *,
    window: Pair,
    strides: Pair,
    pads: Pads,
    dilations: Pair,
    ceil_mode: bool,
    layout: Layout,
    count_pads: bool = False,
) -> TensorSpec:
    batch, *image, channels = nhwc_shape(x.shape, layout)
    positions = Window(window, strides, pads, dilations, ceil_mode).positions(tuple(image))
    return TensorSpec(shape_in(layout, (batch, *positions, channels)), common_dtype(FLOATS, x))


def _max_pooled(x: TensorSpec, **attrs: Any) -> TensorSpec:
    as_floats = x._replace(dtype=np.dtype(np.float32)) if x.dtype in BYTES else x
    return _pooled(as_floats, **attrs)._replace(dtype=x.dtype)


@operator("MaxPool2D", shape=_max_pooled)
def max_pool2d(
    x: Array,
    *,
    window: Pair,
    strides: Pair = (1, 1),
    pads: Pads = (0, 0, 0, 0),
    dilations: Pair = (1, 1),
    ceil_mode: bool = False,
    layout: Layout = "NCHW",
) -> Any:
    """Take the largest element under each window, or NaN if any is.

    It takes floats, for which padding counts as -inf, and int8 or uint8, for which it counts as the lowest.
    """
    lowest = np.iinfo(x.dtype).min if x.dtype in BYTES else -np.inf
    taps = Window(window, strides, pads, dilations, ceil_mode).taps(
        to_nhwc(widened(x), layout), lowest, lowest
    )
    return from_nhwc(reduce(np.maximum, taps), layout)


@operator("AvgPool2D", shape=_pooled)
def avg_pool2d(
    x: Array,
    *,
    window: Pair,
    strides: Pair = (1, 1),
    pads: Pads = (0, 0, 0, 0),
    dilations: Pair = (1, 1),
    ceil_mode: bool = False,
    layout: Layout = "NCHW",
    count_pads: bool = False,
) -> Any:
    """The mean under each window. With `count_pads`, padding counts as zeros; else not at all."""
    sliding = Window(window, strides, pads, dilations, ceil_mode)
    wide = to_nhwc(x, layout).astype(np.float64)
    counts = reduce(np.add, sliding.taps(np.ones((1, *wide.shape[1:3], 1)), count_pads, 0))
    means = reduce(np.add, sliding.taps(wide, 0, 0)) / counts
    if not (is_finite := np.isfinite(means)).all():  # a sum can overflow where its mean does not
        shrunk_means = reduce(np.add, sliding.taps(wide / HEADROOM, 0, 0)) / counts
        means = np.where(is_finite, means, shrunk_means * HEADROOM)
    return from_nhwc(means, layout)
