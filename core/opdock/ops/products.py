"""Matrix products and convolution. Both end with `activation(product + bias + residual)`."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from opdock.operators.definition import Array
from opdock.operators.operator import operator
from opdock.ops.activations import wide_gelu
from opdock.ops.rules import (
    FLOATS,
    NUMBERS,
    broadcast,
    common_dtype,
    require_shape,
    rounded_as_computed,
    widened,
)
from opdock.ops.windows import Layout, Pads, Pair, Positive, Window, from_nhwc, nhwc_shape, shape_in, to_nhwc
from opdock.plugin import TensorSpec

Activation = Literal["none", "relu", "gelu"]


def finished(product: Any, bias: Array | None, residual: Array | None, activation: Activation) -> Any:
    """Return a float64 product with the bias and the residual added, after the activation."""
    if bias is not None:
        product = product + bias
    if residual is not None:
        product = (product if bias is None else rounded_as_computed(product, bias.dtype)) + residual
    if activation == "none":
        return product
    return np.maximum(product, 0) if activation == "relu" else wide_gelu(np.asarray(product))


def product_shape(a: TensorSpec, b: TensorSpec) -> tuple[int, ...]:
    """Return the shape of `a @ b`, or raise ValueError if the factors do not fit each other."""
    if not a.ndim or not b.ndim:
        raise ValueError("both factors need a rank of 1 or more; use od.ops.mul for a scalar")
    depth, columns = (b.shape[0], ()) if b.ndim == 1 else (b.shape[-2], b.shape[-1:])
    if a.shape[-1] != depth:
        raise ValueError(f"a has {a.shape[-1]} columns but b has {depth} rows; make them equal")
    return *broadcast(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *columns


def _multiplied(
    a: TensorSpec,
    b: TensorSpec,
    bias: TensorSpec | None,
    residual: TensorSpec | None,
    *,
    activation: Activation,
) -> TensorSpec:
    shape = product_shape(a, b)
    require_shape("bias", bias, b.shape[1:][-1:])
    require_shape("residual", residual, shape)
    return TensorSpec(shape, common_dtype(FLOATS if activation == "gelu" else NUMBERS, a, b, bias, residual))


@operator("MatMul", shape=_multiplied)
def matmul(
    a: Array,
    b: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    *,
    activation: Activation = "none",
) -> Any:
    """`a @ b` as in NumPy. `bias` has one element for each column, and `residual` the result's shape."""
    return finished(widened(a) @ widened(b), bias, residual, activation)


def convolved_shape(x: TensorSpec, w: TensorSpec, attrs: Mapping[str, Any]) -> tuple[int, ...]:
    """Return the shape of a convolution's result, or raise ValueError if the weights do not fit."""
    (batch, *image, channels), groups = nhwc_shape(x.shape, attrs["layout"]), attrs["groups"]
    if w.ndim != 4 or w.shape[1] * groups != channels or w.shape[0] % groups or 0 in w.shape[2:]:
        raise ValueError(
            f"the weights do not fit {channels} channels in {groups} group(s); "
            "give [filters, channels / groups, height, width], with filters a multiple of groups"
        )
    window = Window(w.shape[2:], attrs["strides"], attrs["pads"], attrs["dilations"])
    return shape_in(attrs["layout"], (batch, *window.positions(tuple(image)), w.shape[0]))


def window_sums(image: Array, w: Array, window: Window, groups: int) -> Array:
    """Return the convolution of float64 NHWC images with float64 weights, as NHWC."""
    filters, channels, height, width = w.shape
    shape = (len(image), *window.positions(image.shape[1:3]), filters)
    pixels = shape[0] * shape[1] * shape[2]
    by_tap = w.reshape(groups, filters // groups, channels, height * width).transpose(3, 0, 2, 1)
    total = np.zeros((groups, pixels, filters // groups))
    for tap, weights in zip(window.taps(image, 0, 0), by_tap, strict=True):
        total += tap.reshape(pixels, groups, channels).swapaxes(0, 1) @ np.ascontiguousarray(weights)
    return total.swapaxes(0, 1).reshape(shape)


def _convolved(
    x: TensorSpec, w: TensorSpec, bias: TensorSpec | None, residual: TensorSpec | None, **attrs: Any
) -> TensorSpec:
    shape = convolved_shape(x, w, attrs)
    require_shape("bias", bias, w.shape[:1])
    require_shape("residual", residual, shape)
    return TensorSpec(shape, common_dtype(FLOATS, x, w, bias, residual))


@operator("Conv2D", shape=_convolved)
def conv2d(
    x: Array,
    w: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    *,
    strides: Pair = (1, 1),
    pads: Pads = (0, 0, 0, 0),
    dilations: Pair = (1, 1),
    groups: Positive = 1,
    layout: Layout = "NCHW",
    activation: Activation = "none",
) -> Any:
    """Cross-correlate images with weights of shape [filters, channels / groups, height, width]."""
    window = Window(w.shape[2:], strides, pads, dilations)
    total = window_sums(to_nhwc(widened(x), layout), widened(w), window, groups)
    shortcut = None if residual is None else to_nhwc(residual, layout)
    return from_nhwc(finished(total, bias, shortcut, activation), layout)
