"""Read the attributes of a quantising node, for the rules and the host formulas alike."""

from typing import Any

import numpy as np

from opdock.onnx.reader.files import numpy_dtype
from opdock.onnx.reader.nodes import Node
from opdock.ops.rules import checked_axis, with_extent
from opdock.plugin import kind_of
from opdock.runtime.tensors.specs import is_tensor_dtype


def parameter_axis(node: Node, parameter: tuple[int, ...], x: tuple[int, ...]) -> int:
    """Return the axis of `x` along which a scale or a zero point varies, once their shapes are checked."""
    axis, block = checked_axis(node.attrs.get("axis", 1), len(x)), node.attrs.get("block_size", 0)
    wanted = with_extent(x, axis, -(-x[axis] // block)) if block > 0 else (x[axis],)
    if parameter != wanted:
        raise ValueError(f"a scale or zero point has shape {list(parameter)}; give [] or {list(wanted)}")
    return axis


def result_dtype(node: Node, default: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype that a node's `output_dtype` names, or `default` if it names none."""
    code = node.attrs.get("output_dtype")
    return numpy_dtype("its result", code) if code else default


def division_dtype(node: Node, scale: np.dtype[Any]) -> np.dtype[Any]:
    """Return the float dtype in which a QuantizeLinear divides by a scale of this dtype.

    The specification says so only from opset 23. Before that, this is ONNX Runtime's float32.
    """
    code = node.attrs.get("precision")
    dtype = numpy_dtype("its precision", code) if code else scale
    if dtype.kind in "iu":
        return np.dtype(np.float64)
    is_usual_float = is_tensor_dtype(dtype) and kind_of(dtype) == "f"
    return dtype if is_usual_float and node.opset >= 23 else np.dtype(np.float32)
