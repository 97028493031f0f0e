"""Rules for the ONNX operators that compute element by element, reduce, normalise or multiply."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from opdock import ops
from opdock.onnx.lower_shapes import as_matrix, cast, with_attributes
from opdock.onnx.nodes import Deferred, Node, Rule, deferred_operator, floating
from opdock.onnx.values import Value, apply, constant, like, reshape
from opdock.operators.operator import Operator
from opdock.ops.rules import checked_axis
from opdock.plugin import kind_of

Reduce = Callable[[Operator, Value], Value]

# Elements


def _chained(op: Operator) -> Callable[..., Value]:
    return lambda node, *terms: reduce(partial(apply, op), terms)


def _wide(x: Value) -> Value:
    """For steps whose results may be beyond a narrow float, or are no integers."""
    return cast(x, np.promote_types(x.spec.dtype, np.float32) if kind_of(x.spec.dtype) == "f" else np.float64)


def _mean(node: Node, *terms: Value) -> Value:
    total = _chained(ops.add)(node, *map(_wide, terms))
    return cast(apply(ops.div, total, like(total, len(terms))), terms[0].spec.dtype)


def _pow(node: Node, base: Value, exponent: Value) -> Value:
    dtype, known = base.spec.dtype, exponent.array
    if exponent.spec.dtype == dtype or (
        known is not None and (ops.cast.formula(known, dtype=dtype) == known).all()
    ):
        return apply(ops.pow, base, cast(exponent, dtype))
    wide = np.float64 if "f" in (kind_of(dtype), kind_of(exponent.spec.dtype)) else np.int64
    return cast(apply(ops.pow, cast(base, wide), cast(exponent, wide)), dtype)


def _clip(node: Node, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    bounds = {"low": node.attrs.get("min", -math.inf), "high": node.attrs.get("max", math.inf)}
    given = {name: bound for name, bound in {"low": low, "high": high}.items() if bound}
    known = {name: bound.array.item() for name, bound in given.items() if bound.array is not None}
    if kind_of(x.spec.dtype) == "f" and len(known) == len(given):
        return apply(ops.clip, x, **bounds | known)
    raised = apply(ops.maximum, x, reshape(low, ())) if low else x
    return apply(ops.minimum, raised, reshape(high, ())) if high else raised


def _is_inf(node: Node, x: Value) -> Value:
    signs = [
        sign for sign, name in ((-1, "negative"), (1, "positive")) if node.attrs.get(f"detect_{name}", 1)
    ]
    if len(signs) == 2:
        return apply(ops.isinf, x)
    return apply(ops.equal, x, like(x, signs[0] * math.inf if signs else math.nan))


def _selu(node: Node, x: Value) -> Value:
    scaled = apply(ops.elu, x, alpha=node.attrs.get("alpha", 1.6732631921768188))
    return apply(ops.mul, scaled, like(x, node.attrs.get("gamma", 1.0507010221481323)))


def _by_attribute(name: str, default: object, choices: dict[Any, Operator]) -> Rule:
    def rule(node: Node, *inputs: Value) -> Value:
        if (chosen := node.attrs.get(name, default)) not in choices:
            raise ValueError(f"{name} is {chosen!r}, but must be one of {list(choices)}")
        return apply(choices[chosen], *inputs)

    return rule


# Axes


def _reduction(formula: Callable[[Reduce, Value], Value], is_wide: bool = False) -> Rule:
    """`formula` takes the input, and a function that reduces over the node's axes and keeps them."""

    def rule(node: Node, x: Value, axes: Value | None = None) -> Value:
        named = node.integers("axes", axes) or (
            () if node.attrs.get("noop_with_empty_axes") else range(x.rank)
        )
        y = formula(lambda op, value: apply(op, value, axes=named, keepdims=True), _wide(x) if is_wide else x)
        gone = () if node.attrs.get("keepdims", 1) else [axis % x.rank for axis in named]
        return reshape(cast(y, x.spec.dtype), [size for axis, size in enumerate(y.shape) if axis not in gone])

    return rule


def _by(op: Operator) -> Callable[[Reduce, Value], Value]:
    return lambda over, x: over(op, x)


def _mean_over(over: Reduce, x: Value) -> Value:
    return over(ops.reduce_mean, x if kind_of(x.spec.dtype) == "f" else _wide(x))


def _sum_of_squares(over: Reduce, x: Value) -> Value:
    return over(ops.reduce_sum, apply(ops.mul, x, x))


def _log_sum_exp(over: Reduce, x: Value) -> Value:
    peak = over(ops.reduce_max, x)
    shift = apply(ops.where, apply(ops.isinf, peak), like(x, 0), peak)
    return apply(
        ops.add, apply(ops.log, over(ops.reduce_sum, apply(ops.exp, apply(ops.sub, x, shift)))), shift
    )


def _search(op: Operator, node: Node, x: Value) -> Value:
    attrs = node.attrs
    last, keepdims = attrs.get("select_last_index", 0), attrs.get("keepdims", 1)
    return apply(op, x, axis=attrs.get("axis", 0), keepdims=keepdims, last=last)


def _top_k(node: Node, x: Value, k: Value | None = None) -> Deferred:
    (count,) = node.integers("k", k) or [] if k else [node.attrs["k"]]
    return deferred_operator(
        node, ops.top_k, 1, k=count, axis=node.attrs.get("axis", -1), largest=node.attrs.get("largest", 1)
    )


def _cumsum(node: Node, x: Value, axis: Value) -> Value:
    (number,) = node.integers("axis", axis) or []
    return apply(ops.cumsum, x, axis=number, **node.attrs)


def _like_softmax(formula: Callable[[Value, int], Value]) -> Rule:
    """Before opset 13, these take all axes from `axis` on as one."""

    def rule(node: Node, x: Value) -> Value:
        axis = node.attrs.get("axis", -1 if node.opset >= 13 else 1)
        if node.opset >= 13 or axis in (-1, x.rank - 1):
            return formula(x, axis)
        return reshape(formula(as_matrix(x, axis), -1), x.shape)

    return rule


def _log_softmax(x: Value, axis: int) -> Value:
    shifted = apply(ops.sub, wide := _wide(x), apply(ops.reduce_max, wide, axes=[axis], keepdims=True))
    # The peak's own term of 1 stays out of the sum, where it would swamp the small ones.
    is_peak = apply(ops.equal, shifted, like(wide, 0))
    total = partial(apply, ops.reduce_sum, axes=[axis], keepdims=True)
    lesser = total(apply(ops.where, is_peak, like(wide, 0), apply(ops.exp, shifted)))
    ties = apply(ops.sub, total(cast(is_peak, wide.spec.dtype)), like(wide, 1))
    return cast(apply(ops.sub, shifted, apply(ops.log1p, apply(ops.add, lesser, ties))), x.spec.dtype)


def _hardmax(x: Value, axis: int) -> Value:
    axis = checked_axis(axis, x.rank)
    places = constant(np.arange(x.shape[axis]).reshape(-1, *[1] * (x.rank - 1 - axis)))
    return (
        cast(apply(ops.equal, apply(ops.argmax, x, axis=axis, keepdims=True), places), x.spec.dtype)
        if x.spec.size
        else x
    )


# Normalisation


def _by_rows(op: Operator, node: Node, x: Value, axis: int, scale: Value, bias: Value | None = None) -> Value:
    """`scale` and `bias` may have any shape that broadcasts."""
    normalise, row = partial(apply, op, x, axis=axis, epsilon=node.attrs.get("epsilon", 1e-5)), x.shape[axis:]
    given = [value for value in (scale, bias) if value]
    if all((value.shape, value.spec.dtype) == (row, x.spec.dtype) for value in given):
        return normalise(*given)
    scaled = apply(ops.mul, cast(normalise(like(x, np.ones(row))), scale.spec.dtype), scale)
    return apply(ops.add, scaled, bias) if bias else scaled


def _layer_norm(node: Node, x: Value, scale: Value, bias: Value | None = None) -> list[Value]:
    axis = checked_axis(node.attrs.get("axis", -1), x.rank)
    y = _by_rows(ops.layer_norm, node, x, axis, scale, bias)
    if len(node.outputs) == 1:
        return [y]
    node.require("stash_type", 1)
    mean_of = partial(apply, ops.reduce_mean, axes=range(axis, x.rank), keepdims=True)
    centred = apply(ops.sub, wide := cast(x, np.float32), mean := mean_of(wide))
    variance = apply(
        ops.add, mean_of(apply(ops.mul, centred, centred)), like(wide, node.attrs.get("epsilon", 1e-5))
    )
    return [y, mean, apply(ops.reciprocal, apply(ops.sqrt, variance))]


def _rms_norm(node: Node, x: Value, scale: Value) -> Value:
    return _by_rows(ops.rms_norm, node, x, checked_axis(node.attrs.get("axis", -1), x.rank), scale)


def _group_norm(node: Node, x: Value, scale: Value, bias: Value) -> Value:
    """Instance normalisation has a group for each channel. Before opset 21 the scales are by group."""
    (batch, channels), groups = x.shape[:2], node.attrs.get("num_groups", x.shape[1])
    grouped = reshape(
        x, (batch, groups, scale.spec.size // groups, math.prod(x.shape[1:]) // scale.spec.size)
    )
    scale, bias = (reshape(value, (groups, -1, 1)) for value in (scale, bias))
    if channels % groups:
        raise ValueError(f"num_groups is {groups}, which does not divide the {channels} channels")
    return reshape(_by_rows(ops.layer_norm, node, grouped, 2, scale, bias), x.shape)


def _mean_variance_norm(node: Node, x: Value) -> Value:
    mean_of = partial(apply, ops.reduce_mean, axes=node.attrs.get("axes", (0, 2, 3)), keepdims=True)
    centred = apply(ops.sub, wide := _wide(x), mean_of(wide))
    spread = apply(ops.sqrt, mean_of(apply(ops.mul, centred, centred)))
    spread = apply(ops.add, spread, like(wide, node.attrs.get("epsilon", 1e-9)))
    return cast(apply(ops.div, centred, spread), x.spec.dtype)


def _batch_norm(node: Node, x: Value, *statistics: Value) -> Value:
    node.require("training_mode", 0)
    if len({value.spec.dtype for value in statistics}) > 1:
        statistics = tuple(cast(value, np.float64) for value in statistics)
    # In opset 7 the statistics may be for each element of an image.
    by_channel = (
        x if x.rank > 1 and statistics[0].rank == 1 else reshape(x, (x.shape[0], math.prod(x.shape[1:])))
    )
    vectors = (reshape(value, [value.spec.size]) for value in statistics)
    return reshape(
        apply(ops.batch_norm, by_channel, *vectors, epsilon=node.attrs.get("epsilon", 1e-5)), x.shape
    )


# Products


def _gemm(node: Node, a: Value, b: Value, c: Value | None = None) -> Value:
    def oriented(matrix: Value, flag: str) -> Value:
        if not node.attrs.get(flag) or matrix.rank < 2:
            return matrix
        *leading, row, column = range(matrix.rank)
        return apply(ops.transpose, matrix, perm=(*leading, column, row))

    def scaled(value: Value, name: str) -> Value:
        factor = node.attrs.get(name, 1.0)
        return value if factor == 1.0 else apply(ops.mul, floating(value), like(value, factor))

    if (
        a.spec.dtype.name.endswith("float16") and node.attrs.get("alpha", 1.0) != 1.0
    ):  # the product may overflow
        return cast(_gemm(node, *(_wide(value) for value in (a, b, c) if value)), a.spec.dtype)
    product = scaled(apply(ops.matmul, oriented(a, "transA"), oriented(b, "transB")), "alpha")
    result = apply(ops.add, product, scaled(c, "beta")) if c and node.attrs.get("beta") != 0 else product
    if result.shape != product.shape:
        raise ValueError(f"C must broadcast to the product's shape, {list(product.shape)}")
    return result


_SAME_NAME = (
    *(ops.add, ops.sub, ops.mul, ops.div, ops.matmul, ops.where, ops.lrn),
    *(ops.bitwise_and, ops.bitwise_or, ops.bitwise_xor, ops.bitwise_not),
    *(ops.equal, ops.less, ops.less_equal, ops.greater, ops.greater_equal, ops.isnan),
    *(ops.neg, ops.abs, ops.sign, ops.floor, ops.ceil, ops.round, ops.reciprocal, ops.sqrt),
    *(ops.exp, ops.expm1, ops.log, ops.log1p, ops.sin, ops.cos, ops.tanh),
    *(
        ops.relu,
        ops.leaky_relu,
        ops.elu,
        ops.sigmoid,
        ops.hard_sigmoid,
        ops.swish,
        ops.hard_swish,
        ops.softplus,
    ),
)

RULES: dict[str, Rule] = {
    **{op.op_type: with_attributes(op) for op in _SAME_NAME},
    **{
        op.op_type: _reduction(_by(op))
        for op in (ops.reduce_sum, ops.reduce_prod, ops.reduce_max, ops.reduce_min)
    },
    **{op.op_type: partial(_search, op) for op in (ops.argmax, ops.argmin)},
    "And": with_attributes(ops.bitwise_and),
    "BatchNormalization": _batch_norm,
    "BitShift": _by_attribute("direction", None, {"LEFT": ops.shift_left, "RIGHT": ops.shift_right}),
    "Clip": _clip,
    "CumSum": _cumsum,
    "Erf": lambda node, x: apply(ops.erf, floating(x)),
    "Gelu": _by_attribute("approximate", "none", {"none": ops.gelu, "tanh": ops.gelu_tanh}),
    "Gemm": _gemm,
    "GroupNormalization": _group_norm,
    "Hardmax": _like_softmax(_hardmax),
    "InstanceNormalization": _group_norm,
    "IsInf": _is_inf,
    "LayerNormalization": _layer_norm,
    "LogSoftmax": _like_softmax(_log_softmax),
    "Max": _chained(ops.maximum),
    "Mean": _mean,
    "MeanVarianceNormalization": _mean_variance_norm,
    "Min": _chained(ops.minimum),
    "Mod": _by_attribute("fmod", 0, {0: ops.mod, 1: ops.fmod}),
    "Not": with_attributes(ops.bitwise_not),
    "Or": with_attributes(ops.bitwise_or),
    "Pow": _pow,
    "RMSNormalization": _rms_norm,
    "ReduceL1": _reduction(lambda over, x: over(ops.reduce_sum, apply(ops.abs, x))),
    "ReduceL2": _reduction(lambda over, x: apply(ops.sqrt, _sum_of_squares(over, x)), is_wide=True),
    "ReduceLogSum": _reduction(lambda over, x: apply(ops.log, over(ops.reduce_sum, x)), is_wide=True),
    "ReduceLogSumExp": _reduction(_log_sum_exp, is_wide=True),
    "ReduceMean": _reduction(_mean_over),
    "ReduceSumSquare": _reduction(_sum_of_squares),
    "Selu": _selu,
    "Softmax": _like_softmax(lambda x, axis: apply(ops.softmax, x, axis=axis)),
    "Sum": _chained(ops.add),
    "TopK": _top_k,
    "Xor": with_attributes(ops.bitwise_xor),
}
