"""Write LLVM assembly as text, which takes a tenth of the time that building it from objects does."""

import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from opdock.kernels.ir import Constant, Instruction, Location, Op, Operand, Type, Value
from opdock_numba_fast import abi
from opdock_numba_fast.codegen.options import Options


class Term(NamedTuple):
    """A value of LLVM's. As text it has its type in front, as most instructions want it."""

    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def int64(value: int) -> Term:
    return Term("i64", str(value))


def vector_type(count: int, element: str) -> str:
    return f"<{count} x {element}>"


def lane_count(vector: Term) -> int:
    return int(vector.type[1 : vector.type.index(" ")])


def with_elements(term: Term, element: str) -> str:
    """Return the type of a scalar or vector like `term`, with other elements."""
    return vector_type(lane_count(term), element) if term.type[0] == "<" else element


def splat_constant(term_type: str, number: float) -> Term:
    """Return a constant of a scalar type, or of a vector type with one number in every lane."""
    text = _float_text(number) if isinstance(number, float) else str(number)
    if term_type[0] != "<":
        return Term(term_type, text)
    return Term(term_type, f"splat ({term_type[term_type.rindex(' ') + 1 : -1]} {text})")


def constant_lanes(element: str, numbers: Sequence[int]) -> Term:
    return Term(vector_type(len(numbers), element), f"<{', '.join(f'{element} {x}' for x in numbers)}>")


def _float_text(number: float) -> str:
    return f"0x{struct.pack('>d', number).hex()}"


class ModuleWriter:
    """Collects the functions and constants of one object."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.definitions: list[str] = []
        self.numbers = itertools.count()
        self._constants: dict[str, Term] = {}
        self._declarations: dict[str, None] = {}

    def constant(self, initializer: str) -> Term:
        """Return the address of some constant data."""
        if initializer not in self._constants:
            self._constants[initializer] = address = Term("ptr", f"@data{next(self.numbers)}")
            self.definitions.append(f"{address.name} = private unnamed_addr constant {initializer}")
        return self._constants[initializer]

    def string(self, text: str) -> Term:
        """Return the address of a C string. Every byte is escaped, so a user's text stays text."""
        data = text.replace("\0", " ").encode(errors="replace") + b"\0"
        escaped = "".join(f"\\{byte:02X}" for byte in data)
        return self.constant(f'[{len(data)} x i8] c"{escaped}"')

    def declare(self, declaration: str) -> None:
        self._declarations[declaration] = None

    def text(self) -> str:
        return "\n".join([*self.definitions, *self._declarations, ""])


class Writer:
    """Writes the instructions of one function.

    A function that may fail returns a message first, which is null if all went well.
    """

    def __init__(self, module: ModuleWriter, failure_type: str = "ptr") -> None:
        self.module = module
        self.options = module.options
        self.width = module.options.vector_width
        self.lines: list[str] = []
        self.allocations: list[str] = []
        self.label = "entry"
        self.location = Location("", 0)
        self._failure_type = failure_type
        self._numbers = itertools.count()
        self._terms: dict[Value, list[Term]] = {}

    # The values of the IR

    def llvm_types(self, kind: Type) -> list[str]:
        """Return the types of the terms that stand for one value.

        A buffer is an address and a size, and with checks of bounds also the address of its name.
        """
        if kind.is_buffer:
            return ["ptr", "i64", "ptr"] if self.options.checks_bounds else ["ptr", "i64"]
        element = _ELEMENTS[kind]
        return [vector_type(self.width, element) if kind.has_lanes else element]

    def terms(self, operand: Operand) -> list[Term]:
        if not isinstance(operand, Constant):
            return self._terms[operand]
        if operand.type.is_scalar:
            number = operand.value if operand.type is Type.FLOAT else int(operand.value)
            return [splat_constant(_ELEMENTS[operand.type], number)]
        return [Term(each, "zeroinitializer") for each in self.llvm_types(operand.type)]

    def term(self, operand: Operand) -> Term:
        """Return the term of a value, or the address of a buffer."""
        return self.terms(operand)[0]

    def bind(self, value: Value, terms: list[Term]) -> None:
        self._terms[value] = terms

    def new_term(self, term_type: str) -> Term:
        return Term(term_type, f"%v{next(self._numbers)}")

    # Instructions

    def emit(self, result_type: str, text: str) -> Term:
        """Write an instruction that has a result, and return that."""
        result = self.new_term(result_type)
        self.lines.append(f"  {result.name} = {text}")
        return result

    def write(self, text: str) -> None:
        self.lines.append(f"  {text}")

    def binary(self, name: str, left: Term, right: Term | float) -> Term:
        second = right if isinstance(right, Term) else splat_constant(left.type, right)
        return self.emit(left.type, f"{name} {left}, {second.name}")

    def compare(self, name: str, left: Term, right: Term | float) -> Term:
        """Write a comparison, whose name is like "icmp slt"."""
        second = right if isinstance(right, Term) else splat_constant(left.type, right)
        return self.emit(with_elements(left, "i1"), f"{name} {left}, {second.name}")

    def select(self, condition: Term, if_true: Term, if_false: Term) -> Term:
        return self.emit(if_true.type, f"select {condition}, {if_true}, {if_false}")

    def cast(self, name: str, term: Term, result_type: str) -> Term:
        return term if term.type == result_type else self.emit(result_type, f"{name} {term} to {result_type}")

    def intrinsic(self, name: str, result_type: str, *arguments: Term | str) -> Term:
        """Call one of LLVM's own functions, which needs neither a declaration nor a suffix for its types."""
        return self.emit(result_type, f"call {result_type} @llvm.{name}({', '.join(map(str, arguments))})")

    def clamp(self, number: Term, low: int, high: int) -> Term:
        raised = self.intrinsic("smax", "i64", number, int64(low))
        return self.intrinsic("smin", "i64", raised, int64(high))

    def splat(self, scalar: Term, count: int = 0) -> Term:
        """Return a vector with a scalar in `count` lanes, by default as many as the width."""
        result_type = vector_type(count or self.width, scalar.type)
        first = self.emit(result_type, f"insertelement {result_type} poison, {scalar}, i64 0")
        zeros = f"{with_elements(first, 'i32')} zeroinitializer"
        return self.emit(result_type, f"shufflevector {first}, {result_type} poison, {zeros}")

    def shuffle(self, first: Term, second: Term, lanes: Sequence[int]) -> Term:
        """Return these lanes of two vectors laid end to end."""
        result_type = vector_type(len(lanes), first.type[first.type.rindex(" ") + 1 : -1])
        return self.emit(result_type, f"shufflevector {first}, {second}, {constant_lanes('i32', lanes)}")

    def offset(self, address: Term, element: str, index: Term) -> Term:
        """Return the address that lies `index` elements on, or a vector of them for a vector of indices."""
        return self.emit(with_elements(index, "ptr"), f"getelementptr {element}, {address}, {index}")

    def allocate(self, allocated_type: str) -> Term:
        """Return the address of stack memory. It is taken on entry, so that LLVM can keep it in registers."""
        address = self.new_term("ptr")
        self.allocations.append(f"  {address.name} = alloca {allocated_type}")
        return address

    # Control flow

    def new_label(self) -> str:
        return f"b{next(self._numbers)}"

    def start(self, label: str) -> None:
        self.label = label
        self.lines.append(f"{label}:")

    def branch_seldom(self, condition: Term, seldom: str, usual: str) -> None:
        """Branch to one label where a condition holds, which is seldom, and otherwise to another."""
        weights = '!prof !{!"branch_weights", i32 1, i32 2000}'
        self.write(f"br {condition}, label %{seldom}, label %{usual}, {weights}")

    @contextmanager
    def failing_if(self, condition: Term) -> Iterator[None]:
        """Write, in the `with` block, the code that fails where a condition holds."""
        failed, passed = self.new_label(), self.new_label()
        self.branch_seldom(condition, failed, passed)
        self.start(failed)
        yield
        self.start(passed)

    def fail(self, message: str, shown: Sequence[Term]) -> None:
        """Return a message, whose marks stand for the terms. `abi` gives its format."""
        for position, term in enumerate(shown):
            self.write(f"store {term}, {self.offset(LOCAL, 'i64', int64(position))}")
        place = without_marks(str(self.location)).replace("\n", " ")
        self.pass_on(self.module.string(f"{message}\n, at {place}"))

    def pass_on(self, message: Term) -> None:
        """Return the message of a failure."""
        if self._failure_type != "ptr":
            message = self.emit(self._failure_type, f"insertvalue {self._failure_type} poison, {message}, 0")
        self.write(f"ret {message}")


def without_marks(text: str) -> str:
    """Return a user's text with nothing in it that a message takes for a mark."""
    return text.translate(dict.fromkeys(map(ord, abi.MARKS), " "))


BLOCK_INDEX, BLOCK_COUNT = Term("i64", "%block_index"), Term("i64", "%block_count")
LOCAL, LOCAL_BYTES, LOCAL_USED = (
    Term("ptr", "%local"),
    Term("i64", "%local_bytes"),
    Term("ptr", "%local_used"),
)
BLOCK_STATE = BLOCK_INDEX, BLOCK_COUNT, LOCAL, LOCAL_BYTES, LOCAL_USED
"""Every function takes these first. LLVM drops those that it does not use."""

_ELEMENTS = {
    Type.BOOL: "i1",
    Type.INT: "i64",
    Type.FLOAT: "double",
    Type.MASK: "i1",
    Type.VECTOR: "float",
    Type.INT_VECTOR: "i32",
    Type.REGISTERS: "ptr",
    Type.INT_REGISTERS: "ptr",
}

Rule = Callable[..., Term | list[Term] | None]
"""It takes the writer, the instruction and a term for each operand, and returns the terms of the results."""

RULES: dict[Op, Rule] = {}


def rule(*ops: Op) -> Callable[[Rule], Rule]:
    """Return a decorator that makes a function the translation of some operations."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return register


def is_float(instruction: Instruction) -> bool:
    """Return whether an instruction's first operand is a float, or a vector of floats."""
    return instruction.operands[0].type in (Type.FLOAT, Type.VECTOR)
