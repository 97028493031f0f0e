"""Resize, one axis after another."""

from typing import Annotated, Any, Literal

import numpy as np
from annotated_types import Gt

from opdock.operators.definition import Array
from opdock.operators.operator import operator
from opdock.ops.movement import Sizes
from opdock.ops.rules import ANY, FLOATS, common_dtype, widened
from opdock.plugin import TensorSpec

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


def _positions(old: int, new: int, scale: float | None, coordinates: Coordinates) -> Any:
    """Where each new element lies among the old ones."""
    if coordinates == "align_corners":
        return np.arange(new) * (old - 1) / max(new - 1, 1)
    if coordinates == "pytorch_half_pixel" and new == 1:
        return np.zeros(1)
    centre = 0.0 if coordinates == "asymmetric" else 0.5
    centres = np.arange(new) + centre
    return (centres * old / new if scale is None else centres / scale) - centre


def _weight(distance: Array, mode: Mode, a: float) -> Any:
    if mode == "linear":
        return 1 - distance
    near = (a + 2) * distance**3 - (a + 3) * distance**2 + 1
    return np.where(distance <= 1, near, a * (distance**3 - 5 * distance**2 + 8 * distance - 4))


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
    """Interpolate to `shape`, with ONNX's meanings. `scales` are by default the ratios of the sizes."""
    if 0 in shape:
        return np.zeros(shape, x.dtype)
    for axis, (old, new, scale) in enumerate(zip(x.shape, shape, scales or [None] * x.ndim, strict=True)):
        if old == new and scale in (None, 1):
            continue
        at = _positions(old, new, scale, coordinates)
        if mode == "nearest":
            rounded = {"round_prefer_floor": np.ceil(at - 0.5), "round_prefer_ceil": np.floor(at + 0.5)}
            sources = (rounded | {"floor": np.floor(at), "ceil": np.ceil(at)})[rounding]
            x = np.take(x, sources.astype(int), axis, mode="clip")
        else:
            sources = np.floor(at)[:, None] + ([0, 1] if mode == "linear" else [-1, 0, 1, 2])
            taps = np.take(np.moveaxis(widened(x), axis, -1), sources.astype(int), -1, mode="clip")
            weights = _weight(np.abs(at[:, None] - sources), mode, cubic_coefficient)
            x = np.moveaxis((taps * weights).sum(-1), -1, axis)
    return x
