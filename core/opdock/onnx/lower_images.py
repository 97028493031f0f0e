"""Rules for convolution and pooling. One-dimensional ones run as images that are one pixel high."""

from collections.abc import Sequence
from typing import Any

from opdock import ops
from opdock.onnx.nodes import Node, Rule, floating
from opdock.onnx.values import Value, apply, reshape
from opdock.operators.operator import Operator
from opdock.plugin import UnsupportedError


def _as_image(x: Value) -> Value:
    if x.rank not in (3, 4):
        raise UnsupportedError(
            f"its input has rank {x.rank}; only one- and two-dimensional windows are supported"
        )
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


def _pool(op: Operator, node: Node, x: Value, **attrs: Any) -> Value:
    window = _two(node.attrs["kernel_shape"], 1)
    # With automatic padding, the specification's size formulas come out the same in both modes.
    ceil_mode = node.attrs.get("ceil_mode", 0) and node.attrs.get("auto_pad", "NOTSET") == "NOTSET"
    return _slide(op, node, x, window, window=window, ceil_mode=ceil_mode, **attrs)


RULES: dict[str, Rule] = {
    "AveragePool": lambda node, x: _pool(
        ops.avg_pool2d, node, x, count_pads=node.attrs.get("count_include_pad", 0)
    ),
    "Conv": _conv,
    "GlobalAveragePool": lambda node, x: apply(ops.reduce_mean, x, axes=range(2, x.rank), keepdims=True),
    "MaxPool": lambda node, x: _pool(ops.max_pool2d, node, floating(x)),
}
