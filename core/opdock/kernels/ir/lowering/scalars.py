"""Lower Python's operators on bools, integers and floats."""

import operator
from collections.abc import Callable
from typing import Any

from opdock.kernels.ir.lowering import helpers
from opdock.kernels.ir.lowering.builder import Builder
from opdock.kernels.ir.lowering.symbolic import (
    ZERO,
    Either,
    RefusalError,
    Symbolic,
    constant,
    is_integer,
    real,
    type_of,
)
from opdock.kernels.ir.nodes import Constant, Operand
from opdock.kernels.ir.operations import Op
from opdock.kernels.ir.types import Type
from opdock.kernels.language.scalars import INT64_MAX, INT64_MIN, NEGATIVE_EXPONENT

COMPARISONS = {
    "==": Op.EQUAL,
    "!=": Op.NOT_EQUAL,
    "<": Op.LESS,
    "<=": Op.LESS_EQUAL,
    ">": Op.GREATER,
    ">=": Op.GREATER_EQUAL,
}
ARITHMETIC = {"+": Op.ADD, "-": Op.SUBTRACT, "*": Op.MULTIPLY}
LOGIC = {"&": Op.AND, "|": Op.OR, "^": Op.XOR}
SHIFTS = {"<<": Op.SHIFT_LEFT, ">>": Op.SHIFT_RIGHT}
PYTHON_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le,
    ">": operator.gt, ">=": operator.ge, "+": operator.add, "-": operator.sub, "*": operator.mul,
    "/": operator.truediv, "//": operator.floordiv, "%": operator.mod, "**": operator.pow,
    "&": operator.and_, "|": operator.or_, "^": operator.xor, "<<": operator.lshift, ">>": operator.rshift,
}  # fmt: skip
_INTEGER_OPS = {**ARITHMETIC, **LOGIC, **SHIFTS, "//": Op.FLOOR_DIVIDE, "%": Op.MODULO}
_DIVISIONS = "/", "//", "%"


def binary(builder: Builder, symbol: str, left: Any, right: Any) -> Any:
    """Apply an operator to two scalars."""
    if type(left) is Constant and type(right) is Constant and (folded := _folded(symbol, left, right)):
        return folded
    if symbol == "/" or Type.FLOAT in (type_of(left), type_of(right)):
        return _on_floats(builder, symbol, left, right)
    if is_integer(left) and is_integer(right):
        return _on_integers(builder, symbol, left, right)
    return builder.choose(
        is_any_wide(builder, left, right),
        lambda: _on_floats(builder, symbol, left, right),
        lambda: _on_integers(builder, symbol, *(getattr(each, "narrow", each) for each in (left, right))),
    )


def is_any_wide(builder: Builder, *values: Symbolic) -> Operand:
    """Return whether any of these values, of which at least one is an `Either`, is now of its wide kind."""
    first, *others = (value.is_wide for value in values if isinstance(value, Either))
    for other in others:
        first = binary(builder, "|", first, other)
    return first  # type: ignore[no-any-return]


def _folded(symbol: str, left: Constant, right: Constant) -> Symbolic | None:
    """Return the result for two constants, or None if it is left to the run, as a failure is."""
    if symbol in (*SHIFTS, "**") and not (is_integer(left) and is_integer(right) and 0 <= right.value < 64):
        return None
    try:
        result = PYTHON_OPERATORS[symbol](left.value, right.value)
    except (ArithmeticError, TypeError):
        return None
    return constant(result) if isinstance(result, float) or INT64_MIN <= result <= INT64_MAX else None


def _on_integers(builder: Builder, symbol: str, left: Any, right: Any) -> Symbolic:
    if symbol in LOGIC and left.type is Type.BOOL and right.type is Type.BOOL:
        return builder.emit(LOGIC[symbol], Type.BOOL, left, right)
    left, right = (builder.as_integer(each, "an operand") for each in (left, right))
    if symbol in COMPARISONS:
        return builder.emit(COMPARISONS[symbol], Type.BOOL, left, right)
    if symbol in _DIVISIONS:
        builder.fail_if(binary(builder, "==", right, ZERO), "ZeroDivisionError: division by zero")
    if symbol == "**":
        builder.fail_if(binary(builder, "<", right, ZERO), f"ValueError: {NEGATIVE_EXPONENT}")
        return builder.kernel.call(builder, helpers.frozen(helpers.integer_power), (left, right), {})  # type: ignore[no-any-return]
    return builder.emit(_INTEGER_OPS[symbol], Type.INT, left, right)


def _on_floats(builder: Builder, symbol: str, left: Any, right: Any) -> Any:
    if symbol in LOGIC or symbol in SHIFTS:
        raise RefusalError(f"the operator {symbol} takes integers, but got a float; convert it with int()")
    left, right = (builder.as_float(each, "an operand") for each in (left, right))
    if symbol in COMPARISONS:
        return builder.emit(COMPARISONS[symbol], Type.BOOL, left, right)
    if symbol in ARITHMETIC:
        return builder.emit(ARITHMETIC[symbol], Type.FLOAT, left, right)
    if symbol == "**":
        return builder.choose(
            binary(builder, "==", right, real(2.0)),
            lambda: builder.emit(Op.MULTIPLY, Type.FLOAT, left, left),
            lambda: builder.emit(Op.POW, Type.FLOAT, left, right),
        )
    builder.fail_if(binary(builder, "==", right, real(0.0)), "ZeroDivisionError: division by zero")
    if symbol == "/":
        return builder.emit(Op.DIVIDE, Type.FLOAT, left, right)
    both = builder.kernel.call(builder, helpers.frozen(helpers.float_divmod), (left, right), {})
    return both.values[symbol == "%"]


def unary(builder: Builder, symbol: str, value: Any) -> Any:
    """Apply `+`, `-`, `~` or "abs" to a scalar."""
    if isinstance(value, Either):
        return on_each_kind(builder, value, lambda each: unary(builder, symbol, each))
    if symbol == "~" and value.type is Type.BOOL and type(value) is not Constant:
        raise RefusalError("~ on a comparison of scalars gives -1 or -2; use `not`")
    if symbol == "~" or value.type is Type.BOOL:
        value = builder.as_integer(value, f"the operand of {symbol}")
    if symbol == "+":
        return value
    op, fold = {"-": (Op.NEGATE, operator.neg), "~": (Op.NOT, operator.inv), "abs": (Op.ABSOLUTE, abs)}[
        symbol
    ]
    if type(value) is Constant and value.value != INT64_MIN:
        return constant(fold(value.value))  # type: ignore[operator]
    return builder.emit(op, value.type, value)


def on_each_kind(builder: Builder, value: Either, compute: Callable[[Any], Symbolic]) -> Any:
    """Compute a result from whichever kind of value an `Either` holds."""
    return builder.choose(value.is_wide, lambda: compute(value.wide), lambda: compute(value.narrow))


def negation(builder: Builder, condition: Operand) -> Operand:
    """Return the opposite of a bool."""
    if type(condition) is Constant:
        return Constant(Type.BOOL, not condition.value)
    return builder.emit(Op.NOT, Type.BOOL, condition)


def is_outside(builder: Builder, value: Operand, low: Operand, high: Operand) -> Operand:
    """Return whether an integer is below `low`, or not below `high`."""
    is_below, is_above = binary(builder, "<", value, low), binary(builder, ">=", value, high)
    return binary(builder, "|", is_below, is_above)  # type: ignore[no-any-return]


def extreme(builder: Builder, symbol: str, first: Symbolic, second: Symbolic) -> Any:
    """Return Python's `min` of two scalars for "<", and its `max` for ">"."""
    return builder.select(binary(builder, symbol, second, first), second, first)
