"""Rules for Cast, CastLike and BitCast."""

from typing import Any, get_args

import numpy as np

from opdock import ops
from opdock.graph.ir.building import apply, cast, like, reinterpreted
from opdock.graph.ir.nodes import Value
from opdock.opset.element_types import bit_width, numpy_dtype
from opdock.opset.lowering.small_dtypes import RoundMode, decoded, encoded, is_small_dtype
from opdock.opset.nodes import Node, Rule
from opdock.plugin import UnsupportedError
from opdock.runtime.tensors.specs import is_tensor_dtype


def converted(node: Node, x: Value, target: np.dtype[Any]) -> Value:
    """Convert numbers as Cast does, under the node's `saturate` and `round_mode`."""
    if is_tensor_dtype(target):
        return cast(decoded(x), target)
    if not is_small_dtype(target):
        raise UnsupportedError(f"no tensor holds its result of {target}")
    is_power_of_two = target.name == "float8_e8m0fnu"
    round_mode: Any = node.choice("round_mode", get_args(RoundMode)) if is_power_of_two else "up"
    saturate = bool(node.attrs.get("saturate", 1))
    return encoded(x, target, saturate=saturate, saturate_infinity=node.version >= 24, round_mode=round_mode)


def _bit_cast(node: Node, x: Value) -> Value:
    target = numpy_dtype("its result", node.attrs["to"])
    if x.dtype.hasobject or target.hasobject or bit_width(x.dtype) != bit_width(target):
        raise ValueError(f"{x.dtype} cannot be read as {target}; give number types of one bit width")
    if target == np.bool_:  # kernels rely on every true being the byte 1
        return cast(reinterpreted(x, np.uint8), target)
    if bit_width(target) < 8:  # each lies in the low bits of a byte, whose other bits may hold anything
        codes = reinterpreted(x, np.uint8)
        x = apply(ops.bitwise_and, codes, like(codes, 2 ** bit_width(target) - 1))
    return reinterpreted(x, target)


RULES: dict[str, Rule] = {
    "Cast": lambda node, x: converted(node, x, numpy_dtype("its result", node.attrs["to"])),
    "CastLike": lambda node, x, other: converted(node, x, other.dtype),
}

FOR_ANY_VALUE: dict[str, Rule] = {"BitCast": _bit_cast}
"""BitCast only reads memory in another way, so it serves complex numbers too, which no tensor holds."""
