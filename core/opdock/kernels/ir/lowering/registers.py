"""Lower the tables of registers that a block makes."""

from opdock.kernels.ir.lowering import vectors
from opdock.kernels.ir.lowering.builder import Builder
from opdock.kernels.ir.lowering.scalars import binary, is_outside
from opdock.kernels.ir.lowering.symbolic import (
    FALSE,
    ONE,
    Items,
    RefusalError,
    Registers,
    Symbolic,
    describe,
    integer,
    is_scalar,
    required_dtype,
    type_of,
)
from opdock.kernels.ir.nodes import Constant, Operand
from opdock.kernels.ir.operations import Op
from opdock.kernels.ir.types import Type
from opdock.kernels.language.blocks import MAX_REGISTERS
from opdock.plugin import LanguagePart


def make(builder: Builder, rows: Symbolic, columns: Symbolic, dtype: Symbolic | None = None) -> Symbolic:
    element = "float32" if dtype is None else required_dtype(dtype, "block.registers").name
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


def read(builder: Builder, registers: Registers, index: Symbolic) -> Operand:
    table = registers.table
    return builder.emit(
        Op.GET_REGISTER, table.type.element, table, _register_number(builder, registers, index)
    )


def write(builder: Builder, registers: Registers, index: Symbolic, value: Symbolic) -> None:
    if is_scalar(value):
        raise RefusalError(f"a register holds a vector, but got {describe(value)}; use block.splat")
    table = registers.table
    if table.type is Type.REGISTERS and type_of(value) is Type.INT_VECTOR:
        raise RefusalError(
            "these registers hold floats; make them with block.registers(rows, columns, np.int32)"
        )
    lanes = vectors.vector(builder, "a register", value, table.type.element)
    builder.emit_effect(Op.SET_REGISTER, table, _register_number(builder, registers, index), lanes)
