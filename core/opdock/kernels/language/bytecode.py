"""Read from any function's bytecode which outer variables it uses, what it means and where it lies."""

import dis
from functools import lru_cache
from types import CodeType
from typing import NamedTuple


class Reference(NamedTuple):
    """A use of a global or closure variable, with the attributes taken from it."""

    line: int
    path: list[str]


def instructions(code: CodeType) -> list[tuple[int, dis.Instruction]]:
    """Return each instruction with its line."""
    return _instructions(code, location(code))


@lru_cache(maxsize=256)
def _instructions(code: CodeType, location: object) -> list[tuple[int, dis.Instruction]]:
    """Return the instructions. `location` makes the cache tell apart equal code from different places."""
    line, found = code.co_firstlineno, []
    for instruction in dis.get_instructions(code):
        line = (instruction.positions and instruction.positions.lineno) or line
        found.append((line, instruction))
    return found


def references(code: CodeType) -> list[Reference]:
    """Return each use of a global or closure variable, such as `od.lang.exp`, in order."""
    found: list[Reference] = []
    in_path = False
    for line, instruction in instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            found.append(Reference(line, [instruction.argval]))
            in_path = True
        elif in_path and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            found[-1].path.append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            in_path = False
    return found


def meaning(code: CodeType) -> tuple[object, ...]:
    """Return the parts of the code that decide what it computes, without its file and lines."""
    signature = code.co_argcount, code.co_kwonlyargcount, code.co_varnames, code.co_freevars
    return code.co_code, code.co_consts, code.co_names, signature


def location(code: CodeType) -> tuple[object, ...]:
    """Return the parts of the code that decide which file and line a failure names."""
    return code.co_filename, code.co_name, code.co_firstlineno, code.co_linetable
