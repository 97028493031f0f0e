"""Define the IR's values, instructions, basic blocks and functions."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from opdock.kernels.ir.operations import Op
from opdock.kernels.ir.types import Type
from opdock.plugin import LanguagePart


class Location(NamedTuple):
    """A line of a kernel's source."""

    filename: str
    line: int

    def __str__(self) -> str:
        return f"{self.filename}:{self.line}"


@dataclass(eq=False, slots=True)
class Value:
    """What one instruction gives, or a parameter of a basic block. It is assigned once."""

    type: Type
    name: str = ""
    """The first variable that held it, if any did. That is only a label, and may be any text."""


@dataclass(frozen=True, eq=False, slots=True)
class Constant:
    """A bool, an int or a float. A constant of any other type is 0, and stands for a value that is unused."""

    type: Type
    value: Any

    def _key(self) -> object:
        # Comparing the bits tells apart 0.0 and -0.0, and finds a NaN equal to itself.
        return self.type, struct.pack("d", self.value) if self.type is Type.FLOAT else self.value

    def __eq__(self, other: object) -> bool:
        return type(other) is Constant and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())


Operand = Value | Constant


@dataclass(eq=False, slots=True)
class Instruction:
    """One operation. `Op` says what its operands and its attribute are."""

    op: Op
    operands: tuple[Operand, ...]
    results: tuple[Value, ...]
    location: Location
    attribute: Any = None


class Jump(NamedTuple):
    """Go on in a block, whose parameters take the operands."""

    target: "BasicBlock"
    operands: tuple[Operand, ...] = ()


class Branch(NamedTuple):
    """Go on in one of two blocks, which have no parameters."""

    condition: Operand
    if_true: "BasicBlock"
    if_false: "BasicBlock"

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (self.condition,)


class Return(NamedTuple):
    """Leave the function, with its results."""

    operands: tuple[Operand, ...]


class Fail(NamedTuple):
    """Fail the launch."""

    message: tuple[str, ...]
    """The pieces of its text. Between each two, the next operand is shown."""
    operands: tuple[Operand, ...]
    """At most four integers."""
    location: Location


@dataclass(eq=False, slots=True)
class BasicBlock:
    """Instructions that run in a row, and the terminator that says what follows."""

    parameters: list[Value] = field(default_factory=list)
    instructions: list[Instruction] = field(default_factory=list)
    terminator: Jump | Branch | Return | Fail | None = None
    is_parallel_loop: bool = False
    """Whether it heads a loop whose iterations are independent.

    Its one parameter then counts them from 0, and it branches into the loop while that is below their number.
    """

    @property
    def successors(self) -> tuple["BasicBlock", ...]:
        """The blocks that may run next."""
        match self.terminator:
            case Jump(target, _):
                return (target,)
            case Branch(_, if_true, if_false):
                return if_true, if_false
        return ()


@dataclass(eq=False)
class Function:
    """A kernel, or a function that it calls, for one set of argument types and constants."""

    name: str
    """That of the Python function. Several functions may have the same, and it may be any text."""
    blocks: list[BasicBlock] = field(default_factory=list)
    """The first is the entry. Each comes after all blocks that it cannot be reached without."""
    result_types: tuple[Type, ...] = ()
    parts: dict[LanguagePart, Location] = field(default_factory=dict)
    """The optional parts of the language that it or a callee uses, each with its first use."""

    @property
    def parameters(self) -> list[Value]:
        """The values that a call gives it."""
        return self.blocks[0].parameters

    def instructions(self) -> Iterator[Instruction]:
        """Yield the instructions of all of its blocks."""
        for block in self.blocks:
            yield from block.instructions
