"""Implement the kernel language's vectors in NumPy. This is the meaning that a compiler must match."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import numpy.typing as npt

Lanes = npt.NDArray[np.float32]


class Mask:
    """The lane-by-lane result of comparing vectors. Combine masks with `&`, `|` and `~`, for `where`."""

    __slots__ = ("lanes",)

    def __init__(self, lanes: npt.NDArray[np.bool_]) -> None:
        self.lanes = lanes

    def __and__(self, other: "Mask") -> "Mask":
        return Mask(self.lanes & other.lanes)

    def __or__(self, other: "Mask") -> "Mask":
        return Mask(self.lanes | other.lanes)

    def __invert__(self) -> "Mask":
        return Mask(~self.lanes)

    def __bool__(self) -> NoReturn:
        raise TypeError("a comparison of vectors is neither true nor false; choose lanes with lang.where")

    def __repr__(self) -> str:
        return f"Mask({self.lanes.tolist()})"


def lanes_of(value: "Vector | float") -> Any:
    """Return a vector's lanes, or a scalar rounded to float32."""
    return value.lanes if isinstance(value, Vector) else np.float32(float(value))


def _arithmetic(
    operation: np.ufunc, reflected: bool = False
) -> Callable[["Vector", "Vector | float"], "Vector"]:
    if reflected:
        return lambda self, other: Vector(operation(lanes_of(other), self.lanes))
    return lambda self, other: Vector(operation(self.lanes, lanes_of(other)))


def _comparison(operation: np.ufunc) -> Callable[["Vector", Any], Any]:
    return lambda self, other: Mask(operation(self.lanes, lanes_of(other)))


class Vector:
    """A SIMD value of `block.width` float32 lanes. A scalar operand is rounded to float32 first."""

    __slots__ = ("lanes",)

    def __init__(self, lanes: Lanes) -> None:
        self.lanes = lanes

    __add__ = _arithmetic(np.add)
    __sub__ = _arithmetic(np.subtract)
    __mul__ = _arithmetic(np.multiply)
    __truediv__ = _arithmetic(np.divide)
    __radd__ = _arithmetic(np.add, reflected=True)
    __rsub__ = _arithmetic(np.subtract, reflected=True)
    __rmul__ = _arithmetic(np.multiply, reflected=True)
    __rtruediv__ = _arithmetic(np.divide, reflected=True)
    __lt__ = _comparison(np.less)
    __le__ = _comparison(np.less_equal)
    __gt__ = _comparison(np.greater)
    __ge__ = _comparison(np.greater_equal)
    __eq__ = _comparison(np.equal)
    __ne__ = _comparison(np.not_equal)

    def __neg__(self) -> "Vector":
        return Vector(-self.lanes)

    def __abs__(self) -> "Vector":
        return Vector(np.abs(self.lanes))

    def __bool__(self) -> NoReturn:
        raise TypeError("a vector is neither true nor false; choose lanes with lang.where")

    def __repr__(self) -> str:
        return f"Vector({self.lanes.tolist()})"


def _operands(*values: Vector | float) -> list[Any]:
    if not any(isinstance(value, Vector) for value in values):
        raise TypeError(
            "this function of lang needs a vector; make one with block.splat, "
            "or for scalars use Python's operators and math"
        )
    return [lanes_of(value) for value in values]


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


def maximum(a: Vector | float, b: Vector | float, /) -> Vector:
    """Take the larger value in each lane.

    Args:
        a: A vector or a scalar.
        b: A vector or a scalar.

    Returns:
        A vector with NaN where either is NaN, and with `b` where they are equal.

    Raises:
        TypeError: If neither is a vector.
    """
    return Vector(_larger(*_operands(a, b)))


def minimum(a: Vector | float, b: Vector | float, /) -> Vector:
    """Take the smaller value in each lane.

    Args:
        a: A vector or a scalar.
        b: A vector or a scalar.

    Returns:
        A vector with NaN where either is NaN, and with `b` where they are equal.

    Raises:
        TypeError: If neither is a vector.
    """
    left, right = _operands(a, b)
    return Vector(np.where((left < right) | (left != left), left, right))


def where(mask: Mask, a: Vector | float, b: Vector | float, /) -> Vector:
    """Choose between two values in each lane.

    Args:
        mask: The result of comparing vectors, or of `block.mask`.
        a: A vector or a scalar.
        b: A vector or a scalar.

    Returns:
        A vector with `a` in the lanes where the mask is true, and `b` in the others.

    Raises:
        TypeError: If `mask` is no `Mask`.
    """
    if not isinstance(mask, Mask):
        raise TypeError("lang.where takes a comparison of vectors first; for scalars use `if`")
    return Vector(np.where(mask.lanes, lanes_of(a), lanes_of(b)))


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


def interleave(a: Vector, b: Vector, /) -> tuple[Vector, Vector]:
    """Alternate the lanes of two vectors, as `a[0], b[0], a[1], b[1]` and so on.

    Args:
        a: The vector for the even positions.
        b: The vector for the odd positions.

    Returns:
        The first and the second half of that sequence, as two vectors.

    Raises:
        TypeError: If either is no vector.
    """
    if not isinstance(a, Vector) or not isinstance(b, Vector):
        raise TypeError("lang.interleave takes two vectors; make one of a scalar with block.splat")
    low, high = np.stack([a.lanes, b.lanes], axis=1).reshape(2, -1)
    return Vector(low), Vector(high)


def _reduce_pairwise(lanes: Any, combine: Callable[[Any, Any], Any]) -> float:
    while len(lanes) > 1:
        half = len(lanes) // 2
        lanes = combine(lanes[:half], lanes[half:])
    return float(lanes[0])


def sum_lanes(x: Vector, /) -> float:
    """Add up a vector's lanes in float32, by adding the upper half to the lower until one is left.

    Args:
        x: A vector.

    Returns:
        The sum.

    Raises:
        TypeError: If the argument is no vector.
    """
    return _reduce_pairwise(_operands(x)[0], np.add)


def max_lanes(x: Vector, /) -> float:
    """Find the largest of a vector's lanes.

    Args:
        x: A vector.

    Returns:
        The largest lane, or NaN if any lane is NaN.

    Raises:
        TypeError: If the argument is no vector.
    """
    return _reduce_pairwise(_operands(x)[0], _larger)
