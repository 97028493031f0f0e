"""Lower Python's built-in functions, those of `math`, and the scalar ones of `od.lang`."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from opdock.kernels.ir.lowering import operators, scalars, sequences, vectors
from opdock.kernels.ir.lowering.builder import Builder
from opdock.kernels.ir.lowering.symbolic import (
    ONE,
    ZERO,
    Buffer,
    Either,
    Items,
    Range,
    RefusalError,
    Shape,
    Static,
    Symbolic,
    describe,
    integer,
    is_integer,
    is_scalar,
    real,
)
from opdock.kernels.ir.nodes import Constant, Operand
from opdock.kernels.ir.operations import Op
from opdock.kernels.ir.types import Type
from opdock.kernels.language import lang
from opdock.kernels.language.scalars import STAND_INS
from opdock.plugin import LanguagePart

Lowering = Callable[..., Symbolic]
"""It takes the builder, the function's name for messages, and the call's arguments."""


def _require_scalars(name: str, *values: Symbolic) -> None:
    for value in values:
        if isinstance(value, Static) and isinstance(value.value, str):
            raise RefusalError(f"{name} takes a number in a kernel, and no text; write the number itself")
        if not is_scalar(value):
            remedy = (
                "for vectors use the functions of od.lang" if vectors.has_lanes(value) else "give a number"
            )
            raise RefusalError(f"{name} takes scalars, but got {describe(value)}; {remedy}")


def _floats(builder: Builder, name: str, *values: Symbolic) -> list[Operand]:
    _require_scalars(name, *values)
    return [builder.as_float(value, name) for value in values]


def _real_function(op: Op) -> Lowering:
    return lambda builder, name, x: builder.emit(op, Type.FLOAT, *_floats(builder, name, x))


def _real_function_of_two(op: Op) -> Lowering:
    return lambda builder, name, x, y: builder.emit(op, Type.FLOAT, *_floats(builder, name, x, y))


def _rounding(function: Callable[..., int], op: Op | None) -> Lowering:
    def lower(builder: Builder, name: str, x: Any) -> Any:
        _require_scalars(name, x)
        if isinstance(x, Either):
            return scalars.on_each_kind(builder, x, partial(lower, builder, name))
        if is_integer(x):
            return builder.as_integer(x, name)
        if type(x) is Constant:
            return integer(STAND_INS[function](x.value))
        return builder.emit(Op.CONVERT, Type.INT, builder.emit(op, Type.FLOAT, x) if op else x)

    return lower


def _float(builder: Builder, name: str, x: Symbolic) -> Symbolic:
    if not isinstance(x, Static) or not isinstance(x.value, str):
        return _floats(builder, name, x)[0]
    try:
        return real(float(x.value))
    except ValueError as error:
        raise RefusalError(f"{error}; write a number, math.inf or math.nan") from None


def _size_compared_with_infinity(symbol: str) -> Lowering:
    def lower(builder: Builder, name: str, x: Symbolic) -> Any:
        size = builder.emit(Op.ABSOLUTE, Type.FLOAT, *_floats(builder, name, x))
        return scalars.binary(builder, symbol, size, real(math.inf))

    return lower


def _isnan(builder: Builder, name: str, x: Symbolic) -> Any:
    (value,) = _floats(builder, name, x)
    return scalars.binary(builder, "!=", value, value)


def _extreme(symbol: str) -> Lowering:
    def lower(builder: Builder, name: str, first: Symbolic, *others: Symbolic) -> Any:
        values = (first, *others) if others or not isinstance(first, Items) else first.values
        if not values or not (others or isinstance(first, Items)):
            raise RefusalError(
                f"{name} got only {describe(first)}; give it several scalars, or a tuple of them"
            )
        _require_scalars(name, *values)
        return reduce(partial(scalars.extreme, builder, symbol), values)

    return lower


def _wrapping(op: Op) -> Lowering:
    def lower(builder: Builder, name: str, a: Symbolic, b: Symbolic) -> Symbolic:
        return builder.emit(op, Type.INT, *(builder.as_integer(x, f"an argument of {name}") for x in (a, b)))

    return lower


def _divmod(builder: Builder, name: str, a: Symbolic, b: Symbolic) -> Symbolic:
    _require_scalars(name, a, b)
    return Items((scalars.binary(builder, "//", a, b), scalars.binary(builder, "%", a, b)))


def _range(
    builder: Builder, name: str, first: Symbolic, second: Any = None, step: Symbolic = ONE
) -> Symbolic:
    bounds = (ZERO, first, step) if second is None else (first, second, step)
    indices = Range(*(builder.as_integer(each, "an argument of range") for each in bounds))
    builder.fail_if(
        scalars.binary(builder, "==", indices.step, ZERO), "ValueError: range() arg 3 must not be zero"
    )
    return indices


def _reversed(builder: Builder, name: str, sequence: Symbolic) -> Symbolic:
    if isinstance(sequence, Items):
        return Items(sequence.values[::-1])
    if not isinstance(sequence, Range):
        raise RefusalError(
            f"reversed got {describe(sequence)}; give it a range, such as range(x.ndim), or a tuple"
        )
    return sequences.reversed_range(builder, sequence)


def _len(builder: Builder, name: str, value: Symbolic) -> Symbolic:
    if isinstance(value, Items | Shape | Range):
        return sequences.length(builder, value)
    if not vectors.has_lanes(value):
        remedy = (
            "write x.size or x.shape[0]" if isinstance(value, Buffer) else "give a tuple, a range or a vector"
        )
        raise RefusalError(f"len got {describe(value)}; {remedy}")
    builder.need(LanguagePart.LANES)
    vectors.vector(builder, name, value)
    return builder.width()


_REAL_FUNCTIONS = {
    math.sqrt: Op.SQRT,
    math.exp: Op.EXP,
    math.expm1: Op.EXPM1,
    math.log: Op.LOG,
    math.log1p: Op.LOG1P,
    math.log2: Op.LOG2,
    math.sin: Op.SIN,
    math.cos: Op.COS,
    math.tanh: Op.TANH,
    math.erf: Op.ERF,
    math.fabs: Op.ABSOLUTE,
}
FUNCTIONS: dict[object, Lowering] = {
    abs: lambda builder, name, x: operators.unary(builder, "abs", x),
    bool: lambda builder, name, x: operators.truth(builder, x),
    divmod: _divmod,
    float: _float,
    int: _rounding(int, None),
    len: _len,
    max: _extreme(">"),
    min: _extreme("<"),
    range: _range,
    reversed: _reversed,
    round: _rounding(round, Op.ROUND),
    math.floor: _rounding(math.floor, Op.FLOOR),
    math.ceil: _rounding(math.ceil, Op.CEIL),
    math.isnan: _isnan,
    math.isinf: _size_compared_with_infinity("=="),
    math.isfinite: _size_compared_with_infinity("<"),
    math.pow: _real_function_of_two(Op.POW),
    math.fmod: _real_function_of_two(Op.FMOD),
    math.copysign: _real_function_of_two(Op.COPYSIGN),
    **{function: _real_function(op) for function, op in _REAL_FUNCTIONS.items()},
    lang.wrapping_add: _wrapping(Op.WRAPPING_ADD),
    lang.wrapping_sub: _wrapping(Op.WRAPPING_SUBTRACT),
    lang.wrapping_mul: _wrapping(Op.WRAPPING_MULTIPLY),
}
