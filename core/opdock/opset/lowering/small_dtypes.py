"""Convert from and to the small dtypes: the floats of 8 bits or fewer, and the integers of 4 or 2 bits.

No tensor has such a dtype. On a device each element is its code, which is its bit pattern in a uint8 of its
own, and `reinterpreted` turns one into the other at no cost.
"""

from typing import Any, Literal, NamedTuple

import numpy as np

from opdock import ops
from opdock.graph.ir.building import apply, cast, constant, like, reinterpreted
from opdock.graph.ir.nodes import Value
from opdock.operators.operator import Operator
from opdock.opset.element_types import limits_of
from opdock.runtime.memory.conversion import number_kind
from opdock.runtime.tensors.specs import is_tensor_dtype

RoundMode = Literal["up", "down", "nearest"]
_E8M0_BIAS, _E8M0_NAN = 127, 0xFF


def is_small_dtype(dtype: np.dtype[Any]) -> bool:
    """Return whether a dtype is a float of 8 bits or fewer, or an integer of 4 or 2 bits."""
    return dtype.itemsize == 1 and not is_tensor_dtype(dtype) and number_kind(dtype) is not None


def decoded(x: Value) -> Value:
    """Return the exact values of a small dtype's elements, as float32, or as int8 or uint8 for integers.

    A value of any other dtype is returned as it is.
    """
    if not is_small_dtype(x.dtype):
        return x
    if number_kind(x.dtype) == "float":
        values_by_code = np.arange(256, dtype=np.uint8).view(x.dtype).astype(np.float32)
        return apply(ops.gather, constant(values_by_code), cast(reinterpreted(x, np.uint8), np.int32))
    limits = limits_of(x.dtype)
    if not limits.min:
        return _with_number(ops.bitwise_and, reinterpreted(x, np.uint8), limits.max)
    # Shifting the sign bit to the top of the byte and back extends the sign.
    unused_bits = 8 - limits.bits
    return _with_number(
        ops.shift_right, _with_number(ops.shift_left, reinterpreted(x, np.int8), unused_bits), unused_bits
    )


def encoded(
    x: Value,
    dtype: np.dtype[Any],
    *,
    saturate: bool = True,
    saturate_infinity: bool = True,
    round_mode: RoundMode = "up",
) -> Value:
    """Convert numbers to a small dtype, as Cast does from opset 24 on.

    A small float is the nearest one, with ties to even. For a small integer, an integer wraps around, and a
    float loses its fraction, or becomes 0 if it is NaN or out of range.

    Args:
        x: The numbers, which may have a small dtype themselves.
        dtype: The small dtype of the result.
        saturate: Whether a number beyond a float8's range becomes the largest one, and not infinity or NaN.
            Narrower floats have neither of those, and so always saturate.
        saturate_infinity: Whether infinity saturates too in a "fnuz" float8. Before opset 24 it became NaN.
        round_mode: Which neighbouring power of two a number becomes in float8e8m0.
    """
    if x.dtype == dtype:
        return x
    x = decoded(x)
    if number_kind(dtype) == "integer":
        codes = _integer_codes(x, dtype)
    elif dtype.name == "float8_e8m0fnu":
        codes = _power_of_two_codes(x, saturate, round_mode)
    else:
        codes = _float_codes(x, dtype, saturate, saturate_infinity)
    return reinterpreted(cast(codes, np.uint8), dtype)


def _with_number(op: Operator, x: Value, number: float) -> Value:
    """Apply a binary operator to a value and a number."""
    return apply(op, x, like(x, number))


def _code_of(number: float, dtype: np.dtype[Any]) -> int:
    """Return the bit pattern that a number has in a float dtype."""
    return int(np.array(number, dtype).view(f"u{dtype.itemsize}"))


def _integer_codes(x: Value, dtype: np.dtype[Any]) -> Value:
    limits = limits_of(dtype)
    if number_kind(x.dtype) == "float":  # ONNX's node cases expect 0 for one that is out of range
        is_above_least, is_below_greatest = (
            _with_number(ops.greater, x, limits.min - 1),
            _with_number(ops.less, x, limits.max + 1),
        )
        x = apply(ops.where, apply(ops.bitwise_and, is_above_least, is_below_greatest), x, like(x, 0))
    return _with_number(ops.bitwise_and, cast(x, np.uint8), 2**limits.bits - 1)


class _WideFloats(NamedTuple):
    """Float32 or float64 numbers, with their bit patterns as signed integers."""

    numbers: Value
    bits: Value
    magnitudes: Value
    """The bit patterns without the sign. They sort as the absolute values do, with NaN above infinity."""

    @classmethod
    def of(cls, x: Value, dtype: type) -> "_WideFloats":
        """Return the numbers of `x` in this dtype."""
        numbers = cast(x, dtype)
        bits = reinterpreted(numbers, f"i{numbers.dtype.itemsize}")
        return cls(numbers, bits, _with_number(ops.bitwise_and, bits, np.iinfo(bits.dtype).max))

    def code_of(self, number: float) -> int:
        """Return the bit pattern that a number has in their dtype."""
        return _code_of(number, self.numbers.dtype)


def _float_codes(x: Value, dtype: np.dtype[Any], saturate: bool, saturate_infinity: bool) -> Value:
    """Return the codes of the nearest small floats. The "fnuz" ones have their only NaN in place of -0."""
    limits, is_fnuz = limits_of(dtype), dtype.name.endswith("fnuz")
    has_nan = limits.bits == 8
    # Narrowing a float64 first would round twice. An integer that float32 rounds is out of range anyway.
    wide = _WideFloats.of(x, np.float64 if x.dtype == np.float64 else np.float32)

    # The code after the largest number's is infinity where there is one, and else NaN.
    highest_code = _code_of(limits.max, dtype) + (has_nan and not saturate)
    codes = _with_number(ops.minimum, _nearest_codes(wide, dtype), highest_code)

    comparison = ops.greater_equal if is_fnuz and not saturate_infinity else ops.greater
    is_nan = _with_number(comparison, wide.magnitudes, wide.code_of(np.inf))
    is_negative = _with_number(ops.less, wide.bits, 0)
    if has_nan:
        codes = apply(ops.where, is_nan, like(codes, _code_of(np.nan, dtype)), codes)
    else:  # NaN becomes the largest positive number
        is_negative = apply(ops.bitwise_and, is_negative, apply(ops.bitwise_not, is_nan))
    if is_fnuz:
        is_negative = apply(ops.bitwise_and, is_negative, _with_number(ops.greater, codes, 0))
    return apply(ops.where, is_negative, _with_number(ops.bitwise_or, codes, 2 ** (limits.bits - 1)), codes)


def _nearest_codes(wide: _WideFloats, dtype: np.dtype[Any]) -> Value:
    """Return the codes nearest to the absolute values, as if the small float's exponent had no maximum."""
    limits = limits_of(dtype)
    least_normal = float(limits.smallest_normal)
    dropped_bits = np.finfo(wide.numbers.dtype).nmant - limits.nmant

    # A normal number keeps its leading bits. With its exponent rebased, those are the code, and a carry out
    # of the significand raises the exponent, as it should.
    rebasing = wide.code_of(least_normal) - (_code_of(least_normal, dtype) << dropped_bits)
    rebased = _with_number(ops.sub, wide.magnitudes, rebasing)
    # Adding just under half a step, or half a step to an odd code, rounds ties to even.
    is_odd = _with_number(ops.bitwise_and, _with_number(ops.shift_right, rebased, dropped_bits), 1)
    raised = _with_number(ops.add, apply(ops.add, rebased, is_odd), 2 ** (dropped_bits - 1) - 1)
    normal = _with_number(ops.shift_right, raised, dropped_bits)

    # Subnormal numbers are evenly spaced, so the code counts steps. Scaling by a power of two is exact.
    steps = _with_number(ops.mul, apply(ops.abs, wide.numbers), 1 / float(limits.smallest_subnormal))
    subnormal = cast(apply(ops.round, steps), normal.dtype)
    return apply(
        ops.where, _with_number(ops.less, wide.magnitudes, wide.code_of(least_normal)), subnormal, normal
    )


def _power_of_two_codes(x: Value, saturate: bool, round_mode: RoundMode) -> Value:
    """Return the codes of float8e8m0, which is a biased exponent alone. It has no sign, and no zero."""
    wide = _WideFloats.of(x, np.float64)  # in float32 its least number is subnormal
    least, greatest = wide.code_of(2.0**-_E8M0_BIAS), wide.code_of(2.0**_E8M0_BIAS)
    in_range = _with_number(ops.minimum, _with_number(ops.maximum, wide.magnitudes, least), greatest)

    # Adding this carries into the exponent for just those significands that round up.
    significand_bits = np.finfo(np.float64).nmant
    increment = {"up": 2**significand_bits - 1, "nearest": 2 ** (significand_bits - 1), "down": 0}[round_mode]
    codes = _with_number(
        ops.shift_right, _with_number(ops.add, in_range, increment - least), significand_bits
    )

    if saturate:
        is_number = _with_number(ops.less_equal, wide.magnitudes, wide.code_of(np.inf))
    else:
        is_number = apply(ops.equal, wide.magnitudes, in_range)
    return apply(ops.where, is_number, codes, like(codes, _E8M0_NAN))
