"""Turn compiled functions into a relocatable object that needs neither Numba nor Python."""

import pickle
import re
from collections.abc import Collection, Iterable
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from opdock.plugin import CompileError
from opdock_numba_fast import machine
from opdock_numba_fast.compiler.float16 import add_missing_conversions

_C_LIBRARY = re.compile(
    r"llvm\..*|pthread_\w+|sched_\w+|clock_gettime"
    r"|cos|erf|exp|exp2|expm1|floor|fmod|ldexp|log|log1p|pow|sin|sqrt|tanh"
)
_PICKLED = re.compile(r'^@\.const\.pickledata\.([0-9a-f]+) = .*? c"(.*)"', re.MULTILINE)
_RECORD = re.compile(r"^(@\.const\.picklebuf\.\S+) = .*?@\.const\.pickledata\.([0-9a-f]+).*$", re.MULTILINE)


def emit_object(
    name: str,
    entries: ir.Module,
    libraries: Iterable[Any],
    symbols: Collection[str],
    uses_python: bool = False,
) -> bytes:
    """Link the entry points with the Numba libraries that they call, and optimise the whole."""
    module = llvm.parse_assembly(str(entries))
    for library in libraries:
        module.link_in(library._get_module_for_linking(), preserve=True)
    module = llvm.parse_assembly(_with_plain_messages(str(module)))
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name not in symbols:
            value.linkage = "private"  # Numba numbers its names, and those would differ from run to run
    target = _target_machine()
    module.triple, module.data_layout = target.triple, str(target.target_data)
    passes = llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(module, passes)
    needed = [value.name for value in (*module.functions, *module.global_variables) if value.is_declaration]
    if not uses_python and (foreign := [symbol for symbol in needed if not _C_LIBRARY.fullmatch(symbol)]):
        raise CompileError(
            f"{name} needs the Python runtime ({foreign[0]}); use only numbers, buffers and vectors"
        )
    add_missing_conversions(module)
    return bytes(target.emit_object(module))


def _target_machine() -> Any:
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(
        machine.cpu_name(), machine.cpu_features(), opt=3, reloc="pic", codemodel="small"
    )


def _with_plain_messages(assembly: str) -> str:
    """A failing Numba function points at a pickled exception. Make it point at a C string instead."""
    pickles = {digest: _unescaped(text) for digest, text in _PICKLED.findall(assembly)}

    def as_string(record: re.Match[str]) -> str:
        text = _message(*pickle.loads(pickles[record[2]])).replace("\0", " ").encode(errors="replace") + b"\0"
        escaped = "".join(f"\\{byte:02X}" for byte in text)
        return f'{record[1]} = internal constant [{len(text)} x i8] c"{escaped}"'

    return _RECORD.sub(as_string, assembly)


def _unescaped(text: str) -> bytes:
    return re.sub(
        rb"\\(\\|..)", lambda code: b"\\" if code[1] == b"\\" else bytes([int(code[1], 16)]), text.encode()
    )


def _message(kind: type[Exception], arguments: tuple[object, ...], place: tuple[str, str, int] | None) -> str:
    """The reason, then on a last line of its own, where it arose."""
    reason = str(kind(*arguments)) if kind is Exception else f"{kind.__name__}: {kind(*arguments)}"
    return reason + "\n" + (f", at {place[1]}:{place[2]}" if place else "")
