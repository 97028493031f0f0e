"""The block's attributes and methods in LLVM."""

import operator
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from opdock.plugin import ALIGNMENT
from opdock_numba_fast import abi
from opdock_numba_fast.compiler.accumulators import accepting_accumulators
from opdock_numba_fast.compiler.extension import (
    I1,
    I64,
    Emitter,
    Resolved,
    attribute,
    function,
    is_scalar,
    method,
    refuse,
    require_integers,
)
from opdock_numba_fast.compiler.kinds import (
    BlockKind,
    BufferKind,
    DtypeKind,
    MaskKind,
    RegistersKind,
    VectorKind,
)
from opdock_numba_fast.compiler.vectors import first_lanes, lanes

_INDEX, _COUNT, _LOCAL, _LOCAL_USED, _LOCAL_BYTES = range(5)
_MAX_REGISTERS = 64


def _define_field(name: str, field: int) -> None:
    attribute(
        BlockKind, name, lambda _: types.int64, lambda builder, _, block: builder.extract_value(block, field)
    )


_define_field("index", _INDEX)
_define_field("count", _COUNT)
_define_field("local_bytes", _LOCAL_BYTES)
attribute(
    BlockKind, "width", lambda kind: types.literal(kind.width), lambda builder, kind, _: I64(kind.width)
)


def _field(emit: Emitter, field: int) -> Any:
    return emit.builder.extract_value(emit.values[0], field)


def _fail_showing(emit: Emitter, condition: Any, message: str, values: list[Any]) -> None:
    with emit.builder.if_then(condition, likely=False):
        words = emit.builder.bitcast(_field(emit, _LOCAL), I64.as_pointer())
        for position, value in enumerate(values):
            emit.builder.store(value, emit.builder.gep(words, [I64(position)]))
    emit.fail_if(condition, message.replace("{}", abi.VALUE_MARK, len(values)))


@method(BlockKind, "range")
def _range(block: BlockKind, size: Any, step: Any = None) -> Resolved:
    require_integers("each argument of block.range", size, step or types.int64)

    def share(emit: Emitter) -> Any:
        builder, stop = emit.builder, emit.integer(1)
        stride = I64(1) if step is None else emit.integer(2)
        emit.fail_if(
            builder.icmp_signed("<", stride, I64(1)), "ValueError: the step of block.range must be 1 or more"
        )
        length = emit.call("llvm.smax.i64", I64, stop, I64(0))
        steps = builder.udiv(builder.add(length, builder.sub(stride, I64(1))), stride)
        each, spare = builder.udiv(steps, _field(emit, _COUNT)), builder.urem(steps, _field(emit, _COUNT))

        def start_of(index: Any) -> Any:
            first = builder.add(builder.mul(index, each), emit.call("llvm.smin.i64", I64, index, spare))
            return emit.call("llvm.smin.i64", I64, builder.mul(first, stride), stop)

        index = _field(emit, _INDEX)
        return cgutils.pack_struct(builder, [start_of(index), start_of(builder.add(index, I64(1))), stride])

    return Resolved(types.range_state64_type, share)


@method(BlockKind, "local")
def _local(block: BlockKind, size: Any, dtype: Any) -> Resolved:
    require_integers("the size of block.local", size)
    if not isinstance(dtype, DtypeKind):
        raise refuse("block.local takes a NumPy dtype, such as np.float32")
    itemsize = I64(dtype.element.itemsize)

    def take(emit: Emitter) -> Any:
        builder, count = emit.builder, emit.integer(1)
        used = builder.load(_field(emit, _LOCAL_USED))
        free = emit.call("llvm.usub.sat.i64", I64, _field(emit, _LOCAL_BYTES), used)
        _fail_showing(
            emit,
            builder.icmp_unsigned(">", count, builder.udiv(free, itemsize)),
            "block.local asks for {} bytes, with {} of {} left; take less, and take it outside any loop",
            [builder.mul(count, itemsize), free, _field(emit, _LOCAL_BYTES)],
        )
        taken = builder.and_(builder.add(builder.mul(count, itemsize), I64(ALIGNMENT - 1)), I64(-ALIGNMENT))
        builder.store(builder.add(used, taken), _field(emit, _LOCAL_USED))
        return cgutils.pack_struct(builder, [builder.gep(_field(emit, _LOCAL), [used]), count])

    return Resolved(BufferKind(dtype.element, True, block.width), take)


@method(BlockKind, "splat")
def _splat(block: BlockKind, value: Any) -> Resolved:
    if not is_scalar(value):
        raise refuse("block.splat takes a scalar")
    return Resolved(VectorKind(block.width), lambda emit: lanes(emit, 1, block.width))


@method(BlockKind, "mask")
def _mask(block: BlockKind, count: Any) -> Resolved:
    require_integers("the count of block.mask", count)
    return Resolved(MaskKind(block.width), lambda emit: first_lanes(emit, emit.integer(1), block.width))


@method(BlockKind, "fail")
def _fail(block: BlockKind, message: Any, *values: Any) -> Resolved:
    if not isinstance(message, types.StringLiteral) or len(values) > abi.MAX_FAULT_VALUES:
        raise refuse(f"block.fail takes a constant message and at most {abi.MAX_FAULT_VALUES} integers")
    require_integers("each value of block.fail", *values)

    def fail(emit: Emitter) -> None:
        _fail_showing(
            emit, I1(True), message.literal_value, [emit.integer(2 + i) for i in range(len(values))]
        )

    return Resolved(types.none, fail)


@method(BlockKind, "registers")
def _registers(block: BlockKind, rows: Any, columns: Any) -> Resolved:
    """A size that is computed gets the most room. LLVM drops the rest, if it can work the size out."""
    require_integers("each size of block.registers", rows, columns)
    most_rows, most_columns = (
        size.literal_value
        if isinstance(size, types.IntegerLiteral) and 0 < size.literal_value <= _MAX_REGISTERS
        else _MAX_REGISTERS
        for size in (rows, columns)
    )
    kind = RegistersKind(most_rows, most_columns, block.width)
    table = ir.ArrayType(kind.llvm_type.pointee, most_rows * most_columns)

    def allocate(emit: Emitter) -> Any:
        builder, sizes = emit.builder, [emit.integer(1), emit.integer(2)]
        is_wrong = [
            builder.icmp_unsigned(">=", builder.sub(size, I64(1)), I64(_MAX_REGISTERS)) for size in sizes
        ]
        message = f"block.registers asks for {{}} by {{}} vectors; give sizes from 1 to {_MAX_REGISTERS}"
        _fail_showing(emit, builder.or_(*is_wrong), message, sizes)
        memory = cgutils.alloca_once(builder, table)
        if all(isinstance(size, types.IntegerLiteral) for size in (rows, columns)):
            builder.store(ir.Constant(table, None), memory)
        else:
            cgutils.memset(builder, memory, builder.mul(sizes[0], I64(4 * block.width * most_columns)), 0)
        return builder.bitcast(memory, kind.llvm_type)

    return Resolved(kind, allocate)


def _register(emit: Emitter) -> Any:
    builder = emit.builder
    row, column = (
        emit.context.cast(builder, builder.extract_value(emit.values[1], position), kind, types.int64)
        for position, kind in enumerate(emit.types[1])
    )
    return builder.gep(emit.values[0], [builder.add(builder.mul(row, I64(emit.types[0].columns)), column)])


def _require_row_and_column(index: Any) -> None:
    if not isinstance(index, types.BaseTuple) or len(index) != 2:
        raise refuse("registers are indexed [row, column]")
    require_integers("a row or column", *index)


@function(operator.getitem, [RegistersKind, types.BaseTuple])
def _read_register(registers: Any, index: Any) -> Resolved | None:
    if not isinstance(registers, RegistersKind):
        return None
    _require_row_and_column(index)
    return Resolved(VectorKind(registers.width), lambda emit: emit.builder.load(_register(emit)))


@function(operator.setitem, [RegistersKind, types.BaseTuple, types.Any])
@accepting_accumulators
def _write_register(registers: Any, index: Any, value: Any) -> Resolved | None:
    if not isinstance(registers, RegistersKind):
        return None
    _require_row_and_column(index)
    if not isinstance(value, VectorKind):
        raise refuse("a register holds a vector; use block.splat")
    return Resolved(types.none, lambda emit: emit.builder.store(emit.values[2], _register(emit)))
