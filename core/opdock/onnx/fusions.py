"""Patterns that replace several operators by one. Each rule is a `Rewrite`."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from opdock import ops
from opdock.onnx.layouts import transposed
from opdock.onnx.precision import with_wide_sums_of_squares
from opdock.onnx.rewriting import IsOverridden, Uses, altered, either_way, rewritten, with_overrides_protected
from opdock.onnx.values import Value, apply, evaluate, like, reshape
from opdock.operators.definition import Array

MAX_GAIN = 2.0**16
"""A larger gain stays out of the weights, since it might make terms overflow whose sum does not."""
FUSED_OPERATORS = ops.layer_norm, ops.gelu, ops.attention
"""The operators that a pattern may bring into a model that had none."""


def fused(outputs: Sequence[Value], is_overridden: IsOverridden) -> list[Value]:
    """Return equal values that take fewer operators."""
    # Two passes, since a product looks shared until the pieces of its GELU have become one.
    outputs = rewritten(outputs, _layer_norm, _layer_norm_bias, _gelu, _attention)
    outputs = with_overrides_protected(outputs, is_overridden)  # a GELU that was just found may be one
    outputs = with_wide_sums_of_squares(outputs)  # only now, since it would hide a layer normalisation
    with np.errstate(all="ignore"):  # folded constants may not be finite, which the rules check for
        return rewritten(outputs, _folded_batch_norm, _channel_affine, _bias, _residual, _activation)


def _scalar(value: Value) -> float:
    """The value of a constant with one element, else NaN."""
    return float(value.array.item()) if value.array is not None and value.array.size == 1 else math.nan


def _is_about(value: Value, number: float) -> bool:
    """Return whether it is this constant, but for a rounding that would not show in its dtype."""
    return math.isclose(_scalar(value), number, rel_tol=1e-15 if value.spec.dtype == np.float64 else 1e-6)


def _along(value: Value, axis: int, of: Value) -> Value | None:
    """`value` as a vector, if it has one element for each position along this axis of `of`."""
    wanted = [extent if i == axis % max(of.rank, 1) else 1 for i, extent in enumerate(of.shape)]
    if not of.rank or [1] * (of.rank - value.rank) + list(value.shape) != wanted:
        return None
    return reshape(value, [of.shape[axis]])


# Layer normalisation and GELU, as exporters spell them out


def _mean_of(value: Value) -> Value | None:
    """What `value` is the mean of, along the last axis."""
    is_mean = value.op is ops.reduce_mean and value.attrs["keepdims"]
    return value.inputs[0] if is_mean and value.attrs["axes"] in ((-1,), (value.rank - 1,)) else None


def _is_square_of(value: Value | None, root: Value) -> bool:
    if value and value.op is ops.pow:
        return value.inputs[0] is root and _scalar(value.inputs[1]) == 2
    return value is not None and value.op is ops.mul and value.inputs == (root, root)


def _layer_norm(value: Value, uses: Uses) -> Value | None:
    """(x - mean(x)) / sqrt(mean((x - mean(x)) ** 2) + epsilon) * scale"""
    for quotient, factor in either_way(value) if value.op is ops.mul else ():
        if quotient.op is not ops.div:
            continue
        centred, spread = quotient.inputs
        if centred.op is not ops.sub or spread.op is not ops.sqrt or spread.inputs[0].op is not ops.add:
            continue
        x, mean = centred.inputs
        scale = _along(factor, -1, x)
        for variance, epsilon in either_way(spread.inputs[0]):
            is_normalised = _mean_of(mean) is x and _is_square_of(_mean_of(variance), centred)
            if is_normalised and scale and _scalar(epsilon) >= 0 and value.shape == x.shape:
                return apply(ops.layer_norm, x, scale, epsilon=_scalar(epsilon))
    return None


def _layer_norm_bias(value: Value, uses: Uses) -> Value | None:
    for norm, addend in either_way(value) if value.op is ops.add else ():
        has_room = (
            norm.op is ops.layer_norm and uses[norm] == 1 and not norm.inputs[2] and norm.inputs[1].rank == 1
        )
        if has_room and (bias := _along(addend, -1, norm)):
            return altered(norm, *norm.inputs[:2], bias)
    return None


def _gelu(value: Value, uses: Uses) -> Value | None:
    """x * (1 + erf(x / sqrt(2))) * 0.5, with the three factors in any order."""
    for product, third in either_way(value) if value.op is ops.mul else ():
        factors = [*product.inputs, third] if product.op is ops.mul else []
        for x, gate, half in itertools.permutations(factors, 3):
            if _scalar(half) == 0.5 and _is_gate_of(gate, x) and value.shape == x.shape:
                return apply(ops.gelu, x)
    return None


def _is_gate_of(gate: Value, x: Value) -> bool:
    for erf, one in either_way(gate) if gate.op is ops.add else ():
        if erf.op is ops.erf and _scalar(one) == 1:
            scaled = erf.inputs[0]
            if scaled.op is ops.div:
                return scaled.inputs[0] is x and _is_about(scaled.inputs[1], math.sqrt(2))
            pairs = either_way(scaled) if scaled.op is ops.mul else ()
            return any(a is x and _is_about(b, math.sqrt(0.5)) for a, b in pairs)
    return False


# Attention


def _attention(value: Value, uses: Uses) -> Value | None:
    """softmax(q @ k * scale + mask) @ v, with the heads on axis 1. The scale and the mask are optional."""
    if not _is_plain_product(value):
        return None
    weights, v = value.inputs[:2]
    if weights.op is not ops.softmax or weights.attrs["axis"] not in (-1, 3) or uses[weights] > 1:
        return None
    (scores,) = weights.inputs
    for scaled, mask in either_way(scores) if scores.op is ops.add else [(scores, None)]:
        product, scale = _without_scale(scaled)
        is_alone = all(uses[each] == 1 for each in (scores, scaled, product))
        if not _is_plain_product(product) or not is_alone or product.shape != scores.shape:
            continue
        q, k = product.inputs[:2]
        is_by_heads = all(x.rank == 4 and x.shape[:2] == q.shape[:2] and x.spec.size for x in (q, k, v))
        if is_by_heads and (not mask or mask.shape[-1:] == k.shape[3:]) and value.spec.dtype.itemsize > 2:
            # If the heads are cut from a sequence of rows, these transposes cancel with the model's.
            is_by_rows = v.op is ops.transpose and v.attrs["perm"] == (0, 2, 1, 3)
            layout, order = ("BSHD", (0, 2, 1, 3)) if is_by_rows else ("BHSD", (0, 1, 2, 3))
            inputs = (transposed(x, order) for x in (q, transposed(k, (0, 1, 3, 2)), v))
            attended = apply(ops.attention, *inputs, mask, scale=scale, layout=layout, masked_out=math.nan)
            return transposed(attended, order)
    return None


def _is_plain_product(value: Value) -> bool:
    return value.op is ops.matmul and not any(value.inputs[2:]) and value.attrs["activation"] == "none"


def _without_scale(value: Value) -> tuple[Value, float]:
    # Outside these bounds, the divisor's reciprocal is no normal float32.
    if value.op is ops.div and 2.0**-126 <= _scalar(value.inputs[1]) < 2.0**126:
        return value.inputs[0], 1 / _scalar(value.inputs[1])
    for x, factor in either_way(value) if value.op is ops.mul else ():
        if math.isfinite(_scalar(factor)):
            return x, _scalar(factor)
    return value, 1.0


# What a product does after it multiplies: bias, residual, activation


def _is_open(value: Value, uses: Uses) -> bool:
    """Whether more can be folded into it. If it has other users, that would compute it twice."""
    has_epilogue = value.op in (ops.matmul, ops.conv2d, ops.batch_norm)
    return has_epilogue and not value.key and uses[value] == 1 and value.attrs["activation"] == "none"


def _is_open_product(value: Value, uses: Uses) -> bool:
    return value.op in (ops.matmul, ops.conv2d) and _is_open(value, uses)


def _scaled_channels(x: Value, uses: Uses, gain: Array, shift: Array) -> Value | None:
    """`x * gain + shift` along axis 1, if the convolution or batch normalisation that makes `x` can do it."""
    # Narrow weights may overflow once scaled, and an infinite gain would turn zeros into NaN.
    if x.spec.dtype.itemsize < 4 or not np.isfinite([gain, shift]).all() or not _is_open(x, uses):
        return None
    if x.op is ops.conv2d and x.attrs["layout"] == "NCHW":
        image, w, bias, residual = x.inputs
        if w.key and not residual and (not bias or bias.key) and _can_take_gain(w, gain):
            w = w if (gain == 1).all() else apply(ops.mul, w, like(w, gain.reshape(-1, 1, 1, 1)))
            bias = _if_finite(x, _wide(bias) * gain + shift if bias else shift)
            return altered(x, image, w, bias) if bias else None
    if x.op is ops.batch_norm and x.attrs["axis"] == 1:
        image, scale, bias, *statistics = x.inputs
        # Vectors of a narrower dtype than the data's would round the gain and the shift more coarsely.
        if scale.key and bias.key and scale.spec.dtype.itemsize >= x.spec.dtype.itemsize:
            scale, bias = _if_finite(scale, _wide(scale) * gain), _if_finite(bias, _wide(bias) * gain + shift)
            return altered(x, image, scale, bias, *statistics) if scale and bias else None
    return None


def _can_take_gain(weights: Value, gain: Array) -> bool:
    """Return whether constant weights stay finite once they are multiplied by the gain."""
    largest_gain = float(np.abs(gain).max(initial=0))
    limit = float(np.finfo(weights.spec.dtype).max)
    return largest_gain <= 1 or (largest_gain <= MAX_GAIN and _size_bound(weights) * largest_gain < limit / 2)


def _size_bound(value: Value) -> float:
    """Return a bound on the size of a constant's elements. Weights that have a gain need not be computed."""
    if value.op is ops.mul and value.array is None and value.inputs[1].array is not None:
        return math.prod(map(_size_bound, value.inputs))
    (array,) = evaluate([value])
    return max(float(array.max(initial=0)), -float(array.min(initial=0)))


def _if_finite(template: Value, data: Array) -> Value | None:
    """Return the data as a constant of the template's dtype, unless they overflow that."""
    return like(template, data) if (np.abs(data) <= np.finfo(template.spec.dtype).max).all() else None


def _wide(vector: Value) -> Array:
    return evaluate([vector])[0].astype(np.float64)


def _folded_batch_norm(value: Value, uses: Uses) -> Value | None:
    if value.op is not ops.batch_norm or not all(vector.key for vector in value.inputs[1:]):
        return None
    if (value.attrs["axis"], value.attrs["activation"]) != (1, "none"):
        return None
    scale, bias, mean, variance = map(_wide, value.inputs[1:])
    gain = scale / np.sqrt(variance + value.attrs["epsilon"])
    return _scaled_channels(value.inputs[0], uses, gain, bias - mean * gain)


def _channel_affine(value: Value, uses: Uses) -> Value | None:
    """A constant shift or scale of each channel."""
    for x, operand in either_way(value) if value.op in (ops.add, ops.mul) else ():
        if x.op in (ops.conv2d, ops.batch_norm) and operand.key and (vector := _along(operand, 1, x)):
            given, ones = _wide(vector), np.ones(vector.shape)
            return _scaled_channels(x, uses, *((given, 0 * ones) if value.op is ops.mul else (ones, given)))
    return None


def _bias(value: Value, uses: Uses) -> Value | None:
    for product, addend in either_way(value) if value.op is ops.add else ():
        if product.op is ops.matmul and _is_open_product(product, uses):
            a, b, bias, residual = product.inputs
            if b.rank > 1 and not bias and not residual and (bias := _along(addend, -1, product)):
                return altered(product, a, b, bias)
    return None


def _residual(value: Value, uses: Uses) -> Value | None:
    for product, addend in either_way(value) if value.op is ops.add else ():
        if _is_open_product(product, uses) and not product.inputs[3] and addend.shape == product.shape:
            return altered(product, *product.inputs[:3], addend)
    return None


def _activation(value: Value, uses: Uses) -> Value | None:
    if value.op is ops.relu and _is_open(x := value.inputs[0], uses):
        return altered(x, *x.inputs, activation="relu")
    if value.op is ops.gelu and _is_open_product(x := value.inputs[0], uses):
        return altered(x, *x.inputs, activation="gelu")
    return None
