"""A uint64 from 2**63 on, which a kernel's signed integers hold as a negative number.

Moving such a value, or working on its bits, is sound. So each operation is done twice, on what compiled code
holds and on the true value, and there is a finding only where the difference would reach a result.
"""

import dis
import operator
import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NoReturn

from opdock.plugin import CheckError
from opdock_cpu_ref.findings import Place
from opdock_cpu_ref.integers import Int64, Operation, plain

MODULUS = 2**64


def loaded_uint64(signed: int) -> "Int64 | LargeUnsigned":
    """Return what a kernel holds once it has loaded a uint64 with the bits of this int64."""
    return _integer(Int64(signed), signed % MODULUS)


def _integer(signed: Int64, true_value: int) -> "Int64 | LargeUnsigned":
    return signed if signed.value == true_value else LargeUnsigned(signed, true_value)


def _both_values(value: Any) -> tuple[Any, Any]:
    return (value.signed, value.true_value) if isinstance(value, LargeUnsigned) else (value, plain(value))


def _arithmetic(operation: Operation, *, is_bitwise: bool = False) -> tuple[Operation, Operation]:
    def forward(left: Any, right: Any) -> Any:
        (left_signed, left_true), (right_signed, right_true) = _both_values(left), _both_values(right)
        if not isinstance(left_true, int) or not isinstance(right_true, int):
            (left if isinstance(left, LargeUnsigned) else right).require_true_value()
            return operation(left_signed, right_signed)
        signed, true_value = operation(left_signed, right_signed), operation(left_true, right_true)
        return _integer(signed, true_value % MODULUS if is_bitwise else true_value)

    return forward, lambda right, left: forward(left, right)


def _comparison(operation: Operation) -> Operation:
    def compare(self: "LargeUnsigned", other: Any) -> Any:
        other_signed, other_true = _both_values(other)
        if not isinstance(other_true, int | float):
            self.require_true_value()
        elif operation(self.signed.value, plain(other_signed)) != operation(self.true_value, other_true):
            self.refuse()
        return operation(self.signed, other_signed)

    return compare


def _sign_test(operation: Operation) -> Operation:
    """No unsigned number is below 0, so a kernel that asks knows that it holds the signed one."""
    compare = _comparison(operation)

    def test(self: "LargeUnsigned", other: Any) -> Any:
        frame = sys._getframe(1)
        compares_with_zero = (
            type(other) is Int64
            and other.value == 0
            and _compares_with_literal(Place(frame.f_code, frame.f_lasti))
        )
        if compares_with_zero and self.is_exact_modulo(MODULUS):
            self.true_value = self.signed.value
        return compare(self, other)

    return test


@lru_cache(maxsize=1024)
def _compares_with_literal(place: Place) -> bool:
    """Tell `value < 0` from `value < smallest` and `max(value, 0)`, which make sense for unsigned numbers."""
    *earlier, current = (
        each.opname
        for each in dis.get_instructions(place.code)
        if each.offset <= place.offset and each.opname not in ("SWAP", "COPY", "EXTENDED_ARG")
    )
    return current == "COMPARE_OP" and "LOAD_CONST" in earlier[-2:]


def _needing_true_value(operation: Callable[..., Any]) -> Callable[..., Any]:
    def apply(self: "LargeUnsigned", *others: Any) -> Any:
        self.require_true_value()
        return operation(self.signed, *others)

    return apply


class LargeUnsigned:
    """An integer for which compiled code holds `signed`, where unsigned arithmetic gives `true_value`."""

    __slots__ = ("signed", "true_value")

    def __init__(self, signed: Int64, true_value: int) -> None:
        self.signed = signed
        self.true_value = true_value

    def refuse(self) -> NoReturn:
        raise CheckError(
            f"undefined arithmetic: {self.true_value} comes from a uint64 of 2**63 or more, and a kernel's "
            f"integers are int64, so it would count as {self.signed}; take it apart with & and >>, "
            "masking after each shift as in (value >> 32) & 0xFFFFFFFF, "
            "or take it as signed with lang.wrapping_add(value, 0)"
        )

    def require_true_value(self) -> None:
        if self.signed.value != self.true_value:
            self.refuse()

    def is_exact_modulo(self, modulus: int) -> bool:
        return (self.signed.value - self.true_value) % modulus == 0

    def low_bits(self, count: int = 64) -> int:
        """Return the signed value, for a use to which only its lowest `count` bits matter."""
        if not self.is_exact_modulo(1 << count):
            self.refuse()
        return self.signed.value

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv)
    __mod__, __rmod__ = _arithmetic(operator.mod)
    __pow__, __rpow__ = _arithmetic(operator.pow)
    __lshift__, __rlshift__ = _arithmetic(operator.lshift)
    __rshift__, __rrshift__ = _arithmetic(operator.rshift)
    __and__, __rand__ = _arithmetic(operator.and_, is_bitwise=True)
    __or__, __ror__ = _arithmetic(operator.or_, is_bitwise=True)
    __xor__, __rxor__ = _arithmetic(operator.xor, is_bitwise=True)
    __lt__, __ge__ = _sign_test(operator.lt), _sign_test(operator.ge)
    __le__, __gt__ = _comparison(operator.le), _comparison(operator.gt)
    __truediv__ = _needing_true_value(operator.truediv)
    __rtruediv__ = _needing_true_value(lambda divisor, dividend: dividend / divisor)
    __float__ = _needing_true_value(float)
    __index__ = _needing_true_value(operator.index)
    __abs__ = _needing_true_value(abs)

    def __eq__(self, other: Any) -> Any:
        """Integers are compared by their bits, since a literal from 2**63 on is written less 2**64."""
        if isinstance(other, LargeUnsigned):
            return self.low_bits() == other.low_bits()
        if isinstance(plain(other), int):
            return self.low_bits() == plain(other)
        self.require_true_value()
        return self.signed == other

    def __neg__(self) -> "Int64 | LargeUnsigned":
        return _integer(-self.signed, -self.true_value)

    def __pos__(self) -> "LargeUnsigned":
        return self

    def __invert__(self) -> "Int64 | LargeUnsigned":
        return _integer(~self.signed, ~self.true_value % MODULUS)

    def __bool__(self) -> bool:
        if bool(self.signed) != bool(self.true_value):
            self.refuse()
        return bool(self.signed)

    def __repr__(self) -> str:
        return repr(self.true_value)

    def __format__(self, specification: str) -> str:
        return format(self.true_value, specification)
