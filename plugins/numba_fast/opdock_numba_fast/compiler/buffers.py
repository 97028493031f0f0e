"""Loads and stores in LLVM. Loads widen to int64 or float64; stores round or wrap."""

import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types

from opdock.plugin import kind_of
from opdock_numba_fast.compiler.accumulators import accepting_accumulators
from opdock_numba_fast.compiler.extension import (
    F32,
    F64,
    I8,
    I32,
    I64,
    POINTER,
    Emitter,
    Resolved,
    attribute,
    constant_lanes,
    function,
    is_integer,
    is_scalar,
    method,
    refuse,
    require_integers,
    splat,
)
from opdock_numba_fast.compiler.kinds import BufferKind, MaskKind, VectorKind
from opdock_numba_fast.compiler.vectors import first_lanes, lanes

_FLOATS = {2: ir.HalfType(), 4: F32, 8: F64}
_SECOND_LEVEL_CACHE = 2


def _element_type(dtype: np.dtype[Any]) -> Any:
    """A bfloat16 is moved as an integer, since LLVM would call a library to convert it."""
    return _FLOATS[dtype.itemsize] if dtype.kind == "f" else ir.IntType(8 * dtype.itemsize)


def _like(value: Any, element: Any) -> Any:
    """The type of a scalar or vector like `value`, with other elements."""
    return ir.VectorType(element, value.type.count) if isinstance(value.type, ir.VectorType) else element


def _to_single(builder: Any, stored: Any, dtype: np.dtype[Any]) -> Any:
    if dtype.name != "bfloat16":
        return builder.fpext(stored, _like(stored, F32))
    word = _like(stored, I32)
    return builder.bitcast(builder.shl(builder.zext(stored, word), word(16)), _like(stored, F32))


def _from_single(builder: Any, single: Any, dtype: np.dtype[Any]) -> Any:
    stored = _like(single, _element_type(dtype))
    if dtype.name != "bfloat16":
        return builder.fptrunc(single, stored)
    bits = builder.bitcast(single, word := _like(single, I32))
    to_even = builder.add(builder.and_(builder.lshr(bits, word(16)), word(1)), word(0x7FFF))
    is_nan = builder.fcmp_unordered("uno", single, single)
    rounded = builder.select(is_nan, word(0x7FC00000), builder.add(bits, to_even))
    return builder.trunc(builder.lshr(rounded, word(16)), stored)


def _scalar_kind(buffer: BufferKind) -> Any:
    return types.float64 if kind_of(buffer.element) == "f" else types.int64


def _address(emit: Emitter) -> Any:
    """Of the element that the call's first two arguments name."""
    element = _element_type(emit.types[0].element)
    base = emit.builder.bitcast(emit.builder.extract_value(emit.values[0], 0), element.as_pointer())
    return emit.builder.gep(base, [emit.integer(1)])


def _widened(emit: Emitter, element: Any) -> Any:
    dtype = emit.types[0].element
    if kind_of(dtype) == "f":
        return (
            element
            if dtype == np.float64
            else emit.builder.fpext(_to_single(emit.builder, element, dtype), F64)
        )
    if dtype.kind == "b":  # any byte but 0 is true, as in NumPy
        element = emit.builder.icmp_unsigned("!=", element, I8(0))
    return emit.builder.sext(element, I64) if dtype.kind == "i" else emit.builder.zext(element, I64)


def _narrowed(emit: Emitter, position: int) -> Any:
    builder, dtype = emit.builder, emit.types[0].element
    if dtype.kind == "b":
        return builder.zext(builder.icmp_signed("!=", emit.integer(position), I64(0)), I8)
    if kind_of(dtype) != "f":
        return builder.trunc(emit.integer(position), _element_type(dtype))
    if dtype.itemsize > 2:
        return builder.fptrunc(emit.real(position), _element_type(dtype))
    # The fence keeps LLVM from merging the two roundings into one, which processors lack.
    single = emit.call("llvm.arithmetic.fence.f32", F32, builder.fptrunc(emit.real(position), F32))
    return _from_single(builder, single, dtype)


def _require_writable(buffer: BufferKind) -> None:
    if not buffer.writable:
        raise refuse("this writes to a buffer that is declared od.In; declare it od.Out or od.InOut")


def _require_storable(buffer: BufferKind, index: Any, value: Any) -> None:
    _require_writable(buffer)
    require_integers("an index", index)
    if isinstance(value, types.Optional):
        raise refuse("this value is None on some path; give it a number on each")
    if not is_scalar(value):
        raise refuse("an element takes a scalar; write a vector with buffer.store(index, vector)")
    if kind_of(buffer.element) != "f" and not is_integer(value):
        raise refuse(f"cannot store a float in a buffer of {buffer.element}; convert it with int()")


attribute(
    BufferKind, "size", lambda _: types.int64, lambda builder, _, value: builder.extract_value(value, 1)
)


@function(operator.getitem, [BufferKind, types.Integer], [BufferKind, types.Boolean])
def _read(buffer: Any, index: Any) -> Resolved | None:
    if not isinstance(buffer, BufferKind):
        return None
    require_integers("an index", index)
    return Resolved(_scalar_kind(buffer), lambda emit: _widened(emit, emit.builder.load(_address(emit))))


@function(operator.setitem, [BufferKind, types.Integer, types.Any], [BufferKind, types.Boolean, types.Any])
def _write(buffer: Any, index: Any, value: Any) -> Resolved | None:
    if not isinstance(buffer, BufferKind):
        return None
    _require_storable(buffer, index, value)
    return Resolved(types.none, lambda emit: emit.builder.store(_narrowed(emit, 2), _address(emit)))


@method(BufferKind, "atomic_add")
def _atomic_add(buffer: BufferKind, index: Any, value: Any) -> Resolved:
    _require_storable(buffer, index, value)
    if buffer.element.itemsize < 4:
        raise refuse(f"atomic_add needs 32 or 64 bits, but the buffer is {buffer.element}")
    operation = "fadd" if buffer.element.kind == "f" else "add"

    def add(emit: Emitter) -> Any:
        return _widened(
            emit, emit.builder.atomic_rmw(operation, _address(emit), _narrowed(emit, 2), "seq_cst")
        )

    return Resolved(_scalar_kind(buffer), add)


@method(BufferKind, "prefetch")
def _prefetch(buffer: BufferKind, index: Any) -> Resolved:
    require_integers("an index", index)

    def prefetch(emit: Emitter) -> None:
        address = emit.builder.bitcast(_address(emit), POINTER)
        emit.call("llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(_SECOND_LEVEL_CACHE), I32(1))

    return Resolved(types.none, prefetch)


class _VectorAccess:
    """How a buffer's elements are moved a vector at a time."""

    def __init__(self, buffer: BufferKind, *integers: Any) -> None:
        if kind_of(buffer.element) != "f" or buffer.element.itemsize > 4:
            raise refuse(
                f"vectors need a float32, float16 or bfloat16 buffer, but this one is {buffer.element}"
            )
        if any(isinstance(kind, MaskKind) for kind in integers):
            raise refuse(
                "the count of lanes is a mask; give an integer, and choose single lanes with lang.where"
            )
        require_integers("an index, stride or count", *(kind for kind in integers if kind is not None))
        self.vector = VectorKind(buffer.width)
        self.stored = ir.VectorType(_element_type(buffer.element), buffer.width)
        self.alignment = buffer.element.itemsize
        self.suffix = f"v{buffer.width}{self.stored.element.intrinsic_name}"

    def address(self, emit: Emitter) -> Any:
        return emit.builder.bitcast(_address(emit), self.stored.as_pointer())

    def zeros(self) -> Any:
        return ir.Constant(self.stored, None)


@method(BufferKind, "load")
def _load(buffer: BufferKind, index: Any, count: Any = None, fill: Any = None) -> Resolved:
    access = _VectorAccess(buffer, index, count)
    if fill is not None and not is_scalar(fill):
        raise refuse("the fill of a load must be a scalar")

    def load(emit: Emitter) -> Any:
        builder, address = emit.builder, access.address(emit)
        if count is None:
            return _to_single(builder, builder.load(address, align=access.alignment), buffer.element)
        mask = first_lanes(emit, emit.integer(2), buffer.width)
        name = f"llvm.masked.load.{access.suffix}.p0"
        loaded = emit.call(name, access.stored, address, I32(access.alignment), mask, access.zeros())
        loaded = _to_single(builder, loaded, buffer.element)
        return loaded if fill is None else builder.select(mask, loaded, lanes(emit, 3, buffer.width))

    return Resolved(access.vector, load)


@method(BufferKind, "load_strided")
def _load_strided(buffer: BufferKind, index: Any, stride: Any, count: Any) -> Resolved:
    access, width = _VectorAccess(buffer, index, stride, count), buffer.width

    def gather(emit: Emitter) -> Any:
        builder = emit.builder
        steps = constant_lanes(I64, range(0, width * access.alignment, access.alignment))
        offsets = builder.mul(splat(builder, emit.integer(2), width), steps)
        addresses = builder.add(splat(builder, builder.ptrtoint(_address(emit), I64), width), offsets)
        pointers = builder.inttoptr(addresses, ir.VectorType(POINTER, width))
        mask = first_lanes(emit, emit.integer(3), width)
        name = f"llvm.masked.gather.{access.suffix}.v{width}p0"
        loaded = emit.call(name, access.stored, pointers, I32(access.alignment), mask, access.zeros())
        return _to_single(builder, loaded, buffer.element)

    return Resolved(access.vector, gather)


@method(BufferKind, "store")
@accepting_accumulators
def _store(buffer: BufferKind, index: Any, value: Any, count: Any = None) -> Resolved:
    _require_writable(buffer)
    access = _VectorAccess(buffer, index, count)
    if value != access.vector:
        raise refuse("store takes a vector; write a scalar with buffer[index] = value")

    def store(emit: Emitter) -> None:
        stored, address = _from_single(emit.builder, emit.values[2], buffer.element), access.address(emit)
        if count is None:
            emit.builder.store(stored, address, align=access.alignment)
        else:
            mask = first_lanes(emit, emit.integer(3), buffer.width)
            name = f"llvm.masked.store.{access.suffix}.p0"
            emit.call(name, ir.VoidType(), stored, address, I32(access.alignment), mask)

    return Resolved(types.none, store)


@method(BufferKind, "stream")
@accepting_accumulators
def _stream(buffer: BufferKind, index: Any, value: Any) -> Resolved:
    plain, access = _store(buffer, index, value), _VectorAccess(buffer, index)
    nbytes = buffer.width * buffer.element.itemsize
    assert plain

    def stream(emit: Emitter) -> None:
        builder, address = emit.builder, access.address(emit)
        misalignment = builder.and_(builder.ptrtoint(address, I64), I64(nbytes - 1))
        with builder.if_else(builder.icmp_unsigned("==", misalignment, I64(0))) as (aligned, otherwise):
            with aligned:
                stored = builder.store(
                    _from_single(builder, emit.values[2], buffer.element), address, align=nbytes
                )
                stored.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))
                # Else LLVM merges the two stores into one plain one.
                builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)
            with otherwise:
                plain.emit(emit)

    return Resolved(types.none, stream)
