"""Read a function's bytecode, so that a kernel needs no source text."""

import dis
import inspect
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

_UNSUPPORTED_OPCODES = {
    "a list": ("BUILD_LIST",),
    "a dict": ("BUILD_MAP", "BUILD_CONST_KEY_MAP"),
    "a set": ("BUILD_SET",),
    "a slice": ("BUILD_SLICE", "BINARY_SLICE", "STORE_SLICE"),
    "a nested function, lambda or comprehension": ("MAKE_FUNCTION",),
    "an import": ("IMPORT_NAME",),
    "a generator": ("RETURN_GENERATOR",),
    "try or with": ("PUSH_EXC_INFO", "BEFORE_WITH"),
    "assigning to a global, a closure variable or an attribute": (
        "STORE_GLOBAL",
        "STORE_DEREF",
        "STORE_ATTR",
    ),
    "del": ("DELETE_SUBSCR", "DELETE_ATTR", "DELETE_GLOBAL", "DELETE_FAST"),
    "the operator `is`": ("IS_OP",),
    "unpacking with *": ("CALL_FUNCTION_EX", "UNPACK_EX"),
}
_CONSTRUCT_OF_OPCODE = {opcode: name for name, opcodes in _UNSUPPORTED_OPCODES.items() for opcode in opcodes}


class Reference(NamedTuple):
    """A use of a global or closure variable, with the attributes taken from it."""

    line: int
    path: list[str]


@lru_cache(maxsize=256)
def _instructions(code: CodeType, location: object) -> list[tuple[int, dis.Instruction]]:
    """Return each instruction with its line. In the cache, `location` tells equal code apart."""
    line, found = code.co_firstlineno, []
    for instruction in dis.get_instructions(code):
        line = (instruction.positions and instruction.positions.lineno) or line
        if instruction.opname != "EXTENDED_ARG":
            found.append((line, instruction))
    return found


def unsupported_constructs(code: CodeType) -> Iterator[tuple[int, str]]:
    """Yield the line and name of each construct that the kernel language lacks."""
    if code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
        yield code.co_firstlineno, "a parameter with * or **"
    for line, instruction in _instructions(code, location(code)):
        if instruction.argval == "@pytest_ar":
            yield (
                line,
                "an assert that pytest has rewritten (call block.fail, or move the kernel out of the test)",
            )
    for line, instruction in _instructions(code, location(code)):
        captures_variable = instruction.opname == "STORE_DEREF" and instruction.argval in code.co_cellvars
        if instruction.opname in _CONSTRUCT_OF_OPCODE and not captures_variable:
            yield line, _CONSTRUCT_OF_OPCODE[instruction.opname]
        elif instruction.opname == "BINARY_OP" and instruction.argrepr.startswith("**"):
            yield line, "the operator ** (multiply, or call math.pow)"


def literals(code: CodeType) -> Iterator[tuple[int, object]]:
    """Yield the line and value of each constant that the code loads."""
    for line, instruction in _instructions(code, location(code)):
        if instruction.opname in ("LOAD_CONST", "RETURN_CONST"):
            yield line, instruction.argval


def references(code: CodeType) -> list[Reference]:
    """Return each use of a global or closure variable, such as `od.lang.exp`, in order."""
    found: list[Reference] = []
    in_path = False
    for line, instruction in _instructions(code, location(code)):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            found.append(Reference(line, [instruction.argval]))
            in_path = True
        elif in_path and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            found[-1].path.append(instruction.argval)
        else:
            in_path = False
    return found


def attributes(code: CodeType) -> Iterator[tuple[int, str]]:
    """Yield the line and name of each attribute that is taken from a local variable or a call's result."""
    in_path = False
    for line, instruction in _instructions(code, location(code)):
        if instruction.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
            in_path = instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF")
        elif not in_path:
            in_path = True
            yield line, instruction.argval


def meaning(code: CodeType) -> tuple[object, ...]:
    """Return the parts of the code that decide what it computes, without its file and lines."""
    signature = code.co_argcount, code.co_kwonlyargcount, code.co_varnames, code.co_freevars
    return code.co_code, code.co_consts, code.co_names, signature


def location(code: CodeType) -> tuple[object, ...]:
    """Return the parts of the code that decide which file and line a failure names."""
    return code.co_filename, code.co_name, code.co_firstlineno, code.co_linetable
