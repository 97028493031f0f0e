"""Define the product with weights of a few bits, which have a scale for each block along the depth."""

from typing import Any

import numpy as np

from opdock.library.quantised.nbits_products import BITS, LEAST_PEAK
from opdock.operators.definition import Array
from opdock.operators.operator import operator
from opdock.ops.int8 import MAX_DEPTH
from opdock.ops.products import Activation, finished
from opdock.ops.rules import FLOATS, common_dtype, require_shape, widened
from opdock.plugin import TensorSpec

BLOCK_SIZES = tuple(2**power for power in range(4, 16))


def _multiplied(
    a: TensorSpec,
    b: TensorSpec,
    scales: TensorSpec,
    zero_points: TensorSpec | None,
    bias: TensorSpec | None,
    residual: TensorSpec | None,
    *,
    bits: int,
    **attrs: Any,
) -> TensorSpec:
    if bits not in BITS:
        raise ValueError(f"bits is {bits}; give 2, 4 or 8")
    if b.dtype != np.uint8 or b.ndim != 3 or b.shape[2] * 8 // bits not in BLOCK_SIZES:
        raise ValueError(
            "b must be uint8[columns, blocks, bytes]; give each block a power of two of weights, "
            f"from {BLOCK_SIZES[0]} to {BLOCK_SIZES[-1]}"
        )
    (columns, blocks, _), block_size = b.shape, b.shape[2] * 8 // bits
    if not a.ndim or not (blocks - 1) * block_size < a.shape[-1] <= min(blocks * block_size, MAX_DEPTH):
        raise ValueError(
            f"b has {blocks} block(s) of {block_size} weights; give a a last axis that ends within the last "
            f"block, and is at most {MAX_DEPTH:,} long"
        )
    shape = (*a.shape[:-1], columns)
    require_shape("scales", scales, (columns, blocks))
    require_shape("zero_points", zero_points, (columns, blocks))
    require_shape("bias", bias, (columns,))
    require_shape("residual", residual, shape)
    if zero_points and zero_points.dtype != a.dtype:
        raise ValueError(f"zero_points is {zero_points.dtype}; give them unpacked, as floats of a's dtype")
    if (dtype := common_dtype(FLOATS, a, scales, zero_points, bias, residual)) == np.float64:
        raise ValueError("the dtype must be float32, float16 or bfloat16; cast it first")
    return TensorSpec(shape, dtype)


def bit_fields(packed: Array, bits: int) -> Array:
    """Return the numbers of so many bits that the bytes hold along the last axis, the lowest bits first."""
    fields = np.empty((*packed.shape, 8 // bits), np.uint8)
    for place in range(8 // bits):
        fields[..., place] = (packed >> place * bits) & (2**bits - 1)
    return fields.reshape(*packed.shape[:-1], packed.shape[-1] * 8 // bits)


def _rounded_to_int8(blocks: Array) -> Any:
    """Return each block of float32 as whole multiples of a 127th of its largest size."""
    peaks = np.abs(blocks).max(-1, keepdims=True)
    steps = np.rint(blocks * np.where(peaks >= LEAST_PEAK, np.float32(127) / peaks, 0))
    return widened(steps) * (peaks / np.float32(127))


@operator("MatMulBlockQuantized", shape=_multiplied)
def matmul_nbits(
    a: Array,
    b: Array,
    scales: Array,
    zero_points: Array | None = None,
    bias: Array | None = None,
    residual: Array | None = None,
    *,
    bits: int = 4,
    quantize_a: bool = False,
    activation: Activation = "none",
) -> Any:
    """Compute `activation(a @ weights + bias + residual)`, with weights of 2, 4 or 8 bits.

    `b` is uint8[columns, blocks, bytes], with a byte's first weight lowest. A weight is its number
    less its block's zero point, times its block's scale. Those are floats of shape [columns, blocks], and a
    zero point is by default `2 ** (bits - 1)`. A block has a power of two of weights, from 16, and the last
    one may reach past the end of `a`.

    With `quantize_a`, each block of `a` is first rounded to int8, with its largest size as 127. That is
    faster, and less accurate. A row with an infinity then gives NaN.
    """
    (columns, blocks, _), depth = b.shape, a.shape[-1]
    zeros = 2.0 ** (bits - 1) if zero_points is None else widened(zero_points)[..., None]
    weights = (bit_fields(b, bits) - zeros) * widened(scales)[..., None]
    padded_depth = blocks * weights.shape[2]
    if quantize_a:
        padded = np.pad(a.astype(np.float32), [(0, 0)] * (a.ndim - 1) + [(0, padded_depth - depth)])
        by_blocks = padded.reshape(*a.shape[:-1], *weights.shape[1:])
        a = _rounded_to_int8(by_blocks).reshape(padded.shape)[..., :depth]
    return finished(
        widened(a) @ weights.reshape(columns, padded_depth)[:, :depth].T, bias, residual, activation
    )
