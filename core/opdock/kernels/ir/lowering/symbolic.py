"""Define what a variable may hold while a kernel is lowered: an operand of the IR, or a record of some."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Union

import numpy as np

from opdock.kernels.ir.nodes import Constant, Operand, Value
from opdock.kernels.ir.types import Type
from opdock.kernels.language.freezing import FrozenFunction, FrozenModule

Symbolic = Union[Value, Constant, "Record"]


class RefusalError(Exception):
    """The step that is being lowered is outside the language. The message lacks the file and the line."""


class Record:
    """A value that the IR has no type for. `PARTS` names those of its fields that are symbolic values."""

    PARTS: tuple[str, ...] = ()

    def parts(self) -> tuple[Any, ...]:
        return tuple([getattr(self, name) for name in self.PARTS])

    def with_parts(self, parts: tuple[Any, ...]) -> Any:
        return type(self)(**vars(self) | dict(zip(self.PARTS, parts, strict=True))) if parts else self


@dataclass(frozen=True)
class Hole(Record):
    """In a template, this stands for any operand of a type."""

    type: Type


@dataclass(frozen=True)
class Static(Record):
    """A constant that is no number: None, a text, a dtype, a module, a function or a class."""

    value: Any
    kind: type = field(init=False)
    """This is compared too, since NumPy finds float64 equal to None."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "kind", type(self.value))


@dataclass(frozen=True)
class Marker(Record):
    """A value of which there is only one."""

    description: str


BLOCK = Marker("the block")
UNASSIGNED = Marker("nothing")
PRINTABLE = Marker("something that only print takes")
"""Such as an f-string, or the `lanes` of a vector."""
FLAT = Marker("the shape of a local buffer with one axis")
NOT_PASSED = Marker("a shape that the launch does not pass")
NONE = Static(None)


@dataclass(frozen=True)
class Conflict(Record):
    """What a variable holds where paths meet that gave it different kinds of value. Reading it is refused."""

    first: str
    second: str


@dataclass(frozen=True)
class Either(Record):
    """An integer on some paths and a float on others, or a scalar on some and a vector on others.

    Python computes on whichever it is, so the compiled code must know that too. LLVM and C compilers remove
    the parts that a kernel does not need.
    """

    PARTS = "is_wide", "narrow", "wide"
    is_wide: Any
    narrow: Any
    """The integer or the scalar. It is unused while `is_wide` is true."""
    wide: Any
    """The float or the vector. While `is_wide` is false, this is `narrow` converted."""


@dataclass(frozen=True)
class Items(Record):
    """A tuple."""

    values: tuple[Any, ...]
    named: Any = None
    """Its class, if it is a named tuple."""

    def parts(self) -> tuple[Any, ...]:
        return self.values

    def with_parts(self, parts: tuple[Any, ...]) -> "Items":
        return Items(parts, self.named)


@dataclass(frozen=True)
class Shape(Record):
    """A tensor's shape, whose length only the launch knows."""

    PARTS = ("extents",)
    extents: Any
    """A buffer of int64."""


@dataclass(frozen=True)
class Buffer(Record):
    PARTS = "data", "shape"
    data: Any
    shape: Any
    """A `Shape`, a tuple of integers, `FLAT` or `NOT_PASSED`."""
    is_writable: bool


@dataclass(frozen=True)
class Registers(Record):
    PARTS = "table", "rows", "columns"
    table: Any
    rows: Any
    columns: Any
    origins: frozenset[tuple[object, int]] = frozenset()
    """The calls of `block.registers` that may have made it, each as a function and the number of a step."""


@dataclass(frozen=True)
class Range(Record):
    PARTS = "start", "stop", "step"
    start: Any
    stop: Any
    step: Any


@dataclass(frozen=True)
class ParallelRange(Record):
    PARTS = ("range",)
    range: Any


@dataclass(frozen=True)
class RangeIterator(Record):
    PARTS = "position", "limit", "step"
    position: Any
    limit: Any
    """Where it stops, if it `has_unit_step`, and otherwise how many items are left."""
    step: Any
    has_unit_step: bool


@dataclass(frozen=True)
class ParallelIterator(Record):
    """It counts its iterations from 0, so that a backend can deal them out to threads."""

    PARTS = "position", "count", "range"
    position: Any
    count: Any
    range: Any


@dataclass(frozen=True)
class SequenceIterator(Record):
    PARTS = "position", "sequence"
    position: Any
    sequence: Any


@dataclass(frozen=True)
class Method(Record):
    PARTS = ("owner",)
    owner: Any
    name: str


@dataclass(frozen=True)
class Failure(Record):
    """An exception that is ready to be raised."""

    message: str


def integer(value: int) -> Constant:
    return Constant(Type.INT, value)


def real(value: float) -> Constant:
    return Constant(Type.FLOAT, value)


TRUE, FALSE = Constant(Type.BOOL, True), Constant(Type.BOOL, False)
ZERO, ONE = integer(0), integer(1)
_CONSTANT_TYPES: dict[type, Type] = {bool: Type.BOOL, int: Type.INT, float: Type.FLOAT}


def constant(value: object) -> Symbolic:
    """Return a frozen Python value as a symbolic one."""
    if type(value) in _CONSTANT_TYPES:
        return Constant(_CONSTANT_TYPES[type(value)], value)
    if isinstance(value, tuple):
        return Items(tuple(map(constant, value)), None if type(value) is tuple else type(value))
    return Static(value)


def type_of(value: Symbolic) -> Type | None:
    """Return the type of an operand or of a hole, and None for any other record."""
    return getattr(value, "type", None)


def is_integer(value: Symbolic) -> bool:
    return type_of(value) in (Type.INT, Type.BOOL)


def is_scalar(value: Symbolic) -> bool:
    """Return whether a value is a bool, an integer or a float on every path."""
    return type_of(value.wide if isinstance(value, Either) else value) in (Type.BOOL, Type.INT, Type.FLOAT)


def may_be_vector(value: Symbolic) -> bool:
    """Return whether a value is a vector of floats on some path, and at least a scalar on the others."""
    return type_of(value.wide if isinstance(value, Either) else value) is Type.VECTOR


def map_leaves(value: Symbolic, change: Callable[[Operand | Hole], Symbolic]) -> Any:
    """Return a value with each operand and hole in it changed, in order."""
    if isinstance(value, Value | Constant | Hole):
        return change(value)
    return value.with_parts(tuple([map_leaves(part, change) for part in value.parts()]))


def walk(value: Symbolic) -> Iterator[Symbolic]:
    """Yield a value and everything in it, in order."""
    yield value
    for part in value.parts() if isinstance(value, Record) else ():
        yield from walk(part)


_TYPE_DESCRIPTIONS = {
    Type.BOOL: "a bool",
    Type.INT: "an integer",
    Type.FLOAT: "a float",
    Type.MASK: "a mask",
    Type.VECTOR: "a vector",
    Type.INT_VECTOR: "an integer vector",
    Type.OPEN_BUFFER: "a buffer",
    Type.REGISTERS: "registers",
    Type.INT_REGISTERS: "integer registers",
}


def describe(value: Symbolic) -> str:
    """Return what a message calls a value, such as "a vector"."""
    if kind := type_of(value):
        return _TYPE_DESCRIPTIONS.get(kind) or f"a buffer of {kind.dtype}"
    match value:
        case Either():
            return "a vector or scalar" if may_be_vector(value) else "an integer or float"
        case Buffer(data) | Registers(data):
            return describe(data)
        case Items(values, named):
            return f"a {named.__name__}" if named else f"a tuple of {len(values)}"
        case Marker(description):
            return description
        case Static(None):
            return "None"
        case Static(str()):
            return "text"
        case Static(np.dtype()):
            return "a dtype"
        case Static(FrozenModule()):
            return "a module"
        case Static(FrozenFunction(code)):
            return f"the function {code.co_name}"
        case Static(function):
            return f"the function {function.__name__}"
        case Method(_, name):
            return f"the method {name}"
        case Failure():
            return "an exception"
        case Shape():
            return "a shape, whose length is known only at run time (unpack it, or index it)"
        case ParallelRange():
            return "a parallel range"
    return "a range"


def required_dtype(value: Symbolic, name: str) -> np.dtype[Any]:
    """Return the dtype that is an argument of the function `name`."""
    if not isinstance(value, Static) or not isinstance(value.value, np.dtype):
        raise RefusalError(f"{name} takes a NumPy dtype, such as np.float32, but got {describe(value)}")
    return value.value
