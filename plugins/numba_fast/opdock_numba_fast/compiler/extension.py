"""Teach Numba a function, a method or an attribute, with one rule for both its typing and its lowering."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import errors, imputils, types
from numba.core.typing import templates

REFUSAL_START, REFUSAL_END = "<<opdock:", ":opdock>>"

I1, I8, I32, I64 = map(ir.IntType, (1, 8, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
POINTER = I8.as_pointer()


def constant_lanes(element: Any, values: Any) -> Any:
    values = list(values)
    return ir.Constant(ir.VectorType(element, len(values)), values)


def splat(builder: Any, value: Any, width: int) -> Any:
    empty = ir.Constant(ir.VectorType(value.type, width), ir.Undefined)
    return builder.shuffle_vector(
        builder.insert_element(empty, value, I32(0)), empty, constant_lanes(I32, [0] * width)
    )


class Emitter:
    """What a rule emits code with."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> None:
        self.context = context
        self.builder = builder
        self.types = signature.args
        self.values = values

    def integer(self, position: int) -> Any:
        return self.context.cast(self.builder, self.values[position], self.types[position], types.int64)

    def real(self, position: int) -> Any:
        return self.context.cast(self.builder, self.values[position], self.types[position], types.float64)

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        """Call an LLVM intrinsic or a C function."""
        module = self.builder.module
        prototype = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(module.globals.get(name) or ir.Function(module, prototype, name), arguments)

    def fail_if(self, condition: Any, message: str) -> None:
        with self.builder.if_then(condition, likely=False):
            self.context.call_conv.return_user_exc(self.builder, Exception, (message,), self.builder.location)


class Resolved(NamedTuple):
    """A rule's answer: the type of the result, and how to compute it."""

    result: Any
    emit: Callable[[Emitter], Any]


Rule = Callable[..., Resolved | None]
"""Takes the arguments' Numba types. None leaves the call to other rules."""


def refuse(message: str) -> Any:
    """A typing error whose message can be found again in Numba's report."""
    return errors.TypingError(f"{REFUSAL_START}{message}{REFUSAL_END}")


def is_integer(kind: Any) -> bool:
    return isinstance(kind, types.Integer | types.Boolean)


def is_scalar(kind: Any) -> bool:
    return is_integer(kind) or isinstance(kind, types.Float)


def require_integers(what: str, *kinds: Any) -> None:
    if not all(map(is_integer, kinds)):
        raise refuse(f"{what} must be an integer, on every path through the kernel")


def _resolve(rule: Rule, name: str, arguments: Sequence[Any], keywords: object) -> Resolved | None:
    try:
        inspect.signature(rule).bind(*arguments)
    except TypeError:
        raise refuse(f"{name} got the wrong number of arguments") from None
    if keywords:
        raise refuse(f"{name} takes its arguments by position")
    return rule(*arguments)


def lower(key: object, rule: Rule, *patterns: Sequence[Any]) -> None:
    def lowering(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        resolved = rule(*signature.args)
        assert resolved
        value = resolved.emit(Emitter(context, builder, signature, values))
        return context.get_dummy_value() if resolved.result is types.none else value

    for pattern in patterns or [[types.VarArg(types.Any)]]:
        imputils.lower_builtin(key, *pattern)(lowering)


def template(key: Any, generic: Callable[[Any, Any, Any], Any]) -> type:
    members = {"key": staticmethod(key), "generic": generic, "prefer_literal": True}
    return type("Template", (templates.AbstractTemplate,), members)


def function(key: Callable[..., Any], *patterns: Sequence[Any]) -> Callable[[Rule], Rule]:
    """Define calls of `key`. For an operator that Numba has too, `patterns` are the types that are ours."""

    def register(rule: Rule) -> Rule:
        def generic(_: object, arguments: Sequence[Any], keywords: object) -> Any:
            resolved = _resolve(rule, key.__name__, arguments, keywords)
            return resolved and templates.signature(resolved.result, *arguments)

        templates.infer_global(key, types.Function(template(key, generic)))
        lower(key, rule, *patterns)
        return rule

    return register


def method(owner: type, name: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        def generic(self: Any, arguments: Sequence[Any], keywords: object) -> Any:
            resolved = _resolve(rule, name, [self.this, *arguments], keywords)
            return resolved and templates.signature(resolved.result, *arguments, recvr=self.this)

        typing = template(rule, generic)
        _type_attribute(owner, name, lambda kind: types.BoundFunction(typing, kind))
        lower(rule, rule)
        return rule

    return register


def attribute(
    owner: type, name: str, kind_of: Callable[[Any], Any], read: Callable[[Any, Any, Any], Any]
) -> None:
    _type_attribute(owner, name, kind_of)
    imputils.lower_getattr(owner, name)(lambda context, builder, kind, value: read(builder, kind, value))


def _type_attribute(owner: type, name: str, kind_of: Callable[[Any], Any]) -> None:
    members = {"key": owner, f"resolve_{name}": lambda _, kind: kind_of(kind)}
    templates.infer_getattr(type("Attribute", (templates.AttributeTemplate,), members))
