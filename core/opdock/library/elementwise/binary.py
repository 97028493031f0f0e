"""Define the elementwise operators that have two inputs."""

import math

from opdock.kernels import lang
from opdock.library.dtypes import (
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
    divide_floats,
    is_less,
    is_less_unsigned,
    larger,
    smaller,
)
from opdock.library.elementwise.functions import ElementFunction

Variant = tuple[Dtypes, Function, bool]
"""The fields of an `ElementFunction` after its op type."""


def square(x: lang.Vector, _: lang.Vector) -> lang.Vector:
    """Return what Pow gives for the exponent 2. Models use powers for little but this and `root`."""
    return x * x


def root(x: lang.Vector, _: lang.Vector) -> lang.Vector:
    """Return what Pow gives for the exponent 0.5. Unlike a square root, it takes -inf to inf and -0 to 0."""
    return lang.where(x == -math.inf, math.inf, lang.sqrt(x + 0.0))


def halved_unsigned(x: int) -> int:
    """Return half of a uint64, rounded down, which a kernel can then take as signed."""
    return (x >> 1) & INT64_MAX


def _unsigned_power(base: int, exponent: int) -> int:
    result = 1
    while exponent != 0:
        if exponent & 1:
            result = lang.wrapping_mul(result, base)
        base, exponent = lang.wrapping_mul(base, base), halved_unsigned(exponent)
    return result


def _signed_power(base: int, exponent: int) -> int:
    return _unsigned_power(base, exponent) if exponent >= 0 or base == 1 or base == -1 else 0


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
    quotient = lang.wrapping_mul(halved_unsigned(a) // b, 2) if b >= 0 else 0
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
    return 0 if not 0 <= b < 64 else a if b == 0 else halved_unsigned(a) >> (b - 1)


def _scalars(*variants: tuple[Dtypes, Function]) -> list[Variant]:
    return [(dtypes, compute, False) for dtypes, compute in variants]


def _arithmetic(on_floats: Function, on_integers: Function) -> list[Variant]:
    return [(VECTOR_DTYPES, on_floats, True), *_scalars((FLOAT64, on_floats), (INTEGERS, on_integers))]


def _extreme(on_vectors: Function, choose: Function) -> list[Variant]:
    scalars = _scalars(((*FLOAT64, *ORDERED_INTEGERS), choose(is_less)), (UINT64, choose(is_less_unsigned)))
    return [(VECTOR_DTYPES, on_vectors, True), *scalars]


def _comparison(from_order: Function) -> list[Variant]:
    return _scalars(*((dtypes, from_order(order)) for dtypes, order in ORDERS.items()))


_BINARY: dict[str, list[Variant]] = {
    "Add": _arithmetic(lambda a, b: a + b, lang.wrapping_add),
    "Sub": _arithmetic(lambda a, b: a - b, lang.wrapping_sub),
    "Mul": _arithmetic(lambda a, b: a * b, lang.wrapping_mul),
    "Div": [
        (VECTOR_DTYPES, lambda a, b: a / b, True),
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
    "Pow": _scalars((FLOATS, math.pow), (ORDERED_INTEGERS, _signed_power), (UINT64, _unsigned_power)),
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


BINARY_FUNCTIONS = [ElementFunction(name, *each) for name, variants in _BINARY.items() for each in variants]
