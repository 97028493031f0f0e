"""Turn the bounds that a user gives for drawn values into the nearest values of a dtype inside them."""

import math
from typing import Any, NamedTuple

import numpy as np

from opdock.plugin import ArgumentError, kind_of


class Bounds(NamedTuple):
    """The least and the greatest value that may be drawn. A side with no bound is infinite."""

    low: float
    high: float

    @classmethod
    def checked(cls, min_value: object, max_value: object) -> "Bounds | None":
        """Return a user's bounds, or None if neither is given."""
        if min_value is None and max_value is None:
            return None
        low, high = _number("min_value", min_value, -math.inf), _number("max_value", max_value, math.inf)
        if low > high:
            raise ArgumentError(f"min_value is {low!r} and max_value is {high!r}; give the smaller first")
        return cls(low, high)

    def within(self, dtype: np.dtype[Any]) -> "Bounds":
        """Return the least and the greatest finite value of a dtype that lie inside these bounds.

        Raises:
            ArgumentError: If the dtype has no such value.
        """
        least, most = _limits(dtype)
        # Python compares an int with a float exactly, which NumPy does not.
        low, high = max(self.low, least), min(self.high, most)
        if low <= high and kind_of(dtype) == "f":
            low, high = _rounded(low, dtype, math.inf), _rounded(high, dtype, -math.inf)
        elif low <= high:
            low, high = math.ceil(low), math.floor(high)
        if low > high:
            raise ArgumentError(
                f"{dtype} has no finite value from min_value {self.low!r} to max_value {self.high!r}; "
                f"widen the bounds, or draw another dtype. Its values go from {least} to {most}"
            )
        return Bounds(low, high)


def _number(name: str, value: object, default: float) -> float:
    plain = value.item() if isinstance(value, np.generic) else default if value is None else value
    if not isinstance(plain, int | float) or plain != plain:
        raise ArgumentError(f"{name} is {value!r}; give a number that is not NaN, or None")
    return plain


def _limits(dtype: np.dtype[Any]) -> tuple[float, float]:
    if kind_of(dtype) == "f":
        most = float(np.nextafter(np.array(math.inf, dtype), np.array(0, dtype)))  # np.finfo lacks bfloat16
        return -most, most
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _rounded(bound: float, dtype: np.dtype[Any], towards: float) -> float:
    """Return the first value of a float dtype from a bound on, in the direction of an infinity."""
    nearest = np.array(float(bound), dtype)
    is_outside = float(nearest) < bound if towards > 0 else float(nearest) > bound
    return float(np.nextafter(nearest, np.array(towards, dtype)) if is_outside else nearest)
