"""Define the IR's operations, and the types that each takes and gives."""

import enum
from collections.abc import Iterable

from opdock.kernels.ir.types import ATOMIC_BUFFERS, BUFFERS, BYTE_BUFFERS, VECTOR_BUFFERS, Type


class Op(enum.Enum):
    """What an instruction does. All operands of arithmetic have one type, and vectors work lane by lane."""

    ADD = enum.auto()
    """On integers, the overflow of this and the next four is undefined. Integer vectors wrap around."""
    SUBTRACT = enum.auto()
    MULTIPLY = enum.auto()
    NEGATE = enum.auto()
    ABSOLUTE = enum.auto()
    DIVIDE = enum.auto()
    """As in IEEE 754."""
    FLOOR_DIVIDE = enum.auto()
    """As Python's `//`. The divisor of this and of MODULO is never 0."""
    MODULO = enum.auto()
    WRAPPING_ADD = enum.auto()
    WRAPPING_SUBTRACT = enum.auto()
    WRAPPING_MULTIPLY = enum.auto()
    AND = enum.auto()
    OR = enum.auto()
    XOR = enum.auto()
    NOT = enum.auto()
    SHIFT_LEFT = enum.auto()
    """A count that is negative, or not below the number of bits, is undefined."""
    SHIFT_RIGHT = enum.auto()
    """It copies the sign."""

    EQUAL = enum.auto()
    NOT_EQUAL = enum.auto()
    """This is the only comparison that is true of a NaN."""
    LESS = enum.auto()
    LESS_EQUAL = enum.auto()
    GREATER = enum.auto()
    GREATER_EQUAL = enum.auto()
    SELECT = enum.auto()
    """(condition, if true, if false), where the condition is a bool or a mask."""
    PICK = enum.auto()
    """(index, *options) gives the option at an index, which is in range."""

    CONVERT = enum.auto()
    """To the result's type. Floats become integers as in `int`, with saturation, and 0 for NaN."""
    BIT_CAST = enum.auto()
    SPLAT = enum.auto()
    """A float is rounded to float32, and an integer keeps its low 32 bits."""

    # These are the C library's functions, with its results for infinities and NaN.
    SQRT = enum.auto()
    FLOOR = enum.auto()
    CEIL = enum.auto()
    ROUND = enum.auto()
    """A half goes to the even number."""
    EXP = enum.auto()
    EXPM1 = enum.auto()
    LOG = enum.auto()
    LOG1P = enum.auto()
    LOG2 = enum.auto()
    SIN = enum.auto()
    COS = enum.auto()
    TANH = enum.auto()
    ERF = enum.auto()
    POW = enum.auto()
    FMOD = enum.auto()
    COPYSIGN = enum.auto()

    # These are the functions of `od.lang` with the same names.
    FMA = enum.auto()
    POWER_OF_TWO = enum.auto()
    MAXIMUM = enum.auto()
    MINIMUM = enum.auto()
    SUM_LANES = enum.auto()
    MAX_LANES = enum.auto()
    CUMSUM_LANES = enum.auto()
    SHIFT_LANES = enum.auto()
    """(vector, distance, a vector of the fill)."""
    INTERLEAVE = enum.auto()
    DOT_U8 = enum.auto()
    DOT_S8 = enum.auto()
    DOT_SMALL = enum.auto()
    LANE = enum.auto()
    """(vector, number of a lane)."""
    LANE_NUMBERS = enum.auto()
    FIRST_LANES = enum.auto()
    """(count) gives the mask of that many first lanes, for any count."""

    BLOCK_INDEX = enum.auto()
    BLOCK_COUNT = enum.auto()
    LOCAL_BYTES = enum.auto()
    FREE_LOCAL_BYTES = enum.auto()
    """What LOCAL has left of them, or 0."""
    WIDTH = enum.auto()
    """The number of lanes. It is a constant instead, unless the module leaves that open."""
    LOCAL = enum.auto()
    """(size) takes a buffer, which fits. What it uses is rounded up to `plugin.ALIGNMENT` bytes."""
    RANGE_LENGTH = enum.auto()
    """(start, stop, step) gives `len(range(start, stop, step))`, for a step that is not 0."""
    REGISTERS = enum.auto()
    """(count) makes a table of zero vectors. The attribute is the most that the count can be."""
    GET_REGISTER = enum.auto()
    SET_REGISTER = enum.auto()

    # An access takes a buffer and an index first. One with lanes may take a mask last: the lanes where that
    # is false touch no memory, and load as 0.
    SIZE = enum.auto()
    LOAD = enum.auto()
    STORE = enum.auto()
    LOAD_CONSTANT = enum.auto()
    """As LOAD, from a buffer that nothing changes while the kernel runs."""
    PREFETCH = enum.auto()
    LOAD_VECTOR = enum.auto()
    STORE_VECTOR = enum.auto()
    STREAM = enum.auto()
    LOAD_STRIDED = enum.auto()
    """(buffer, index, stride, mask)."""
    GATHER = enum.auto()
    """(buffer, index, offsets)."""
    SCATTER = enum.auto()
    """(buffer, index, offsets, vector). Lanes are stored in rising order."""
    LOAD_QUADS = enum.auto()
    """In place of a mask, this and STORE_QUADS may take any count of bytes."""
    STORE_QUADS = enum.auto()
    SPLAT_QUAD = enum.auto()
    ATOMIC_ADD = enum.auto()
    """Every atomic is sequentially consistent, and gives the element's old value."""
    ATOMIC_MAX = enum.auto()
    ATOMIC_MIN = enum.auto()
    ATOMIC_EXCHANGE = enum.auto()
    ATOMIC_CAS = enum.auto()
    """(buffer, index, expected, value)."""

    CALL = enum.auto()
    """The attribute is the function. If that fails, so does its caller."""
    FAIL_IF = enum.auto()
    """(condition, *integers) fails the launch. The attribute is a message, as `Fail` has one."""
    ASSUME_IN_RANGE = enum.auto()
    """(index, extent), and perhaps a buffer. Unless `0 <= index < extent`, what follows is undefined.

    Only a backend that checks bounds has anything to do. The attribute says what the index is of.
    """
    DEBUG = enum.auto()
    """A call of `print` or `breakpoint`, or the making of what is printed. These need an interpreter."""

    __hash__ = object.__hash__  # an enum's own runs Python


ATOMICS = frozenset({Op.ATOMIC_ADD, Op.ATOMIC_MAX, Op.ATOMIC_MIN, Op.ATOMIC_EXCHANGE, Op.ATOMIC_CAS})

Signature = tuple[tuple[Type, ...], tuple[Type, ...]]
"""The types of an instruction's operands, and those of its results."""

SIGNATURES: dict[Op, set[Signature]] = {}
"""Those of every operation but CALL, FAIL_IF and PICK, which take any number of operands."""


def _define(ops: Op | Iterable[Op], operands: Iterable[Type], *results: Type) -> None:
    for op in [ops] if isinstance(ops, Op) else ops:
        SIGNATURES.setdefault(op, set()).add((tuple(operands), results))


def _define_alike(ops: Iterable[Op], count: int, *types: Type) -> None:
    for each in types:
        _define(ops, [each] * count, each)


def _define_arithmetic() -> None:
    numbers = Type.INT, Type.FLOAT, Type.VECTOR, Type.INT_VECTOR
    bits = Type.BOOL, Type.INT, Type.MASK, Type.INT_VECTOR
    _define_alike([Op.ADD, Op.SUBTRACT, Op.MULTIPLY], 2, *numbers)
    _define_alike([Op.NEGATE, Op.ABSOLUTE], 1, *numbers)
    _define_alike([Op.DIVIDE], 2, Type.FLOAT, Type.VECTOR)
    _define_alike([Op.FLOOR_DIVIDE, Op.MODULO], 2, Type.INT)
    _define_alike([Op.WRAPPING_ADD, Op.WRAPPING_SUBTRACT, Op.WRAPPING_MULTIPLY], 2, Type.INT)
    _define_alike([Op.AND, Op.OR, Op.XOR], 2, *bits)
    _define_alike([Op.NOT], 1, *bits)
    _define_alike([Op.SHIFT_LEFT, Op.SHIFT_RIGHT], 2, Type.INT, Type.INT_VECTOR)
    _define_alike([Op.SQRT, Op.FLOOR, Op.ROUND], 1, Type.FLOAT, Type.VECTOR)
    _define_alike([Op.CEIL, Op.EXP, Op.EXPM1, Op.LOG, Op.LOG1P, Op.LOG2], 1, Type.FLOAT)
    _define_alike([Op.SIN, Op.COS, Op.TANH, Op.ERF], 1, Type.FLOAT)
    _define_alike([Op.POW, Op.FMOD, Op.COPYSIGN], 2, Type.FLOAT)
    comparisons = Op.EQUAL, Op.NOT_EQUAL, Op.LESS, Op.LESS_EQUAL, Op.GREATER, Op.GREATER_EQUAL
    for each in numbers:
        _define(comparisons, [each, each], Type.MASK if each.has_lanes else Type.BOOL)
    for each in Type:
        _define(Op.SELECT, [Type.BOOL, each, each], each)
    _define(Op.CONVERT, [Type.BOOL], Type.INT)
    _define(Op.CONVERT, [Type.INT], Type.FLOAT)
    _define(Op.CONVERT, [Type.FLOAT], Type.INT)
    _define([Op.CONVERT, Op.BIT_CAST], [Type.VECTOR], Type.INT_VECTOR)
    _define([Op.CONVERT, Op.BIT_CAST], [Type.INT_VECTOR], Type.VECTOR)


def _define_lanes() -> None:
    _define_alike([Op.POWER_OF_TWO], 1, Type.VECTOR)
    _define_alike([Op.FMA], 3, Type.VECTOR)
    _define_alike([Op.DOT_U8, Op.DOT_S8, Op.DOT_SMALL], 3, Type.INT_VECTOR)
    _define(Op.LANE_NUMBERS, [], Type.INT_VECTOR)
    _define(Op.FIRST_LANES, [Type.INT], Type.MASK)
    for table in (Type.REGISTERS, Type.INT_REGISTERS):
        vector = table.element
        _define(Op.REGISTERS, [Type.INT], table)
        _define(Op.GET_REGISTER, [table, Type.INT], vector)
        _define(Op.SET_REGISTER, [table, Type.INT, vector])
        _define(Op.SPLAT, [vector.element], vector)
        _define(Op.SELECT, [Type.MASK, vector, vector], vector)
        _define([Op.MAXIMUM, Op.MINIMUM], [vector, vector], vector)
        _define([Op.SUM_LANES, Op.MAX_LANES], [vector], vector.element)
        _define(Op.CUMSUM_LANES, [vector], vector)
        _define(Op.SHIFT_LANES, [vector, Type.INT, vector], vector)
        _define(Op.INTERLEAVE, [vector, vector], vector, vector)
        _define(Op.LANE, [vector, Type.INT], vector.element)


def _define_memory() -> None:
    for buffer in BUFFERS:
        _define(Op.LOCAL, [Type.INT], buffer)
        _define(Op.SIZE, [buffer], Type.INT)
        _define([Op.LOAD, Op.LOAD_CONSTANT], [buffer, Type.INT], buffer.element)
        _define(Op.STORE, [buffer, Type.INT, buffer.element])
        _define(Op.PREFETCH, [buffer, Type.INT])
        _define(Op.ASSUME_IN_RANGE, [Type.INT, Type.INT, buffer])
    for buffer in ATOMIC_BUFFERS:
        _define(ATOMICS - {Op.ATOMIC_CAS}, [buffer, Type.INT, buffer.element], buffer.element)
        _define(Op.ATOMIC_CAS, [buffer, Type.INT, buffer.element, buffer.element], buffer.element)
    for vector, buffers in VECTOR_BUFFERS.items():
        for buffer in buffers:
            _define(Op.STREAM, [buffer, Type.INT, vector])
            _define(Op.LOAD_STRIDED, [buffer, Type.INT, Type.INT, Type.MASK], vector)
            for mask in ([], [Type.MASK]):
                _define(Op.LOAD_VECTOR, [buffer, Type.INT, *mask], vector)
                _define(Op.STORE_VECTOR, [buffer, Type.INT, vector, *mask])
                _define(Op.GATHER, [buffer, Type.INT, Type.INT_VECTOR, *mask], vector)
                _define(Op.SCATTER, [buffer, Type.INT, Type.INT_VECTOR, vector, *mask])
    for buffer in BYTE_BUFFERS:
        _define(Op.SPLAT_QUAD, [buffer, Type.INT], Type.INT_VECTOR)
        for count in ([], [Type.INT]):
            _define(Op.LOAD_QUADS, [buffer, Type.INT, *count], Type.INT_VECTOR)
            _define(Op.STORE_QUADS, [buffer, Type.INT, Type.INT_VECTOR, *count])


_define_arithmetic()
_define_lanes()
_define_memory()
_define([Op.BLOCK_INDEX, Op.BLOCK_COUNT, Op.LOCAL_BYTES, Op.FREE_LOCAL_BYTES, Op.WIDTH], [], Type.INT)
_define(Op.RANGE_LENGTH, [Type.INT] * 3, Type.INT)
_define(Op.ASSUME_IN_RANGE, [Type.INT, Type.INT])
_define(Op.DEBUG, [])
