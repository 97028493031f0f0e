"""Quantisation to and from the types that no tensor holds: 2 to 6 bits, float8, and packed blocks."""

from typing import Any

import ml_dtypes
import numpy as np
from onnx import numpy_helper

from opdock.onnx.fallback.forms import ANY_VALUE, Fallback, TrustedForms
from opdock.onnx.reader.nodes import Node
from opdock.onnx.reader.quantisation import division_dtype, parameter_axis, result_dtype
from opdock.operators.definition import Array
from opdock.runtime.memory.conversion import number_kind

_PACKED_FORMATS = (
    *("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "iq4_nl", "mxfp4"),
    *("q2_k", "q3_k", "q4_k", "q5_k", "q6_k"),
)


def _for_each_element(node: Node, parameter: Array, x: Array, dtype: Any) -> Any:
    """Return a scale or a zero point in this dtype, and in a shape that broadcasts over `x`."""
    parameter = parameter.astype(dtype)
    if parameter.size == 1:
        return parameter.reshape(())
    axis, block = parameter_axis(node, parameter.shape, x.shape), node.attrs.get("block_size", 0)
    if block > 0:
        return np.take(parameter, np.arange(x.shape[axis]) // block, axis)
    return parameter.reshape(x.shape[axis], *[1] * (x.ndim - 1 - axis))


def _quantise(node: Node, x: Array, scale: Array, zero: Array | None = None) -> Any:
    dtype = result_dtype(node, np.dtype(np.uint8)) if zero is None else zero.dtype
    precision = division_dtype(node, scale.dtype)
    steps = np.asarray(x.astype(precision) / _for_each_element(node, scale, x, precision), np.float64)
    offset = 0 if zero is None else _for_each_element(node, zero, x, np.float32)
    if number_kind(dtype) == "integer":
        limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
        levels = np.clip(np.rint(steps) + offset, limits.min, limits.max)
        return np.nan_to_num(levels).astype(np.int32).astype(dtype)
    y = np.asarray(np.where(offset == 0, steps, steps + offset))  # adding 0 would lose the sign of -0
    # The floats below 8 bits have no infinity, and their conversion always saturates.
    must_clip = dtype.name.startswith("float8") and node.attrs.get("saturate", 1)
    return numpy_helper.saturate_cast(y, dtype) if must_clip else y.astype(dtype)


def _dequantise(node: Node, x: Array, scale: Array, zero: Array | None = None) -> Any:
    dtype = result_dtype(node, scale.dtype)
    if dtype.itemsize == 1:
        raise ValueError(f"its result would be {dtype}; set output_dtype to float, float16 or bfloat16")
    y = x.astype(np.float32)
    if zero is not None:
        y -= _for_each_element(node, zero, x, np.float32)
    y *= _for_each_element(node, scale, x, np.float32)
    return y.astype(dtype, copy=False)


FALLBACKS: dict[str, Fallback] = {
    "DequantizeLinear": _dequantise,
    "DequantizePacked": TrustedForms(
        versions=[29],
        dtypes=["uint8"],
        ranks=[1],
        attributes={
            "format": [f"gguf:{name}" for name in _PACKED_FORMATS],
            "output_dtype": ANY_VALUE,
            "shape": ANY_VALUE,
        },
    ),
    "QuantizeLinear": _quantise,
}
