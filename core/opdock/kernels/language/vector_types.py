"""Implement the kernel language's vectors and masks in NumPy. A compiler must match this meaning."""

import operator
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import numpy as np
import numpy.typing as npt

from opdock.plugin import CheckError

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1
V = TypeVar("V", bound="_Lanes")


class Mask:
    """The lane-by-lane result of comparing vectors. Combine masks with `&`, `|`, `^` and `~`."""

    __slots__ = ("lanes",)

    def __init__(self, lanes: npt.NDArray[np.bool_]) -> None:
        self.lanes = lanes

    def __and__(self, other: "Mask") -> "Mask":
        return Mask(self.lanes & other.lanes)

    def __or__(self, other: "Mask") -> "Mask":
        return Mask(self.lanes | other.lanes)

    def __xor__(self, other: "Mask") -> "Mask":
        return Mask(self.lanes ^ other.lanes)

    def __invert__(self) -> "Mask":
        return Mask(~self.lanes)

    def __bool__(self) -> NoReturn:
        raise TypeError("a comparison of vectors is neither true nor false; choose lanes with lang.where")

    def __repr__(self) -> str:
        return f"Mask({self.lanes.tolist()})"


def float_lanes(value: Any) -> Any:
    """Return a vector's lanes, or a scalar rounded to float32."""
    return value.lanes if isinstance(value, Vector) else np.float32(float(value))


def wrapped_lanes(value: Any) -> Any:
    """Return an integer vector's lanes, or the low 32 bits of an integer."""
    if isinstance(value, IntVector):
        return value.lanes
    return np.int32((operator.index(value) - INT32_MIN) % 2**32 + INT32_MIN)


def exact_lanes(value: Any) -> Any:
    """Return an integer vector's lanes, or an integer that is compared with lanes and so must fit in one."""
    if not isinstance(value, IntVector) and not INT32_MIN <= operator.index(value) <= INT32_MAX:
        raise CheckError(
            f"undefined arithmetic: {value} is compared with an integer vector, whose lanes are int32; "
            "clamp it with min and max first"
        )
    return wrapped_lanes(value)


def _shift_counts(value: Any) -> Any:
    counts = value.lanes if isinstance(value, IntVector) else np.array([operator.index(value)])
    if (wrong := counts[(counts < 0) | (counts > 31)]).size:
        raise CheckError(
            f"undefined arithmetic: a shift of an integer vector by {wrong[0]} is out of range; "
            "shift by 0 to 31"
        )
    return counts.astype(np.int32)


def _operator(
    operation: np.ufunc, left: Callable[[Any], Any], right: Callable[[Any], Any] | None = None
) -> Callable[[V, Any], V]:
    """Return an operator's method. `left` gives the first operand's lanes, and by default the second's."""
    return lambda self, other: type(self)(operation(left(self), (right or left)(other)))


def _reflected(
    operation: np.ufunc, left: Callable[[Any], Any], right: Callable[[Any], Any] | None = None
) -> Callable[[V, Any], V]:
    """Return the method for an operator whose second operand is the vector."""
    return lambda self, other: type(self)(operation(left(other), (right or left)(self)))


def _comparison(operation: np.ufunc, lanes_of: Callable[[Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda self, other: Mask(operation(self.lanes, lanes_of(other)))


class _Lanes:
    """What vectors of floats and of integers have in common."""

    __slots__ = ("lanes",)

    def __init__(self, lanes: npt.NDArray[Any]) -> None:
        self.lanes = lanes

    def __len__(self) -> int:
        return len(self.lanes)

    def __getitem__(self, lane: int) -> Any:
        if not 0 <= (number := operator.index(lane)) < len(self.lanes):
            raise CheckError(
                f"out-of-bounds lane {number}; a vector has {len(self.lanes)}, and lanes do not wrap around"
            )
        return self.lanes[number].item()

    def __bool__(self) -> NoReturn:
        raise TypeError("a vector is neither true nor false; choose lanes with lang.where")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.lanes.tolist()})"


class Vector(_Lanes):
    """A SIMD value of `block.width` float32 lanes. A scalar operand is rounded to float32 first."""

    __slots__ = ()

    __add__ = _operator(np.add, float_lanes)
    __radd__ = _reflected(np.add, float_lanes)
    __sub__ = _operator(np.subtract, float_lanes)
    __rsub__ = _reflected(np.subtract, float_lanes)
    __mul__ = _operator(np.multiply, float_lanes)
    __rmul__ = _reflected(np.multiply, float_lanes)
    __truediv__ = _operator(np.divide, float_lanes)
    __rtruediv__ = _reflected(np.divide, float_lanes)
    __lt__, __le__ = _comparison(np.less, float_lanes), _comparison(np.less_equal, float_lanes)
    __gt__, __ge__ = _comparison(np.greater, float_lanes), _comparison(np.greater_equal, float_lanes)
    __eq__, __ne__ = _comparison(np.equal, float_lanes), _comparison(np.not_equal, float_lanes)

    def __pow__(self, exponent: int) -> "Vector":
        power = self
        for _ in range(operator.index(exponent) - 1):
            power = power * self
        return power

    def __pos__(self) -> "Vector":
        return self

    def __neg__(self) -> "Vector":
        return Vector(-self.lanes)

    def __abs__(self) -> "Vector":
        return Vector(np.abs(self.lanes))


class IntVector(_Lanes):
    """A SIMD value of `block.width` int32 lanes, whose arithmetic wraps around."""

    __slots__ = ()

    __add__ = _operator(np.add, wrapped_lanes)
    __radd__ = _reflected(np.add, wrapped_lanes)
    __sub__ = _operator(np.subtract, wrapped_lanes)
    __rsub__ = _reflected(np.subtract, wrapped_lanes)
    __mul__ = _operator(np.multiply, wrapped_lanes)
    __rmul__ = _reflected(np.multiply, wrapped_lanes)
    __and__ = _operator(np.bitwise_and, wrapped_lanes)
    __rand__ = _reflected(np.bitwise_and, wrapped_lanes)
    __or__ = _operator(np.bitwise_or, wrapped_lanes)
    __ror__ = _reflected(np.bitwise_or, wrapped_lanes)
    __xor__ = _operator(np.bitwise_xor, wrapped_lanes)
    __rxor__ = _reflected(np.bitwise_xor, wrapped_lanes)
    __lshift__ = _operator(np.left_shift, wrapped_lanes, _shift_counts)
    __rlshift__ = _reflected(np.left_shift, wrapped_lanes, _shift_counts)
    __rshift__ = _operator(np.right_shift, wrapped_lanes, _shift_counts)
    __rrshift__ = _reflected(np.right_shift, wrapped_lanes, _shift_counts)
    __lt__, __le__ = _comparison(np.less, exact_lanes), _comparison(np.less_equal, exact_lanes)
    __gt__, __ge__ = _comparison(np.greater, exact_lanes), _comparison(np.greater_equal, exact_lanes)
    __eq__, __ne__ = _comparison(np.equal, exact_lanes), _comparison(np.not_equal, exact_lanes)

    def __pos__(self) -> "IntVector":
        return self

    def __neg__(self) -> "IntVector":
        return IntVector(-self.lanes)

    def __invert__(self) -> "IntVector":
        return IntVector(~self.lanes)

    def __abs__(self) -> "IntVector":
        return IntVector(np.abs(self.lanes))
