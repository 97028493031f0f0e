"""Resize in the forms that our operator lacks: with antialiasing or cropping, and interpolated integers."""

from typing import Any

import numpy as np

from opdock.operators.definition import Array
from opdock.ops.resizing import resampled
from opdock.opset.attributes.resizing import CROP, axis_resizes
from opdock.opset.fallback.forms import Fallback
from opdock.opset.nodes import Node
from opdock.plugin import UnsupportedError


def interpolated_as(y: Array, dtype: np.dtype[Any]) -> Any:
    """Convert interpolated values to the input's dtype. Integers are cut towards zero, and saturate."""
    if dtype.kind not in "iu" or y.dtype == dtype:
        return y.astype(dtype, copy=False)
    # Weights add up to 1 only nearly, which must not make 199 of an image that is 200 everywhere.
    whole, limits = np.trunc(np.round(y, 6)), np.iinfo(dtype)
    return np.where(whole >= limits.max, dtype.type(limits.max), np.maximum(whole, limits.min).astype(dtype))


def _resize(node: Node, x: Array, *inputs: Array | None) -> Any:
    resizes = axis_resizes(node, x.shape, inputs, lambda given: given.ravel().tolist())
    shape = [resize.new for resize in resizes]
    if 0 in shape:
        return np.zeros(shape, x.dtype)
    y = x
    outside: dict[int, Array] = {}
    # The axes that shrink most go first, so that nothing in between is larger than it need be.
    for axis, resize in sorted(enumerate(resizes), key=lambda item: item[1].new / item[1].old):
        if resize.changes_nothing:
            continue
        if x.dtype.kind in "Ob" and resize.mode != "nearest":
            raise UnsupportedError(f"it interpolates values of {x.dtype}")
        y = resampled(y, axis, resize.taps(x.dtype))
        if resize.coordinates == CROP:
            positions = resize.positions(x.dtype)
            outside[axis] = (positions < 0) | (positions > resize.old - 1)
    # The specification does not say how integers are rounded. ONNX Runtime cuts only plain linear results.
    is_rounded = any(resize.antialias or resize.mode == "cubic" for resize in resizes)
    if is_rounded and x.dtype.kind in "iu" and y.dtype != x.dtype:
        y = np.trunc(y + np.copysign(0.5, y))
    y = np.array(interpolated_as(y, x.dtype))
    for axis, is_outside in outside.items():
        if is_outside.any():
            if x.dtype.kind == "O":
                raise UnsupportedError("it extrapolates strings")
            fill = np.array(node.attrs.get("extrapolation_value", 0.0))
            np.moveaxis(y, axis, 0)[is_outside] = interpolated_as(fill, x.dtype)
    return y


FALLBACKS: dict[str, Fallback] = {"Resize": _resize, "Upsample": _resize}
