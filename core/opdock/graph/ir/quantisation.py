"""Define the operators that mark where a graph quantises and dequantises.

No kernel runs them. Passes fold them into products, and spell the others out as elementwise operators.
"""

from typing import Any

import numpy as np

from opdock import ops
from opdock.graph.ir.building import apply, cast, constant, reshape
from opdock.graph.ir.evaluation import evaluate
from opdock.graph.ir.nodes import Value
from opdock.graph.ir.own_operators import graph_operator
from opdock.operators.definition import Array
from opdock.plugin import TensorSpec


def _converted(x: TensorSpec, *parameters: TensorSpec | None, dtype: Any, **attrs: Any) -> TensorSpec:
    return TensorSpec(x.shape, dtype)


def _spread(parameter: Array | None, x: Array, axis: int, block_size: int) -> Any:
    """Return a scale or a zero point in a shape that broadcasts over `x`. An absent one is 0."""
    if parameter is None or parameter.size == 1:
        return 0 if parameter is None else parameter.reshape(())
    if block_size:
        return np.take(parameter, np.arange(x.shape[axis]) // block_size, axis)
    return parameter.reshape(x.shape[axis], *[1] * (x.ndim - 1 - axis))


@graph_operator("QuantizeLinear", shape=_converted)
def quantize(
    x: Array, scale: Array, zero: Array | None = None, *, dtype: Any, axis: int = 0, block_size: int = 0
) -> Any:
    """Divide by the scale, round a half to even, add the zero point and saturate to an integer dtype.

    The parameters have one element, one for each position along `axis`, or one for each block along it.
    """
    steps = np.rint(x / _spread(scale, x, axis, block_size)).astype(np.float64) + _spread(
        zero, x, axis, block_size
    )
    return np.nan_to_num(np.clip(steps, np.iinfo(dtype).min, np.iinfo(dtype).max)).astype(dtype)


@graph_operator("DequantizeLinear", shape=_converted)
def dequantize(
    x: Array,
    scale: Array,
    zero: Array | None = None,
    *,
    dtype: Any,
    axis: int = 0,
    block_size: int = 0,
    bits: int = 8,
) -> Any:
    """Take off the zero point and multiply by the scale, in float32. Bytes in `x` use only so many `bits`."""
    scales, zeros = (np.asarray(_spread(each, x, axis, block_size), np.float32) for each in (scale, zero))
    return (x.astype(np.float32) - zeros) * scales


def _packed(weights: TensorSpec, *, bits: int, block_size: int) -> TensorSpec:
    depth, columns = weights.shape
    return TensorSpec((columns, -(-depth // block_size), block_size * bits // 8), np.dtype(np.uint8))


@graph_operator("PackColumns", shape=_packed)
def pack_columns(weights: Array, *, bits: int, block_size: int) -> Any:
    """Pack a constant matrix of small integers as `matmul_nbits` takes it, with signed ones made unsigned."""
    offset = np.uint8(2 ** (bits - 1) if weights.dtype.kind == "i" else 0)
    columns = np.pad(weights.view(np.uint8).T + offset, [(0, 0), (0, -len(weights) % block_size)])
    packed = sum(columns[:, i :: 8 // bits] << np.uint8(i * bits) for i in range(8 // bits))
    return np.reshape(packed, (len(columns), -(-len(weights) // block_size), block_size * bits // 8))


def flat(parameter: Value | None) -> Value | None:
    """Return a scale or a zero point as a vector."""
    return parameter and reshape(parameter, [parameter.spec.size])


def needed_zero_point(zero: Value | None) -> Value | None:
    """Return a zero point as a vector, or None if it is known to be 0, which spares a kernel some work."""
    return None if zero and zero.is_constant and not evaluate([zero])[0].any() else flat(zero)


def for_each_element(parameter: Value, x: Value, axis: int, block_size: int) -> Value:
    """Return a scale or a zero point in a shape that broadcasts over `x`."""
    if parameter.spec.size == 1:
        return reshape(parameter, ())
    if block_size:
        return apply(ops.gather, parameter, constant(np.arange(x.shape[axis]) // block_size), axis=axis)
    return reshape(parameter, (x.shape[axis], *[1] * (x.rank - 1 - axis)))


def spelt_out(value: Value) -> Value:
    """Return the result of `quantize` or `dequantize` as that of elementwise operators."""
    (x, scale, zero), place = value.inputs, (value.attrs["axis"], value.attrs["block_size"])
    zero = zero and for_each_element(cast(zero, np.float32), x, *place)
    if value.op is dequantize:
        centred = apply(ops.sub, cast(x, np.float32), zero) if zero else cast(x, np.float32)
        return cast(
            apply(ops.mul, centred, for_each_element(cast(scale, np.float32), x, *place)), value.dtype
        )
    # The zero point is added after rounding, since an odd one would otherwise change which way ties go.
    steps = cast(apply(ops.round, apply(ops.div, x, for_each_element(scale, x, *place))), np.float32)
    steps, limits = apply(ops.add, steps, zero) if zero else steps, np.iinfo(value.dtype)
    return cast(apply(ops.clip, steps, low=float(limits.min), high=float(limits.max)), value.dtype)
