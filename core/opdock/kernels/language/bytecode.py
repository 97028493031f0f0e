"""Read from any function's bytecode which outer variables it uses, what it means and where it lies."""

import dis
import sys
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

_CACHE, _EXTENDED_ARG, _LOAD_GLOBAL, _LOAD_DEREF = (
    dis.opmap[name] for name in ("CACHE", "EXTENDED_ARG", "LOAD_GLOBAL", "LOAD_DEREF")
)
_LOADS_ATTRIBUTE = {dis.opmap[name] for name in ("LOAD_ATTR", "LOAD_METHOD") if name in dis.opmap}
_ATTRIBUTE_FLAG_BITS = int(sys.version_info >= (3, 12))
"""So many low bits of LOAD_ATTR's argument are flags, and the others number the name."""


class Reference(NamedTuple):
    """A use of a global or closure variable, with the attributes taken from it."""

    line: int
    path: list[str]


def instructions(code: CodeType) -> list[tuple[int, dis.Instruction]]:
    """Return each instruction with its line."""
    line, found = code.co_firstlineno, []
    for instruction in dis.get_instructions(code):
        line = (instruction.positions and instruction.positions.lineno) or line
        found.append((line, instruction))
    return found


def references(code: CodeType) -> list[Reference]:
    """Return each use of a global or closure variable, such as `od.lang.exp`, in order."""
    return _references(code, location(code))


@lru_cache(maxsize=256)
def _references(code: CodeType, location: object) -> list[Reference]:
    """Read the references from the bytes, since every start needs them and `dis` takes ten times as long.

    `location` makes the cache tell apart equal code from different places.
    """
    cells = [name for name in code.co_cellvars if name not in code.co_varnames]
    variables, names, data = (*code.co_varnames, *cells, *code.co_freevars), code.co_names, code.co_code
    found: list[Reference] = []
    line, in_path, extension = code.co_firstlineno, False, 0
    for start, stop, own_line in code.co_lines():
        line = own_line or line
        for offset in range(start, stop, 2):
            if (opcode := data[offset]) == _CACHE:
                continue
            argument, extension = extension | data[offset + 1], 0
            if opcode == _EXTENDED_ARG:
                extension = argument << 8
            elif opcode in (_LOAD_GLOBAL, _LOAD_DEREF):
                name = names[argument >> 1] if opcode == _LOAD_GLOBAL else variables[argument]
                found.append(Reference(line, [name]))
                in_path = True
            elif in_path and opcode in _LOADS_ATTRIBUTE:
                found[-1].path.append(names[argument >> _ATTRIBUTE_FLAG_BITS])
            else:
                in_path = False
    return found


def meaning(code: CodeType) -> tuple[object, ...]:
    """Return the parts of the code that decide what it computes, without its file and lines."""
    signature = code.co_argcount, code.co_kwonlyargcount, code.co_varnames, code.co_freevars
    return code.co_code, code.co_consts, code.co_names, signature


def location(code: CodeType) -> tuple[object, ...]:
    """Return the parts of the code that decide which file and line a failure names."""
    return code.co_filename, code.co_name, code.co_firstlineno, code.co_linetable
