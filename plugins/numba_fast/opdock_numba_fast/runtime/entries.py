"""Write the C entry points of the native runtime, and make its objects."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.compiler_lock import global_compiler_lock

from opdock_numba_fast import abi, machine
from opdock_numba_fast.codegen.objects import object_of
from opdock_numba_fast.runtime import commands, shmem, shortcuts, threads
from opdock_numba_fast.runtime.extension import I64
from opdock_numba_fast.runtime.functions import call_compiled


def compile_runtime() -> bytes:
    module = ir.Module()
    with global_compiler_lock:
        functions = abi.RUNTIME_FUNCTIONS | abi.RUNTIME_EXTENSIONS
        libraries = [_add_function(module, name, arity) for name, arity in functions.items()]
        libraries += [_add_builtin(module, name, arity) for name, arity in abi.RUNTIME_BUILTINS.items()]
        symbols = [f"opdock_{name}" for name in functions | abi.RUNTIME_BUILTINS]
        return _linked_object(module, libraries, symbols)


def compile_shmem() -> bytes:
    module = ir.Module()
    with global_compiler_lock:
        libraries = [_add_function(module, name, arity) for name, arity in abi.SHMEM_FUNCTIONS.items()]
        libraries += [_add_builtin(module, name, arity) for name, arity in abi.SHMEM_BUILTINS.items()]
        libraries += [_add_function(module, name, 2) for name in abi.SHMEM_SHORTCUTS]
        symbols = [
            f"opdock_{name}" for name in (*abi.SHMEM_FUNCTIONS, *abi.SHMEM_BUILTINS, *abi.SHMEM_SHORTCUTS)
        ]
        return _linked_object(module, libraries, symbols)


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
    """Return the result of a call, and the library that must be linked."""
    function = next(
        vars(module)[name] for module in (threads, commands, shmem, shortcuts) if name in vars(module)
    )
    result = function.specialised([types.int64] * len(values))
    value = call_compiled(builder, result, values)
    return I64(0) if result.signature.return_type is types.none else value, result.library


def _begin(module: ir.Module, symbol: str, result: Any, parameters: Sequence[Any]) -> Any:
    return ir.IRBuilder(ir.Function(module, ir.FunctionType(result, parameters), symbol).append_basic_block())


def _linked_object(entries: ir.Module, libraries: Iterable[Any], symbols: Collection[str]) -> bytes:
    """Link the entry points with the Numba libraries that they call, and compile the whole."""
    module = llvm.parse_assembly(str(entries))
    for library in libraries:
        module.link_in(library._get_module_for_linking(), preserve=True)
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name not in symbols:
            value.linkage = "private"  # Numba numbers its names, and those would differ from run to run
    return object_of(str(module), machine.processor())
