"""Sized atomics, cache lines and calls into Python, for native code. Every address is an int64."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types

from opdock_numba_fast import abi, machine
from opdock_numba_fast.runtime.extension import F32, F64, I32, I64, POINTER, Emitter
from opdock_numba_fast.runtime.system import primitive

LINE = abi.VECTOR_LINE
_LINE = ir.VectorType(I64, LINE // 8)


def offsets(record: np.dtype[np.void], *names: str) -> list[int]:
    assert record.fields
    return [record.fields[name][1] for name in names]


def _at(emit: Emitter, address: Any, kind: Any) -> Any:
    return emit.builder.inttoptr(address, kind.as_pointer())


@primitive(types.int64)
def peek(emit: Emitter, address: Any) -> Any:
    """A word that no other thread changes."""
    return emit.builder.load(_at(emit, address, I64))


@primitive(types.int64)
def load_half(emit: Emitter, address: Any) -> Any:
    return emit.builder.zext(emit.builder.load_atomic(_at(emit, address, I32), "seq_cst", 4), I64)


@primitive(types.none)
def store_half(emit: Emitter, address: Any, value: Any) -> None:
    emit.builder.store_atomic(emit.builder.trunc(value, I32), _at(emit, address, I32), "release", 4)


@primitive(types.none)
def fence(emit: Emitter) -> None:
    emit.builder.fence("seq_cst")


def _sized(operation: Callable[..., Any]) -> Callable[..., Any]:
    """An atomic on 4 or 8 bytes, which gives the old value."""

    @primitive(types.int64)
    def apply(emit: Emitter, address: Any, nbytes: Any, *operands: Any) -> Any:
        builder, old = emit.builder, cgutils.alloca_once(emit.builder, I64)
        with builder.if_else(builder.icmp_signed("==", nbytes, I64(8))) as branches:
            for branch, kind in zip(branches, (I64, I32), strict=True):
                with branch:
                    sized = [builder.trunc(operand, kind) for operand in operands]
                    builder.store(
                        builder.zext(operation(builder, _at(emit, address, kind), *sized), I64), old
                    )
        return builder.load(old)

    return apply


def _read_modify_write(name: str) -> Callable[..., Any]:
    return _sized(lambda builder, word, value: builder.atomic_rmw(name, word, value, "seq_cst"))


swap, fetch_add, fetch_and, fetch_or, fetch_xor = map(_read_modify_write, ["xchg", "add", "and", "or", "xor"])
compare_swap = _sized(
    lambda builder, word, value, expected: builder.extract_value(
        builder.cmpxchg(word, expected, value, "seq_cst"), 0
    )
)


@primitive(types.none)
def memmove(emit: Emitter, target: Any, source: Any, nbytes: Any) -> None:
    pointers = (emit.builder.inttoptr(address, POINTER) for address in (target, source))
    emit.call("memmove", POINTER, *pointers, nbytes)


@primitive(types.none)
def memset(emit: Emitter, target: Any, byte: Any, nbytes: Any) -> None:
    emit.call(
        "memset", POINTER, emit.builder.inttoptr(target, POINTER), emit.builder.trunc(byte, I32), nbytes
    )


@primitive(types.int64)
def scratch_line(emit: Emitter) -> Any:
    return emit.builder.ptrtoint(cgutils.alloca_once(emit.builder, _LINE), I64)


@primitive(types.none)
def copy_line(emit: Emitter, target: Any, source: Any) -> None:
    emit.builder.store(
        emit.builder.load(_at(emit, source, _LINE), align=1), _at(emit, target, _LINE), align=1
    )


@primitive(types.none)
def stream_line(emit: Emitter, target: Any, source: Any) -> None:
    """Past the cache, to an aligned target."""
    builder = emit.builder
    stored = builder.store(
        builder.load(_at(emit, source, _LINE), align=1), _at(emit, target, _LINE), align=LINE
    )
    stored.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))


@primitive(types.none)
def prefetch(emit: Emitter, address: Any) -> None:
    emit.call(
        "llvm.prefetch.p0", ir.VoidType(), emit.builder.inttoptr(address, POINTER), I32(0), I32(3), I32(1)
    )


@primitive(types.none)
def end_streaming(emit: Emitter) -> None:
    """On x86, LLVM's own fence need not order such stores."""
    if machine.IS_X86:
        emit.call("llvm.x86.sse.sfence", ir.VoidType())


def _adder(element: Any, itemsize: int) -> Callable[..., Any]:
    @primitive(types.none)
    def add_line(emit: Emitter, total: Any, line: Any) -> None:
        builder, kind = emit.builder, ir.VectorType(element, LINE // itemsize)
        add = builder.add if isinstance(element, ir.IntType) else builder.fadd
        terms = (builder.load(_at(emit, address, kind), align=1) for address in (total, line))
        builder.store(add(*terms), _at(emit, total, kind), align=1)

    return add_line


add_float32, add_float64, add_int32, add_int64 = (
    _adder(F32, 4),
    _adder(F64, 8),
    _adder(I32, 4),
    _adder(I64, 8),
)


def _python(name: str, has_result: bool = True) -> Callable[..., Any]:
    """A function of Python's stable ABI whose arguments and result are pointers or 64-bit integers."""

    @primitive(types.int64 if has_result else types.none)
    def call(emit: Emitter, *arguments: Any) -> Any:
        result = emit.call(name, I64 if has_result else ir.VoidType(), *arguments)
        return result if has_result else None

    return call


release_gil, take_gil = _python("PyEval_SaveThread"), _python("PyEval_RestoreThread", has_result=False)
new_signed, new_unsigned = _python("PyLong_FromLongLong"), _python("PyLong_FromUnsignedLongLong")
as_integer, dict_item = _python("PyLong_AsLongLongAndOverflow"), _python("PyDict_GetItem")
list_item, tuple_item = _python("PyList_GetItem"), _python("PyTuple_GetItem")
as_offset, bytes_data = _python("PyLong_AsLongLong"), _python("PyBytes_AsString")
new_bytearray, bytearray_data = _python("PyByteArray_FromStringAndSize"), _python("PyByteArray_AsString")
add_reference, drop_reference = _python("Py_IncRef", has_result=False), _python("Py_DecRef", has_result=False)
