"""Teach Numba a function, with one rule for both its typing and its lowering."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import imputils, types
from numba.core.typing import templates

I32, I64 = ir.IntType(32), ir.IntType(64)
F32, F64 = ir.FloatType(), ir.DoubleType()
POINTER = ir.IntType(8).as_pointer()


class Emitter:
    """What a rule emits code with."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> None:
        self.context = context
        self.builder = builder
        self.values = values
        self._types = signature.args

    def integers(self) -> list[Any]:
        """Return the call's arguments as int64 values."""
        pairs = zip(self.values, self._types, strict=True)
        return [self.context.cast(self.builder, value, kind, types.int64) for value, kind in pairs]

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        """Call an LLVM intrinsic or a C function."""
        module = self.builder.module
        prototype = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(module.globals.get(name) or ir.Function(module, prototype, name), arguments)


class Resolved(NamedTuple):
    """A rule's answer: the type of the result, and how to compute it."""

    result: Any
    emit: Callable[[Emitter], Any]


def function_type(key: Any, rule: Callable[..., Resolved]) -> Any:
    """Define the calls of `key` by a rule that takes the arguments' types, and return its Numba type."""

    def typing(_: object, arguments: Sequence[Any], keywords: object) -> Any:
        kinds = [*map(types.unliteral, arguments)]
        return templates.signature(rule(*kinds).result, *kinds)

    def lowering(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        resolved = rule(*signature.args)
        value = resolved.emit(Emitter(context, builder, signature, values))
        return context.get_dummy_value() if resolved.result is types.none else value

    imputils.lower_builtin(key, types.VarArg(types.Any))(lowering)
    members = {"key": staticmethod(key), "generic": typing}
    return types.Function(type("Template", (templates.AbstractTemplate,), members))
