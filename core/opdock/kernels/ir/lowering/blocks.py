"""Lower the block's attributes and methods, and the tables of registers that it makes."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from opdock.kernels.ir.lowering import sequences, vectors
from opdock.kernels.ir.lowering.builder import Builder
from opdock.kernels.ir.lowering.scalars import binary, extreme, is_outside
from opdock.kernels.ir.lowering.symbolic import (
    FALSE,
    FLAT,
    ONE,
    ZERO,
    Buffer,
    Items,
    ParallelRange,
    Range,
    RefusalError,
    Registers,
    Static,
    Symbolic,
    describe,
    integer,
    is_scalar,
    type_of,
)
from opdock.kernels.ir.nodes import Constant, Operand
from opdock.kernels.ir.operations import Op
from opdock.kernels.ir.types import Type
from opdock.kernels.ir.verification import MAX_SHOWN_INTEGERS
from opdock.kernels.language.blocks import MAX_REGISTERS, NEGATIVE_EXTENT
from opdock.plugin import LanguagePart


def _range(builder: Builder, size: Symbolic, step: Symbolic = ONE) -> Symbolic:
    stop, stride = (builder.as_integer(each, "an argument of block.range") for each in (size, step))
    builder.fail_if(
        binary(builder, "<", stride, ONE), "ValueError: the step of block.range must be 1 or more"
    )
    steps = sequences.length(builder, Range(ZERO, stop, stride))
    index, count = builder.emit(Op.BLOCK_INDEX, Type.INT), builder.emit(Op.BLOCK_COUNT, Type.INT)
    each, spare = (builder.emit(op, Type.INT, steps, count) for op in (Op.FLOOR_DIVIDE, Op.MODULO))

    def start_of(block: Operand) -> Any:
        first = binary(builder, "+", binary(builder, "*", block, each), extreme(builder, "<", block, spare))
        return extreme(builder, "<", binary(builder, "*", first, stride), stop)

    return Range(start_of(index), start_of(binary(builder, "+", index, ONE)), stride)


def _parallel(builder: Builder, indices: Symbolic) -> Symbolic:
    if not isinstance(indices, Range):
        raise RefusalError(
            f"block.parallel got {describe(indices)}; give it a range, such as block.range(size)"
        )
    return ParallelRange(indices)


def _dtype(value: Symbolic, name: str) -> np.dtype[Any]:
    if not isinstance(value, Static) or not isinstance(value.value, np.dtype):
        raise RefusalError(f"{name} takes a NumPy dtype, such as np.float32, but got {describe(value)}")
    return value.value


def _local(builder: Builder, size: Symbolic, dtype: Symbolic) -> Symbolic:
    element = _dtype(dtype, "block.local")
    given = size.values if isinstance(size, Items) else (size,)
    extents = tuple(builder.as_integer(each, "the size of block.local") for each in given)
    if isinstance(size, Items):
        builder.need(LanguagePart.SHAPES)
        for extent in extents:
            builder.fail_if(binary(builder, "<", extent, ZERO), f"ValueError: {NEGATIVE_EXTENT}", extent)
    count = reduce(partial(binary, builder, "*"), extents[1:], extents[0]) if extents else ONE
    free, itemsize = builder.emit(Op.FREE_LOCAL_BYTES, Type.INT), integer(element.itemsize)
    builder.fail_if(
        is_outside(builder, count, ZERO, binary(builder, "+", binary(builder, "//", free, itemsize), ONE)),
        "block.local asks for {} bytes, with {} of {} left; take less, and take it outside any loop",
        builder.emit(Op.WRAPPING_MULTIPLY, Type.INT, count, itemsize),
        free,
        builder.emit(Op.LOCAL_BYTES, Type.INT),
    )
    data = builder.emit(Op.LOCAL, Type.buffer_of(None if builder.kernel.has_open_dtypes else element), count)
    return Buffer(data, FLAT if len(extents) == 1 else Items(extents), is_writable=True)


def _mask(builder: Builder, count: Symbolic) -> Symbolic:
    return builder.emit(Op.FIRST_LANES, Type.MASK, builder.as_integer(count, "the count of block.mask"))


def _fail(builder: Builder, message: Symbolic, *values: Symbolic) -> Symbolic:
    if (
        not isinstance(message, Static)
        or not isinstance(message.value, str)
        or len(values) > MAX_SHOWN_INTEGERS
    ):
        raise RefusalError(
            f"block.fail takes a constant message and at most {MAX_SHOWN_INTEGERS} integers; "
            'write it as in block.fail("got {}", n)'
        )
    builder.fail(message.value, *(builder.as_integer(value, "a value of block.fail") for value in values))


def _registers(
    builder: Builder, rows: Symbolic, columns: Symbolic, dtype: Symbolic | None = None
) -> Symbolic:
    element = "float32" if dtype is None else _dtype(dtype, "block.registers").name
    if element not in ("float32", "int32"):
        raise RefusalError(f"block.registers got {element}; give np.float32 or np.int32")
    if dtype is not None:
        builder.need(LanguagePart.INTEGER_VECTORS)
    sizes = [builder.as_integer(size, "a size of block.registers") for size in (rows, columns)]
    most = max(MAX_REGISTERS, builder.kernel.vector_width or 0)  # a square tile must fit at every width
    is_wrong: Operand = FALSE
    capacity = 1
    for size in sizes:
        is_wrong = binary(builder, "|", is_wrong, is_outside(builder, size, ONE, integer(most + 1)))
        capacity *= min(max(size.value, 1), most) if type(size) is Constant else most
    builder.fail_if(
        is_wrong, f"block.registers asks for {{}} by {{}} vectors; give sizes from 1 to {most}", *sizes
    )
    table_type = Type.REGISTERS if element == "float32" else Type.INT_REGISTERS
    table = builder.emit(Op.REGISTERS, table_type, binary(builder, "*", *sizes), attribute=capacity)
    return Registers(table, sizes[0], sizes[1])


def _register_number(builder: Builder, registers: Registers, index: Symbolic) -> Operand:
    if not isinstance(index, Items) or len(index.values) != 2:
        raise RefusalError(f"registers are indexed by {describe(index)}; write [row, column]")
    row, column = (builder.as_integer(each, "a register's row or column") for each in index.values)
    builder.emit_effect(Op.ASSUME_IN_RANGE, row, registers.rows, attribute="the rows of registers")
    builder.emit_effect(Op.ASSUME_IN_RANGE, column, registers.columns, attribute="the columns of registers")
    return binary(builder, "+", binary(builder, "*", row, registers.columns), column)  # type: ignore[no-any-return]


def read_register(builder: Builder, registers: Registers, index: Symbolic) -> Operand:
    table = registers.table
    return builder.emit(
        Op.GET_REGISTER, table.type.element, table, _register_number(builder, registers, index)
    )


def write_register(builder: Builder, registers: Registers, index: Symbolic, value: Symbolic) -> None:
    if is_scalar(value):
        raise RefusalError(f"a register holds a vector, but got {describe(value)}; use block.splat")
    table = registers.table
    if table.type is Type.REGISTERS and type_of(value) is Type.INT_VECTOR:
        raise RefusalError(
            "these registers hold floats; make them with block.registers(rows, columns, np.int32)"
        )
    lanes = vectors.vector(builder, "a register", value, table.type.element)
    builder.emit_effect(Op.SET_REGISTER, table, _register_number(builder, registers, index), lanes)


ATTRIBUTES: dict[str, Callable[[Builder], Symbolic]] = {
    "index": lambda builder: builder.emit(Op.BLOCK_INDEX, Type.INT),
    "count": lambda builder: builder.emit(Op.BLOCK_COUNT, Type.INT),
    "local_bytes": lambda builder: builder.emit(Op.LOCAL_BYTES, Type.INT),
    "width": Builder.width,
}
METHODS: dict[str, Callable[..., Symbolic]] = {
    "range": _range,
    "parallel": _parallel,
    "local": _local,
    "splat": lambda builder, value: vectors.splat(builder, value, Type.VECTOR, "the value of block.splat"),
    "splat_int": lambda builder, value: vectors.splat(
        builder, value, Type.INT_VECTOR, "the value of block.splat_int"
    ),
    "lane_numbers": lambda builder: builder.emit(Op.LANE_NUMBERS, Type.INT_VECTOR),
    "mask": _mask,
    "fail": _fail,
    "registers": _registers,
}
"""Each takes the builder and the call's arguments."""
