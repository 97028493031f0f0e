"""Work out what a variable holds where paths meet.

A template is a symbolic value with a hole wherever the paths differ. Each hole becomes a parameter of the
basic block in which they meet, or of the function that is called.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from opdock.kernels.ir.lowering.symbolic import (
    UNASSIGNED,
    Buffer,
    Conflict,
    Either,
    Hole,
    Items,
    Record,
    Registers,
    Symbolic,
    describe,
    is_integer,
    is_scalar,
    map_leaves,
    may_be_vector,
    type_of,
    walk,
)
from opdock.kernels.ir.nodes import Constant, Operand, Value
from opdock.kernels.ir.types import Type


def template_of(value: Symbolic) -> Symbolic:
    """Return the template with a hole for everything that is no constant."""
    opened: Symbolic = map_leaves(value, lambda leaf: leaf if type(leaf) is Constant else Hole(leaf.type))
    return opened


def without_constants(value: Symbolic) -> Symbolic:
    """Return the template with a hole for every operand, constants too."""
    opened: Symbolic = map_leaves(value, lambda leaf: Hole(leaf.type))
    return opened


def hole_types(template: Symbolic) -> list[Type]:
    return [each.type for each in walk(template) if type(each) is Hole]


def filled(template: Symbolic, operands: Iterator[Operand]) -> Any:
    """Return a template with the next operand in each hole."""
    return map_leaves(template, lambda leaf: next(operands) if type(leaf) is Hole else leaf)


def new_values(template: Symbolic, name: str = "") -> list[Value]:
    """Return a new value for each hole."""
    return [Value(each, name) for each in hole_types(template)]


def joined(first: Symbolic, second: Symbolic) -> Symbolic:
    """Return the narrowest template that both fit, or a `Conflict` if there is none."""
    if first is second or first == second or isinstance(first, Conflict):
        return first
    if isinstance(second, Conflict):
        return second
    if first is UNASSIGNED or second is UNASSIGNED:  # reading it on that path is undefined
        return template_of(second if first is UNASSIGNED else first)
    if (kind := type_of(first)) and kind is type_of(second):
        return Hole(kind)
    if all(is_scalar(each) or may_be_vector(each) for each in (first, second)):
        return _joined_numbers(first, second)
    if isinstance(first, Record) and type(first) is type(second):
        return _joined_records(first, second)
    return Conflict(describe(first), describe(second))


def _joined_numbers(first: Symbolic, second: Symbolic) -> Symbolic:
    if may_be_vector(first) or may_be_vector(second):
        scalars = [_scalar_in(each) for each in (first, second) if type_of(each) is not Type.VECTOR]
        narrow = without_constants(joined(scalars[0], scalars[-1]))
        return Either(Hole(Type.BOOL), narrow, Hole(Type.VECTOR))
    if is_integer(first) and is_integer(second):
        return Hole(Type.INT)
    return Either(Hole(Type.BOOL), Hole(Type.INT), Hole(Type.FLOAT))


def _scalar_in(value: Any) -> Any:
    return value.narrow if may_be_vector(value) else value


def _joined_records(first: Any, second: Any) -> Symbolic:
    conflict = Conflict(describe(first), describe(second))
    if isinstance(first, Buffer):
        # Shapes that do not join matter only to code that reads one.
        data, is_writable = joined(first.data, second.data), first.is_writable and second.is_writable
        shape = joined(first.shape, second.shape)
        return conflict if isinstance(data, Conflict) else Buffer(data, shape, is_writable)
    if isinstance(first, Registers):
        first, second = (replace(each, origins=first.origins | second.origins) for each in (first, second))
    if isinstance(first, Items) and first.named is not second.named:
        first, second = Items(first.values), Items(second.values)
    if len(first.parts()) != len(second.parts()) or second.with_parts(first.parts()) != first:
        return conflict
    parts = tuple(map(joined, first.parts(), second.parts()))
    return next((part for part in parts if isinstance(part, Conflict)), None) or first.with_parts(parts)
