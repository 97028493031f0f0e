"""Word the errors for a kernel that uses a name or a construct which the language lacks."""

import difflib
import math
from collections.abc import Sequence
from types import ModuleType

from opdock.kernels.language import lang
from opdock.plugin import CompileError

STARRED_PARAMETER, REWRITTEN_ASSERT = "STARRED_PARAMETER", "REWRITTEN_ASSERT"
"""These stand beside the names of opcodes, for constructs that have no opcode of their own."""

_CONSTRUCTS = {
    ("a list, or a * in a tuple,", "use tuples, which + joins, or block.local for items that change"): (
        "BUILD_LIST",
    ),
    ("a dict", "use a named tuple"): ("BUILD_MAP", "BUILD_CONST_KEY_MAP"),
    ("a set", "use a tuple"): ("BUILD_SET",),
    ("a slice", "loop over a range of indices, or load a buffer's elements as a vector"): (
        "BUILD_SLICE",
        "BINARY_SLICE",
        "STORE_SLICE",
    ),
    ("a nested function, lambda or comprehension", "define a function outside, or write a loop"): (
        "MAKE_FUNCTION",
        "LOAD_FAST_AND_CLEAR",
    ),
    ("an import", "import at the top of the file"): ("IMPORT_NAME",),
    ("a generator", "write a loop"): ("RETURN_GENERATOR",),
    ("try or with", "test the condition with `if`"): ("PUSH_EXC_INFO", "BEFORE_WITH"),
    ("assigning to a global, a closure variable or an attribute", "store the value in a buffer"): (
        "STORE_GLOBAL",
        "STORE_DEREF",
        "STORE_ATTR",
    ),
    ("a pattern other than a constant", "unpack the value, and use `if`"): ("MATCH_SEQUENCE", "MATCH_CLASS"),
    ("del", "leave it out"): ("DELETE_SUBSCR", "DELETE_ATTR", "DELETE_GLOBAL", "DELETE_FAST"),
    ("unpacking with *", "name each item"): ("CALL_FUNCTION_EX", "UNPACK_EX"),
    ("a raise with `from`, or with no exception", "raise one with a constant message"): ("RAISE_VARARGS",),
    ("a parameter with * or **", "pass a tuple"): (STARRED_PARAMETER,),
    ("an assert that pytest has rewritten", "call block.fail, or move the kernel out of the test"): (
        REWRITTEN_ASSERT,
    ),
}
_CONSTRUCT_OF_OPCODE = {opcode: construct for construct, opcodes in _CONSTRUCTS.items() for opcode in opcodes}
_SUBSTITUTES = {
    **dict.fromkeys(["enumerate", "zip"], "loop over range(len(items)), and index them"),
    **dict.fromkeys(["sum", "prod", "any", "all"], "write a loop, or call lang.sum_lanes on a vector"),
    "pow": "write a ** b",
    "a literal": "write a number, or a tuple of them",
}
_ANY_OTHER = "this construct", "write it with assignments, `if`, `while` and `for`"


def foreign_construct(filename: str, opcodes: Sequence[tuple[int, str]]) -> CompileError:
    """Return the error for code with these lines and opcodes. It names the first that says something."""
    line, opcode = next((each for each in opcodes if each[1] in _CONSTRUCT_OF_OPCODE), opcodes[0])
    construct, remedy = _CONSTRUCT_OF_OPCODE.get(opcode, _ANY_OTHER)
    return CompileError(f"{filename}:{line}: {construct} is outside the kernel language; {remedy}")


def substitute_for(name: str, value: object) -> str:
    """Return what to write in place of a global or an attribute that a kernel may not use."""
    last = name.rpartition(".")[2]
    if isinstance(value, ModuleType):
        return f"Name the module where it is used, as in {value.__name__}.something. "
    if isinstance(value, type) and issubclass(value, tuple):
        return "A named tuple may not override its operators or fields, and its defaults must be numbers. "
    if last in _SUBSTITUTES:
        return f"Instead, {_SUBSTITUTES[last]}. "
    others = [f"{module}.{last}" for module, has in (("math", math), ("lang", lang)) if hasattr(has, last)]
    if others := [each for each in others if each != name]:
        return f"Try {' or '.join(others)}. "
    return "Compute it outside the kernel, and use the number from a global or a parameter. "


def missing_from_module(module: ModuleType, name: str) -> str:
    """Return the message for a name that a module lacks, with what to write in its place."""
    if module is lang:
        functions = ", ".join(each for each in lang.__all__ if each.islower())
        for_scalars = f". For a scalar, call math.{name}" if hasattr(math, name) else ""
        return f"od.lang has no {name}; its functions are {functions}{for_scalars}"
    similar = difflib.get_close_matches(name, dir(module), 1)
    advice = f"did you mean {similar[0]}?" if similar else "check the name"
    return f"the module {module.__name__} has no {name}; {advice}"
