"""Patterns that replace several operators by one. Each rule is a `Rewrite`."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from opdock import ops
from opdock.onnx.rewriting import Uses, altered, either_way, rewritten
from opdock.onnx.values import Value, apply, constant, evaluate, reshape


def fused(outputs: Sequence[Value]) -> list[Value]:
    # Two passes, since a product looks shared until the pieces of its GELU have become one.
    outputs = rewritten(outputs, _layer_norm, _layer_norm_bias, _gelu)
    return rewritten(outputs, _channel_affine, _bias, _residual, _activation)


def _scalar(value: Value) -> float:
    """The value of a constant with one element, else NaN."""
    return float(value.array.item()) if value.array is not None and value.array.size == 1 else math.nan


def _is_about(value: Value, number: float) -> bool:
    return math.isclose(_scalar(value), number, rel_tol=1e-6)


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


# What a product does after it multiplies: bias, residual, activation


def _is_open_product(value: Value, uses: Uses) -> bool:
    """Whether more can be folded into it. If it has other users, that would compute it twice."""
    return value.op in (ops.matmul, ops.conv2d) and uses[value] == 1 and value.attrs["activation"] == "none"


def _channel_affine(value: Value, uses: Uses) -> Value | None:
    """A constant shift or scale of each channel, as from batch normalisation, goes into a convolution."""
    if value.op not in (ops.add, ops.sub, ops.mul):
        return None
    for conv, operand in either_way(value)[: 1 if value.op is ops.sub else 2]:
        if conv.op is not ops.conv2d or not _is_open_product(conv, uses) or not operand.key:
            continue
        x, w, bias, residual = conv.inputs
        vector = _along(operand, 1, conv)
        # Float16 weights may overflow once scaled, and an infinite factor would turn zeros into NaN.
        is_safe = vector and w.spec.dtype != np.float16 and np.isfinite(evaluate([vector])[0]).all()
        if vector and is_safe and w.key and not residual:
            bias = altered(value, bias or constant(np.zeros(vector.shape, vector.spec.dtype)), vector)
            return altered(
                conv, x, apply(ops.mul, w, reshape(vector, (-1, 1, 1, 1))) if value.op is ops.mul else w, bias
            )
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
    if value.op in (ops.relu, ops.gelu) and _is_open_product(product := value.inputs[0], uses):
        return altered(product, *product.inputs, activation="relu" if value.op is ops.relu else "gelu")
    return None
