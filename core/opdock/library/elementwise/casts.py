"""Define the casts. Each rounds once, though a kernel's scalars are float64 and its stores round again."""

import enum
import math
from typing import Any

import numpy as np

from opdock.kernels import lang
from opdock.kernels.language.elementary import ROUNDER
from opdock.library.dtypes import (
    BOOL,
    FLOATS,
    INT64_MIN,
    ORDERED_INTEGERS,
    UINT64,
    Dtypes,
    Function,
)
from opdock.library.elementwise.binary import halved_unsigned
from opdock.plugin import kind_of

TWO_TO_THE_63 = 2.0**63
EXACT_IN_FLOAT64 = 2**53
ROUNDER_BITS = int(np.float32(ROUNDER).view(np.int32))


def nearest_integers(x: lang.Vector) -> lang.IntVector:
    """Return the nearest integer to each lane, with a half going to even. No lane may be beyond 2**22."""
    return lang.to_bits(x + ROUNDER) - ROUNDER_BITS


def _to_uint64(x: float) -> int:
    return lang.wrapping_add(int(x - TWO_TO_THE_63), INT64_MIN) if x >= TWO_TO_THE_63 else int(x)


def _from_uint64(x: int) -> float:
    # The lowest bit stays, so that the rounding comes out the same.
    return float(x) if x >= 0 else 2.0 * float(halved_unsigned(x) | (x & 1))


def _with_sticky_bit(x: int) -> int:
    """Shorten an integer to bits that float64 holds, so that only the store to a narrower float rounds it.

    The lowest bit that is kept says whether any below it was set, which is all that rounding asks of them.
    """
    if -EXACT_IN_FLOAT64 <= x <= EXACT_IN_FLOAT64:
        return x
    return (x | ((x & 0x7FF) + 0x7FF)) & ~0x7FF


def _from_int64_for_float32(x: int) -> float:
    return float(_with_sticky_bit(x))


def _from_uint64_for_float32(x: int) -> float:
    if x >= 0:
        return _from_int64_for_float32(x)
    return 2.0 * _from_int64_for_float32(halved_unsigned(x) | (x & 1))


def _clear_of_ties(x: float) -> float:
    """Return a float that has the same nearest 16-bit float as `x`, even if it is first rounded to float32.

    A store does that, and could so land on a tie that `x` only lies near. Every tie has at most 12 bits. So
    this takes the nearest number of 12 bits, and steps from it towards `x` by more than float32 rounds off.
    """
    split = x * (2.0**41 + 1.0)  # Veltkamp's splitting
    nearest = split - (split - x)
    is_safe = (x == nearest) | (nearest != nearest)  # the latter is infinite or NaN as a 16-bit float
    return x if is_safe else nearest + math.copysign(nearest * 2.0**-13, x - nearest)


class CastKey(enum.IntEnum):
    """What a cast converts to."""

    FLOAT = 0
    INTEGER = 1
    BOOL = 2
    UINT64 = 3
    FLOAT32_FROM_LONG = 4
    """From a 64-bit integer, which float64 would round first."""
    HALF_FROM_LONG = 5
    """To a 16-bit float, from a dtype that float32 would round first."""


def cast_key(source: np.dtype[Any], target: np.dtype[Any]) -> CastKey:
    """Return which of the source's conversions leads to the target."""
    if kind_of(target) != "f":
        return {"bool": CastKey.BOOL, "uint64": CastKey.UINT64}.get(target.name, CastKey.INTEGER)
    if target.itemsize == 2 and source.itemsize >= 4 and source != np.float32:
        return CastKey.HALF_FROM_LONG
    if target.itemsize == 4 and source.itemsize == 8 and source != np.float64:
        return CastKey.FLOAT32_FROM_LONG
    return CastKey.FLOAT


def _conversions(
    to_float: Function, to_uint64: Function, for_float32: Function | None
) -> dict[CastKey, Function]:
    unrounded = for_float32 or to_float
    conversions: dict[CastKey, Function] = {
        CastKey.FLOAT: to_float,
        CastKey.INTEGER: int,
        CastKey.BOOL: lambda x: x != 0,
        CastKey.UINT64: to_uint64,
        CastKey.HALF_FROM_LONG: lambda x: _clear_of_ties(unrounded(x)),
    }
    return conversions | {CastKey.FLOAT32_FROM_LONG: for_float32} if for_float32 else conversions


CASTS: dict[Dtypes, dict[CastKey, Function]] = {
    FLOATS: _conversions(float, _to_uint64, None),
    (*ORDERED_INTEGERS, *BOOL): _conversions(float, int, _from_int64_for_float32),
    UINT64: _conversions(_from_uint64, int, _from_uint64_for_float32),
}
"""The conversions of one scalar, by the dtypes that they start from."""
