"""Append instructions to a function, and pass symbolic values to where paths meet."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Protocol, TypeVar

from opdock.kernels.ir.lowering.symbolic import (
    FALSE,
    PRINTABLE,
    TRUE,
    UNASSIGNED,
    Conflict,
    Either,
    Hole,
    Record,
    RefusalError,
    Symbolic,
    describe,
    integer,
    is_integer,
    is_scalar,
    may_be_vector,
    real,
    type_of,
)
from opdock.kernels.ir.lowering.templates import filled, hole_types, joined, new_values
from opdock.kernels.ir.nodes import (
    BasicBlock,
    Branch,
    Constant,
    Fail,
    Function,
    Instruction,
    Jump,
    Location,
    Operand,
    Value,
)
from opdock.kernels.ir.operations import Op
from opdock.kernels.ir.types import Type
from opdock.kernels.language.freezing import FrozenFunction
from opdock.plugin import LanguagePart

Key = TypeVar("Key")
MAX_INSTRUCTIONS = 200_000
"""A kernel has at most this many, if each call counts as the function that it calls."""
_NOT_IN_PARALLEL = {Op.LOCAL: "block.local", Op.REGISTERS: "block.registers"}


class PathEndedError(Exception):
    """The current basic block has failed the launch, so nothing after this step can run."""


class KernelContext(Protocol):
    """What all functions of one kernel share."""

    vector_width: int | None
    has_open_dtypes: bool

    def call(
        self,
        builder: "Builder",
        callee: FrozenFunction,
        arguments: Sequence[Symbolic],
        keywords: Mapping[str, Symbolic],
    ) -> Any:
        """Lower a call of a function that is written in the kernel language, and return its result."""


class Builder:
    """Appends instructions to `block`, and gives each the `location`."""

    def __init__(self, kernel: KernelContext, function: Function, location: Location) -> None:
        self.kernel = kernel
        self.function = function
        self.location = location
        self.is_in_parallel_loop = False
        self._instruction_count = 0
        self.block = self.start(BasicBlock())

    def start(self, block: BasicBlock) -> BasicBlock:
        """Add a block to the function, and go on in it."""
        self.function.blocks.append(block)
        self.block = block
        return block

    def need(self, part: LanguagePart) -> None:
        """Note that the current line uses an optional part of the language."""
        self.function.parts.setdefault(part, self.location)

    # Instructions

    def emit(self, op: Op, result: Type, *operands: Operand, attribute: object = None) -> Value:
        """Append an instruction with one result, and return that."""
        return self.emit_many(op, [result], *operands, attribute=attribute)[0]

    def emit_effect(self, op: Op, *operands: Operand, attribute: object = None) -> None:
        """Append an instruction with no result."""
        self.emit_many(op, [], *operands, attribute=attribute)

    def emit_many(
        self, op: Op, result_types: Sequence[Type], *operands: Operand, attribute: object = None
    ) -> tuple[Value, ...]:
        self._instruction_count += 1
        if self._instruction_count > MAX_INSTRUCTIONS:
            raise RefusalError(f"the function passes {MAX_INSTRUCTIONS:,} instructions here; write a loop")
        results = tuple([Value(each) for each in result_types])
        if Type.INT_VECTOR in result_types and op is not Op.CALL:
            self.need(LanguagePart.INTEGER_VECTORS)
        if self.is_in_parallel_loop:
            _require_allowed_in_parallel(op, (*operands, *results))
        self.block.instructions.append(Instruction(op, operands, results, self.location, attribute))
        return results

    def fail_if(self, condition: Operand, message: str, *shown: Operand) -> None:
        """Fail the launch if a condition holds. Each `{}` in the message shows the next integer."""
        if condition != FALSE:
            self.emit_effect(Op.FAIL_IF, condition, *shown, attribute=tuple(message.split("{}", len(shown))))

    def fail(self, message: str, *shown: Operand) -> NoReturn:
        """Fail the launch here, and so end this path."""
        pieces = tuple(message.split("{}", len(shown)))
        self.block.terminator = Fail(pieces, shown[: len(pieces) - 1], self.location)
        raise PathEndedError

    def printable(self) -> Symbolic:
        """Return a value that only `print` takes. Only an interpreter can compute it."""
        self.emit_effect(Op.DEBUG)
        return PRINTABLE

    def width(self) -> Operand:
        """Return the number of lanes in a vector."""
        width = self.kernel.vector_width
        return self.emit(Op.WIDTH, Type.INT) if width is None else integer(width)

    # Conversions

    def as_integer(self, value: Any, role: str) -> Operand:
        """Return a bool or an integer as an integer. `role` says in a refusal what the value is for."""
        if not is_integer(value):
            remedy = " on every path" if isinstance(value, Either) else ""
            remedy += ", with int() or //" if is_scalar(value) else ""
            raise RefusalError(f"{role} is {describe(value)}; give an integer{remedy}")
        if value.type is Type.INT:
            return value  # type: ignore[no-any-return]
        return (
            integer(int(value.value)) if type(value) is Constant else self.emit(Op.CONVERT, Type.INT, value)
        )

    def as_float(self, value: Any, role: str) -> Operand:
        """Return any scalar as a float."""
        if not is_scalar(value):
            raise RefusalError(f"{role} is {describe(value)}; give a scalar")
        value = value.wide if isinstance(value, Either) else value
        if value.type is Type.FLOAT:
            return value  # type: ignore[no-any-return]
        if type(value) is Constant:
            return real(float(value.value))
        return self.emit(Op.CONVERT, Type.FLOAT, self.as_integer(value, role))

    def as_lanes(self, value: Any, vector_type: Type, role: str) -> Operand:
        """Return a vector of this type as it is, and a scalar in every lane of one."""
        if vector_type is Type.VECTOR and isinstance(value, Either):
            value = value.wide
        if type_of(value) is vector_type:
            return value  # type: ignore[no-any-return]
        convert = self.as_float if vector_type is Type.VECTOR else self.as_integer
        return self.emit(Op.SPLAT, vector_type, convert(value, role))

    # Paths that part and meet

    def branch(self, condition: Operand) -> tuple[BasicBlock, BasicBlock]:
        """End the block with a branch, and return the two blocks that follow."""
        if_true, if_false = BasicBlock(), BasicBlock()
        self.block.terminator = Branch(condition, if_true, if_false)
        self.function.blocks += if_true, if_false
        return if_true, if_false

    def choose(
        self, condition: Operand, if_true: Callable[[], Symbolic], if_false: Callable[[], Symbolic]
    ) -> Any:
        """Return the result of one of two computations, of which only the chosen one runs."""
        if type(condition) is Constant:
            return if_true() if condition.value else if_false()
        paths = []
        for block, compute in zip(self.branch(condition), (if_true, if_false), strict=True):
            self.block = block
            value = compute()
            paths.append((self.block, {0: value}))
        return self.meet(paths, {0: require_one_kind(joined(paths[0][1][0], paths[1][1][0]))})[0]

    def select(self, condition: Operand, if_true: Symbolic, if_false: Symbolic) -> Any:
        """Return one of two values, with no branch."""
        if type(condition) is Constant:
            return if_true if condition.value else if_false
        template = require_one_kind(joined(if_true, if_false))
        pairs = zip(self.operands_for(template, if_true), self.operands_for(template, if_false), strict=True)
        return filled(template, iter([self.emit(Op.SELECT, a.type, condition, a, b) for a, b in pairs]))

    def meet(
        self, paths: Sequence[tuple[BasicBlock, Mapping[Key, Symbolic]]], templates: Mapping[Key, Symbolic]
    ) -> dict[Key, Any]:
        """Start a block to which these blocks jump, and return what each variable holds in it."""
        target, variables = BasicBlock(), {}
        for key, template in templates.items():
            parameters = new_values(template, key if isinstance(key, str) else "")
            variables[key] = filled(template, iter(parameters)) if parameters else template
            target.parameters += parameters
        for block, values in paths:
            self.block = block
            self.jump(target, templates, values)
        self.start(target)
        return variables

    def jump(
        self, target: BasicBlock, templates: Mapping[Key, Symbolic], values: Mapping[Key, Symbolic]
    ) -> None:
        """End the block with a jump to one whose parameters are the holes of these templates."""
        operands = [
            operand
            for key, template in templates.items()
            for operand in self.operands_for(template, values.get(key, UNASSIGNED))
        ]
        self.block.terminator = Jump(target, tuple(operands))

    def operands_for(self, template: Symbolic, value: Any) -> list[Operand]:
        """Return what a value puts in each hole of a template that it fits, converted where it must be."""
        if not isinstance(template, Record) or isinstance(template, Conflict):
            return []
        if value is UNASSIGNED:
            return [_unused(each) for each in hole_types(template)]
        if isinstance(template, Hole):
            return [value if value.type is template.type else self.as_integer(value, "a bool")]
        if isinstance(template, Either):
            value = self._as_either(value, template)
        pairs = zip(template.parts(), value.parts(), strict=True)
        return [operand for pair in pairs for operand in self.operands_for(*pair)]

    def _as_either(self, value: Symbolic, template: Either) -> Either:
        is_for_vectors = may_be_vector(template)
        if isinstance(value, Either) and may_be_vector(value) == is_for_vectors:
            return value
        if type_of(value) is type_of(template.wide):
            return Either(TRUE, UNASSIGNED, value)
        if is_for_vectors:
            return Either(FALSE, value, self.as_lanes(value, Type.VECTOR, "a scalar"))
        return Either(FALSE, value, self.as_float(value, "an integer"))


def require_one_kind(template: Symbolic, subject: str = "this gives either") -> Symbolic:
    """Return a template, or refuse a conflict."""
    if not isinstance(template, Conflict):
        return template
    kinds = template.first, template.second
    remedy = "give it one kind of value"
    if "None" in kinds:
        remedy = "give it a value on every path"
    elif {*kinds} == {"a bool", "a mask"}:
        remedy = "start a mask from block.mask"
    elif all(kind.startswith("the function") for kind in kinds):
        remedy = "call each in a branch of its own"
    elif "an integer vector" in kinds:
        remedy = "start an integer vector from block.splat_int"
    raise RefusalError(f"{subject} {kinds[0]} or {kinds[1]}; {remedy}")


def _unused(kind: Type) -> Constant:
    return {Type.BOOL: FALSE, Type.FLOAT: real(0.0)}.get(kind, Constant(kind, 0))


def _require_allowed_in_parallel(op: Op, values: Sequence[Operand]) -> None:
    if op in _NOT_IN_PARALLEL:
        raise RefusalError(f"{_NOT_IN_PARALLEL[op]} is called in a loop over block.parallel; call it before")
    if any(value.type.has_lanes for value in values):
        raise RefusalError(
            "a loop over block.parallel uses a vector, but its iterations take the place of lanes; "
            "use scalars, or loop over the plain range"
        )
