"""Write a whole source: its prelude, each kernel's functions, and their entry points."""

import re
import sys
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from opdock.kernels.emit.dialects import Dialect
from opdock.kernels.emit.effects import Effect, Effects
from opdock.kernels.emit.functions import INDENT, function_text
from opdock.kernels.emit.interface import Entry, Failure
from opdock.kernels.emit.names import Names
from opdock.kernels.emit.statements import Context
from opdock.kernels.emit.structure import Structure
from opdock.kernels.emit.threads import ThreadPlan, has_work_for_threads
from opdock.kernels.ir import BasicBlock, Constant, Function, Module, Op, Type
from opdock.plugin import ALIGNMENT, ArgumentError

WORD_BYTES = 8
_SYMBOL = re.compile(r"(?!od_|OD_|f_)[A-Za-z_]\w*", re.ASCII)


class Source(NamedTuple):
    """What the emitter has written."""

    text: str
    entries: Mapping[str, Entry]
    """The description of each entry point, by its symbol."""


def source(modules: Mapping[str, Module], dialect: Dialect, threads: int = 1) -> Source:
    """Turn kernels into the text of one source file.

    Args:
        modules: The IR of each kernel, from `Program.lower`, by the symbol that its entry point is to have.
            They must have their dtypes, and one vector width. No symbol may be a name that C defines.
        dialect: The language to write.
        threads: How many threads share the lanes and the parallel loops of a block. It must divide the vector
            width, and be 1 unless the dialect has threads. If no kernel has either, the source is for one.

    Returns:
        The text, and what a launch must know of each entry point.

    Raises:
        ArgumentError: If an argument breaks these rules, or the dialect lacks a definition.
        UnsupportedError: If a kernel calls `print` or `breakpoint`.
    """
    width = _checked_width(modules, threads)
    if threads > 1 and not dialect.has_threads:
        raise ArgumentError(f"threads is {threads}, but the dialect {dialect.name!r} has no threads; give 1")
    threads = threads if any(map(has_work_for_threads, modules.values())) else 1
    function_names, failures = Names("f_"), dict[Failure, int]()
    definitions, local_bytes = [], {}
    for symbol, module in modules.items():
        effects = Effects(module)
        context = Context(effects, ThreadPlan(module, effects, threads), failures)
        for function in module.functions:
            context.function_names[function] = function_names.new(function.name)
            definitions.append(function_text(function, context, is_entry=function is module.entry))
        definitions.append("\n".join(_entry_point(symbol, module, context.function_names[module.entry])))
        local_bytes[symbol] = _most_local_bytes(module.entry, effects)
    code = "\n\n".join(definitions)
    prelude = dialect.definitions.needed_by(code, given=("OD_WIDTH", "OD_THREADS"))
    return Source(
        "\n\n".join([f"#define OD_WIDTH {width}\n#define OD_THREADS {threads}", *prelude, code]) + "\n",
        {
            symbol: Entry(threads, WORD_BYTES * width, most, [*failures])
            for symbol, most in local_bytes.items()
        },
    )


def _checked_width(modules: Mapping[str, Module], threads: int) -> int:
    for symbol, module in modules.items():
        if not _SYMBOL.fullmatch(symbol):
            raise ArgumentError(
                f"the symbol is {symbol!r}; give a C identifier that does not begin with od_, OD_ or f_"
            )
        if any(each.type is Type.OPEN_BUFFER for each in module.entry.parameters):
            raise ArgumentError(f"the dtypes of {symbol} are open; give them to Program.lower")
    widths = [*{module.vector_width for module in modules.values()}]
    if len(widths) != 1 or not widths[0] or widths[0].bit_count() != 1:
        raise ArgumentError(
            f"the kernels have the vector widths {widths}; lower one or more, at one power of two"
        )
    if not isinstance(threads, int) or threads < 1 or widths[0] % threads:
        raise ArgumentError(f"threads is {threads!r}; give a divisor of the vector width, {widths[0]}")
    return widths[0]


def _most_local_bytes(entry: Function, effects: Effects) -> int:
    in_loops, total = set[BasicBlock]().union(*Structure(entry).loops.values()), 0
    for block in entry.blocks:
        for each in block.instructions:
            if Effect.TAKES_LOCAL_MEMORY not in effects.of(each):
                continue
            if (
                each.op is not Op.LOCAL
                or block in in_loops
                or not isinstance(size := each.operands[0], Constant)
            ):
                return sys.maxsize
            total += -(-max(size.value, 0) * each.results[0].type.dtype.itemsize // ALIGNMENT) * ALIGNMENT
    return total


def _entry_point(symbol: str, module: Module, function_name: str) -> Iterator[str]:
    parameters, arguments, word = ["OD_ENTRY_PARAMETERS"], ["&block"], 0
    for each in module.entry.parameters:
        parameters += [f"OD_BUFFER_PARAMETER({word})"] * each.type.is_buffer
        arguments.append(f"OD_{'BUFFER' if each.type.is_buffer else each.type.name}_ARGUMENT({word})")
        word += 1 + each.type.is_buffer
    yield f"OD_ENTRY {symbol}({' '.join(parameters)}) {{"
    yield f"{INDENT}OD_ENTER(block);"
    yield f"{INDENT}{function_name}({', '.join(arguments)});"
    yield f"{INDENT}OD_LEAVE(block);"
    yield "}"
