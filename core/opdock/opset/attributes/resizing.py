"""Read what a Resize or an Upsample of any opset asks for, for the rule and the host formula alike."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, get_args

import numpy as np

from opdock.graph.sizes.dims import derived
from opdock.ops.resizing import Coordinates, Rounding
from opdock.ops.rules import checked_axes
from opdock.opset.nodes import Node
from opdock.plugin.resizing import AxisResize

CROP = "tf_crop_and_resize"
_COORDINATES = (*get_args(Coordinates), "half_pixel_symmetric", "tf_half_pixel_for_nn", CROP)


def axis_resizes(
    node: Node, shape: Sequence[int], inputs: Sequence[Any], read: Callable[[Any], list[Any]]
) -> list[AxisResize]:
    """Return how each axis of a tensor of this shape is resized.

    `inputs` are the node's inputs after the first, and `read` gives the numbers in one of them.
    """
    is_old = node.opset < 11
    coordinates = "asymmetric" if is_old else node.choice("coordinate_transformation_mode", _COORDINATES)
    input_names = ["scales"] if is_old else ["roi", "scales", "sizes"]
    given = {name: value for name, value in zip(input_names, inputs, strict=False) if value is not None}
    roi = read(given["roi"]) if "roi" in given and coordinates == CROP else []
    scales = read(given["scales"]) if "scales" in given else []
    sizes = read(given["sizes"]) if "sizes" in given else []
    axes = checked_axes(node.attrs.get("axes") or None, len(shape))
    targets = _targets(node, [shape[axis] for axis in axes], node.attrs.get("scales", scales), sizes)
    if roi and len(roi) != 2 * len(axes):
        raise ValueError(f"roi is {roi}, but needs a start and an end for each of {len(axes)} axes")
    regions = {axis: (roi[i], roi[i + len(axes)]) for i, axis in enumerate(axes)} if roi else {}
    target_by_axis = dict(zip(axes, targets, strict=True))
    mode = node.choice("mode", ("nearest", "linear", "bilinear", "cubic")).removeprefix("bi")

    def resize_of(axis: int) -> AxisResize:
        new, scale = target_by_axis.get(axis, (shape[axis], None))
        if is_old or node.attrs.get("nearest_mode") == "":
            # The specification does not say how these round, so this is ONNX Runtime's way.
            rounding = "ceil" if new < shape[axis] else "floor"
        else:
            rounding = node.choice("nearest_mode", get_args(Rounding))
        return AxisResize(
            shape[axis],
            new,
            scale,
            mode,
            coordinates,
            rounding,
            node.attrs.get("cubic_coeff_a", -0.75),
            antialias=mode != "nearest" and bool(node.attrs.get("antialias")),
            exclude_outside=mode != "nearest" and bool(node.attrs.get("exclude_outside")),
            region=regions.get(axis, (0.0, 1.0)),
        )

    return [resize_of(axis) for axis in range(len(shape))]


def _scaled_length(scale: float, length: int) -> int:
    return int(np.float32(length * scale))


def _targets(
    node: Node, lengths: Sequence[int], scales: Sequence[float], sizes: Sequence[int]
) -> list[tuple[int, float | None]]:
    """Return each new length, with its scale unless that is the ratio of the lengths.

    Products are rounded to float32, as in other runtimes, so that 0.7 of 10 is 7.
    """
    if (scales and sizes) or len(sizes or scales) != len(lengths):
        raise ValueError(
            f"scales is {list(scales)} and sizes {list(sizes)}; "
            f"give either scales or sizes, with one for each of {len(lengths)} axes"
        )
    if scales:
        if not all(0 < scale < math.inf for scale in scales):
            raise ValueError(f"scales is {list(scales)}, but each must be positive and finite")
        return [
            (derived(partial(_scaled_length, scale), old), scale)
            for old, scale in zip(lengths, scales, strict=True)
        ]
    if any(new < 0 or (new and not old) for old, new in zip(lengths, sizes, strict=True)):
        raise ValueError(f"sizes is {list(sizes)}, but none may be negative, and an empty axis must stay so")
    policy = node.choice("keep_aspect_ratio_policy", ("stretch", "not_larger", "not_smaller"))
    if policy == "stretch":
        return [(new, None) for new in sizes]
    ratios = [float(np.float32(new / old)) if old else 1.0 for old, new in zip(lengths, sizes, strict=True)]
    common = min(ratios) if policy == "not_larger" else max(ratios)
    return [(math.floor(float(np.float32(old * common)) + 0.5), common or None) for old in lengths]
