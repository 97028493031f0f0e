"""Sample images at positions that are data."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opdock.operators.definition import Array
from opdock.opset.fallback.forms import Fallback
from opdock.opset.fallback.resizing import interpolated_as
from opdock.opset.nodes import Node
from opdock.plugin import UnsupportedError
from opdock.plugin.resizing import neighbours

_FARTHEST = 2.0**50
"""A position beyond this, infinity too, is taken to lie here, where its neighbours are still distinct."""


class _Neighbour(NamedTuple):
    """One neighbour along one axis, of every sampled position."""

    source: Array
    weight: Array
    is_padding: Array


def coordinate_dtype(dtype: np.dtype[Any]) -> Any:
    """Return the dtype in which to compute with a model's coordinates, whose rounding selects pixels."""
    return np.float64 if dtype == np.float64 else np.float32


def sample(
    images: Array,
    positions: Sequence[Array],
    mode: str = "linear",
    padding: str = "zeros",
    align_corners: bool = False,
) -> Any:
    """Return [batch, channels, points] values of images, by GridSample's meanings of the other arguments.

    `positions` holds [batch, points] coordinates, in pixels, for each axis of the images. Interpolated
    values are float64.
    """
    batch, channels, *extents = images.shape
    pixels = images.reshape(batch, channels, math.prod(extents))
    by_axis = [
        _neighbours(np.asarray(along, np.float64), extent, mode, padding, align_corners)
        for along, extent in zip(positions, extents, strict=True)
    ]
    total: Any = 0
    for corner in itertools.product(*by_axis):
        indices, weights, are_padding = zip(*corner, strict=True)
        values = np.take_along_axis(pixels, np.ravel_multi_index(indices, extents)[:, None], axis=2)
        values = np.where(np.any(are_padding, axis=0)[:, None], np.zeros((), images.dtype), values)
        if mode == "nearest":
            return values
        total += values * np.prod(weights, axis=0)[:, None]
    return total


def _neighbours(
    positions: Array, extent: int, mode: str, padding: str, align_corners: bool
) -> list[_Neighbour]:
    """Return the neighbours of the positions along one axis.

    Padding applies to each neighbour, and not to the position. The two differ for cubic weights.
    """
    positions = np.clip(positions, -_FARTHEST, _FARTHEST)[..., None]
    sources, weights = (np.rint(positions), np.ones(1)) if mode == "nearest" else neighbours(positions, mode)
    indices = np.nan_to_num(sources, nan=-1).astype(np.int64)
    if padding == "reflection":
        # The mirrors lie on the outer pixels' centres if the corners are aligned, and else on their edges.
        period = max(2 * (extent - 1), 1) if align_corners else 2 * extent
        indices %= period
        indices = np.where(indices < extent, indices, period - indices - (0 if align_corners else 1))
    inside = np.clip(indices, 0, extent - 1)
    is_padding = (inside != indices) & (padding == "zeros")
    return [_Neighbour(inside[..., i], weights[..., i], is_padding[..., i]) for i in range(indices.shape[-1])]


def _grid_sample(node: Node, x: Array, grid: Array) -> Any:
    if x.dtype.kind == "O":
        raise UnsupportedError("it samples strings")
    mode = node.choice("mode", ("linear", "nearest", "cubic", "bilinear", "bicubic")).removeprefix("bi")
    padding = node.choice("padding_mode", ("zeros", "border", "reflection"))
    align_corners, rank = bool(node.attrs.get("align_corners")), x.ndim - 2
    if rank < 1 or grid.ndim != x.ndim or (len(grid), grid.shape[-1]) != (len(x), rank):
        raise ValueError(f"the grid has shape {list(grid.shape)}; give [{len(x)}, {rank} sizes, {rank}]")
    shape = (*x.shape[:2], *grid.shape[1:-1])
    if 0 in shape:
        return np.zeros(shape, x.dtype)
    if not x.size:
        raise ValueError(f"the input has shape {list(x.shape)}; give it pixels to sample")
    # The grid lists the innermost axis first, and runs from -1 to 1 across the image.
    by_axis = np.moveaxis(grid.reshape(len(x), -1, rank).astype(coordinate_dtype(grid.dtype)), -1, 0)[::-1]
    positions = [
        (along + 1) / 2 * (extent - 1) if align_corners else ((along + 1) * extent - 1) / 2
        for along, extent in zip(by_axis, x.shape[2:], strict=True)
    ]
    return interpolated_as(sample(x, positions, mode, padding, align_corners), x.dtype).reshape(shape)


FALLBACKS: dict[str, Fallback] = {"GridSample": _grid_sample}
