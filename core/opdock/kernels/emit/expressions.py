"""Spell the IR's types, constants and operations in C."""

import math
import struct
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from opdock.kernels.ir import Constant, Instruction, Op, Type

_TYPES = {
    Type.BOOL: "bool",
    Type.INT: "od_int",
    Type.FLOAT: "double",
    Type.MASK: "od_mask",
    Type.VECTOR: "od_floats",
    Type.INT_VECTOR: "od_ints",
    Type.REGISTERS: "od_floats *",
    Type.INT_REGISTERS: "od_ints *",
}
_INFIX = {
    Op.ADD: "+",
    Op.SUBTRACT: "-",
    Op.MULTIPLY: "*",
    Op.DIVIDE: "/",
    Op.AND: "&",
    Op.OR: "|",
    Op.XOR: "^",
    Op.SHIFT_RIGHT: ">>",
    Op.EQUAL: "==",
    Op.NOT_EQUAL: "!=",
    Op.LESS: "<",
    Op.LESS_EQUAL: "<=",
    Op.GREATER: ">",
    Op.GREATER_EQUAL: ">=",
}
_C_FUNCTIONS = {
    Op.ROUND: "od_round",
    Op.ABSOLUTE: "fabs",
    **{op: op.name.lower() for op in (Op.SQRT, Op.FLOOR, Op.CEIL, Op.POW, Op.FMOD, Op.COPYSIGN, Op.ERF)},
    **{op: op.name.lower() for op in (Op.EXP, Op.EXPM1, Op.LOG, Op.LOG1P, Op.LOG2, Op.SIN, Op.COS, Op.TANH)},
}
_OF_THE_BLOCK = {
    Op.BLOCK_INDEX: "block->index",
    Op.BLOCK_COUNT: "block->count",
    Op.LOCAL_BYTES: "block->local_bytes",
    Op.FREE_LOCAL_BYTES: "od_free_local_bytes(block)",
}
ACROSS_LANES = frozenset(
    {Op.SUM_LANES, Op.MAX_LANES, Op.CUMSUM_LANES, Op.SHIFT_LANES, Op.INTERLEAVE, Op.LANE, Op.SCATTER}
)
"""The operations for which a block's threads pass values to each other."""


class Expression(NamedTuple):
    """Some C that gives a value."""

    text: str
    has_operator: bool = False

    @property
    def nested(self) -> str:
        """The text, as the operand of an operator."""
        return f"({self.text})" if self.has_operator else self.text


def type_name(kind: Type) -> str:
    """Return the C type of an IR type."""
    return "od_buffer" if kind.is_buffer else _TYPES[kind]


def declaration(kind: Type, name: str) -> str:
    """Return a name after its type, as a parameter has it."""
    return f"{type_name(kind)} {name}".replace("* ", "*")


def vector_word(kind: Type) -> str:
    """Return how the names of the operations on this type of vector end. A mask is a vector of integers."""
    return "floats" if kind is Type.VECTOR else "ints"


def call(function: str, *arguments: Expression | str) -> Expression:
    """Return the call of a function."""
    return Expression(f"{function}({', '.join(x if isinstance(x, str) else x.text for x in arguments)})")


def literal(constant: Constant) -> Expression:
    """Return a constant, with every one of its bits."""
    kind, value = constant.type, constant.value
    if kind is Type.BOOL:
        return Expression("true" if value else "false")
    if kind is Type.FLOAT:
        return _float_literal(value, "")
    if kind is Type.INT:  # C reads a negative number as the negation of a positive one, which must fit
        return Expression(f"{value + 1} - 1" if value == -(2**63) else str(value), value < 0)
    if kind.has_lanes:
        return call(f"od_splat_{vector_word(kind)}", "0")
    return call("od_no_buffer") if kind.is_buffer else Expression("0")


def _float_literal(value: float, suffix: str) -> Expression:
    if math.isnan(value):
        return call("od_from_bits_float64", f"{struct.unpack('<Q', struct.pack('<d', value))[0]:#x}")
    is_negative = math.copysign(1, value) < 0
    if math.isinf(value):
        return Expression(f"{'-' * is_negative}{'' if suffix else '(double)'}INFINITY", True)
    if Decimal(repr(value)) == Decimal(value):
        return Expression(f"{value!r}{suffix}", is_negative)
    # C lets a compiler round a decimal either way.
    digits, _, exponent = value.hex().partition("p")
    return Expression(f"{digits.rstrip('0')}p{exponent}{suffix} /* {value:.7g} */", is_negative)


def expression_of(instruction: Instruction, operands: Sequence[Expression]) -> Expression:
    """Return what an instruction computes or does, given its operands."""
    op, types = instruction.op, [each.type for each in instruction.operands]
    if op in _OF_THE_BLOCK:
        return Expression(_OF_THE_BLOCK[op])
    if op is Op.LOCAL:
        return call(f"od_local_{instruction.results[0].type.dtype.name}", "block", *operands)
    if op in (Op.LANE_NUMBERS, Op.FIRST_LANES):
        return call(f"od_{op.name.lower()}", *operands)
    if op is Op.SPLAT:
        return _splat(instruction, operands[0])
    if op in (Op.GET_REGISTER, Op.SET_REGISTER):
        table, number, *stored = operands
        return Expression(" = ".join([f"{table.nested}[{number.text}]", *(each.text for each in stored)]))
    if types[0].is_buffer:
        return _on_buffer(op, types, operands)
    if types[0].has_lanes:
        name = f"od_{op.name.lower()}_{vector_word(types[op is Op.SELECT])}"
        return call(name, *["block"] * (op in ACROSS_LANES), *operands)
    return _on_scalars(instruction, list(operands))


def _splat(instruction: Instruction, scalar: Expression) -> Expression:
    (given,), (vector,) = instruction.operands, instruction.results
    if vector.type is Type.INT_VECTOR:
        return call("od_splat_ints", f"(od_int32){scalar.nested}")
    if not isinstance(given, Constant) or math.isnan(given.value):
        return call("od_splat_floats", f"(float){scalar.nested}")
    with np.errstate(over="ignore"):
        return call("od_splat_floats", _float_literal(float(np.float32(given.value)), "f"))


def _on_buffer(op: Op, types: Sequence[Type], operands: Sequence[Expression]) -> Expression:
    if op is Op.SIZE:
        return Expression(f"{operands[0].nested}.size")
    name = "load" if op is Op.LOAD_CONSTANT else op.name.lower()
    if types[-1] is Type.MASK:
        name += "_masked"
    elif op in (Op.LOAD_VECTOR, Op.STORE_VECTOR, Op.LOAD_QUADS, Op.STORE_QUADS):
        name += "_first" * (len(types) > 2 and types[-1] is Type.INT)
    return call(f"od_{name}_{types[0].dtype.name}", *["block"] * (op in ACROSS_LANES), *operands)


def _on_scalars(instruction: Instruction, operands: list[Expression]) -> Expression:
    op, first = instruction.op, int(instruction.op is Op.SELECT)
    kind = instruction.operands[first].type
    # A small literal is a C int, so an operator on nothing but literals would compute in 32 bits.
    is_literal = [isinstance(each, Constant) for each in instruction.operands[first:]]
    if kind is Type.INT and is_literal[0] and (all(is_literal) or op is Op.SHIFT_RIGHT):
        operands[first] = Expression(f"(od_int){operands[first].nested}")
    nested = [each.nested for each in operands]
    if op in _INFIX:
        return Expression(f" {_INFIX[op]} ".join(nested), True)
    if op is Op.SELECT:
        return Expression("{} ? {} : {}".format(*nested), True)
    if op in (Op.NEGATE, Op.NOT):
        return Expression(f"{'-' if op is Op.NEGATE else '!' if kind is Type.BOOL else '~'}{nested[0]}", True)
    if op is Op.CONVERT and kind is Type.FLOAT:
        return call("od_truncate", *operands)
    if op is Op.CONVERT:
        return Expression(f"({type_name(instruction.results[0].type)}){nested[0]}", True)
    return call(_C_FUNCTIONS[op] if kind is Type.FLOAT else f"od_{op.name.lower()}", *operands)
