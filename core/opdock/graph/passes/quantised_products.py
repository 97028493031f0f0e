"""Find the products of dequantised values, and compute them from the integers instead."""

import math
from typing import NamedTuple

import numpy as np

from opdock import ops
from opdock.graph.ir.building import apply, cast, constant, like, reshape, transposed
from opdock.graph.ir.evaluation import evaluate
from opdock.graph.ir.nodes import Graph, Value
from opdock.graph.ir.own_operators import view
from opdock.graph.ir.quantisation import dequantize, flat, needed_zero_point, pack_columns
from opdock.graph.passes.epilogues import INT8_PRODUCTS, column_axis
from opdock.graph.passes.rewriting import (
    Rule,
    Uses,
    altered,
    either_way,
    named_inputs,
    rewritten,
    scalar,
    vector_along,
    with_inputs,
)
from opdock.graph.passes.target import Target
from opdock.operators.operator import Operator
from opdock.ops.int8 import MAX_DEPTH
from opdock.ops.nbits import BLOCK_SIZES
from opdock.ops.rules import BYTES

MAX_EXACT_DEPTH = 2**15
"""No sum of this many products of bytes wraps around in int32."""
USUAL_BLOCK_SIZE = 128
"""Weights with one scale for a whole column are cut into blocks of this size."""


class Quantised(NamedTuple):
    """A value as integers, with what dequantises those."""

    integers: Value
    scale: Value
    zero: Value | None
    axis: int | None
    """The axis along which the scale varies, if it does."""
    block_size: int
    bits: int

    def has_bytes(self, varying_axis: int | None = None) -> bool:
        """Return whether it is bytes with one scale, or with one for each position along this axis."""
        return self.integers.dtype in BYTES and (
            self.axis is None or (self.axis == varying_axis and not self.block_size)
        )


def as_quantised(value: Value) -> Quantised | None:
    """Return the integers of a value that is dequantised, and perhaps then transposed or reshaped."""
    moves = []
    while value.op in (view, ops.transpose):
        moves.append(value)
        (value,) = value.inputs
    if value.op is not dequantize:
        return None
    (x, scale, zero), attrs = value.inputs, value.attrs
    axis, block_size = (None, 0) if scale.spec.size == 1 else (attrs["axis"], attrs["block_size"])
    for move in reversed(moves):
        if move.op is ops.transpose:
            x, perm = transposed(x, move.attrs["perm"]), move.attrs["perm"]
            scale, zero = (each and transposed(each, perm) if block_size else each for each in (scale, zero))
            axis = None if axis is None else perm.index(axis)
        elif axis is None or (not axis and not block_size and move.shape[:1] == x.shape[:1]):
            x = reshape(x, move.shape)
        else:
            return None
    return Quantised(x, scale, zero, axis, block_size, attrs["bits"])


def match_quantised_products(graph: Graph, target: Target) -> Graph:
    """Replace each product of dequantised values, and the scaling of integer sums, by one operator."""
    rules: dict[Operator, list[Rule]] = {
        ops.matmul: [_product_of_bytes, _product_with_few_bits],
        ops.conv2d: [_convolution_of_bytes],
    }
    if any(value.op in INT8_PRODUCTS for value in graph.computed):
        rules |= {ops.cast: [_sums_as_floats], ops.mul: [_scaled_sums]}
    return rewritten(graph, rules, target)


def quantise_activations_for_speed(graph: Graph, target: Target) -> Graph:
    """In the mode that prefers speed, let each product with weights of a few bits round its rows to int8."""

    def quantising(value: Value, uses: Uses) -> Value | None:
        # A model that quantises its activations has chosen how, and rounding them again would spoil that.
        is_rounded = value.attrs["quantize_a"] or as_quantised(value.inputs[0])
        return None if is_rounded else altered(value, *value.inputs, quantize_a=True)

    return rewritten(graph, {ops.matmul_nbits: [quantising]}, target) if target.prefers_speed else graph


def _int8_inputs(a: Quantised, b: Quantised) -> tuple[Value | None, ...]:
    scale = apply(ops.mul, *(flat(cast(each.scale, np.float32)) for each in (a, b)))
    return a.integers, b.integers, needed_zero_point(a.zero), needed_zero_point(b.zero), scale


def _product_of_bytes(value: Value, uses: Uses) -> Value | None:
    left, right, *addends = value.inputs
    if (
        value.dtype != np.float32
        or right.rank < 2
        or not (a := as_quantised(left))
        or not (b := as_quantised(right))
    ):
        return None
    if not a.has_bytes() or not b.has_bytes(right.rank - 1) or left.shape[-1] > MAX_EXACT_DEPTH:
        return None
    return apply(ops.matmul_int8, *_int8_inputs(a, b), *addends, output_dtype="float32", **value.attrs)


def _convolution_of_bytes(value: Value, uses: Uses) -> Value | None:
    image, weights, *addends = value.inputs
    if value.dtype != np.float32 or not (x := as_quantised(image)) or not (w := as_quantised(weights)):
        return None
    if not x.has_bytes() or not w.has_bytes(0) or math.prod(weights.shape[1:]) > MAX_EXACT_DEPTH:
        return None
    return apply(ops.conv2d_int8, *_int8_inputs(x, w), *addends, output_dtype="float32", **value.attrs)


def _product_with_few_bits(value: Value, uses: Uses) -> Value | None:
    """Match floats times a dequantised constant, whose scale is for blocks of a column, or for all of it."""
    a, weights, *addends = value.inputs
    if (
        not weights.is_constant
        or weights.rank != 2
        or not weights.spec.size
        or not (b := as_quantised(weights))
    ):
        return None
    (depth, columns), is_blocked = weights.shape, b.axis == 0 and b.block_size > 0
    block_size = math.gcd(b.block_size, BLOCK_SIZES[-1]) if is_blocked else USUAL_BLOCK_SIZE
    if b.integers.dtype not in BYTES or b.scale.dtype != a.dtype or block_size not in BLOCK_SIZES:
        return None
    if depth > MAX_DEPTH or not (is_blocked or b.has_bytes(1)):
        return None
    # Zeros fill up the last block, so one that is longer than the columns would only waste memory.
    block_size = next(size for size in BLOCK_SIZES if size >= min(depth, block_size))

    def by_column_and_block(parameter: Value) -> Value:
        rows = parameter if is_blocked else apply(ops.expand, flat(parameter), shape=(1, columns))
        numbers = np.arange(0, depth, block_size) // (b.block_size if is_blocked else depth)
        return transposed(apply(ops.gather, cast(rows, a.dtype), constant(numbers)), (1, 0))

    # Packing makes signed weights unsigned, and the operator's default is the middle of the unsigned ones.
    middle, is_signed = 2 ** (b.bits - 1), b.integers.dtype.kind == "i"
    zero = b.zero or like(b.integers, np.zeros(b.scale.shape))
    zero_points = None
    if (evaluate([zero])[0] != (0 if is_signed else middle)).any():
        zero_points = apply(ops.add, by_column_and_block(zero), like(a, middle if is_signed else 0))
    packed = apply(pack_columns, b.integers, bits=b.bits, block_size=block_size)
    scales = by_column_and_block(b.scale)
    return apply(ops.matmul_nbits, a, packed, scales, zero_points, *addends, bits=b.bits, **value.attrs)


def _sums_as_floats(value: Value, uses: Uses) -> Value | None:
    (sums,) = value.inputs
    if sums.op not in INT8_PRODUCTS or sums.dtype != np.int32 or value.dtype != np.float32 or uses[sums] > 1:
        return None
    return with_inputs(sums, {"scale": like(value, 1)}, output_dtype="float32")


def _scaled_sums(value: Value, uses: Uses) -> Value | None:
    for sums, factor in either_way(value, ops.mul):
        if (
            sums.op not in INT8_PRODUCTS
            or sums.dtype != np.float32
            or uses[sums] > 1
            or sums.shape != value.shape
        ):
            continue
        inputs = named_inputs(sums)
        is_bare = not inputs["residual"] and (not inputs["bias"] or inputs["bias"].dtype == np.int32)
        scale = flat(factor) if factor.spec.size == 1 else vector_along(factor, column_axis(sums), sums)
        if scale and is_bare and scalar(inputs["scale"]) == 1 and sums.attrs["activation"] == "none":
            return with_inputs(sums, {"scale": scale})
    return None
