"""Lower the operators and the functions of `od.lang` that work on vectors and masks."""

from collections.abc import Callable
from typing import Any

from opdock.kernels.ir.lowering import scalars
from opdock.kernels.ir.lowering.builder import Builder
from opdock.kernels.ir.lowering.symbolic import (
    ZERO,
    Either,
    Items,
    RefusalError,
    Symbolic,
    describe,
    is_scalar,
    may_be_vector,
    type_of,
)
from opdock.kernels.ir.nodes import Constant, Operand
from opdock.kernels.ir.operations import SIGNATURES, Op
from opdock.kernels.ir.types import Type
from opdock.kernels.language import lang
from opdock.kernels.language.vectors import STILL_A_SCALAR
from opdock.plugin import LanguagePart

MAX_VECTOR_EXPONENT = 16
_OPS = {**scalars.COMPARISONS, **scalars.ARITHMETIC, **scalars.LOGIC, **scalars.SHIFTS, "/": Op.DIVIDE}
_UNARY_OPS = {"-": Op.NEGATE, "~": Op.NOT, "abs": Op.ABSOLUTE}
_OPERATORS_OF = {
    Type.VECTOR: "+ - * / and comparisons. For bits, take lang.to_bits, and for // take lang.floor(a / b)",
    Type.INT_VECTOR: "+ - * & | ^ ~ << >> and comparisons. For any other, convert it with lang.to_floats",
    Type.MASK: "& | ^ and ~. Turn it into numbers with lang.where",
}


def has_lanes(value: Symbolic) -> bool:
    """Return whether a value is a mask or a vector on some path."""
    return may_be_vector(value) or type_of(value) in (Type.INT_VECTOR, Type.MASK)


def binary(builder: Builder, symbol: str, left: Any, right: Any) -> Any:
    """Apply an operator to two values, of which at least one `has_lanes`."""
    types = type_of(left), type_of(right)
    if Type.MASK in types:
        if types != (Type.MASK, Type.MASK):
            raise RefusalError(
                f"the operator {symbol} got {describe(left)} and {describe(right)}; combine a mask with "
                "another, such as block.mask(count), or choose lanes with lang.where"
            )
        if symbol == "^":
            builder.need(LanguagePart.EXTENDED_SYNTAX)
        return _emit(builder, symbol, _OPS.get(symbol), left, right)
    if Type.VECTOR not in types and Type.INT_VECTOR not in types and symbol not in scalars.COMPARISONS:
        # Until a variable holds a vector, Python computes on its scalar, in float64.
        _require_numbers(f"the operator {symbol}", left, right)
        wide = [each.wide if may_be_vector(each) else each for each in (left, right)]
        narrow = [each.narrow if may_be_vector(each) else each for each in (left, right)]
        return builder.choose(
            scalars.is_any_wide(builder, *filter(may_be_vector, (left, right))),
            lambda: binary(builder, symbol, *wide),
            lambda: scalars.binary(builder, symbol, *narrow),
        )
    if symbol == "**" and Type.VECTOR in types:
        return _power(builder, left, right)
    return _emit(builder, symbol, _OPS.get(symbol), *operands(builder, f"the operator {symbol}", left, right))


def unary(builder: Builder, symbol: str, value: Any) -> Any:
    """Apply `+`, `-`, `~` or "abs" to a value that `has_lanes`."""
    if isinstance(value, Either):
        return scalars.on_each_kind(
            builder, value, lambda each: (unary if has_lanes(each) else scalars.unary)(builder, symbol, each)
        )
    if symbol == "+" and value.type is not Type.MASK:
        return value
    return _emit(builder, symbol, _UNARY_OPS.get(symbol), value)


def _emit(builder: Builder, symbol: str, op: Op | None, *values: Operand) -> Operand:
    types = tuple([value.type for value in values])
    result = Type.MASK if symbol in scalars.COMPARISONS else types[0]
    if op is None or (types, (result,)) not in SIGNATURES[op]:
        raise RefusalError(
            f"{describe(values[0])} has no operator {symbol}; it has {_OPERATORS_OF[types[0]]}"
        )
    return builder.emit(op, result, *values)


def _power(builder: Builder, base: Operand, exponent: Symbolic) -> Operand:
    if (
        type(exponent) is not Constant
        or exponent.type is not Type.INT
        or not 1 <= exponent.value <= MAX_VECTOR_EXPONENT
    ):
        raise RefusalError(
            f"with a vector, the exponent must be a constant integer from 1 to {MAX_VECTOR_EXPONENT}; "
            "for any other, write lang.sqrt(x) or lang.exp(power * lang.log(x))"
        )
    power = base
    for _ in range(exponent.value - 1):
        power = builder.emit(Op.MULTIPLY, Type.VECTOR, power, base)
    return power


def _require_numbers(name: str, *values: Symbolic) -> None:
    for value in values:
        if not (is_scalar(value) or may_be_vector(value) or type_of(value) is Type.INT_VECTOR):
            remedy = "turn it into numbers with lang.where" if type_of(value) is Type.MASK else "give numbers"
            raise RefusalError(f"{name} got {describe(value)}; {remedy}")


def _type_among(name: str, *values: Symbolic) -> Type:
    """Return the type of the vectors that some operands become."""
    _require_numbers(name, *values)
    if Type.INT_VECTOR not in map(type_of, values):
        return Type.VECTOR
    for value in values:
        if type_of(value) not in (Type.INT_VECTOR, Type.INT, Type.BOOL):
            raise RefusalError(
                f"{name} got an integer vector and {describe(value)}; "
                "convert one with lang.to_floats, lang.to_ints or int()"
            )
    return Type.INT_VECTOR


def operands(builder: Builder, name: str, *values: Symbolic, only: Type | None = None) -> list[Operand]:
    """Return some operands as vectors of one type. At least one must be a vector already."""
    vector_type = _type_among(name, *values)
    if not any(map(has_lanes, values)):
        splat = "block.splat_int" if only is Type.INT_VECTOR else "block.splat"
        raise RefusalError(
            f"{name} needs a vector; make one with {splat}, or for scalars use Python's operators and math"
        )
    if only and vector_type is not only:
        remedy = "lang.to_floats" if only is Type.VECTOR else "lang.to_ints or lang.to_bits"
        raise RefusalError(
            f"{name} got {describe(next(filter(has_lanes, values)))}; convert it with {remedy}"
        )
    if vector_type not in map(type_of, values):
        is_vector = scalars.is_any_wide(builder, *filter(may_be_vector, values))
        builder.fail_if(scalars.negation(builder, is_vector), f"TypeError: {STILL_A_SCALAR}")
    return [builder.as_lanes(value, vector_type, "an operand") for value in values]


def vector(builder: Builder, name: str, value: Symbolic, only: Type | None = None) -> Operand:
    """Return an argument that must be a vector."""
    return operands(builder, name, value, only=only)[0]


def lane(builder: Builder, value: Symbolic, number: Symbolic) -> Operand:
    """Return the value of one lane."""
    builder.need(LanguagePart.LANES)
    lanes, index = vector(builder, "taking a lane", value), builder.as_integer(number, "the number of a lane")
    builder.emit_effect(Op.ASSUME_IN_RANGE, index, builder.width(), attribute="the lanes of a vector")
    return builder.emit(Op.LANE, lanes.type.element, lanes, index)


# The functions of od.lang. Each takes the builder, its own name for messages, and its arguments.

Lowering = Callable[..., Symbolic]


def _lanewise(op: Op, only: Type | None = None, result: Type | None = None) -> Lowering:
    def lower(builder: Builder, name: str, *values: Symbolic) -> Symbolic:
        vectors = operands(builder, name, *values, only=only)
        return builder.emit(op, result or vectors[0].type, *vectors)

    return lower


def _reduction(op: Op) -> Lowering:
    def lower(builder: Builder, name: str, value: Symbolic) -> Symbolic:
        lanes = vector(builder, name, value)
        return builder.emit(op, lanes.type.element, lanes)

    return lower


def _dot(op: Op) -> Lowering:
    def lower(builder: Builder, name: str, *values: Symbolic) -> Symbolic:
        return builder.emit(op, Type.INT_VECTOR, *(vector(builder, name, x, Type.INT_VECTOR) for x in values))

    return lower


def _where(builder: Builder, name: str, mask: Any, a: Symbolic, b: Symbolic) -> Symbolic:
    if type_of(mask) is not Type.MASK:
        raise RefusalError("lang.where takes a comparison of vectors first; for scalars use `if`")
    vector_type = _type_among(name, a, b)
    return builder.emit(
        Op.SELECT, vector_type, mask, *(builder.as_lanes(x, vector_type, name) for x in (a, b))
    )


def _interleave(builder: Builder, name: str, a: Symbolic, b: Symbolic) -> Symbolic:
    first = vector(builder, name, a)
    return Items(
        builder.emit_many(Op.INTERLEAVE, [first.type] * 2, first, vector(builder, name, b, first.type))
    )


def _shift_lanes(
    builder: Builder, name: str, x: Symbolic, distance: Symbolic, fill: Symbolic = ZERO
) -> Symbolic:
    lanes = vector(builder, name, x)
    return builder.emit(
        Op.SHIFT_LANES,
        lanes.type,
        lanes,
        builder.as_integer(distance, f"the distance of {name}"),
        splat(builder, fill, lanes.type, f"the fill of {name}"),
    )


def splat(builder: Builder, value: Symbolic, vector_type: Type, role: str) -> Operand:
    """Return a vector with an argument, which must be a scalar, in every lane."""
    convert = builder.as_float if vector_type is Type.VECTOR else builder.as_integer
    return builder.emit(Op.SPLAT, vector_type, convert(value, role))


FUNCTIONS: dict[object, Lowering] = {
    lang.fma: _lanewise(Op.FMA, Type.VECTOR),
    lang.sqrt: _lanewise(Op.SQRT, Type.VECTOR),
    lang.floor: _lanewise(Op.FLOOR, Type.VECTOR),
    lang.round: _lanewise(Op.ROUND, Type.VECTOR),
    lang.power_of_two: _lanewise(Op.POWER_OF_TWO, Type.VECTOR),
    lang.maximum: _lanewise(Op.MAXIMUM),
    lang.minimum: _lanewise(Op.MINIMUM),
    lang.cumsum_lanes: _lanewise(Op.CUMSUM_LANES),
    lang.to_floats: _lanewise(Op.CONVERT, Type.INT_VECTOR, Type.VECTOR),
    lang.to_ints: _lanewise(Op.CONVERT, Type.VECTOR, Type.INT_VECTOR),
    lang.to_bits: _lanewise(Op.BIT_CAST, Type.VECTOR, Type.INT_VECTOR),
    lang.from_bits: _lanewise(Op.BIT_CAST, Type.INT_VECTOR, Type.VECTOR),
    lang.sum_lanes: _reduction(Op.SUM_LANES),
    lang.max_lanes: _reduction(Op.MAX_LANES),
    lang.dot_u8: _dot(Op.DOT_U8),
    lang.dot_s8: _dot(Op.DOT_S8),
    lang.dot_small: _dot(Op.DOT_SMALL),
    lang.where: _where,
    lang.interleave: _interleave,
    lang.shift_lanes: _shift_lanes,
}
