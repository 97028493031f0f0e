"""Rules for the operators of quantised models, in terms of the float ones."""

import math
from functools import partial, reduce
from typing import Any

import numpy as np

from opdock import ops
from opdock.graph.ir.building import apply, cast, constant, like, reshape
from opdock.graph.ir.nodes import Value
from opdock.onnx.lowering.windows import conv
from opdock.onnx.reader.nodes import Node, Rule
from opdock.onnx.reader.quantisation import division_dtype, parameter_axis, result_dtype
from opdock.plugin import UnsupportedError
from opdock.runtime.tensors.specs import is_tensor_dtype

EXACT_DEPTH = 256
"""Float32 holds the sum of this many products of bytes exactly."""


def _for_each_element(node: Node, parameter: Value, x: Value) -> Value:
    """Return a scale or a zero point in a shape that broadcasts over `x`."""
    if parameter.spec.size == 1:
        return reshape(parameter, ())
    axis, block = parameter_axis(node, parameter.shape, x.shape), node.attrs.get("block_size", 0)
    if block > 0:
        return apply(ops.gather, parameter, constant(np.arange(x.shape[axis]) // block), axis=axis)
    return reshape(parameter, (x.shape[axis], *[1] * (x.rank - 1 - axis)))


def _to_integers(steps: Value, zero: Value | None, dtype: np.dtype[Any]) -> Value:
    """Round, and only then add the zero point: an odd one would otherwise change which way ties go."""
    y = cast(apply(ops.round, steps), np.float32)
    y = apply(ops.add, y, cast(zero, np.float32)) if zero else y
    return cast(apply(ops.clip, y, low=np.iinfo(dtype).min, high=np.iinfo(dtype).max), dtype)


def _quantise(node: Node, x: Value, scale: Value, zero: Value | None = None) -> Value:
    dtype = zero.dtype if zero else result_dtype(node, np.dtype(np.uint8))
    if not is_tensor_dtype(dtype):
        raise UnsupportedError(f"no tensor holds its result of {dtype}")
    precision = division_dtype(node, scale.dtype)
    steps = apply(ops.div, cast(x, precision), _for_each_element(node, cast(scale, precision), x))
    return _to_integers(steps, zero and _for_each_element(node, zero, x), dtype)


def _dequantise(node: Node, x: Value, scale: Value, zero: Value | None = None) -> Value:
    y = _centred(x, zero and _for_each_element(node, zero, x), np.float32)
    y = apply(ops.mul, y, _for_each_element(node, cast(scale, np.float32), x))
    return cast(y, result_dtype(node, scale.dtype))


def _centred(x: Value, zero: Value | None, dtype: object) -> Value:
    """Return `x` minus its zero point, in this dtype."""
    return apply(ops.sub, cast(x, dtype), cast(zero, dtype)) if zero else cast(x, dtype)


def _quantise_dynamically(node: Node, x: Value) -> list[Value]:
    low = apply(ops.clip, apply(ops.reduce_min, x), high=0)
    span = apply(ops.sub, apply(ops.clip, apply(ops.reduce_max, x), low=0), low)
    scale = apply(ops.where, cast(span, np.bool_), apply(ops.div, span, like(x, 255)), like(x, 1))
    zero = _quantise(node, apply(ops.neg, low), scale)
    return [_quantise(node, x, scale, zero), scale, zero]


def _by_row(parameter: Value, a: Value) -> Value:
    """Shape a left factor's scale or zero point to broadcast over it: a vector has an item for each row."""
    return reshape(parameter, (parameter.spec.size, 1)) if parameter.rank == 1 and a.rank > 1 else parameter


def _matmul_integer(
    node: Node, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    """Multiply in float32, in parts that are shallow enough to be exact, and add the parts as integers."""
    a_zero = a_zero and _by_row(a_zero, a)
    b_depth_axis = -1 if b.rank == 1 else -2
    depth = a.shape[-1]
    if depth != b.shape[b_depth_axis]:  # their parts might fit all the same
        raise ValueError(
            f"its left factor has {depth} columns, and its right one {b.shape[b_depth_axis]} rows; "
            "make them equal"
        )

    def part(x: Value, zero: Value | None, axis: int, start: int) -> Value:
        if depth > EXACT_DEPTH:
            x = apply(ops.slice, x, starts=[start], stops=[start + EXACT_DEPTH], axes=[axis])
        return _centred(x, zero, np.float32)

    products = (
        apply(ops.matmul, part(a, a_zero, -1, start), part(b, b_zero, b_depth_axis, start))
        for start in range(0, max(depth, 1), EXACT_DEPTH)
    )
    return reduce(partial(apply, ops.add), (cast(product, np.int32) for product in products))


def _scalar(parameter: Value, name: str) -> Value:
    if parameter.spec.size != 1:
        raise ValueError(f"{name} is {parameter.spec}, but must have one element")
    return reshape(parameter, ())


def _by_filter(parameter: Value, w: Value, later_axes: int) -> Value:
    """Shape a parameter that has one item, or one for each filter, to broadcast over so many later axes."""
    if parameter.spec.size not in (1, w.shape[0]):
        raise ValueError(
            f"a parameter is {parameter.spec}; give 1 item, or one for each of {w.shape[0]} filters"
        )
    return reshape(parameter, (parameter.spec.size, *[1] * later_axes))


def _conv_integer(
    node: Node, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None
) -> Value:
    exact = np.float32 if math.prod(w.shape[1:]) <= EXACT_DEPTH else np.float64
    image = _centred(x, x_zero and _scalar(x_zero, "x_zero_point"), exact)
    weights = _centred(w, w_zero and _by_filter(w_zero, w, w.rank - 1), exact)
    return cast(conv(node, image, weights), np.int32)


def _requantised(sums: Value, left_scale: Value, right_scale: Value, y_scale: Value, y_zero: Value) -> Value:
    """Quantise integer sums of products, whose two factors had these scales."""
    product_scale = apply(ops.mul, cast(left_scale, np.float32), cast(right_scale, np.float32))
    multiplier = apply(ops.div, product_scale, cast(_scalar(y_scale, "y_scale"), np.float32))
    steps = apply(ops.mul, cast(sums, np.float32), multiplier)
    return _to_integers(steps, _scalar(y_zero, "y_zero_point"), y_zero.dtype)


def _qlinear_conv(
    node: Node,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
) -> Value:
    sums, image_rank = _conv_integer(node, x, w, x_zero, w_zero), x.rank - 2
    sums = apply(ops.add, sums, _by_filter(bias, w, image_rank)) if bias else sums
    return _requantised(
        sums, _scalar(x_scale, "x_scale"), _by_filter(w_scale, w, image_rank), y_scale, y_zero
    )


def _qlinear_matmul(
    node: Node,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    # A vector is a matrix of one row or column until the end, so that the scales broadcast over the result.
    left = reshape(a, (1, *a.shape)) if a.rank == 1 else a
    right = reshape(b, (*b.shape, 1)) if b.rank == 1 else b
    sums = _matmul_integer(node, left, right, a_zero, b_zero)
    y = _requantised(sums, _by_row(a_scale, left), b_scale, y_scale, y_zero)
    *batches, rows, columns = y.shape
    return reshape(y, (*batches, *([rows] if a.rank > 1 else []), *([columns] if b.rank > 1 else [])))


RULES: dict[str, Rule] = {
    "ConvInteger": _conv_integer,
    "DequantizeLinear": _dequantise,
    "DynamicQuantizeLinear": _quantise_dynamically,
    "MatMulInteger": _matmul_integer,
    "QLinearConv": _qlinear_conv,
    "QLinearMatMul": _qlinear_matmul,
    "QuantizeLinear": _quantise,
}
