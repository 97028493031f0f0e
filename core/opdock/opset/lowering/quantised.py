"""Rules for the products and convolutions of bytes. Passes fold the scaling after their sums into them."""

import numpy as np

from opdock import ops
from opdock.graph.ir.building import apply, cast, like, reshape
from opdock.graph.ir.nodes import Value
from opdock.graph.ir.quantisation import flat, needed_zero_point, quantize
from opdock.ops.rules import with_extent
from opdock.opset.attributes.windows import sliding_window
from opdock.opset.lowering import quantisation
from opdock.opset.lowering.quantisation import check_zero_point, checked_scale
from opdock.opset.lowering.windows import conv, one_pixel_high, sliding_attributes
from opdock.opset.nodes import Node, Rule, malformed


def one_element(node: Node, name: str, parameter: Value) -> Value:
    """Return a scale or a zero point as a scalar, or raise `ModelError` if it is none."""
    if parameter.spec.size != 1:
        raise malformed(node, f"its {name} is {parameter.spec}; give one element")
    return reshape(parameter, ())


def _across_depth(node: Node, name: str, parameter: Value, factor: Value, depth_axis: int) -> Value:
    """Shape a factor's scale or zero point to broadcast over it. A vector has one for each row, or column."""
    if parameter.spec.size == 1:
        return reshape(parameter, ())
    lines = with_extent(factor.shape, depth_axis, 1)
    if parameter.shape not in (lines, lines[-2:], (max(lines[-2:]),)):
        raise malformed(
            node,
            f"its {name} has shape {list(parameter.shape)}; give one element, or the shape {list(lines)}",
        )
    return reshape(parameter, lines[-2:]) if parameter.rank == 1 else parameter


def _centred(x: Value, zero: Value | None, dtype: object) -> Value:
    """Return `x` minus its zero point, in this dtype."""
    return apply(ops.sub, cast(x, dtype), cast(zero, dtype)) if zero else cast(x, dtype)


def _as_matrices(a: Value, b: Value) -> tuple[Value, Value]:
    """Return a product's factors with a vector as one row or column, for the sake of their scales."""
    return reshape(a, (1, *a.shape)) if a.rank == 1 else a, reshape(b, (*b.shape, 1)) if b.rank == 1 else b


def _without_added_axes(product: Value, a: Value, b: Value) -> Value:
    *batches, rows, columns = product.shape
    return reshape(product, (*batches, *([rows] if a.rank > 1 else []), *([columns] if b.rank > 1 else [])))


def integer_sums(
    node: Node, a: Value, b: Value, a_zero: Value | None, b_zero: Value | None, bias: Value | None = None
) -> Value:
    """Return the int32 product of matrices of bytes less their zero points, plus a vector of int32."""
    check_zero_point(node, "a_zero_point", a_zero, a.dtype)
    check_zero_point(node, "b_zero_point", b_zero, b.dtype)
    a_zero = a_zero and _across_depth(node, "a_zero_point", a_zero, a, -1)
    b_zero = b_zero and _across_depth(node, "b_zero_point", b_zero, b, -2)
    if (a_zero and a_zero.rank) or (b_zero and b_zero.spec.size not in (1, b.shape[-1])):
        # A zero point for each row, or for each matrix, is too rare for a kernel of its own.
        return apply(ops.matmul, _centred(a, a_zero, np.int32), _centred(b, b_zero, np.int32), bias)
    return apply(ops.matmul_int8, a, b, needed_zero_point(a_zero), needed_zero_point(b_zero), None, bias)


def _matmul_integer(
    node: Node, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    return _without_added_axes(integer_sums(node, *_as_matrices(a, b), a_zero, b_zero), a, b)


def scale_of_product(node: Node, a: Value, b: Value, a_scale: Value, b_scale: Value) -> Value:
    """Return, as float32, the scale of the sums of two matrices that have these scales."""
    left = _across_depth(node, "a_scale", checked_scale(node, "a_scale", a_scale), a, -1)
    right = _across_depth(node, "b_scale", checked_scale(node, "b_scale", b_scale), b, -2)
    return apply(ops.mul, cast(left, np.float32), cast(right, np.float32))


def scaled_integer_product(
    node: Node, a: Value, b: Value, a_scale: Value, b_scale: Value, a_zero: Value | None, b_zero: Value | None
) -> Value:
    """Return the float32 product of two quantised factors."""
    left, right = _as_matrices(a, b)
    sums = cast(integer_sums(node, left, right, a_zero, b_zero), np.float32)
    return _without_added_axes(
        apply(ops.mul, sums, scale_of_product(node, left, right, a_scale, b_scale)), a, b
    )


def requantised(node: Node, sums: Value, scale: Value, y_scale: Value, y_zero: Value) -> Value:
    """Quantise integer sums that have this float32 scale."""
    divisor = one_element(node, "y_scale", checked_scale(node, "y_scale", y_scale, is_divisor=True))
    steps = apply(ops.mul, cast(sums, np.float32), apply(ops.div, scale, cast(divisor, np.float32)))
    return apply(
        quantize, steps, like(steps, 1), one_element(node, "y_zero_point", y_zero), dtype=y_zero.dtype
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
    left, right = _as_matrices(a, b)
    sums, scale = (
        integer_sums(node, left, right, a_zero, b_zero),
        scale_of_product(node, left, right, a_scale, b_scale),
    )
    return _without_added_axes(requantised(node, sums, scale, y_scale, y_zero), a, b)


def _by_filter(node: Node, name: str, parameter: Value, w: Value, later_axes: int) -> Value:
    """Shape a parameter that has one item, or one for each filter, to broadcast over so many later axes."""
    if parameter.spec.size not in (1, w.shape[0]):
        raise malformed(
            node, f"its {name} is {parameter.spec}; give 1 item, or one for each of {w.shape[0]} filters"
        )
    return reshape(parameter, (parameter.spec.size, *[1] * later_axes))


def _conv_sums(
    node: Node, x: Value, w: Value, x_zero: Value | None, w_zero: Value | None, bias: Value | None = None
) -> Value:
    """Return a convolution's int32 sums. Those of a series have an axis of size 1 before their last."""
    check_zero_point(node, "x_zero_point", x_zero, x.dtype)
    check_zero_point(node, "w_zero_point", w_zero, w.dtype)
    x_zero = x_zero and one_element(node, "x_zero_point", x_zero)
    w_zero = w_zero and _by_filter(node, "w_zero_point", w_zero, w, w.rank - 1)
    window = sliding_window(node, x.shape[2:], w.shape[2:])
    if window.rank > 2:  # float64 holds these sums exactly
        image, weights = _centred(x, x_zero, np.float64), _centred(w, w_zero, np.float64)
        return cast(conv(node, image, weights, bias and cast(bias, np.float64)), np.int32)
    if window.rank == 1:
        x, w, window = one_pixel_high(x), one_pixel_high(w), window.along(None, 0)
    inputs = x, w, needed_zero_point(x_zero), needed_zero_point(w_zero), None, flat(bias)
    return apply(ops.conv2d_int8, *inputs, groups=node.attrs.get("group", 1), **sliding_attributes(window))


def _at_rank_of(x: Value, y: Value) -> Value:
    return reshape(y, (*y.shape[:2], *y.shape[2 - x.rank :]))


def _conv_integer(
    node: Node, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None
) -> Value:
    return _at_rank_of(x, _conv_sums(node, x, w, x_zero, w_zero))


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
    sums = _conv_sums(node, x, w, x_zero, w_zero, bias)
    left = one_element(node, "x_scale", checked_scale(node, "x_scale", x_scale))
    right = _by_filter(node, "w_scale", checked_scale(node, "w_scale", w_scale), w, sums.rank - 2)
    return _at_rank_of(x, requantised(node, sums, apply(ops.mul, left, right), y_scale, y_zero))


RULES: dict[str, Rule] = quantisation.RULES | {
    "ConvInteger": _conv_integer,
    "MatMulInteger": _matmul_integer,
    "QLinearConv": _qlinear_conv,
    "QLinearMatMul": _qlinear_matmul,
}
