"""Lower a call, by the kind of value that is called."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from opdock.kernels.ir.lowering import blocks, buffers, builtins, vectors
from opdock.kernels.ir.lowering.builder import Builder
from opdock.kernels.ir.lowering.symbolic import (
    BLOCK,
    NONE,
    PRINTABLE,
    Failure,
    Items,
    Method,
    RefusalError,
    Static,
    Symbolic,
    constant,
    describe,
)
from opdock.kernels.ir.nodes import Constant
from opdock.kernels.ir.operations import Op
from opdock.kernels.language.blocks import Block, Out
from opdock.kernels.language.freezing import FrozenFunction, is_named_tuple_class
from opdock.plugin import LanguagePart

_PARTS = {
    LanguagePart.EXTENDED_SYNTAX: ("divmod", "len", "reversed", "math.log2"),
    LanguagePart.PARALLEL_LOOPS: ("block.parallel",),
    LanguagePart.MORE_ATOMICS: ("atomic_max", "atomic_min", "atomic_exchange", "atomic_cas"),
    LanguagePart.DOT_PRODUCTS: (
        *("load_quads", "splat_quad", "store_quads"),
        *("lang.dot_u8", "lang.dot_s8", "lang.dot_small"),
    ),
    LanguagePart.LANES: ("block.lane_numbers", "lang.shift_lanes", "lang.cumsum_lanes"),
    LanguagePart.MASKED_MEMORY: ("gather", "gather_int", "scatter"),
    LanguagePart.VECTOR_MATH: ("lang.floor", "lang.round"),
}
_PART_OF_FUNCTION = {name: part for part, names in _PARTS.items() for name in names}


def call(
    builder: Builder, callee: Symbolic, arguments: Sequence[Symbolic], keywords: Mapping[str, Symbolic]
) -> Any:
    """Return the result of a call."""
    match callee:
        case Method(owner, name) if owner is BLOCK:
            _prepare(builder, f"block.{name}", getattr(Block, name), 1, arguments, keywords)
            return blocks.METHODS[name](builder, *arguments)
        case Method(buffer, name):
            _prepare(builder, name, getattr(Out, name), 1, arguments, keywords)
            return buffers.METHODS[name](builder, buffer, *arguments)
        case Static(FrozenFunction() as function):
            return builder.kernel.call(builder, function, arguments, keywords)
        case Static(np.dtype()):
            raise RefusalError(
                "a dtype cannot be called; use float() or int(), and let the store round the value"
            )
        case Static(function) if callable(function):
            return _call_known(builder, function, arguments, keywords)
        case _ if callee is PRINTABLE:
            return builder.printable()
    raise RefusalError(f"{describe(callee)} cannot be called; leave out the parentheses")


def _call_known(
    builder: Builder, function: Any, arguments: Sequence[Symbolic], keywords: Mapping[str, Symbolic]
) -> Symbolic:
    """Lower a call of a function or a class that is not written in the kernel language."""
    if function is print or function is breakpoint:
        builder.emit_effect(Op.DEBUG)
        return NONE
    if is_named_tuple_class(function):
        builder.need(LanguagePart.EXTENDED_SYNTAX)
        return Items(bound(function.__name__, inspect.signature(function), arguments, keywords), function)
    if isinstance(function, type) and issubclass(function, Exception):
        return exception(function, [*arguments, *keywords.values()])
    package = {"builtins": "", "math": "math."}.get(function.__module__, "lang.")
    name = package + function.__name__
    if function in vectors.FUNCTIONS:
        _prepare(builder, name, function, 0, arguments, keywords)
        return vectors.FUNCTIONS[function](builder, name, *arguments)
    _prepare(builder, name, builtins.FUNCTIONS[function], 2, arguments, keywords)
    return builtins.FUNCTIONS[function](builder, name, *arguments)


def exception(kind: type[Exception], arguments: Sequence[Symbolic]) -> Failure:
    """Return the exception of a built-in class with these arguments."""
    constants = [each.value for each in arguments if isinstance(each, Static | Constant)]
    if len(constants) < len(arguments):
        raise RefusalError(
            'an exception\'s message must be a constant; to show integers, call block.fail("got {}", n)'
        )
    try:
        return Failure(f"{kind.__name__}: {kind(*constants)}")
    except TypeError as error:
        raise RefusalError(f"{kind.__name__} cannot be made so ({error}); raise a ValueError") from None


def bound(
    name: str, signature: inspect.Signature, arguments: Sequence[Symbolic], keywords: Mapping[str, Symbolic]
) -> tuple[Symbolic, ...]:
    """Return the value of each parameter in a call, where defaults are frozen Python values."""
    try:
        given = signature.bind(*arguments, **keywords).arguments
    except TypeError as error:
        parameters = ", ".join(signature.parameters) or "nothing"
        raise RefusalError(f"the call of {name} is wrong: {error}; it takes {parameters}") from None
    return tuple(given.get(key) or constant(each.default) for key, each in signature.parameters.items())


def _prepare(
    builder: Builder,
    name: str,
    declaration: Callable[..., Any],
    skipped: int,
    arguments: Sequence[Symbolic],
    keywords: Mapping[str, Symbolic],
) -> None:
    """Check a call against a declaration's parameters after the `skipped` ones, and note its part."""
    if name in _PART_OF_FUNCTION:
        builder.need(_PART_OF_FUNCTION[name])
    least, most, spelling = _parameters(declaration, skipped)
    if keywords:
        raise RefusalError(f"{name} takes its arguments by position; write {name}({spelling})")
    if not least <= len(arguments) <= most:
        raise RefusalError(f"{name} got {len(arguments)} argument(s); in a kernel, write {name}({spelling})")


@cache
def _parameters(declaration: Callable[..., Any], skipped: int) -> tuple[int, float, str]:
    """Return the least and the most arguments that a function takes, and how they are written."""
    parameters = [*inspect.signature(declaration).parameters.values()][skipped:]
    plain = [each for each in parameters if each.kind is not each.VAR_POSITIONAL]
    words = [each.name if each.default is each.empty else f"[{each.name}]" for each in plain]
    least = sum(each.default is each.empty for each in plain)
    if len(plain) < len(parameters):
        return least, float("inf"), ", ".join([*words, "..."])
    return least, len(plain), ", ".join(words)
