"""Rules for the operators that resize or rearrange images."""

from collections.abc import Mapping
from typing import get_args

import numpy as np

from opdock import ops
from opdock.graph.ir.building import apply, cast, constant, reshape
from opdock.graph.ir.nodes import Value
from opdock.ops.resizing import Coordinates
from opdock.opset.attributes.resizing import axis_resizes
from opdock.opset.nodes import Node, Rule, floating, numbers, require_known
from opdock.plugin import UnsupportedError
from opdock.plugin.resizing import AxisResize


def _resize(node: Node, x: Value, *inputs: Value | None) -> Value:
    # The forms that are left to the host come first, since they need no graph for each value of the scales.
    coordinates = node.attrs.get("coordinate_transformation_mode")
    if coordinates and coordinates not in get_args(Coordinates):
        raise UnsupportedError(f"its coordinate_transformation_mode is {coordinates!r}")
    if node.attrs.get("mode") not in (None, "", "nearest"):
        floating(x)
        node.require("antialias", 0)
        node.require("exclude_outside", 0)
    require_known(*(inputs if node.opset < 11 else inputs[1:]))
    # Before opset 11, the axes that shrink are rounded in one way and those that grow in another.
    by_rounding: dict[str, dict[int, AxisResize]] = {}
    for axis, resize in enumerate(axis_resizes(node, x.shape, inputs, numbers)):
        if not resize.changes_nothing:
            by_rounding.setdefault(resize.rounding if resize.mode == "nearest" else "", {})[axis] = resize
    for resizes in by_rounding.values():
        x = _resized(x, resizes)
    return x


def _resized(x: Value, resizes: Mapping[int, AxisResize]) -> Value:
    """Resize these axes, which all have one method."""
    method = next(iter(resizes.values()))
    scales = [resizes[axis].scale if axis in resizes else 1.0 for axis in range(x.rank)]
    return apply(
        ops.resize,
        x,
        shape=[resizes[axis].new if axis in resizes else old for axis, old in enumerate(x.shape)],
        mode=method.mode,
        coordinates=method.coordinates,
        rounding=method.rounding,
        cubic_coefficient=method.cubic_coefficient,
        scales=None if method.scale is None else scales,
    )


def _block_side(node: Node, x: Value) -> int:
    side: int = node.attrs["blocksize"]
    if x.rank != 4 or side < 1:
        raise ValueError(f"blocksize is {side} and the rank {x.rank}; give a positive size, and rank 4")
    return side


def _depth_to_space(node: Node, x: Value) -> Value:
    side = _block_side(node, x)
    is_depth_last = node.choice("mode", ("DCR", "CRD")) == "DCR"
    batch, channels, height, width = x.shape
    depth = channels // side**2
    split = reshape(
        x, (batch, *((side, side, depth) if is_depth_last else (depth, side, side)), height, width)
    )
    moved = apply(ops.transpose, split, perm=(0, 3, 4, 1, 5, 2) if is_depth_last else (0, 1, 4, 2, 5, 3))
    return reshape(moved, (batch, depth, height * side, width * side))


def _space_to_depth(node: Node, x: Value) -> Value:
    side = _block_side(node, x)
    is_depth_last = node.choice("mode", ("DCR", "CRD")) == "DCR"
    batch, channels, height, width = x.shape
    split = reshape(x, (batch, channels, height // side, side, width // side, side))
    moved = apply(ops.transpose, split, perm=(0, 3, 5, 1, 2, 4) if is_depth_last else (0, 1, 3, 5, 2, 4))
    return reshape(moved, (batch, channels * side**2, height // side, width // side))


def _affine_grid(node: Node, theta: Value, size: Value) -> Value:
    """Multiply each pixel's homogeneous coordinates, with the innermost axis first, by the matrices."""
    extents = node.integers("size", size) or []
    image = extents[2:]
    rank, wide = len(image), np.float64 if theta.dtype == np.float64 else np.float32
    if not rank or theta.shape != (extents[0], rank, rank + 1):
        raise ValueError(
            f"theta is {theta.spec}, but a size of {extents} needs [its batch, {rank}, {rank + 1}]"
        )
    if node.attrs.get("align_corners"):
        # A single pixel is at both corners. ONNX Runtime puts it at 1.
        centres = [np.linspace(1, -1, extent)[::-1] for extent in image]
    else:
        centres = [(2 * np.arange(extent) + 1) / extent - 1 for extent in image]
    pixels = np.stack([*np.meshgrid(*centres, indexing="ij")[::-1], np.ones(image)], axis=-1)
    matrices = apply(ops.transpose, cast(theta, wide), perm=(0, 2, 1))
    grid = apply(ops.matmul, constant(pixels.reshape(-1, rank + 1), wide), matrices)
    return cast(reshape(grid, (theta.shape[0], *image, rank)), theta.dtype)


RULES: dict[str, Rule] = {
    "AffineGrid": _affine_grid,
    "DepthToSpace": _depth_to_space,
    "Resize": _resize,
    "SpaceToDepth": _space_to_depth,
    "Upsample": _resize,
}
