"""Fold what follows a product into it: a channel's scale and shift, a bias, a residual, an activation."""

import math

import numpy as np

from opdock import ops
from opdock.graph.ir.building import apply, like
from opdock.graph.ir.evaluation import evaluate
from opdock.graph.ir.nodes import Graph, Value
from opdock.graph.passes.rewriting import (
    Rule,
    Uses,
    altered,
    either_way,
    named_inputs,
    rewritten,
    vector_along,
    with_inputs,
)
from opdock.graph.passes.target import Target
from opdock.operators.definition import Array
from opdock.operators.operator import Operator

MAX_GAIN = 2.0**16
"""A larger gain stays out of the weights, since it might make terms overflow whose sum does not."""
INT8_PRODUCTS = ops.matmul_int8, ops.conv2d_int8
_PRODUCTS = ops.matmul, ops.conv2d, ops.matmul_nbits, *INT8_PRODUCTS
_WITH_EPILOGUE = *_PRODUCTS, ops.batch_norm


def fuse_epilogues(graph: Graph, target: Target) -> Graph:
    """Let each product, convolution or batch normalisation do the elementwise work that follows it."""
    if not any(value.op in _WITH_EPILOGUE for value in graph.computed):
        return graph
    rules: dict[Operator, list[Rule]] = {
        ops.batch_norm: [_folded_batch_norm],
        ops.mul: [_channel_affine],
        ops.add: [_channel_affine, _bias, _residual],
        ops.relu: [_activation],
        ops.gelu: [_activation],
    }
    with np.errstate(all="ignore"):  # folded constants may not be finite, which the rules check for
        return rewritten(graph, rules, target)


def column_axis(product: Value) -> int:
    """Return the axis of a product's result along which its bias varies."""
    return int(product.attrs["layout"].index("C")) if "layout" in product.attrs else -1


def _is_open(value: Value, uses: Uses) -> bool:
    """Return whether more can be folded into a value. If it has other users, that would compute it twice."""
    if value.op in INT8_PRODUCTS and value.dtype != np.float32:
        return False
    has_epilogue = value.op in _WITH_EPILOGUE and value.is_computed
    return has_epilogue and uses[value] == 1 and value.attrs["activation"] == "none"


def _is_open_product(value: Value, uses: Uses) -> bool:
    return value.op in _PRODUCTS and _is_open(value, uses)


def _scaled_channels(x: Value, uses: Uses, gain: Array, shift: Array) -> Value | None:
    """Return `x * gain + shift` along axis 1, if the node that makes `x` can do that."""
    # Narrow weights may overflow once scaled, and an infinite gain would turn zeros into NaN.
    if x.dtype.itemsize < 4 or not np.isfinite([gain, shift]).all() or not _is_open(x, uses):
        return None
    if x.op is ops.conv2d and x.attrs["layout"] == "NCHW":
        image, w, bias, residual = x.inputs
        if w.is_constant and not residual and (not bias or bias.is_constant) and _can_take_gain(w, gain):
            w = w if (gain == 1).all() else apply(ops.mul, w, like(w, gain.reshape(-1, 1, 1, 1)))
            bias = _if_finite(x, _wide(bias) * gain + shift if bias else shift)
            return altered(x, image, w, bias) if bias else None
    if x.op is ops.batch_norm and x.attrs["axis"] == 1:
        image, scale, bias, *statistics = x.inputs
        # Vectors of a narrower dtype than the data's would round the gain and the shift more coarsely.
        if scale.is_constant and bias.is_constant and scale.dtype.itemsize >= x.dtype.itemsize:
            scale, bias = _if_finite(scale, _wide(scale) * gain), _if_finite(bias, _wide(bias) * gain + shift)
            return altered(x, image, scale, bias, *statistics) if scale and bias else None
    return None


def _can_take_gain(weights: Value, gain: Array) -> bool:
    """Return whether constant weights stay finite once they are multiplied by the gain."""
    largest_gain = float(np.abs(gain).max(initial=0))
    limit = float(np.finfo(weights.dtype).max)
    return largest_gain <= 1 or (largest_gain <= MAX_GAIN and _size_bound(weights) * largest_gain < limit / 2)


def _size_bound(value: Value) -> float:
    """Return a bound on the size of a constant's elements. Weights that have a gain need not be computed."""
    if value.op is ops.mul and value.array is None and value.inputs[1].array is not None:
        return math.prod(map(_size_bound, value.inputs))
    (array,) = evaluate([value])
    return max(float(array.max(initial=0)), -float(array.min(initial=0)))


def _if_finite(template: Value, data: Array) -> Value | None:
    """Return the data as a constant of the template's dtype, unless they overflow that."""
    return like(template, data) if (np.abs(data) <= np.finfo(template.dtype).max).all() else None


def _wide(vector: Value) -> Array:
    return evaluate([vector])[0].astype(np.float64)


def _folded_batch_norm(value: Value, uses: Uses) -> Value | None:
    if not all(vector.is_constant for vector in value.inputs[1:]):
        return None
    if (value.attrs["axis"], value.attrs["activation"]) != (1, "none"):
        return None
    scale, bias, mean, variance = map(_wide, value.inputs[1:])
    gain = scale / np.sqrt(variance + value.attrs["epsilon"])
    return _scaled_channels(value.inputs[0], uses, gain, bias - mean * gain)


def _channel_affine(value: Value, uses: Uses) -> Value | None:
    """Match a constant shift or scale of each channel."""
    for x, operand in either_way(value, value.op):
        if (
            x.op in (ops.conv2d, ops.batch_norm)
            and operand.is_constant
            and (vector := vector_along(operand, 1, x))
        ):
            given, ones = _wide(vector), np.ones(vector.shape)
            return _scaled_channels(x, uses, *((given, 0 * ones) if value.op is ops.mul else (ones, given)))
    return None


def _bias(value: Value, uses: Uses) -> Value | None:
    for product, addend in either_way(value, ops.add):
        if product.op is not ops.conv2d and _is_open_product(product, uses) and product.inputs[1].rank > 1:
            inputs, bias = named_inputs(product), vector_along(addend, column_axis(product), product)
            if bias and not inputs["bias"] and not inputs["residual"]:
                return with_inputs(product, {"bias": bias})
    return None


def _residual(value: Value, uses: Uses) -> Value | None:
    for product, addend in either_way(value, ops.add):
        if (
            _is_open_product(product, uses)
            and addend.shape == product.shape
            and not named_inputs(product)["residual"]
        ):
            return with_inputs(product, {"residual": addend})
    return None


def _activation(value: Value, uses: Uses) -> Value | None:
    if value.op is ops.relu and _is_open(x := value.inputs[0], uses):
        return altered(x, *x.inputs, activation="relu")
    if value.op is ops.gelu and _is_open_product(x := value.inputs[0], uses):
        return altered(x, *x.inputs, activation="gelu")
    return None
