"""Rules for the ONNX operators that work along axes: reductions, searches, running sums and the softmaxes."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from opdock import ops
from opdock.graph.ir.building import apply, call, cast, indices_below, like, reshape, widen
from opdock.graph.ir.nodes import Value
from opdock.operators.operator import Operator
from opdock.ops.rules import checked_axes, checked_axis
from opdock.opset.lowering.shapes import as_matrix, padded
from opdock.opset.nodes import Node, Rule
from opdock.plugin import kind_of

Axes = tuple[int, ...]


def reduce_keepdims(op: Operator, x: Value, axes: Axes) -> Value:
    """Reduce `x` over the axes by an operator, and keep them with a size of 1."""
    return apply(op, x, axes=axes, keepdims=True)


def _as_float(x: Value) -> Value:
    """Return the value as float32 or float64, for steps whose results are no integers."""
    return widen(x) if kind_of(x.dtype) == "f" else cast(x, np.float64)


def _reduction(formula: Callable[[Value, Axes], Value]) -> Rule:
    """Make the rule of a Reduce node. `formula` keeps the reduced axes, and may give a wider dtype."""

    def rule(node: Node, x: Value, axes: Value | None = None) -> Value:
        by_default = () if node.attrs.get("noop_with_empty_axes") else range(x.rank)
        given = node.integers("axes", axes) or by_default
        # An axis may be named twice, from either end.
        named = tuple({checked_axis(axis, x.rank): axis for axis in given}.values())
        y = cast(formula(x, named), x.dtype)
        dropped = () if node.attrs.get("keepdims", 1) else checked_axes(named, x.rank)
        return reshape(y, [size for axis, size in enumerate(y.shape) if axis not in dropped])

    return rule


def _mean(x: Value, axes: Axes) -> Value:
    if kind_of(x.dtype) == "f":
        return reduce_keepdims(ops.reduce_mean, x, axes)
    return _integer_mean(x, axes)


def _integer_mean(x: Value, axes: Axes) -> Value:
    """Return the exact mean, rounded towards zero. Dividing first keeps the sums within 64 bits."""
    x = cast(x, np.uint64 if x.dtype == np.uint64 else np.int64)
    count = like(x, math.prod(x.shape[axis] for axis in checked_axes(axes, x.rank)))
    quotients = reduce_keepdims(ops.reduce_sum, apply(ops.div, x, count), axes)
    remainders = reduce_keepdims(ops.reduce_sum, apply(ops.fmod, x, count), axes)
    whole = apply(ops.add, quotients, apply(ops.div, remainders, count))
    # The mean is `whole` plus a fraction, which takes it one step towards zero if their signs differ.
    sign, fraction_sign = apply(ops.sign, whole), apply(ops.sign, apply(ops.fmod, remainders, count))
    do_signs_differ = apply(ops.less, apply(ops.mul, sign, fraction_sign), like(x, 0))
    return apply(ops.where, do_signs_differ, apply(ops.sub, whole, sign), whole)


def _sum_of_squares(x: Value, axes: Axes) -> Value:
    wide = widen(x)
    return reduce_keepdims(ops.reduce_sum, apply(ops.mul, wide, wide), axes)


def euclidean_norm(x: Value, axes: Axes) -> Value:
    """Return the norm as float64, which holds the square of any float32."""
    return apply(ops.sqrt, _sum_of_squares(cast(x, np.float64), axes))


def _log_sum(x: Value, axes: Axes) -> Value:
    return apply(ops.log, reduce_keepdims(ops.reduce_sum, _as_float(x), axes))


def _log_sum_exp(x: Value, axes: Axes) -> Value:
    x = _as_float(x)
    row_max = reduce_keepdims(ops.reduce_max, x, axes)
    shift = apply(ops.where, apply(ops.isinf, row_max), like(x, 0), row_max)
    total = reduce_keepdims(ops.reduce_sum, apply(ops.exp, apply(ops.sub, x, shift)), axes)
    return apply(ops.add, apply(ops.log, total), shift)


def _arg_extremum(op: Operator, node: Node, x: Value) -> Value:
    last, keepdims = node.attrs.get("select_last_index", 0), node.attrs.get("keepdims", 1)
    return apply(op, x, axis=node.attrs.get("axis", 0), keepdims=keepdims, last=last)


def _top_k(node: Node, x: Value, k: Value | None = None) -> list[Value]:
    axis, largest = node.attrs.get("axis", -1), node.attrs.get("largest", 1)
    return call(ops.top_k, x, k=node.integer("k", k), axis=axis, largest=largest)


def _cumsum(node: Node, x: Value, axis: Value) -> Value:
    return apply(ops.cumsum, x, axis=node.integer("axis", axis), **node.attrs)


def _log_cumsum_exp(node: Node, x: Value) -> Value:
    """Lower LogCumSumExp. ONNX's function body would round a float32 log after each term, which stalls.

    After the step at each distance, an element has the terms from up to twice that distance before it.
    """
    axis = checked_axis(node.attrs.get("axis", 0), x.rank)
    totals, distance = cast(x, np.float64), 1
    while distance < x.shape[axis]:
        shift = [distance if each == axis else 0 for each in range(x.rank)]
        earlier = padded(totals, shift, [-count for count in shift], value=-math.inf)
        totals, distance = _log_add_exp(totals, earlier), 2 * distance
    return cast(totals, x.dtype)


def _log_add_exp(a: Value, b: Value) -> Value:
    """Return `log(exp(a) + exp(b))` without overflowing on the way."""
    larger, smaller = apply(ops.maximum, a, b), apply(ops.minimum, a, b)
    excess = apply(ops.log1p, apply(ops.exp, apply(ops.sub, smaller, larger)))
    return apply(ops.where, apply(ops.isinf, larger), larger, apply(ops.add, larger, excess))


def _like_softmax(formula: Callable[[Value, int], Value]) -> Rule:
    """Make the rule of a node that, before opset 13, takes all axes from `axis` on as one."""

    def rule(node: Node, x: Value) -> Value:
        axis = node.attrs.get("axis", -1 if node.opset >= 13 else 1)
        if node.opset >= 13 or axis in (-1, x.rank - 1):
            return formula(x, axis)
        return reshape(formula(as_matrix(x, axis), -1), x.shape)

    return rule


def _log_softmax(x: Value, axis: int) -> Value:
    wide = widen(x)
    shifted = apply(ops.sub, wide, reduce_keepdims(ops.reduce_max, wide, (axis,)))
    # The maximum's own term of 1 stays out of the sum, where it would swamp the small ones.
    is_max = apply(ops.equal, shifted, like(wide, 0))
    total = partial(reduce_keepdims, ops.reduce_sum, axes=(axis,))
    lesser = total(apply(ops.where, is_max, like(wide, 0), apply(ops.exp, shifted)))
    ties = apply(ops.sub, total(cast(is_max, wide.dtype)), like(wide, 1))
    return cast(apply(ops.sub, shifted, apply(ops.log1p, apply(ops.add, lesser, ties))), x.dtype)


def _hardmax(x: Value, axis: int) -> Value:
    axis = checked_axis(axis, x.rank)
    if not x.spec.size:
        return x
    places = reshape(indices_below(x.shape[axis]), (-1, *[1] * (x.rank - 1 - axis)))
    return cast(apply(ops.equal, apply(ops.argmax, x, axis=axis, keepdims=True), places), x.dtype)


RULES: dict[str, Rule] = {
    **{
        op.op_type: _reduction(partial(reduce_keepdims, op))
        for op in (ops.reduce_sum, ops.reduce_prod, ops.reduce_max, ops.reduce_min)
    },
    **{op.op_type: partial(_arg_extremum, op) for op in (ops.argmax, ops.argmin)},
    "CumSum": _cumsum,
    "Hardmax": _like_softmax(_hardmax),
    "LogCumSumExp": _log_cumsum_exp,
    "LogSoftmax": _like_softmax(_log_softmax),
    "ReduceL1": _reduction(lambda x, axes: reduce_keepdims(ops.reduce_sum, apply(ops.abs, x), axes)),
    "ReduceL2": _reduction(euclidean_norm),
    "ReduceLogSum": _reduction(_log_sum),
    "ReduceLogSumExp": _reduction(_log_sum_exp),
    "ReduceMean": _reduction(_mean),
    "ReduceSumSquare": _reduction(_sum_of_squares),
    "Softmax": _like_softmax(lambda x, axis: apply(ops.softmax, x, axis=axis)),
    "TopK": _top_k,
}
