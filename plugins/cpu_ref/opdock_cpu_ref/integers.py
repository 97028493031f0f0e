"""A kernel's integers, which refuse the arithmetic that the language leaves undefined."""

import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any

from opdock.plugin import CheckError

LOWEST, HIGHEST = -(2**63), 2**63 - 1
Operation = Callable[[Any, Any], Any]


class _Progress(threading.local):
    """What a block's variables do not show of how far it has come."""

    def __init__(self) -> None:
        self.register_writes = 0
        self.ranges: dict[int, int] = {}
        """Where each running loop over a range is."""
        self.is_muted = False
        """In a launch that is run for a second time."""


progress = _Progress()


def _undefined(expression: str, rule: str) -> CheckError:
    return CheckError(f"undefined arithmetic: {expression} {rule}")


def _overflow(expression: str) -> CheckError:
    return _undefined(
        expression, "overflows int64; use smaller values, or the wrapping_ functions of od.lang"
    )


def _require_exact(value: int, use: str) -> None:
    if float(value) != value:
        raise _undefined(
            f"{value} is {use}, and a float", "cannot hold it exactly; convert it with float() first"
        )


def _divide(a: Any, b: Any) -> Any:
    if not isinstance(a, float) and not isinstance(b, float):
        _require_exact(a, "in a division with /")
        _require_exact(b, "in a division with /")
    return a / b


def _power(base: Any, exponent: Any) -> Any:
    if exponent < 0:
        raise ValueError("an integer is raised to a negative power; convert it with float() first")
    if abs(base) > 1 and exponent > 63:  # Python might fill the memory with the result
        raise _overflow(f"{base} ** {exponent}")
    return base**exponent


def _shift(operation: Operation) -> Operation:
    def shift(a: Any, count: Any) -> Any:
        if isinstance(count, int) and not 0 <= count <= 63:
            raise _undefined(f"a shift of {a} by {count}", "is out of range; shift by 0 to 63")
        return operation(a, count)

    return shift


def _arithmetic(symbol: str, operation: Operation) -> tuple[Operation, Operation]:
    def forward(self: "Int64", other: Any) -> Any:
        if type(other) is Int64:
            other = other.value
        elif not isinstance(other, int | float):
            return NotImplemented
        result = operation(self.value, other)
        if type(result) is not int:
            return result
        if not LOWEST <= result <= HIGHEST:
            raise _overflow(f"{self.value} {symbol} {other}")
        return Int64(result)

    def reflected(self: "Int64", other: Any) -> Any:
        if isinstance(other, float):
            return operation(other, self.value)
        return forward(checked(int(other)), self) if isinstance(other, int) else NotImplemented

    return forward, reflected


def _comparison(operation: Operation) -> Operation:
    def compare(self: "Int64", other: Any) -> Any:
        if type(other) is Int64:
            return operation(self.value, other.value)
        if isinstance(other, float):
            _require_exact(self.value, "compared with a float")
        return operation(self.value, other) if isinstance(other, int | float) else NotImplemented

    return compare


class Int64:
    """Not a subclass of int, since a float would then compare itself with it unasked."""

    __slots__ = ("value",)

    def __init__(self, value: int) -> None:
        self.value = value

    __add__, __radd__ = _arithmetic("+", operator.add)
    __sub__, __rsub__ = _arithmetic("-", operator.sub)
    __mul__, __rmul__ = _arithmetic("*", operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic("//", operator.floordiv)
    __mod__, __rmod__ = _arithmetic("%", operator.mod)
    __truediv__, __rtruediv__ = _arithmetic("/", _divide)
    __pow__, __rpow__ = _arithmetic("**", _power)
    __lshift__, __rlshift__ = _arithmetic("<<", _shift(operator.lshift))
    __rshift__, __rrshift__ = _arithmetic(">>", _shift(operator.rshift))
    __and__, __rand__ = _arithmetic("&", operator.and_)
    __or__, __ror__ = _arithmetic("|", operator.or_)
    __xor__, __rxor__ = _arithmetic("^", operator.xor)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)

    def __neg__(self) -> "Int64":
        if self.value == LOWEST:
            raise _overflow(f"the negative of {self.value}")
        return Int64(-self.value)

    def __abs__(self) -> "Int64":
        return -self if self.value < 0 else self

    def __pos__(self) -> "Int64":
        return self

    def __invert__(self) -> "Int64":
        return Int64(~self.value)

    def __bool__(self) -> bool:
        return self.value != 0

    def __index__(self) -> int:
        return self.value

    def __hash__(self) -> int:
        return hash(self.value)

    def __repr__(self) -> str:
        return repr(self.value)

    def __format__(self, specification: str) -> str:
        return format(self.value, specification)


class Range:
    __slots__ = ("_range",)

    def __init__(self, *bounds: Any) -> None:
        self._range = range(*bounds)

    start = property(lambda self: Int64(self._range.start))
    stop = property(lambda self: Int64(self._range.stop))
    step = property(lambda self: Int64(self._range.step))

    def __iter__(self) -> Iterator[Int64]:
        values, ranges = iter(self._range), progress.ranges
        try:
            for value in values:
                ranges[id(values)] = value
                yield Int64(value)
        finally:
            ranges.pop(id(values), None)

    def __len__(self) -> int:
        return len(self._range)

    def __getitem__(self, part: slice) -> "Range":
        indices = self._range[part]
        return Range(*map(checked, (indices.start, indices.stop, indices.step)))

    def __contains__(self, value: Any) -> bool:
        return plain(value) in self._range

    def __repr__(self) -> str:
        return repr(self._range)


def plain(value: Any) -> Any:
    return value.value if type(value) is Int64 else value


def checked(value: Any) -> Any:
    """A value as a kernel holds it."""
    if type(value) is int:
        if not LOWEST <= value <= HIGHEST:
            raise _overflow(f"the result {value}")
        return Int64(value)
    return tuple.__new__(type(value), map(checked, value)) if isinstance(value, tuple) else value
