"""Write the C entry points of kernels, which unpack their arguments."""

from collections.abc import Mapping

import numpy as np

from opdock.kernels import ir
from opdock.plugin import FunctionSource, ParameterKind
from opdock_numba_fast import abi
from opdock_numba_fast.codegen.float16 import missing_conversions
from opdock_numba_fast.codegen.functions import NO_MESSAGE, write_call, write_functions
from opdock_numba_fast.codegen.memory import buffer_terms
from opdock_numba_fast.codegen.options import Options
from opdock_numba_fast.codegen.writer import BLOCK_STATE, LOCAL_USED, ModuleWriter, Term, Writer, int64

_ARGUMENTS = Term("ptr", "%arguments")


def kernels_text(functions: Mapping[str, FunctionSource], options: Options) -> str:
    """Return the LLVM assembly of one object, with an entry point for each symbol.

    Raises:
        CompileError: If a kernel is outside the kernel language.
    """
    module = ModuleWriter(options)
    for symbol, source in functions.items():
        _write_entry(module, symbol, source, source.kernel.body.lower(source.dtypes, options.vector_width))
    return module.text() + missing_conversions(options.processor)


def _write_entry(module: ModuleWriter, symbol: str, source: FunctionSource, kernel: ir.Module) -> None:
    out, entry = Writer(module), write_functions(module, kernel)
    out.write(f"{LOCAL_USED.name} = alloca i64")
    out.write(f"store i64 0, {LOCAL_USED}")
    returned = write_call(out, entry, _arguments(out, source))
    streams = any(x.op is ir.Op.STREAM for function in kernel.functions for x in function.instructions())
    if streams and module.options.processor.is_x86:  # there, a release does not order such stores
        out.write("call void @llvm.x86.sse.sfence()")
    out.write(f"ret {returned[0] if returned else NO_MESSAGE}")
    parameters = ", ".join(map(str, (_ARGUMENTS, *BLOCK_STATE[:-1])))
    module.definitions.append("\n".join([f"define ptr @{symbol}({parameters}) nounwind {{", *out.lines, "}"]))


def _arguments(out: Writer, source: FunctionSource) -> list[Term]:
    """Return the terms of the parameters.

    A static function loads only its tensors' addresses. LLVM folds the rest, tiling data included.
    """
    known, inline = None, {}
    if source.constants:
        known = np.frombuffer(source.constants.arguments, np.int64).tolist()
        table = out.module.constant(f"[{len(known)} x i64] [{', '.join(f'i64 {word}' for word in known)}]")
        inline = {slot: out.offset(table, "i8", int64(at)) for slot, at, _ in source.constants.placeholders}

    def word_at(byte: int, word_type: str = "i64") -> Term:
        if known and word_type == "i64":
            return int64(known[byte // abi.WORD])
        return out.emit(word_type, f"load {word_type}, {out.offset(_ARGUMENTS, 'i8', int64(byte))}")

    terms, byte = [], 0
    for name, kind in source.kernel.parameters:
        if kind.is_buffer:
            terms += buffer_terms(
                out, inline.get(byte) or word_at(byte, "ptr"), word_at(byte + abi.WORD), name
            )
        elif kind is ParameterKind.BOOL:
            terms.append(out.compare("icmp ne", word_at(byte), 0))
        else:
            terms.append(
                out.cast("bitcast", word_at(byte), "double" if kind is ParameterKind.FLOAT else "i64")
            )
        byte += abi.WORD * (1 + kind.is_buffer)
    return terms
