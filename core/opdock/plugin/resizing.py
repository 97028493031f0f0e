"""The coordinates and weights of Resize, which its formula, ONNX's rarer forms and the backends share."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

Array = np.ndarray[Any, Any]

_LONGEST_IN_FLOAT32 = 2**23
"""Along a longer axis, float32 cannot hold the centre of every element."""
_TIE = 1e-6
"""A position this close to halfway between two elements counts as halfway, as it does in ONNX Runtime."""


class Taps(NamedTuple):
    """New element `i` of an axis is the sum of the old elements `sources[i]`, each times `weights[i]`."""

    sources: Array
    weights: Array


@dataclass(frozen=True)
class AxisResize:
    """How one axis changes from `old` elements to `new`. The other fields have ONNX's meanings."""

    old: int
    new: int
    scale: float | None
    mode: str
    coordinates: str
    rounding: str
    cubic_coefficient: float
    antialias: bool = False
    exclude_outside: bool = False
    region: tuple[float, float] = (0.0, 1.0)

    @property
    def changes_nothing(self) -> bool:
        """Whether each new element is the old one at the same index."""
        return self.old == self.new and self.scale in (None, 1) and self.region == (0, 1)

    def positions(self, dtype: np.dtype[Any]) -> Array:
        """Return where each new element lies among the old ones, in a tensor of this dtype.

        A model's scales are float32, and so is this arithmetic: 1 / float32(0.2) is 5 in float32, but just
        below 5 in float64, where it would select the element before. Only the interpolation of float64
        values, and a very long axis, need more.
        """
        is_wide = dtype == np.float64 and self.mode != "nearest"
        real: Any = np.float64 if is_wide or max(self.old, self.new) > _LONGEST_IN_FLOAT32 else np.float32
        index, old, new = np.arange(self.new).astype(real), real(self.old), real(self.new)
        scale = new / old if self.scale is None else real(self.scale)
        positions: Any
        match self.coordinates:
            case "asymmetric":
                positions = index / scale
            case "align_corners":
                positions = index * (old - 1) / max(new - 1, 1)
            case "pytorch_half_pixel" if self.new == 1:
                positions = index
            case "half_pixel" | "pytorch_half_pixel":
                positions = (index + 0.5) / scale - 0.5
            case "half_pixel_symmetric":
                offset = old / 2 * (1 - new / (scale * old))
                positions = offset + (index.astype(np.float64) + 0.5) / scale - 0.5
            case "tf_half_pixel_for_nn":
                positions = (index + 0.5) / scale
            case "tf_crop_and_resize":
                start, end = map(real, self.region)
                if self.new == 1:
                    positions = [(start + end) / 2 * (old - 1)]
                else:
                    positions = start * (old - 1) + index * (end - start) * (old - 1) / (new - 1)
            case other:
                raise ValueError(f"{other!r} is no coordinate transformation; give one that ONNX defines")
        return np.asarray(positions, real).astype(np.float64)

    def taps(self, dtype: np.dtype[Any]) -> Taps:
        """Return the old elements that make up each new one. Beyond an edge, the edge's element repeats."""
        positions = self.positions(dtype)[:, None]
        if self.mode == "nearest":
            sources, weights = _nearest(positions, self.rounding), np.ones_like(positions)
        else:
            # Antialiasing widens the filter by as much as the axis shrinks.
            narrowing = min(self.scale or self.new / self.old, 1) if self.antialias else 1
            sources, weights = neighbours(positions, self.mode, self.cubic_coefficient, narrowing)
            if self.exclude_outside:
                weights = np.where((sources >= 0) & (sources < self.old), weights, 0)
            if self.antialias or self.exclude_outside:
                weights = weights / weights.sum(axis=1, keepdims=True)
        return Taps(np.clip(sources, 0, self.old - 1).astype(np.int64), weights)


def _nearest(positions: Array, rounding: str) -> Any:
    below, fraction = np.divmod(positions, 1)
    goes_up = {
        "round_prefer_floor": fraction > 0.5 + _TIE,
        "round_prefer_ceil": fraction >= 0.5 - _TIE,
        "floor": False,
        "ceil": fraction > 0,
    }
    return below + goes_up[rounding]


def neighbours(positions: Array, mode: str, cubic_coefficient: float = -0.75, narrowing: float = 1) -> Taps:
    """Return the indices around each position, as floats, with their "linear" or "cubic" weights.

    The last axis of `positions` has one element, and that of the results has one for each neighbour.
    Distances are multiplied by `narrowing`, so one below 1 takes in more neighbours.
    """
    reach = math.ceil((1 if mode == "linear" else 2) / narrowing)
    sources = np.floor(positions) + np.arange(1 - reach, 1 + reach)
    distance = np.abs(positions - sources) * narrowing
    if mode == "linear":
        return Taps(sources, np.maximum(1 - distance, 0))
    near = (cubic_coefficient + 2) * distance**3 - (cubic_coefficient + 3) * distance**2 + 1
    far = cubic_coefficient * (distance - 1) * (distance - 2) ** 2
    return Taps(sources, np.where(distance <= 1, near, np.where(distance < 2, far, 0)))


def resize_taps(shape: tuple[int, ...], dtype: np.dtype[Any], attrs: Mapping[str, Any]) -> dict[int, Taps]:
    """Return the tables by which the Resize operator computes each axis, so that a backend need not.

    Args:
        shape: The input's shape, with no empty axis.
        dtype: The input's dtype.
        attrs: The attributes of the call.

    Returns:
        A pair `(sources, weights)` for each axis that changes. Both have a row for each new element, which
        is the sum of the old elements at the indices in `sources`, each times its weight. A row has 1, 2 or
        4 items in the modes "nearest", "linear" and "cubic".
    """
    method = [attrs[name] for name in ("mode", "coordinates", "rounding", "cubic_coefficient")]
    lengths = zip(shape, attrs["shape"], attrs["scales"] or [None] * len(shape), strict=True)
    resizes = [AxisResize(old, new, scale, *method) for old, new, scale in lengths]
    return {axis: each.taps(dtype) for axis, each in enumerate(resizes) if not each.changes_nothing}
