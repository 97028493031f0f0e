"""Implement the kernel language's functions of vectors in NumPy. A compiler must match this meaning."""

import operator
from collections.abc import Callable
from typing import Any, TypeVar, overload

import numpy as np

from opdock.kernels.language.vector_types import (
    IntVector,
    Mask,
    Vector,
    exact_lanes,
    float_lanes,
    wrapped_lanes,
)

AnyVector = TypeVar("AnyVector", Vector, IntVector)
STILL_A_SCALAR = "this needs a vector, but got a scalar; start the variable from block.splat"


def _operands(*values: object) -> list[Any]:
    # The IR refuses a scalar beforehand, unless it is in a variable that holds a vector on other paths.
    if not any(isinstance(value, Vector) for value in values):
        raise TypeError(STILL_A_SCALAR)
    return [float_lanes(value) for value in values]


def vector_lanes(value: object) -> Any:
    """Return the lanes of a vector of either kind, or raise `TypeError` for a scalar."""
    return value.lanes if isinstance(value, IntVector) else _operands(value)[0]


def _are_integers(*values: object) -> bool:
    return any(isinstance(value, IntVector) for value in values)


def fma(a: Vector | float, b: Vector | float, c: Vector | float, /) -> Vector:
    """Multiply and add in each lane, with a single rounding.

    Args:
        a: The first factor.
        b: The second factor.
        c: The addend.

    Returns:
        The vector `a * b + c`.

    Raises:
        TypeError: If none of the three is a vector.
    """
    left, right, addend = _operands(a, b, c)
    product = np.multiply(left, right, dtype=np.float64)  # exact: 48 bits
    total = product + addend
    bits = total.view(np.int64)
    if not (bits & 0xFFFFFFF).all():
        # The sum may sit on a float32 tie only because it was rounded. Rounding it to odd instead
        # keeps the side that the exact sum lies on.
        recovered = total - product
        lost = (product - (total - recovered)) + (addend - recovered)
        nudge = (np.abs(lost) > 0) & (bits & 1 == 0)
        total = np.where(nudge, np.nextafter(total, np.copysign(np.inf, lost)), total)
    return Vector(total.astype(np.float32))


def _larger(a: Any, b: Any) -> Any:
    return np.where((a > b) | (a != a), a, b)


@overload
def maximum(a: IntVector, b: IntVector | int, /) -> IntVector: ...
@overload
def maximum(a: int, b: IntVector, /) -> IntVector: ...
@overload
def maximum(a: Vector | float, b: Vector | float, /) -> Vector: ...
def maximum(a: Any, b: Any, /) -> Any:
    """Take the larger value in each lane.

    Args:
        a: A vector or a scalar.
        b: A vector or a scalar.

    Returns:
        A vector with NaN where either is NaN, and with `b` where they are equal.

    Raises:
        TypeError: If neither is a vector.
    """
    if _are_integers(a, b):
        return IntVector(np.maximum(exact_lanes(a), exact_lanes(b)))
    return Vector(_larger(*_operands(a, b)))


@overload
def minimum(a: IntVector, b: IntVector | int, /) -> IntVector: ...
@overload
def minimum(a: int, b: IntVector, /) -> IntVector: ...
@overload
def minimum(a: Vector | float, b: Vector | float, /) -> Vector: ...
def minimum(a: Any, b: Any, /) -> Any:
    """Take the smaller value in each lane.

    Args:
        a: A vector or a scalar.
        b: A vector or a scalar.

    Returns:
        A vector with NaN where either is NaN, and with `b` where they are equal.

    Raises:
        TypeError: If neither is a vector.
    """
    if _are_integers(a, b):
        return IntVector(np.minimum(exact_lanes(a), exact_lanes(b)))
    left, right = _operands(a, b)
    return Vector(np.where((left < right) | (left != left), left, right))


@overload
def where(mask: Mask, a: IntVector, b: IntVector | int, /) -> IntVector: ...
@overload
def where(mask: Mask, a: int, b: IntVector, /) -> IntVector: ...
@overload
def where(mask: Mask, a: Vector | float, b: Vector | float, /) -> Vector: ...
def where(mask: Mask, a: Any, b: Any, /) -> Any:
    """Choose between two values in each lane.

    Args:
        mask: The result of comparing vectors, or of `block.mask`.
        a: A vector or a scalar.
        b: A vector or a scalar.

    Returns:
        A vector with `a` in the lanes where the mask is true, and `b` in the others. It is an integer
        vector only if one of the two is.

    Raises:
        TypeError: If `mask` is no `Mask`.
    """
    if not isinstance(mask, Mask):
        raise TypeError("lang.where takes a comparison of vectors first; for scalars use `if`")
    if _are_integers(a, b):
        return IntVector(np.where(mask.lanes, wrapped_lanes(a), wrapped_lanes(b)))
    return Vector(np.where(mask.lanes, float_lanes(a), float_lanes(b)))


def sqrt(x: Vector, /) -> Vector:
    """Take the square root of each lane.

    Args:
        x: A vector.

    Returns:
        The correctly rounded roots.

    Raises:
        TypeError: If the argument is no vector.
    """
    return Vector(np.sqrt(*_operands(x)))


def floor(x: Vector, /) -> Vector:
    """Round each lane down to a whole number.

    Args:
        x: A vector.

    Returns:
        The exact results, as floats.

    Raises:
        TypeError: If the argument is no vector.
    """
    return Vector(np.floor(*_operands(x)))


def round(x: Vector, /) -> Vector:
    """Round each lane to the nearest whole number, and a half to the even one.

    Args:
        x: A vector.

    Returns:
        The exact results, as floats.

    Raises:
        TypeError: If the argument is no vector.
    """
    return Vector(np.rint(*_operands(x)))


def power_of_two(n: Vector, /) -> Vector:
    """Raise 2 to the power of each lane.

    Args:
        n: A vector of whole numbers from -126 to 127. Any other lane gives a value that means nothing, though
            the same one on every backend.

    Returns:
        The exact powers.

    Raises:
        TypeError: If the argument is no vector.
    """
    (exponent,) = _operands(n)
    # Adding 1.5 * 2**23 + 127 leaves the biased exponent in the low bits.
    return Vector(((exponent + np.float32(12583039.0)).view(np.uint32) << 23).view(np.float32))


def interleave(a: AnyVector, b: AnyVector, /) -> tuple[AnyVector, AnyVector]:
    """Alternate the lanes of two vectors, as `a[0], b[0], a[1], b[1]` and so on.

    Args:
        a: The vector for the even positions.
        b: The vector for the odd positions.

    Returns:
        The first and the second half of that sequence, as two vectors.

    Raises:
        TypeError: If either is no vector.
    """
    low, high = np.stack([vector_lanes(a), vector_lanes(b)], axis=1).reshape(2, -1)
    return type(a)(low), type(a)(high)


def shift_lanes(x: AnyVector, distance: int, fill: float = 0, /) -> AnyVector:
    """Move each lane to a higher number, or to a lower one. Any scan across lanes can be built from this.

    Args:
        x: A vector.
        distance: How far each lane moves up. It may be negative, and as large as you like.
        fill: The value of the lanes that nothing moves into.

    Returns:
        The vector whose lane `i` is `x[i - distance]`, or else `fill`.

    Raises:
        TypeError: If `x` is no vector.
    """
    lanes = vector_lanes(x)
    width = len(lanes)
    padding = np.full(width, wrapped_lanes(fill) if _are_integers(x) else float_lanes(fill))
    start = width - max(-width, min(operator.index(distance), width))
    return type(x)(np.concatenate([padding, lanes, padding])[start : start + width])


def cumsum_lanes(x: AnyVector, /) -> AnyVector:
    """Add up the lanes so far, by adding to each the lane 1 before it, then 2 before it, then 4 and so on.

    Args:
        x: A vector.

    Returns:
        The vector whose lane `i` is the sum of lanes 0 to `i`.

    Raises:
        TypeError: If the argument is no vector.
    """
    sums, distance = vector_lanes(x).copy(), 1
    while distance < len(sums):
        sums[distance:] = sums[distance:] + sums[:-distance]
        distance *= 2
    return type(x)(sums)


def _reduce_pairwise(lanes: Any, combine: Callable[[Any, Any], Any]) -> float:
    while len(lanes) > 1:
        half = len(lanes) // 2
        lanes = combine(lanes[:half], lanes[half:])
    return float(lanes[0])


@overload
def sum_lanes(x: Vector, /) -> float: ...
@overload
def sum_lanes(x: IntVector, /) -> int: ...
def sum_lanes(x: Vector | IntVector, /) -> float:
    """Add up a vector's lanes in float32, by adding the upper half to the lower until one is left.

    Args:
        x: A vector.

    Returns:
        The sum. That of an integer vector is an exact integer.

    Raises:
        TypeError: If the argument is no vector.
    """
    if isinstance(x, IntVector):
        return int(x.lanes.sum(dtype=np.int64))
    return _reduce_pairwise(vector_lanes(x), np.add)


@overload
def max_lanes(x: Vector, /) -> float: ...
@overload
def max_lanes(x: IntVector, /) -> int: ...
def max_lanes(x: Vector | IntVector, /) -> float:
    """Find the largest of a vector's lanes.

    Args:
        x: A vector.

    Returns:
        The largest lane, or NaN if any lane is NaN.

    Raises:
        TypeError: If the argument is no vector.
    """
    return int(x.lanes.max()) if isinstance(x, IntVector) else _reduce_pairwise(vector_lanes(x), _larger)
