"""Spell an operator's signature as one of torch's schemas."""

import collections.abc
import json
import math
from collections.abc import Iterable
from inspect import Parameter
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from opdock.plugin import ArgumentError

_SCALARS = {int: "int", float: "float", bool: "bool", str: "str"}


def schema_of(op_type: str, parameters: Iterable[Parameter]) -> str:
    """Return the schema for a formula's parameters, or raise `ArgumentError` if torch has no such type."""
    inputs, attributes = list[str](), list[str]()
    for each in parameters:
        if each.kind is each.KEYWORD_ONLY:
            attributes.append(_attribute(op_type, each))
        elif each.kind is each.VAR_POSITIONAL:
            follows_a_default = any("=" in earlier for earlier in inputs)
            inputs.append(f"Tensor[] {each.name}=[]" if follows_a_default else f"Tensor[] {each.name}")
        else:
            inputs.append(f"Tensor? {each.name}=None" if each.default is None else f"Tensor {each.name}")
    listed = [*inputs, "*", *attributes] if attributes else inputs
    return f"({', '.join(listed)}) -> Tensor[]"


def stands_for_default(given: Any, default: Any) -> bool:
    """Return whether an argument is the None that a schema has for a default which it cannot spell."""
    return given is None and default is not Parameter.empty and not _has_literal(default)


def _attribute(op_type: str, parameter: Parameter) -> str:
    default, is_annotated = parameter.default, parameter.annotation not in (parameter.empty, Any)
    if (kind := _schema_type(parameter.annotation if is_annotated else type(default))) is None:
        raise ArgumentError(
            f"the attribute `{parameter}` of {op_type} has no type that torch can pass; annotate it as an "
            "int, a float, a bool or a str, as a tuple of one of those, or as one of them or None"
        )
    if default is parameter.empty:
        return f"{kind} {parameter.name}"
    if default is None or not _has_literal(default):
        return f"{kind.removesuffix('?')}? {parameter.name}=None"
    return f"{kind} {parameter.name}={_literal(default)}"


def _schema_type(annotation: Any) -> str | None:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _schema_type(arguments[0])
    if origin is Literal:
        return _one_type(type(each) for each in arguments)
    if origin in (UnionType, Union):
        kind = _one_type(each for each in arguments if each is not NoneType)
        return f"{kind}?" if kind and NoneType in arguments else kind
    if origin in (tuple, list, collections.abc.Sequence):
        kind = _one_type(each for each in arguments if each is not ...)
        return f"{kind}[]" if kind in _SCALARS.values() else None
    return _SCALARS.get(annotation)


def _one_type(annotations: Iterable[Any]) -> str | None:
    kinds = {*map(_schema_type, annotations)}
    return "Scalar" if kinds == {"int", "float"} else kinds.pop() if len(kinds) == 1 else None


def _has_literal(value: Any) -> bool:
    """Return whether a schema can spell a default, which it cannot for infinity, say."""
    items = value if isinstance(value, tuple | list) else [value]
    is_plain_text = type(value) is str and value.isascii() and value.isprintable()
    return is_plain_text or all(type(each) in (int, float, bool) and math.isfinite(each) for each in items)


def _literal(value: Any) -> str:
    return (
        json.dumps(value) if isinstance(value, str) else repr([*value] if isinstance(value, tuple) else value)
    )
