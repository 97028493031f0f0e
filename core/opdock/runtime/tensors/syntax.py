"""Python's operators on tensors. They go through one table, which `opdock.ops` fills from above."""

from collections.abc import Callable
from typing import Any

OPERATIONS: dict[str, Callable[..., Any]] = {}
"""What a tensor's syntax and methods do, by name. A binary one takes `(a, b, out=None)`."""


def _unary(name: str) -> Callable[[Any], Any]:
    return lambda self: OPERATIONS[name](self)


def _forward(name: str) -> Callable[[Any, Any], Any]:
    return lambda self, other: OPERATIONS[name](self, other)


def _all_forms(name: str) -> tuple[Callable[[Any, Any], Any], ...]:
    """Return the methods for `tensor + other`, `other + tensor` and `tensor += other`."""
    return (
        _forward(name),
        lambda self, other: OPERATIONS[name](other, self),
        lambda self, other: OPERATIONS[name](self, other, self),
    )


class OperatorSyntax:
    """A tensor's operators. As in torch, `==` is elementwise, and the hash is by identity."""

    __slots__ = ()
    __array_priority__ = 1000  # so that NumPy's scalars and arrays leave `scalar * tensor` to the tensor

    __add__, __radd__, __iadd__ = _all_forms("add")
    __sub__, __rsub__, __isub__ = _all_forms("subtract")
    __mul__, __rmul__, __imul__ = _all_forms("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _all_forms("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _all_forms("floor_divide")
    __mod__, __rmod__, __imod__ = _all_forms("remainder")
    __pow__, __rpow__, __ipow__ = _all_forms("power")
    __matmul__, __rmatmul__, __imatmul__ = _all_forms("matmul")
    __and__, __rand__, __iand__ = _all_forms("bitwise_and")
    __or__, __ror__, __ior__ = _all_forms("bitwise_or")
    __xor__, __rxor__, __ixor__ = _all_forms("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _all_forms("left_shift")
    __rshift__, __rrshift__, __irshift__ = _all_forms("right_shift")

    __eq__: Any = _forward("equal")
    __ne__: Any = _forward("not_equal")
    __lt__, __le__ = _forward("less"), _forward("less_equal")
    __gt__, __ge__ = _forward("greater"), _forward("greater_equal")
    __hash__ = object.__hash__

    __neg__, __pos__ = _unary("negative"), _unary("positive")
    __abs__, __invert__ = _unary("absolute"), _unary("invert")
