"""Rules for the nodes that quantise and dequantise, and the checks on their scales and zero points."""

from typing import Any

import numpy as np

from opdock import ops
from opdock.graph.ir.building import apply, call, cast, like
from opdock.graph.ir.evaluation import evaluate
from opdock.graph.ir.nodes import Value
from opdock.graph.ir.quantisation import dequantize, for_each_element, quantize
from opdock.graph.sizes.dims import is_symbolic
from opdock.ops.rules import with_extent
from opdock.opset.element_types import bit_width, limits_of, numpy_dtype
from opdock.opset.lowering.small_dtypes import decoded, encoded, is_small_dtype
from opdock.opset.nodes import Node, Rule, malformed
from opdock.plugin import kind_of
from opdock.runtime.memory.conversion import number_kind
from opdock.runtime.tensors.specs import is_tensor_dtype


def checked_scale(node: Node, name: str, scale: Value, *, is_divisor: bool = False) -> Value:
    """Return a scale, or raise `ModelError` if it is a constant that no quantiser would write."""
    if scale.is_constant:
        (values,) = evaluate([decoded(scale)])
        is_usable = np.isfinite(values) & (values != 0) if is_divisor else np.isfinite(values)
        if not is_usable.all():
            rule = "finite numbers other than 0" if is_divisor else "finite numbers"
            raise malformed(node, f"its {name} holds {values[~is_usable].flat[0]}; give {rule}")
    return scale


def check_zero_point(node: Node, name: str, zero: Value | None, dtype: np.dtype[Any]) -> None:
    """Raise `ModelError` unless a zero point is absent, or has the dtype of what it belongs to."""
    if zero and zero.dtype != dtype:
        raise malformed(node, f"its {name} is {zero.dtype}, and belongs to {dtype}; give both one dtype")


def _placement(node: Node, x: Value, scale: Value, zero: Value | None) -> dict[str, int]:
    """Return the axis along which a node's scale and zero point vary, and the size of their blocks."""
    axis, block_size = node.attrs.get("axis", 1), node.attrs.get("block_size", 0)
    if block_size < 0:
        raise malformed(node, f"its block_size is {block_size}; give one from 0")
    if zero and zero.shape != scale.shape and not zero.spec.size == scale.spec.size == 1:
        raise malformed(
            node, f"its zero point has shape {list(zero.shape)}; give it the scale's, {list(scale.shape)}"
        )
    if scale.spec.size == 1:
        return {}
    if not -x.rank <= axis < x.rank:
        raise malformed(
            node, f"its axis is {axis}, and its input has rank {x.rank}; give an axis of the input"
        )
    extent = x.shape[axis]
    wanted = with_extent(x.shape, axis, -(-extent // block_size)) if block_size else (extent,)
    if scale.shape != wanted:
        blocks = f" with a block_size of {block_size}" if block_size else ""
        problem = f"a scale or zero point has shape {list(scale.shape)}{blocks}; give [] or {list(wanted)}"
        # Where a size comes from the model's inputs, those may be at fault.
        is_open = is_symbolic((*wanted, *scale.shape))
        raise ValueError(problem) if is_open else malformed(node, problem)
    return {"axis": axis % x.rank, "block_size": block_size}


def _result_dtype(node: Node, default: np.dtype[Any]) -> np.dtype[Any]:
    code = node.attrs.get("output_dtype")
    return numpy_dtype("its result", code) if code else default


def _division_dtype(node: Node, scale: np.dtype[Any]) -> np.dtype[Any]:
    """Return the float dtype in which a QuantizeLinear divides by a scale of this dtype.

    The specification says so only from opset 23. Before that, this is ONNX Runtime's float32.
    """
    code = node.attrs.get("precision")
    dtype = numpy_dtype("its precision", code) if code else scale
    if dtype.kind in "iu":
        return np.dtype(np.float64)
    is_usual_float = is_tensor_dtype(dtype) and kind_of(dtype) == "f"
    return dtype if is_usual_float and node.opset >= 23 else np.dtype(np.float32)


def quantised(node: Node, x: Value, scale: Value, zero: Value | None = None) -> Value:
    """Quantise as a QuantizeLinear with this node's attributes does."""
    dtype = _result_dtype(node, zero.dtype if zero else np.dtype(np.uint8))
    check_zero_point(node, "zero point", zero, dtype)
    place, precision = _placement(node, x, scale, zero), _division_dtype(node, scale.dtype)
    scale = cast(decoded(checked_scale(node, "scale", scale, is_divisor=True)), precision)
    x, zero = cast(x, precision), zero and decoded(zero)
    if number_kind(dtype) != "integer":
        return _quantised_to_floats(node, x, scale, zero, dtype, place)
    if not is_small_dtype(dtype):
        return apply(quantize, x, scale, zero, dtype=dtype, **place)
    limits = limits_of(dtype)
    as_bytes = apply(quantize, x, scale, zero, dtype=np.dtype(np.int8), **place)
    raised = apply(ops.maximum, as_bytes, like(as_bytes, limits.min))
    return encoded(apply(ops.minimum, raised, like(as_bytes, limits.max)), dtype)


def _quantised_to_floats(
    node: Node, x: Value, scale: Value, zero: Value | None, dtype: np.dtype[Any], place: dict[str, int]
) -> Value:
    if not is_small_dtype(dtype):
        raise malformed(
            node, f"its result would be {dtype}; give an integer dtype, or a float of at most 8 bits"
        )
    spread = place.get("axis", 0), place.get("block_size", 0)
    steps = apply(ops.div, x, for_each_element(scale, x, *spread))
    if zero:  # subtracting 0 keeps the sign of -0, which adding it would lose
        negated = apply(ops.sub, like(zero, 0), for_each_element(zero, x, *spread))
        steps = apply(ops.sub, cast(steps, np.float64), cast(negated, np.float64))
    return encoded(steps, dtype, saturate=bool(node.attrs.get("saturate", 1)))


def dequantised(node: Node, x: Value, scale: Value, zero: Value | None = None) -> Value:
    """Dequantise as a DequantizeLinear with this node's attributes does."""
    dtype, place = _result_dtype(node, scale.dtype), _placement(node, x, scale, zero)
    if not is_tensor_dtype(dtype) or kind_of(dtype) != "f":
        raise malformed(node, f"its result would be {dtype}; set output_dtype to float, float16 or bfloat16")
    check_zero_point(node, "zero point", zero, x.dtype)
    parameters = decoded(checked_scale(node, "scale", scale)), zero and decoded(zero)
    return apply(dequantize, decoded(x), *parameters, dtype=dtype, bits=bit_width(x.dtype), **place)


RULES: dict[str, Rule] = {
    "DequantizeLinear": dequantised,
    "DynamicQuantizeLinear": lambda node, x: call(ops.dynamic_quantize, x),
    "QuantizeLinear": quantised,
}
