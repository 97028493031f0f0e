"""Rules for ONNX's normalisations."""

import math
from typing import NamedTuple

import numpy as np

from opdock import ops
from opdock.graph.ir.building import apply, cast, constant, like, reshape
from opdock.graph.ir.nodes import Value
from opdock.operators.operator import Operator
from opdock.ops.rules import checked_axis
from opdock.opset.lowering.reductions import Axes, euclidean_norm, reduce_keepdims
from opdock.opset.lowering.shapes import tensor_dtype, with_attributes
from opdock.opset.nodes import Node, Rule

_EPSILON = float(np.float32(1e-5))
"""ONNX's default, which like every float attribute is a float32. Float64 data shows the difference."""


class _Moments(NamedTuple):
    """A tensor's statistics over some axes, as float64, which holds the square of any float32."""

    mean: Value
    deviations: Value
    variance: Value


def _moments(x: Value, axes: Axes) -> _Moments:
    wide = cast(x, np.float64)
    mean = reduce_keepdims(ops.reduce_mean, wide, axes)
    deviations = apply(ops.sub, wide, mean)
    variance = reduce_keepdims(ops.reduce_mean, apply(ops.mul, deviations, deviations), axes)
    return _Moments(mean, deviations, variance)


def _by_rows(op: Operator, node: Node, x: Value, axis: int, scale: Value, bias: Value | None = None) -> Value:
    """Normalise over the axes from `axis` on. `scale` and `bias` may have any shape that broadcasts."""
    attrs = {"axis": axis, "epsilon": node.attrs.get("epsilon", _EPSILON)}
    row = x.shape[axis:]
    given = [value for value in (scale, bias) if value]
    if all((value.shape, value.dtype) == (row, x.dtype) for value in given):
        return apply(op, x, *given, **attrs)
    wide = np.float64 if np.float64 in (x.dtype, scale.dtype) else np.float32
    normalised = apply(op, cast(x, wide), apply(ops.expand, constant(1, wide), shape=row), **attrs)
    scaled = apply(ops.mul, normalised, cast(scale, wide))
    return cast(apply(ops.add, scaled, cast(bias, wide)) if bias else scaled, scale.dtype)


def layer_norm(node: Node, x: Value, scale: Value, bias: Value | None = None) -> list[Value]:
    """Lower LayerNormalization, with its statistics if the node has outputs for them."""
    axis = checked_axis(node.attrs.get("axis", -1), x.rank)
    y = _by_rows(ops.layer_norm, node, x, axis, scale, bias)
    if len(node.outputs) == 1:
        return [y]
    mean, _, variance = _moments(x, tuple(range(axis, x.rank)))
    spread = apply(ops.sqrt, apply(ops.add, variance, like(variance, node.attrs.get("epsilon", _EPSILON))))
    stash_dtype = tensor_dtype(node.attrs.get("stash_type", 1))
    return [y, cast(mean, stash_dtype), cast(apply(ops.reciprocal, spread), stash_dtype)]


def rms_norm(node: Node, x: Value, scale: Value) -> Value:
    """Lower RMSNormalization."""
    return _by_rows(ops.rms_norm, node, x, checked_axis(node.attrs.get("axis", -1), x.rank), scale)


def _group_norm(node: Node, x: Value, scale: Value, bias: Value) -> Value:
    """Normalise each group of channels, or for InstanceNormalization each channel.

    Before opset 21, GroupNormalization has a scale and a bias for each group, and not for each channel.
    """
    batch, channels = x.shape[:2]
    groups = node.attrs.get("num_groups", channels)
    if not x.spec.size:
        return x
    if groups < 1 or channels % groups:
        raise ValueError(f"num_groups is {groups}, which does not divide the {channels} channels")
    grouped = reshape(x, (batch, groups, scale.spec.size // groups, -1))
    scale, bias = (reshape(value, (groups, -1, 1)) for value in (scale, bias))
    return reshape(_by_rows(ops.layer_norm, node, grouped, 2, scale, bias), x.shape)


def _mean_variance_norm(node: Node, x: Value) -> Value:
    _, deviations, variance = _moments(x, tuple(node.attrs.get("axes", (0, 2, 3)) or range(x.rank)))
    epsilon = like(variance, node.attrs.get("epsilon", np.float32(1e-9)))
    spread = apply(ops.add, apply(ops.sqrt, variance), epsilon)
    return cast(apply(ops.div, deviations, spread), x.dtype)


def _lp_norm(node: Node, x: Value) -> Value:
    if (order := node.attrs.get("p", 2)) not in (1, 2):
        raise ValueError(f"p is {order}, but must be 1 or 2")
    wide, axes = cast(x, np.float64), (node.attrs.get("axis", -1),)
    if order == 2:
        norm = euclidean_norm(wide, axes)
    else:
        norm = reduce_keepdims(ops.reduce_sum, apply(ops.abs, wide), axes)
    divisor = apply(ops.where, apply(ops.equal, norm, like(norm, 0)), like(norm, 1), norm)  # zeros stay zeros
    return cast(apply(ops.div, wide, divisor), x.dtype)


def _batch_norm(node: Node, x: Value, scale: Value, bias: Value, mean: Value, variance: Value) -> list[Value]:
    # In opset 7 the statistics may be for each element of an image, and so make a channel of each.
    is_by_channel = x.rank > 1 and scale.rank == 1
    by_channel = x if is_by_channel else reshape(x, (x.shape[0], math.prod(x.shape[1:])))
    is_training = node.attrs.get("training_mode", 0) if node.opset >= 14 else any(node.outputs[1:])
    if not is_training:
        return [reshape(_normalised_channels(node, by_channel, scale, bias, mean, variance), x.shape)]

    batch = _moments(by_channel, (0, *range(2, by_channel.rank)))
    batch_mean, batch_variance = reshape(batch.mean, mean.shape), reshape(batch.variance, variance.shape)
    y = _normalised_channels(node, by_channel, scale, bias, batch_mean, batch_variance)
    momentum = node.attrs.get("momentum", float(np.float32(0.9)))

    def running(old: Value, new: Value) -> Value:
        kept = apply(ops.mul, cast(old, np.float64), like(new, momentum))
        return apply(ops.add, kept, apply(ops.mul, new, like(new, 1 - momentum)))

    statistics = running(mean, batch_mean), running(variance, batch_variance), batch_mean, batch_variance
    return [reshape(y, x.shape), *(cast(each, mean.dtype) for each in statistics)]


def _normalised_channels(node: Node, x: Value, *statistics: Value) -> Value:
    """Apply a scale, a bias, a mean and a variance, which may differ in dtype, along axis 1."""
    if len({value.dtype for value in statistics}) > 1:
        statistics = tuple(cast(value, np.float64) for value in statistics)
    vectors = (reshape(value, [value.spec.size]) for value in statistics)
    return apply(ops.batch_norm, x, *vectors, epsilon=node.attrs.get("epsilon", _EPSILON))


RULES: dict[str, Rule] = {
    "BatchNormalization": _batch_norm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _group_norm,
    "LRN": with_attributes(ops.lrn),
    "LayerNormalization": layer_norm,
    "LpNormalization": _lp_norm,
    "MeanVarianceNormalization": _mean_variance_norm,
    "RMSNormalization": rms_norm,
}
