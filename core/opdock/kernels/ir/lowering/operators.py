"""Lower Python's operators, by the kinds of their operands."""

from functools import partial
from typing import Any

from opdock.kernels.ir.lowering import helpers, scalars, sequences, vectors
from opdock.kernels.ir.lowering.builder import Builder
from opdock.kernels.ir.lowering.symbolic import (
    FALSE,
    NONE,
    PRINTABLE,
    TRUE,
    ZERO,
    Items,
    Range,
    RefusalError,
    Shape,
    Static,
    Symbolic,
    constant,
    describe,
    is_integer,
    is_scalar,
    type_of,
)
from opdock.kernels.ir.nodes import Constant, Operand
from opdock.kernels.ir.operations import Op
from opdock.kernels.ir.types import Type
from opdock.plugin import LanguagePart

MAX_TUPLE_LENGTH = 2**16
"""A tuple that is made with + or * has at most this many items."""


def truth(builder: Builder, value: Any) -> Operand:
    """Return a value as a condition."""
    if type_of(value) is Type.BOOL:
        return value  # type: ignore[no-any-return]
    if is_scalar(value):
        return scalars.binary(builder, "!=", getattr(value, "wide", value), ZERO)  # type: ignore[no-any-return]
    if isinstance(value, Items | Shape):
        return truth(builder, sequences.length(builder, value))
    if isinstance(value, Static):
        return TRUE if value.value else FALSE
    remedy = "choose lanes with lang.where" if vectors.has_lanes(value) else "compare a number"
    raise RefusalError(f"{describe(value)} is neither true nor false; {remedy}")


def unary(builder: Builder, symbol: str, value: Symbolic) -> Any:
    """Apply `+`, `-`, `~`, "not", "bool" or "abs"."""
    if symbol in ("not", "bool"):
        condition = truth(builder, value)
        return condition if symbol == "bool" else scalars.negation(builder, condition)
    if value is PRINTABLE:
        return builder.printable()
    if not (is_scalar(value) or vectors.has_lanes(value)):
        raise RefusalError(f"{describe(value)} has no operator {symbol}; apply it to a scalar or a vector")
    return (scalars.unary if is_scalar(value) else vectors.unary)(builder, symbol, value)


def binary(builder: Builder, symbol: str, left: Any, right: Any) -> Any:
    """Apply an operator, "in" and "is" included."""
    if symbol == "**":
        builder.need(LanguagePart.EXTENDED_SYNTAX)
    if symbol == "is":
        if NONE not in (left, right):
            raise RefusalError("the operator `is` compares only with None in a kernel; use ==")
        return constant(left == right)
    if symbol == "in":
        return _contains(builder, right, left)
    if symbol == "@":
        raise RefusalError("the operator @ is outside the kernel language; write a loop with lang.fma")
    if is_scalar(left) and is_scalar(right):
        return scalars.binary(builder, symbol, left, right)
    if PRINTABLE in (left, right) or (symbol in ("%", "*") and _is_text(left)):
        return builder.printable()
    if vectors.has_lanes(left) or vectors.has_lanes(right):
        return vectors.binary(builder, symbol, left, right)
    if (result := _on_constants(symbol, left, right) or _on_sequences(builder, symbol, left, right)) is None:
        raise RefusalError(
            f"the operator {symbol} got {describe(left)} and {describe(right)}; "
            "apply it to scalars, such as a buffer's elements, or to vectors"
        )
    return result


def _is_text(value: Symbolic) -> bool:
    return isinstance(value, Static) and isinstance(value.value, str)


def _on_constants(symbol: str, left: Symbolic, right: Symbolic) -> Symbolic | None:
    """Compare texts, dtypes or None, and join texts."""
    if not isinstance(left, Static | Constant) or not isinstance(right, Static | Constant):
        return None
    if any(callable(each.value) for each in (left, right)):  # the interpreter has stand-ins for functions
        return None
    if symbol in ("==", "!=") or (symbol == "+" and _is_text(left) and _is_text(right)):
        return constant(scalars.PYTHON_OPERATORS[symbol](left.value, right.value))
    return None


def _on_sequences(builder: Builder, symbol: str, left: Any, right: Any) -> Symbolic | None:
    if symbol == "*":
        items, count = (left, right) if isinstance(left, Items) else (right, left)
        if isinstance(items, Items) and type(count) is Constant and is_integer(count):
            _require_length(len(items.values) * count.value)
            return Items(items.values * count.value)
    if not isinstance(left, Items | Shape) or not isinstance(right, Items | Shape):
        return None
    if isinstance(left, Items) and isinstance(right, Items):
        if symbol == "+":
            _require_length(len(left.values) + len(right.values))
            return Items(left.values + right.values)
        return (
            _compared(builder, symbol, left.values, right.values) if symbol in scalars.COMPARISONS else None
        )
    items = (item for each in (left, right) if isinstance(each, Items) for item in each.values)
    if symbol not in ("==", "!=") or not all(map(is_integer, items)):
        return None
    are_equal = builder.kernel.call(builder, helpers.frozen(helpers.have_equal_extents), (left, right), {})
    return are_equal if symbol == "==" else scalars.negation(builder, are_equal)


def _require_length(length: int) -> None:
    if length > MAX_TUPLE_LENGTH:
        raise RefusalError(
            f"this makes a tuple of {length} items; for over {MAX_TUPLE_LENGTH}, use block.local"
        )


def _compared(builder: Builder, symbol: str, left: tuple[Any, ...], right: tuple[Any, ...]) -> Symbolic:
    """Compare two tuples, of which the first items that differ decide, or else the lengths."""
    result = constant(scalars.PYTHON_OPERATORS[symbol](len(left), len(right)))
    for a, b in reversed([*zip(left, right, strict=False)]):
        are_equal = truth(builder, binary(builder, "==", a, b))
        otherwise = constant(symbol == "!=") if symbol in ("==", "!=") else binary(builder, symbol, a, b)
        result = builder.select(are_equal, result, otherwise)
    return result


def _contains(builder: Builder, container: Symbolic, value: Symbolic) -> Any:
    if isinstance(container, Items):
        found: Symbolic = FALSE
        for each in container.values:
            found = scalars.binary(builder, "|", found, truth(builder, binary(builder, "==", value, each)))
        return found
    if not isinstance(container, Range):
        raise RefusalError(f"the operator `in` got {describe(container)}; search a tuple or a range")
    if not is_integer(value):  # a float is there only if it equals a whole number that is
        number = builder.as_float(value, "what is sought in a range")
        whole = builder.emit(Op.CONVERT, Type.INT, number)
        return scalars.binary(
            builder, "&", binary(builder, "==", whole, number), _contains(builder, container, whole)
        )
    apply, (start, stop, step) = partial(scalars.binary, builder), container.parts()
    is_between = builder.select(
        apply(">", step, ZERO),
        apply("&", apply("<=", start, value), apply("<", value, stop)),
        apply("&", apply(">=", start, value), apply(">", value, stop)),
    )
    return apply("&", is_between, apply("==", apply("%", value, step), apply("%", start, step)))
