"""Rules for reductions, searches and normalisations."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opdock import ops
from opdock.graph.ir import building
from opdock.graph.ir.building import apply, cast, like, reshape
from opdock.graph.ir.nodes import Value
from opdock.operators.operator import Operator
from opdock.opset.lowering.shapes import expanded
from opdock.torch.lowering.calls import Call, Rule, aten, axes_of, operand, working_dtype

Dims = Sequence[int] | int | None


def _reduction(op: Operator) -> Rule:
    def rule(call: Call, x: Value, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
        return apply(op, cast(x, call.dtype), axes=axes_of(x, dim), keepdims=keepdim)

    return rule


def _any(call: Call, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    axes = [] if dim == [] else axes_of(x, dim)  # unlike the others, it takes an empty list to mean no axis
    return apply(ops.reduce_max, cast(x, np.bool_), axes=axes, keepdims=keepdim)


def _search(op: Operator) -> Rule:
    def rule(call: Call, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
        if dim is None or not x.rank:
            return reshape(apply(op, reshape(x, [x.spec.size])), [1] * (x.rank * keepdim))
        return apply(op, x, axis=dim, keepdims=keepdim)

    return rule


def _extreme_and_its_index(reduce: Operator, search: Operator) -> Rule:
    return lambda *given: [_reduction(reduce)(*given), _search(search)(*given)]


def _top_k(call: Call, x: Value, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    return building.call(ops.top_k, x, k=k, axis=dim, largest=largest)


def _variance_and_mean(
    call: Call, x: Value, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> list[Value]:
    x, axes = cast(x, working_dtype(x.dtype)), axes_of(x, dim)
    mean = apply(ops.reduce_mean, x, axes=axes, keepdims=True)
    deviations = apply(ops.sub, x, mean)
    squares = apply(ops.reduce_sum, apply(ops.mul, deviations, deviations), axes=axes, keepdims=keepdim)
    count = operand(math.prod(x.shape[axis] for axis in axes), x.dtype)
    freedom = apply(ops.relu, apply(ops.sub, count, like(x, 1 if correction is None else correction)))
    return [apply(ops.div, squares, freedom), reshape(mean, squares.shape)]


def _in_one_dtype(x: Value, *others: Value | None) -> list[Any]:
    """Return a tensor and its parameters in one dtype. Beside a narrow tensor, those may be float32."""
    is_mixed = any(each and each.dtype != x.dtype for each in others)
    return [each and cast(each, working_dtype(x.dtype) if is_mixed else x.dtype) for each in (x, *others)]


def _layer_norm(
    call: Call, x: Value, shape: Sequence[int], scale: Value | None, bias: Value | None, epsilon: float
) -> list[Value | None]:
    x, scale, bias = _in_one_dtype(x, scale, bias)
    scale = scale or expanded(like(x, 1), shape)
    return [apply(ops.layer_norm, x, scale, bias, axis=-len(shape), epsilon=float(epsilon)), None, None]


def _group_norm(
    call: Call, x: Value, scale: Value | None, bias: Value | None, *sizes_and_epsilon: Any
) -> list[Value | None]:
    batch, channels, pixels, groups, epsilon = sizes_and_epsilon
    rows = reshape(cast(x, working_dtype(x.dtype)), (batch, groups, channels // groups * pixels))
    y = apply(ops.layer_norm, rows, expanded(like(rows, 1), rows.shape[2:]), epsilon=float(epsilon))
    y = reshape(y, x.shape)
    for op, vector in ((ops.mul, scale), (ops.add, bias)):
        y = apply(op, y, reshape(cast(vector, y.dtype), (channels, *[1] * (x.rank - 2)))) if vector else y
    return [y, None, None]


def _batch_norm(
    call: Call,
    x: Value,
    scale: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    *numbers: float,
) -> list[Value | None]:
    _, epsilon = numbers
    scale, bias = (each or expanded(like(mean, usual), mean.shape) for each, usual in ((scale, 1), (bias, 0)))
    return [apply(ops.batch_norm, x, scale, bias, mean, variance, epsilon=float(epsilon)), None, None]


RULES: dict[Any, Rule] = {
    **dict.fromkeys((aten.any.default, aten.any.dim, aten.any.dims), _any),
    **dict.fromkeys((aten.amax.default, aten.max.default), _reduction(ops.reduce_max)),
    **dict.fromkeys((aten.amin.default, aten.min.default), _reduction(ops.reduce_min)),
    **dict.fromkeys((aten.mean.default, aten.mean.dim), _reduction(ops.reduce_mean)),
    **dict.fromkeys((aten.prod.default, aten.prod.dim_int), _reduction(ops.reduce_prod)),
    aten._native_batch_norm_legit_no_training.default: _batch_norm,
    aten._softmax.default: lambda call, x, dim, widens: apply(ops.softmax, cast(x, call.dtype), axis=dim),
    aten.argmax.default: _search(ops.argmax),
    aten.argmin.default: _search(ops.argmin),
    aten.cumsum.default: lambda call, x, dim, dtype=None: apply(ops.cumsum, cast(x, call.dtype), axis=dim),
    aten.max.dim: _extreme_and_its_index(ops.reduce_max, ops.argmax),
    aten.min.dim: _extreme_and_its_index(ops.reduce_min, ops.argmin),
    aten.native_group_norm.default: _group_norm,
    aten.native_layer_norm.default: _layer_norm,
    aten.sum.dim_IntList: _reduction(ops.reduce_sum),
    aten.topk.default: _top_k,
    aten.var.correction: lambda *given, **named: _variance_and_mean(*given, **named)[0],
    aten.var_mean.correction: _variance_and_mean,
}
