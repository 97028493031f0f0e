"""The C entry points of kernels and of the native runtime."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from opdock.plugin import KernelCode, ParameterKind
from opdock_numba_fast import abi
from opdock_numba_fast.compiler import blocks, buffers, runtime  # noqa: F401 - importing registers their rules
from opdock_numba_fast.compiler.extension import F64, I64, POINTER
from opdock_numba_fast.compiler.functions import kernel_function
from opdock_numba_fast.compiler.kinds import BlockKind, BufferKind
from opdock_numba_fast.compiler.objects import emit_object


def compile_kernel(kernel: KernelCode, dtypes: Sequence[np.dtype[Any]], width: int) -> bytes:
    module = ir.Module()
    builder = _begin(module, abi.KERNEL_SYMBOL, POINTER, [I64.as_pointer(), I64, I64, POINTER, I64])
    arguments, index, count, local, local_bytes = builder.function.args
    words = (builder.load(builder.gep(arguments, [I64(i)])) for i in range(kernel.layout.size // abi.WORD))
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
    with global_compiler_lock:
        result = kernel.body.build(kernel_function).specialised(kinds)
        status, _ = _call(builder, result, values)
        builder.ret(
            builder.select(status.is_error, builder.bitcast(status.excinfoptr, POINTER), POINTER(None))
        )
        return emit_object(f"kernel {kernel.name}", module, [result.library], [abi.KERNEL_SYMBOL])


def compile_runtime() -> bytes:
    module, libraries = ir.Module(), []
    with global_compiler_lock:
        for name, arity in abi.RUNTIME_FUNCTIONS.items():
            builder = _begin(module, f"opdock_{name}", I64, [I64] * arity)
            result = getattr(runtime, name).specialised([types.int64] * arity)
            _, value = _call(builder, result, builder.function.args)
            builder.ret(I64(0) if result.signature.return_type is types.none else value)
            libraries.append(result.library)
        return emit_object(
            "the runtime", module, libraries, [f"opdock_{name}" for name in abi.RUNTIME_FUNCTIONS]
        )


def _begin(module: ir.Module, symbol: str, result: Any, parameters: Sequence[Any]) -> Any:
    return ir.IRBuilder(ir.Function(module, ir.FunctionType(result, parameters), symbol).append_basic_block())


def _call(builder: Any, result: Any, values: Sequence[Any]) -> tuple[Any, Any]:
    status, value = cpu_target.target_context.call_internal_no_propagate(
        builder, result.fndesc, result.signature, values
    )
    return status, value
