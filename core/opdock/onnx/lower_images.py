"""Rules for the operators on images. One-dimensional windows slide over images that are one pixel high."""

import math
from collections.abc import Sequence
from typing import Any, get_args

import numpy as np

from opdock import ops
from opdock.onnx.lower_shapes import cast, padded
from opdock.onnx.nodes import Node, Rule, floating, numbers, require_constants
from opdock.onnx.values import Value, apply, reshape
from opdock.operators.operator import Operator
from opdock.ops.resizing import Coordinates
from opdock.ops.rules import checked_axes
from opdock.plugin import UnsupportedError


def _as_image(x: Value) -> Value:
    if x.rank not in (3, 4):
        raise UnsupportedError(f"its window has {x.rank - 2} dimensions")
    return reshape(x, (*x.shape[:2], *_two(x.shape[2:], 1)))


def _two(items: Sequence[int], first: int) -> list[int]:
    return [first] * (2 - len(items)) + list(items)


def _pads(
    node: Node, image: Sequence[int], window: Sequence[int], strides: Sequence[int], dilations: Sequence[int]
) -> list[int]:
    mode = node.attrs.get("auto_pad", "NOTSET")
    if mode not in ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise ValueError(f"auto_pad is {mode!r}, but must be NOTSET, VALID, SAME_UPPER or SAME_LOWER")
    if not mode.startswith("SAME"):
        given = node.attrs.get("pads", []) if mode != "VALID" else []
        return _two(given[: len(given) // 2], 0) + _two(given[len(given) // 2 :], 0)
    totals = [
        max((-(-extent // stride) - 1) * stride + (taps - 1) * dilation + 1 - extent, 0)
        for extent, taps, stride, dilation in zip(image, window, strides, dilations, strict=True)
    ]
    smaller, larger = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return smaller + larger if mode == "SAME_UPPER" else larger + smaller


def _slide(
    op: Operator, node: Node, x: Value, taps: Sequence[int], *weights: Value | None, **attrs: Any
) -> Value:
    image = _as_image(x)
    for name, per_axis in {"kernel_shape": 1, "strides": 1, "dilations": 1, "pads": 2}.items():
        if len(node.attrs.get(name, [])) not in (0, per_axis * (x.rank - 2)):
            raise ValueError(f"{name} is {node.attrs[name]}, but needs {per_axis} for each axis of the image")
    strides, dilations = (_two(node.attrs.get(name, []), 1) for name in ("strides", "dilations"))
    pads = _pads(node, image.shape[2:], taps, strides, dilations)
    y = apply(op, image, *weights, strides=strides, dilations=dilations, pads=pads, **attrs)
    return y if x.rank == 4 else reshape(y, (*y.shape[:2], y.shape[3]))


def _conv(node: Node, x: Value, w: Value, bias: Value | None = None) -> Value:
    filters = _as_image(w)
    if tuple(node.attrs.get("kernel_shape", w.shape[2:])) != w.shape[2:]:
        raise ValueError(f"kernel_shape is {node.attrs['kernel_shape']}, but the weights are {w.spec}")
    return _slide(ops.conv2d, node, x, filters.shape[2:], filters, bias, groups=node.attrs.get("group", 1))


def _conv_transpose(node: Node, x: Value, w: Value, bias: Value | None = None) -> Value:
    """A convolution with the flipped weights, over the image with zeros between its pixels."""
    image, w, groups = _as_image(x), _as_image(w), node.attrs.get("group", 1)
    (batch, channels, *sides), (_, filters, *taps) = image.shape, w.shape
    strides, dilations = (np.array(_two(node.attrs.get(name, []), 1)) for name in ("strides", "dilations"))
    extra, reach = np.array(_two(node.attrs.get("output_padding", []), 0)), np.subtract(taps, 1) * dilations
    before, after = _cropped(
        node, np.array(sides) * strides, np.subtract(sides, 1) * strides + reach + 1 + extra
    )
    pixels = reshape(image, (batch, channels, sides[0], 1, sides[1], 1))
    spaced = padded(pixels, [0] * 6, [0, 0, 0, strides[0] - 1, 0, strides[1] - 1])
    spaced = reshape(spaced, (batch, channels, *(sides * strides)))
    framed = padded(spaced, [0, 0, *(reach - before)], [0, 0, *(reach - after + extra - strides + 1)])
    by_group = reshape(w, (groups, channels // groups, filters, math.prod(taps)))
    flipped = apply(ops.slice, by_group, starts=[-1], stops=[-(2**62)], steps=[-1], axes=[3])
    weights = reshape(apply(ops.transpose, flipped, perm=(0, 2, 1, 3)), (-1, channels // groups, *taps))
    y = apply(ops.conv2d, framed, weights, bias, dilations=dilations.tolist(), groups=groups)
    return y if x.rank == 4 else reshape(y, (*y.shape[:2], y.shape[3]))


def _cropped(node: Node, scaled: Any, full: Any) -> tuple[Any, Any]:
    """How much of the full result goes at the start and at the end of each axis."""
    mode, shape = node.attrs.get("auto_pad", "NOTSET"), node.attrs.get("output_shape")
    if not shape and not mode.startswith("SAME"):
        pads = np.array(_pads(node, (), (), (), ()))
        return pads[:2], pads[2:]
    total = full - (_two(shape[-2:], 1) if shape else scaled)
    before = np.maximum(total // 2 if mode == "SAME_UPPER" else total - total // 2, 0)
    return before, total - before


def _pool(op: Operator, node: Node, x: Value, **attrs: Any) -> Value:
    window = _two(node.attrs["kernel_shape"], 1)
    # With automatic padding, the specification's size formulas come out the same in both modes.
    ceil_mode = node.attrs.get("ceil_mode", 0) and node.attrs.get("auto_pad", "NOTSET") == "NOTSET"
    return _slide(op, node, x, window, window=window, ceil_mode=ceil_mode, **attrs)


def _max_pool(node: Node, x: Value) -> Value:
    return cast(
        _pool(ops.max_pool2d, node, cast(x, np.float32) if x.spec.dtype.itemsize == 1 else x), x.spec.dtype
    )


def _resize(node: Node, x: Value, *inputs: Value | None) -> Value:
    for name in ("antialias", "exclude_outside"):
        node.require(name, 0)
    attrs, is_old = node.attrs, node.opset < 11
    given = [*inputs[not is_old :], None, None][:2]
    require_constants(*given)
    factors, sizes = (numbers(each) if each else [] for each in given)
    coordinates = "asymmetric" if is_old else attrs.get("coordinate_transformation_mode", "half_pixel")
    if coordinates not in get_args(Coordinates):
        raise UnsupportedError(f"its coordinate_transformation_mode is {coordinates!r}")
    axes, factors = checked_axes(attrs.get("axes"), x.rank), attrs.get("scales", factors)
    shape, scales, policy = list(x.shape), [1.0] * x.rank, attrs.get("keep_aspect_ratio_policy", "stretch")
    if sizes and policy != "stretch":
        ratios = [size / x.shape[axis] for axis, size in zip(axes, sizes, strict=True)]
        factors = [min(ratios) if policy == "not_larger" else max(ratios)] * len(axes)
        sizes = [math.floor(x.shape[axis] * factors[0] + 0.5) for axis in axes]
    if len(sizes or factors) != len(axes):
        raise ValueError(f"it needs scales or sizes, with one for each of {len(axes)} axes")
    for i, axis in enumerate(axes):
        # The product is rounded to float32, as in other runtimes, so that 0.7 of 10 is 7.
        shape[axis] = sizes[i] if sizes else int(np.float32(x.shape[axis] * factors[i]))
        scales[axis] = factors[i] if factors else 1.0
    mode = {"bilinear": "linear"}.get(attrs.get("mode", ""), attrs.get("mode", "nearest"))
    rounding = (
        ("floor" if min(scales) >= 1 else "ceil")
        if is_old
        else attrs.get("nearest_mode", "round_prefer_floor")
    )
    if is_old and mode == "nearest" and min(scales) < 1 < max(scales):
        raise UnsupportedError("it both shrinks and grows, in an opset before 11")
    return apply(
        ops.resize,
        x if mode == "nearest" else floating(x),
        shape=shape,
        mode=mode,
        coordinates=coordinates,
        rounding=rounding,
        cubic_coefficient=attrs.get("cubic_coeff_a", -0.75),
        scales=scales if factors else None,
    )


def _depth_to_space(node: Node, x: Value) -> Value:
    (batch, channels, height, width), side = x.shape, node.attrs["blocksize"]
    depth, is_depth_first = channels // side**2, node.attrs.get("mode", "DCR") == "DCR"
    split = reshape(
        x, (batch, *((side, side, depth) if is_depth_first else (depth, side, side)), height, width)
    )
    moved = apply(ops.transpose, split, perm=(0, 3, 4, 1, 5, 2) if is_depth_first else (0, 1, 4, 2, 5, 3))
    return reshape(moved, (batch, depth, height * side, width * side))


def _space_to_depth(node: Node, x: Value) -> Value:
    node.require("mode", "DCR")
    (batch, channels, height, width), side = x.shape, node.attrs["blocksize"]
    split = reshape(x, (batch, channels, height // side, side, width // side, side))
    moved = apply(ops.transpose, split, perm=(0, 3, 5, 1, 2, 4))
    return reshape(moved, (batch, channels * side**2, height // side, width // side))


def _over_image(op: Operator) -> Rule:
    return lambda node, x: apply(op, x, axes=range(2, x.rank), keepdims=True)


RULES: dict[str, Rule] = {
    "AveragePool": lambda node, x: _pool(
        ops.avg_pool2d, node, x, count_pads=node.attrs.get("count_include_pad", 0)
    ),
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "DepthToSpace": _depth_to_space,
    "GlobalAveragePool": _over_image(ops.reduce_mean),
    "GlobalMaxPool": _over_image(ops.reduce_max),
    "MaxPool": _max_pool,
    "Resize": _resize,
    "SpaceToDepth": _space_to_depth,
    "Upsample": _resize,
}
