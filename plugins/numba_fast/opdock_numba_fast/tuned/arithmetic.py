"""What each binary operator and cast computes."""

import enum
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

import opdock as od
from opdock import lang
from opdock.plugin import Implementation, kind_of
from opdock_numba_fast.tuned.dtypes import (
    BOOL,
    FLOAT64,
    FLOATS,
    INT64_MAX,
    INT64_MIN,
    INTEGERS,
    ORDERED_INTEGERS,
    ORDERS,
    UINT64,
    VECTOR_DTYPES,
    Dtypes,
    Function,
    is_less,
    is_less_unsigned,
    larger,
    smaller,
)
from opdock_numba_fast.tuned.elementwise import Key, binary, on_scalars, scalar_row, vector_row
from opdock_numba_fast.tuned.strides import block_count

TWO_TO_THE_63 = 2.0**63
EXACT_IN_FLOAT64 = 2**53
Variant = tuple[Dtypes, Function, Function]
"""The dtypes, what makes a row's function, and the function of two elements."""


def _power_row(compute: Function, key: Key) -> Function:
    """Squares and square roots, which is what models use powers for, run on vectors."""
    general, squared, rooted = scalar_row(compute, key), vector_row(_square, key), vector_row(_root, key)

    def row(
        block: od.Block,
        a: od.In,
        a_at: int,
        b: od.In,
        b_at: int,
        y: od.Out,
        y_at: int,
        length: int,
        streams: int,
    ) -> None:
        if b[b_at] == 2.0:
            squared(block, a, a_at, b, b_at, y, y_at, length, streams)
        elif b[b_at] == 0.5:
            rooted(block, a, a_at, b, b_at, y, y_at, length, streams)
        else:
            general(block, a, a_at, b, b_at, y, y_at, length, streams)

    return row if key is Key.SECOND else general


def _square(x: lang.Vector, _: lang.Vector) -> lang.Vector:
    return x * x


def _root(x: lang.Vector, _: lang.Vector) -> lang.Vector:
    # Unlike a square root, the power 0.5 takes -inf to inf and -0.0 to 0.0.
    return lang.where(x == -math.inf, math.inf, lang.sqrt(x + 0.0))


def _halved_unsigned(x: int) -> int:
    return (x >> 1) & INT64_MAX


def _unsigned_power(base: int, exponent: int) -> int:
    result = 1
    while exponent != 0:
        if exponent & 1:
            result = lang.wrapping_mul(result, base)
        base, exponent = lang.wrapping_mul(base, base), _halved_unsigned(exponent)
    return result


def _signed_power(base: int, exponent: int) -> int:
    return _unsigned_power(base, exponent) if exponent >= 0 or base == 1 or base == -1 else 0


def divide_floats(a: float, b: float) -> float:
    """As IEEE 754 has it, where the language's `/` fails on zero."""
    return a / b if b != 0.0 else a * math.copysign(math.inf, b)


def _divide_signed(a: int, b: int) -> int:
    if b == 0:
        return 0
    if b == -1:
        return lang.wrapping_sub(0, a)
    return a // b + (a % b != 0 and (a < 0) != (b < 0))


def _divide_unsigned(a: int, b: int) -> int:
    if b == 0:
        return 0
    # Halving brings the dividend into the signed range, and leaves the quotient at most 1 short.
    quotient = lang.wrapping_mul(_halved_unsigned(a) // b, 2) if b >= 0 else 0
    is_whole = is_less_unsigned(lang.wrapping_sub(a, lang.wrapping_mul(quotient, b)), b)
    return quotient if is_whole else lang.wrapping_add(quotient, 1)


def _remainder(divide: Function) -> Function:
    return lambda a, b: lang.wrapping_sub(a, lang.wrapping_mul(divide(a, b), b)) if b != 0 else 0


def _modulo_floats(a: float, b: float) -> float:
    remainder = math.fmod(a, b)
    if remainder == 0.0:
        return math.copysign(0.0, b)
    return remainder + b if (remainder < 0.0) != (b < 0.0) else remainder


def _shift_left(a: int, b: int) -> int:
    if not 0 <= b < 64:
        return 0
    return lang.wrapping_mul(a, INT64_MIN if b == 63 else 1 << b)


def _shift_right_unsigned(a: int, b: int) -> int:
    return 0 if not 0 <= b < 64 else a if b == 0 else _halved_unsigned(a) >> (b - 1)


def _scalars(*variants: tuple[Dtypes, Function]) -> list[Variant]:
    return [(dtypes, scalar_row, compute) for dtypes, compute in variants]


def _arithmetic(on_floats: Function, on_integers: Function) -> list[Variant]:
    return [(VECTOR_DTYPES, vector_row, on_floats), *_scalars((FLOAT64, on_floats), (INTEGERS, on_integers))]


def _extreme(on_vectors: Function, choose: Function) -> list[Variant]:
    scalars = _scalars(((*FLOAT64, *ORDERED_INTEGERS), choose(is_less)), (UINT64, choose(is_less_unsigned)))
    return [(VECTOR_DTYPES, vector_row, on_vectors), *scalars]


def _comparison(from_order: Function) -> list[Variant]:
    return _scalars(*((dtypes, from_order(order)) for dtypes, order in ORDERS.items()))


_BINARY: dict[str, list[Variant]] = {
    "Add": _arithmetic(lambda a, b: a + b, lang.wrapping_add),
    "Sub": _arithmetic(lambda a, b: a - b, lang.wrapping_sub),
    "Mul": _arithmetic(lambda a, b: a * b, lang.wrapping_mul),
    "Div": [
        (VECTOR_DTYPES, vector_row, lambda a, b: a / b),
        *_scalars((FLOAT64, divide_floats), (ORDERED_INTEGERS, _divide_signed), (UINT64, _divide_unsigned)),
    ],
    "Mod": _scalars(
        (FLOATS, _modulo_floats),
        (ORDERED_INTEGERS, lambda a, b: 0 if -1 <= b <= 0 else a % b),
        (UINT64, _remainder(_divide_unsigned)),
    ),
    "Fmod": _scalars(
        (FLOATS, math.fmod),
        (ORDERED_INTEGERS, _remainder(_divide_signed)),
        (UINT64, _remainder(_divide_unsigned)),
    ),
    "Pow": [
        (VECTOR_DTYPES, _power_row, math.pow),
        *_scalars((FLOAT64, math.pow), (ORDERED_INTEGERS, _signed_power), (UINT64, _unsigned_power)),
    ],
    "Max": _extreme(lang.maximum, larger),
    "Min": _extreme(lang.minimum, smaller),
    "BitwiseAnd": _scalars(((*INTEGERS, *BOOL), lambda a, b: a & b)),
    "BitwiseOr": _scalars(((*INTEGERS, *BOOL), lambda a, b: a | b)),
    "BitwiseXor": _scalars(((*INTEGERS, *BOOL), lambda a, b: a ^ b)),
    "ShiftLeft": _scalars((INTEGERS, _shift_left)),
    "ShiftRight": _scalars(
        (ORDERED_INTEGERS, lambda a, b: a >> (b if 0 <= b < 64 else 63)), (UINT64, _shift_right_unsigned)
    ),
    "Equal": _scalars(((*FLOATS, *INTEGERS, *BOOL), lambda a, b: a == b)),
    "Less": _comparison(lambda less: less),
    "LessOrEqual": _comparison(lambda less: lambda a, b: less(a, b) | (a == b)),
    "Greater": _comparison(lambda less: lambda a, b: less(b, a)),
    "GreaterOrEqual": _comparison(lambda less: lambda a, b: less(b, a) | (a == b)),
}


def _to_uint64(x: float) -> int:
    return lang.wrapping_add(int(x - TWO_TO_THE_63), INT64_MIN) if x >= TWO_TO_THE_63 else int(x)


def _from_uint64(x: int) -> float:
    # The lowest bit stays, so that the rounding comes out the same.
    return float(x) if x >= 0 else 2.0 * float(_halved_unsigned(x) | (x & 1))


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
    return 2.0 * _from_int64_for_float32(_halved_unsigned(x) | (x & 1))


def _clear_of_ties(x: float) -> float:
    """Return a float that has the same nearest 16-bit float as `x`, even if it is first rounded to float32.

    A store does that, and could so land on a tie that `x` only lies near. Every tie has at most 12 bits. So
    this takes the nearest number of 12 bits, and steps from it towards `x` by more than float32 rounds off.
    """
    split = x * (2.0**41 + 1.0)  # Veltkamp's splitting
    nearest = split - (split - x)
    is_safe = (x == nearest) | (nearest != nearest)  # the latter is infinite or NaN as a 16-bit float
    return x if is_safe else nearest + math.copysign(nearest * 2.0**-13, x - nearest)


class _CastKey(enum.IntEnum):
    """What a cast converts to."""

    FLOAT = 0
    INTEGER = 1
    BOOL = 2
    UINT64 = 3
    FLOAT32_FROM_LONG = 4
    """From a 64-bit integer, which float64 would round first."""
    HALF_FROM_LONG = 5
    """To a 16-bit float, from a dtype that float32 would round first."""


def _cast_key(source: np.dtype[Any], target: np.dtype[Any]) -> _CastKey:
    if kind_of(target) != "f":
        return {"bool": _CastKey.BOOL, "uint64": _CastKey.UINT64}.get(target.name, _CastKey.INTEGER)
    if target.itemsize == 2 and source.itemsize >= 4 and source != np.float32:
        return _CastKey.HALF_FROM_LONG
    if target.itemsize == 4 and source.itemsize == 8 and source != np.float64:
        return _CastKey.FLOAT32_FROM_LONG
    return _CastKey.FLOAT


def _tile_cast(call: od.OpCall) -> list[od.Tiling]:
    (x,), (y,) = call.inputs, call.outputs
    key, blocks = _cast_key(x.dtype, y.dtype), block_count(call.device, y.size)
    return [od.Tiling(key=key, block_dim=blocks, args=(x, y, 0.0, 0.0, False))]


def _casts(
    dtypes: Dtypes, to_float: Function, to_uint64: Function, for_float32: Function | None = None
) -> Implementation:
    """Return the casts from some dtypes. Each rounds once, and LLVM vectorises its loop by itself."""
    unrounded = for_float32 or to_float
    converters: dict[int, Function] = {
        _CastKey.FLOAT: to_float,
        _CastKey.INTEGER: int,
        _CastKey.BOOL: lambda x: x != 0,
        _CastKey.UINT64: to_uint64,
        _CastKey.HALF_FROM_LONG: lambda x: _clear_of_ties(unrounded(x)),
    }
    if for_float32:
        converters[_CastKey.FLOAT32_FROM_LONG] = for_float32
    kernels = {key: on_scalars("cast", convert) for key, convert in converters.items()}
    return Implementation(op_type="Cast", dtypes=dtypes, kernels=kernels, tiling=_tile_cast)


def implementations() -> Iterator[Implementation]:
    for op_type, variants in _BINARY.items():
        yield from (binary(op_type, *variant) for variant in variants)
    yield _casts(FLOATS, float, _to_uint64)
    yield _casts((*ORDERED_INTEGERS, *BOOL), float, int, _from_int64_for_float32)
    yield _casts(UINT64, _from_uint64, int, _from_uint64_for_float32)
