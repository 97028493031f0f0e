"""Fallbacks for the casts from and to the dtypes that no tensor holds, and for BitCast."""

from typing import Any

import ml_dtypes
import numpy as np

from opdock import ops
from opdock.onnx.fallback import strings
from opdock.onnx.fallback.forms import Fallback
from opdock.onnx.reader.files import bit_width, numpy_dtype
from opdock.onnx.reader.nodes import Node
from opdock.operators.definition import Array
from opdock.runtime.memory.conversion import number_kind
from opdock.runtime.tensors.specs import is_tensor_dtype

_E8M0_BIAS = 127
_E8M0_NAN = 0xFF
_E8M0_ROUNDS_UP_ABOVE = {"up": 1.0, "nearest": np.nextafter(1.5, 0), "down": 2.0}
"""For each round mode, the largest significand that stays at the power of two below it."""


def _converted(node: Node, x: Array, target: np.dtype[Any]) -> Any:
    """Convert as Cast does, under the node's `saturate` and `round_mode`."""
    if x.dtype == target:
        return x
    if not is_tensor_dtype(x.dtype) and x.dtype.kind != "O":
        # One of these holds every value of a narrower dtype.
        x = x.astype(np.int8 if number_kind(x.dtype) == "integer" else np.float32)
    if target.kind == "O":
        return strings.numbers_to_strings(x)
    if x.dtype.kind == "O":
        if is_tensor_dtype(target):
            return strings.strings_to_numbers(x, target)
        parsed_as = np.int64 if number_kind(target) == "integer" else np.float64
        x = strings.strings_to_numbers(x, np.dtype(parsed_as))
    if is_tensor_dtype(target):
        return ops.cast.formula(x, dtype=target)
    if number_kind(target) == "integer":
        return x.astype(np.int64 if number_kind(x.dtype) == "integer" else np.float64).astype(target)
    if target == ml_dtypes.float8_e8m0fnu:
        return _to_power_of_two(node, x.astype(np.float64))
    return _to_small_float(node, x.astype(np.float64), target)


def _to_small_float(node: Node, x: Array, target: np.dtype[Any]) -> Any:
    largest = float(ml_dtypes.finfo(target).max)  # type: ignore[no-untyped-call]
    if not target.name.startswith("float8"):  # narrower floats have neither infinity nor NaN
        return np.fmax(np.fmin(x, largest), -largest).astype(target)
    if not node.attrs.get("saturate", 1):
        return x.astype(target)
    if node.version < 24 and target.name.endswith("fnuz"):
        x = np.where(np.isinf(x), np.nan, x)
    return np.clip(x, -largest, largest).astype(target)


def _to_power_of_two(node: Node, x: Array) -> Any:
    """Convert to float8e8m0, which is a biased exponent alone. It has no sign, and no zero."""
    mode = node.choice("round_mode", _E8M0_ROUNDS_UP_ABOVE)
    in_range = np.clip(np.abs(x), 2.0**-_E8M0_BIAS, 2.0**_E8M0_BIAS)
    half_significand, exponent_above = np.frexp(in_range)
    exponent = exponent_above - 1 + (2 * half_significand > _E8M0_ROUNDS_UP_ABOVE[mode])
    is_nan = np.isnan(x) if node.attrs.get("saturate", 1) else in_range != np.abs(x)
    return np.where(is_nan, _E8M0_NAN, exponent + _E8M0_BIAS).astype(np.uint8).view(ml_dtypes.float8_e8m0fnu)


def _bit_cast(node: Node, x: Array) -> Any:
    target = numpy_dtype("its result", node.attrs["to"])
    if "O" in (x.dtype.kind, target.kind) or bit_width(x.dtype) != bit_width(target):
        raise ValueError(f"{x.dtype} cannot be read as {target}; give number types of one bit width")
    if target == np.bool_:
        return x.view(np.uint8) != 0
    if bit_width(target) < 8:  # each is held in the low bits of a byte of its own
        return np.asarray(x.view(np.uint8) % 2 ** bit_width(target)).view(target)
    return x.view(target)


FALLBACKS: dict[str, Fallback] = {
    "BitCast": _bit_cast,
    "Cast": lambda node, x: _converted(node, x, numpy_dtype("its result", node.attrs["to"])),
    "CastLike": lambda node, x, other: _converted(node, x, other.dtype),
}
