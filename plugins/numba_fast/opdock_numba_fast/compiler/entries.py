"""The C entry points of kernels and of the native runtime."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from opdock.plugin import FunctionSource, ParameterKind
from opdock_numba_fast import abi, machine
from opdock_numba_fast.compiler import blocks, buffers, commands, runtime, shmem, shortcuts  # noqa: F401 - importing registers their rules
from opdock_numba_fast.compiler.extension import F64, I64, POINTER
from opdock_numba_fast.compiler.kinds import BlockKind, BufferKind
from opdock_numba_fast.compiler.objects import emit_object
from opdock_numba_fast.compiler.sharing import forgetting_on_failure, shared_function


def compile_kernels(functions: Mapping[str, FunctionSource], width: int) -> bytes:
    """One object with an entry point for each symbol."""
    module = ir.Module()
    with global_compiler_lock, forgetting_on_failure():
        libraries = [_add_kernel(module, symbol, source, width) for symbol, source in functions.items()]
        names = dict.fromkeys(source.kernel.name for source in functions.values())
        return emit_object(f"kernel {', '.join(names)}", module, libraries, functions)


def _add_kernel(module: ir.Module, symbol: str, source: FunctionSource, width: int) -> Any:
    """Write its entry point, and return the library that this calls."""
    kernel, dtypes, _ = source
    builder = _begin(module, symbol, POINTER, [I64.as_pointer(), I64, I64, POINTER, I64])
    _, index, count, local, local_bytes = builder.function.args
    words = iter(_argument_words(builder, source))
    kinds: list[Any] = [BlockKind(width)]
    local_used = cgutils.alloca_once_value(builder, I64(0))
    values = [cgutils.pack_struct(builder, [index, count, local, local_used, local_bytes])]
    for (_, kind), dtype in zip(kernel.parameters, dtypes, strict=True):
        if kind.is_buffer:
            kinds.append(BufferKind(dtype, kind is not ParameterKind.IN, width))
            values.append(cgutils.pack_struct(builder, [builder.inttoptr(next(words), POINTER), next(words)]))
        else:
            kinds.append(types.int64 if kind is ParameterKind.INT else types.float64)
            values.append(builder.bitcast(next(words), I64 if kind is ParameterKind.INT else F64))
    result = kernel.body.build(shared_function).specialised(kinds)
    status, _ = _call(builder, result, values)
    if (
        kernel.body.streams and machine.IS_X86
    ):  # there, a release does not order stores that bypass the caches
        builder.call(
            module.declare_intrinsic("llvm.x86.sse.sfence", (), ir.FunctionType(ir.VoidType(), [])), []
        )
    builder.ret(builder.select(status.is_error, builder.bitcast(status.excinfoptr, POINTER), POINTER(None)))
    return result.library


def _argument_words(builder: Any, source: FunctionSource) -> list[Any]:
    """A static function loads only its tensors' addresses. LLVM folds the rest, tiling data included."""
    given = builder.function.args[0]
    words = [builder.load(builder.gep(given, [I64(i)])) for i in range(source.kernel.layout.size // abi.WORD)]
    if source.constants is None:
        return words
    known = np.frombuffer(source.constants.arguments, np.int64).tolist()
    table = ir.GlobalVariable(
        builder.module, ir.ArrayType(I64, len(known)), f"{builder.function.name}.arguments"
    )
    table.initializer, table.global_constant = ir.Constant(table.value_type, known), True
    inline = {slot // abi.WORD: offset // abi.WORD for slot, offset, _ in source.constants.placeholders}
    at = 0
    for _, kind in source.kernel.parameters:
        if at in inline:
            words[at] = builder.ptrtoint(builder.gep(table, [I64(0), I64(inline[at])]), I64)
        at += kind.is_buffer
        words[at] = I64(known[at])
        at += 1
    return words


def compile_runtime() -> bytes:
    module = ir.Module()
    with global_compiler_lock:
        functions = abi.RUNTIME_FUNCTIONS | abi.RUNTIME_EXTENSIONS
        libraries = [_add_function(module, name, arity) for name, arity in functions.items()]
        libraries += [_add_builtin(module, name, arity) for name, arity in abi.RUNTIME_BUILTINS.items()]
        symbols = [f"opdock_{name}" for name in functions | abi.RUNTIME_BUILTINS]
        return emit_object("the runtime", module, libraries, symbols, uses_python=True)


def compile_shmem() -> bytes:
    module = ir.Module()
    with global_compiler_lock:
        libraries = [_add_function(module, name, arity) for name, arity in abi.SHMEM_FUNCTIONS.items()]
        libraries += [_add_builtin(module, name, arity) for name, arity in abi.SHMEM_BUILTINS.items()]
        libraries += [_add_function(module, name, 2) for name in abi.SHMEM_SHORTCUTS]
        symbols = [
            f"opdock_{name}" for name in (*abi.SHMEM_FUNCTIONS, *abi.SHMEM_BUILTINS, *abi.SHMEM_SHORTCUTS)
        ]
        return emit_object("SHMEM", module, libraries, symbols, uses_python=True)


def _add_function(module: ir.Module, name: str, arity: int) -> Any:
    builder = _begin(module, f"opdock_{name}", I64, [I64] * arity)
    value, library = _call_native(builder, name, builder.function.args)
    builder.ret(value)
    return library


def _add_builtin(module: ir.Module, name: str, arity: int) -> Any:
    builder = _begin(module, f"opdock_{name}", I64, [I64, I64.as_pointer()])
    objects = [builder.load(builder.gep(builder.function.args[1], [I64(i)])) for i in range(arity)]
    integers = [_call_python(builder, "PyLong_AsUnsignedLongLongMask", each) for each in objects]
    value, library = _call_native(builder, name, integers)
    builder.ret(_call_python(builder, "PyLong_FromUnsignedLongLong", value))
    return library


def _call_python(builder: Any, name: str, argument: Any) -> Any:
    return builder.call(
        cgutils.get_or_insert_function(builder.module, ir.FunctionType(I64, [I64]), name), [argument]
    )


def _call_native(builder: Any, name: str, values: Sequence[Any]) -> tuple[Any, Any]:
    """The result, and the library that must be linked."""
    function = next(
        vars(module)[name] for module in (runtime, commands, shmem, shortcuts) if name in vars(module)
    )
    result = function.specialised([types.int64] * len(values))
    _, value = _call(builder, result, values)
    return I64(0) if result.signature.return_type is types.none else value, result.library


def _begin(module: ir.Module, symbol: str, result: Any, parameters: Sequence[Any]) -> Any:
    return ir.IRBuilder(ir.Function(module, ir.FunctionType(result, parameters), symbol).append_basic_block())


def _call(builder: Any, result: Any, values: Sequence[Any]) -> tuple[Any, Any]:
    status, value = cpu_target.target_context.call_internal_no_propagate(
        builder, result.fndesc, result.signature, values
    )
    return status, value
