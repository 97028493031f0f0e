"""Decode a function's bytecode into a few stack operations that are the same for every Python version.

A kernel thus needs no source text. CPython's placeholder for an absent `self` is left out, so a call finds
just its function and its arguments on the stack.
"""

import dis
import enum
import inspect
import sys
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

from opdock.kernels.language import advice, bytecode


class Action(enum.Enum):
    """What a step does. Each docstring says what the step's argument is."""

    LOAD_LOCAL = enum.auto()
    STORE_LOCAL = enum.auto()
    LOAD_GLOBAL = enum.auto()
    """The name of a global or of a closure variable."""
    LOAD_CONSTANT = enum.auto()
    LOAD_ATTRIBUTE = enum.auto()
    LOAD_ITEM = enum.auto()
    STORE_ITEM = enum.auto()
    UNARY = enum.auto()
    """The operator as it is written, or "bool"."""
    BINARY = enum.auto()
    """The operator as it is written. An augmented assignment has the plain one."""
    CALL = enum.auto()
    """The number of arguments, and the keywords of the last ones."""
    MAKE_TUPLE = enum.auto()
    MAKE_TEXT = enum.auto()
    """The number of values that a piece of an f-string takes from the stack."""
    UNPACK = enum.auto()
    COPY = enum.auto()
    """The place of a value on the stack, where the top is 1."""
    SWAP = enum.auto()
    POP = enum.auto()
    ITERATE = enum.auto()
    NEXT_ITEM = enum.auto()
    """None. It pushes the next item, or else pops the iterator and jumps."""
    JUMP = enum.auto()
    JUMP_IF = enum.auto()
    """The truth value at which it jumps."""
    RETURN = enum.auto()
    RAISE = enum.auto()

    __hash__ = object.__hash__  # an enum's own runs Python


class Step(NamedTuple):
    """One operation of the stack machine."""

    action: Action
    argument: Any
    line: int
    target: int | None = None
    """The number of the step that it may jump to."""


_IGNORED = {
    *("CACHE", "COPY_FREE_VARS", "END_FOR", "EXTENDED_ARG", "NOP", "NOT_TAKEN", "PRECALL", "PUSH_NULL"),
    *("CONVERT_VALUE", "RESUME"),
}
_SAME_ARGUMENT = {
    **dict.fromkeys(["LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_FAST_CHECK"], Action.LOAD_LOCAL),
    **dict.fromkeys(["LOAD_GLOBAL", "LOAD_DEREF"], Action.LOAD_GLOBAL),
    **dict.fromkeys(["LOAD_CONST", "LOAD_SMALL_INT"], Action.LOAD_CONSTANT),
    **dict.fromkeys(["LOAD_ATTR", "LOAD_METHOD"], Action.LOAD_ATTRIBUTE),
    **dict.fromkeys(["POP_TOP", "POP_ITER"], Action.POP),
    "STORE_FAST": Action.STORE_LOCAL,
    "BINARY_SUBSCR": Action.LOAD_ITEM,
    "STORE_SUBSCR": Action.STORE_ITEM,
    "BUILD_TUPLE": Action.MAKE_TUPLE,
    "BUILD_STRING": Action.MAKE_TEXT,
    "UNPACK_SEQUENCE": Action.UNPACK,
    "COPY": Action.COPY,
    "SWAP": Action.SWAP,
    "GET_ITER": Action.ITERATE,
    "RETURN_VALUE": Action.RETURN,
}
_FIXED_ARGUMENT = {
    "UNARY_NEGATIVE": (Action.UNARY, "-"),
    "UNARY_POSITIVE": (Action.UNARY, "+"),
    "UNARY_INVERT": (Action.UNARY, "~"),
    "UNARY_NOT": (Action.UNARY, "not"),
    "TO_BOOL": (Action.UNARY, "bool"),
    "FORMAT_SIMPLE": (Action.MAKE_TEXT, 1),
    "FORMAT_WITH_SPEC": (Action.MAKE_TEXT, 2),
    "LOAD_ASSERTION_ERROR": (Action.LOAD_CONSTANT, AssertionError),
}
_TWO_VARIABLES = {
    "LOAD_FAST_LOAD_FAST": (Action.LOAD_LOCAL, Action.LOAD_LOCAL),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": (Action.LOAD_LOCAL, Action.LOAD_LOCAL),
    "STORE_FAST_LOAD_FAST": (Action.STORE_LOCAL, Action.LOAD_LOCAL),
    "STORE_FAST_STORE_FAST": (Action.STORE_LOCAL, Action.STORE_LOCAL),
}
_POPS_AFTER_A_LOOP = sys.version_info >= (3, 13)
"""Whether an instruction after END_FOR pops the iterator, which NEXT_ITEM has done already."""
_HAS_FORMAT_SPECIFICATION = 4
"""This bit is in the argument of FORMAT_VALUE."""


def decode(code: CodeType) -> tuple[Step, ...]:
    """Return a function's steps, or raise `CompileError` for a construct that the language lacks."""
    return _decode(code, bytecode.location(code))


@lru_cache(maxsize=512)
def _decode(code: CodeType, location: object) -> tuple[Step, ...]:
    """Return the steps. `location` makes the cache tell apart equal code from different places."""
    if code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
        raise advice.foreign_construct(code.co_filename, [(code.co_firstlineno, advice.STARRED_PARAMETER)])
    decoder, foreign = _Decoder(code), []
    for line, instruction in bytecode.instructions(code):
        if instruction.argval == "@pytest_ar":
            raise advice.foreign_construct(code.co_filename, [(line, advice.REWRITTEN_ASSERT)])
        if not decoder.add(instruction, line):
            is_captured = instruction.opname == "STORE_DEREF" and instruction.argval in code.co_cellvars
            foreign.append((line, "MAKE_CELL" if is_captured else instruction.opname))
    if foreign:
        raise advice.foreign_construct(code.co_filename, foreign)
    return tuple(
        step if step.target is None else step._replace(target=decoder.step_at[step.target])
        for step in decoder.steps
    )


class _Decoder:
    """Collects steps, whose targets are still offsets into the bytecode."""

    def __init__(self, code: CodeType) -> None:
        self.steps: list[Step] = []
        self.step_at: dict[int, int] = {}
        self._code = code
        self._keywords: tuple[str, ...] = ()
        self._previous = ""
        self._line = 0
        self._is_in_assertion = False

    def add(self, instruction: dis.Instruction, line: int) -> bool:
        """Add an instruction's steps, and return whether the language has it."""
        name, argument, previous = instruction.opname, instruction.argval, self._previous
        self.step_at[instruction.offset] = len(self.steps)
        self._previous, self._line = name, line
        if name in _IGNORED:
            return True
        if previous == "END_FOR" and _SAME_ARGUMENT.get(name) is Action.POP and _POPS_AFTER_A_LOOP:
            return True
        if name == "LOAD_COMMON_CONSTANT" and instruction.argrepr == "AssertionError":
            name = "LOAD_ASSERTION_ERROR"
        if name == "CALL_INTRINSIC_1":
            name = instruction.argrepr.removeprefix("INTRINSIC_")
        self._is_in_assertion |= name == "LOAD_ASSERTION_ERROR"
        if name in _SAME_ARGUMENT:
            self._step(_SAME_ARGUMENT[name], argument)
        elif name in _FIXED_ARGUMENT:
            self._step(*_FIXED_ARGUMENT[name])
        elif name in _TWO_VARIABLES:
            for action, variable in zip(_TWO_VARIABLES[name], argument, strict=True):
                self._step(action, variable)
        elif "JUMP" in name or name == "FOR_ITER":
            self._add_jump(name, argument)
        else:
            return self._add_other(name, instruction)
        return True

    def _add_jump(self, name: str, target: int) -> None:
        if name == "FOR_ITER":
            self._step(Action.NEXT_ITEM, None, target)
        elif name.endswith("NONE"):
            self._step(Action.LOAD_CONSTANT, None)
            self._step(Action.BINARY, "is")
            self._step(Action.JUMP_IF, "NOT_NONE" not in name, target)
        elif name.endswith("OR_POP"):
            self._step(Action.COPY, 1)
            self._step(Action.JUMP_IF, "TRUE" in name, target)
            self._step(Action.POP, None)
        elif "_IF_" in name:
            self._step(Action.JUMP_IF, "TRUE" in name, target)
        else:
            self._step(Action.JUMP, None, target)

    def _add_other(self, name: str, instruction: dis.Instruction) -> bool:
        number = instruction.arg or 0
        match name:
            case "BINARY_OP" if instruction.argrepr == "[]":
                self._step(Action.LOAD_ITEM, None)
            case "BINARY_OP":
                self._step(Action.BINARY, instruction.argrepr.removesuffix("="))
            case "COMPARE_OP":
                self._step(Action.BINARY, instruction.argval)
            case "CONTAINS_OP" | "IS_OP":
                self._step(Action.BINARY, "is" if name == "IS_OP" else "in")
                if number:
                    self._step(Action.UNARY, "not")
            case "KW_NAMES":
                self._keywords = self._code.co_consts[number]
            case "CALL" | "CALL_KW":
                keywords = self.steps.pop().argument if name == "CALL_KW" else self._keywords
                self._step(Action.CALL, (number, keywords))
                self._keywords = ()
            case "FORMAT_VALUE":
                self._step(Action.MAKE_TEXT, 2 if number & _HAS_FORMAT_SPECIFICATION else 1)
            case "RETURN_CONST":
                self._step(Action.LOAD_CONSTANT, instruction.argval)
                self._step(Action.RETURN, None)
            case "RAISE_VARARGS" if number == 1:
                # CPython passes an assertion's message in the place of `self`, and does not count it.
                if self._is_in_assertion and self.steps[-1].action is Action.CALL:
                    self.steps[-1] = self.steps[-1]._replace(argument=(1, ()))
                self._is_in_assertion = False
                self._step(Action.RAISE, None)
            case _:
                return False
        return True

    def _step(self, action: Action, argument: object, target: int | None = None) -> None:
        self.steps.append(Step(action, argument, self._line, target))
