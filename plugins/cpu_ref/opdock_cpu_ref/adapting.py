"""Swap a kernel's constants and built-in functions for those that check their integers."""

import dis
import math
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any

from opdock import lang
from opdock.kernels import STAND_INS
from opdock_cpu_ref.integers import Range, checked, plain, progress
from opdock_cpu_ref.operators import Operators
from opdock_cpu_ref.unsigned import LargeUnsigned


def with_checked_integers(function: FunctionType) -> FunctionType:
    """Adapt a function of a `Program`. It is a private copy, so its names and constants can be changed."""
    code = _rewritten(function.__code__)
    function.__code__ = code.replace(co_consts=checked(code.co_consts))
    function.__defaults__ = tuple(map(_adapted, function.__defaults__ or ())) or None
    for names in (function.__globals__, function.__kwdefaults__ or {}):
        _adapt_names(names)
    for cell in function.__closure__ or ():
        cell.cell_contents = _adapted(cell.cell_contents)
    return function


def _rewritten(code: CodeType) -> CodeType:
    """Return code whose integers are all among its constants, and whose `**` and `in` are the language's."""
    if not any(
        each.opname in ("LOAD_SMALL_INT", "CONTAINS_OP") or each.argrepr in ("**", "**=")
        for each in dis.get_instructions(code)
    ):
        return code
    from bytecode import BinaryOp, Bytecode, Instr  # slow to import

    instructions = Bytecode.from_code(code)
    rewritten: list[Any] = []
    for each in instructions:
        if isinstance(each, Instr):
            is_power = each.name == "BINARY_OP" and each.arg in (BinaryOp.POWER, BinaryOp.INPLACE_POWER)
            if each.name == "LOAD_SMALL_INT":
                each.set("LOAD_CONST", each.arg)
            elif is_power or each.name == "CONTAINS_OP":
                rewritten.append(Instr("BUILD_TUPLE", 2, location=each.location))
                rewritten.append(Instr("LOAD_CONST", Operators(), location=each.location))
        rewritten.append(each)
    instructions[:] = rewritten
    return instructions.to_code()


def _adapt_names(names: dict[str, Any]) -> None:
    names.update({name: _adapted(value) for name, value in names.items() if name != "__builtins__"})


def _adapted(value: Any) -> Any:
    if isinstance(value, ModuleType):
        _adapt_names(vars(value))
    if isinstance(value, type) and issubclass(value, tuple):  # a named tuple's defaults are plain numbers
        return lambda *items, **named: checked(value(*items, **named))
    return _FUNCTIONS.get(value, value) if callable(value) else checked(value)


def _on_plain_values(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments: checked(function(*map(plain, arguments)))


def _rounding(function: Callable[..., Any]) -> Callable[..., Any]:
    """A large uint64 is whole already, and must stay marked."""

    def rounded(*arguments: Any) -> Any:
        if len(arguments) == 1 and type(arguments[0]) is LargeUnsigned:
            return arguments[0]
        return checked(function(*map(plain, arguments)))

    return rounded


def _wrapping(function: Callable[..., int]) -> Callable[..., Any]:
    """Arithmetic modulo 2**64 is the same for signed and unsigned operands."""
    return lambda *arguments: checked(
        function(*(each.low_bits() if type(each) is LargeUnsigned else plain(each) for each in arguments))
    )


def _print(*values: object, **options: Any) -> None:
    if not progress.is_muted:
        print(*values, **options)


_FUNCTIONS: dict[object, object] = {
    range: Range,
    print: _print,
    divmod: lambda a, b: (a // b, a % b),
    len: lambda items: checked(len(items)),
    reversed: lambda items: items[::-1],  # unlike Python's iterator, this can be looped over again
    **{each: _on_plain_values(each) for each in (lang.sum_lanes, lang.max_lanes)},
    **{function: _on_plain_values(function) for function in STAND_INS.values()},
    **{STAND_INS[each]: _rounding(STAND_INS[each]) for each in (int, round, math.floor, math.ceil)},
    **{each: _wrapping(each) for each in (lang.wrapping_add, lang.wrapping_sub, lang.wrapping_mul)},
}
