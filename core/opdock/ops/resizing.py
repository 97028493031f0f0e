"""Resize, one axis after another."""

from typing import Annotated, Any, Literal

import numpy as np
from annotated_types import Gt

from opdock.operators.definition import Array
from opdock.operators.operator import operator
from opdock.ops.movement import Sizes
from opdock.ops.rules import ANY, FLOATS, common_dtype, widened
from opdock.plugin import TensorSpec
from opdock.plugin.resizing import Taps, resize_taps

Mode = Literal["nearest", "linear", "cubic"]
Coordinates = Literal["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Scales = tuple[Annotated[float, Gt(0)], ...] | None


def _resized(x: TensorSpec, *, shape: Sizes, mode: Mode, scales: Scales, **attrs: Any) -> TensorSpec:
    if not x.ndim == len(shape) == len(scales or shape):
        raise ValueError(f"shape, and scales if given, need an item for each of the {x.ndim} axes")
    if not x.size and 0 not in shape:
        raise ValueError("an empty tensor has nothing to resize; give it elements")
    return TensorSpec(shape, common_dtype(ANY if mode == "nearest" else FLOATS, x))


def resampled(x: Array, axis: int, taps: Taps) -> Any:
    """Return `x` with one axis replaced by weighted sums of its elements, in float64, or by copies."""
    if taps.sources.shape[1] == 1:
        return np.take(x, taps.sources[:, 0], axis)
    wide, along_axis = widened(x), (-1, *[1] * (x.ndim - 1 - axis))
    return sum(
        np.take(wide, sources, axis) * weights.reshape(along_axis)
        for sources, weights in zip(taps.sources.T, taps.weights.T, strict=True)
    )


@operator("Resize", shape=_resized)
def resize(
    x: Array,
    *,
    shape: Sizes,
    mode: Mode = "nearest",
    coordinates: Coordinates = "half_pixel",
    rounding: Rounding = "round_prefer_floor",
    cubic_coefficient: float = -0.75,
    scales: Scales = None,
) -> Any:
    """Interpolate `x` to `shape`. The attributes have ONNX's meanings.

    `scales` are by default the ratios of the sizes. Coordinates are computed in float32, as in ONNX Runtime,
    unless float64 values are interpolated.
    """
    if 0 in shape:
        return np.zeros(shape, x.dtype)
    attrs = {
        "shape": shape,
        "mode": mode,
        "coordinates": coordinates,
        "rounding": rounding,
        "cubic_coefficient": cubic_coefficient,
        "scales": scales,
    }
    for axis, taps in resize_taps(x.shape, x.dtype, attrs).items():
        x = resampled(x, axis, taps)
    return x
