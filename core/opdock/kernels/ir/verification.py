"""Check that a module is well formed, so that a backend can rely on that."""

from collections.abc import Collection, Iterable

from opdock.kernels.ir.modules import Module
from opdock.kernels.ir.nodes import (
    BasicBlock,
    Branch,
    Fail,
    Function,
    Instruction,
    Jump,
    Operand,
    Return,
    Value,
)
from opdock.kernels.ir.operations import SIGNATURES, Op
from opdock.kernels.ir.types import Type
from opdock.plugin import Error

MAX_SHOWN_INTEGERS = 4
"""A failure's message shows at most this many."""


def verify(module: Module) -> None:
    """Check every instruction's types, and that each value is assigned once, before any use of it.

    Args:
        module: What `Program.lower` gave, or what a backend's own pass has made of that.

    Raises:
        Error: If the module is malformed.
    """
    earlier: set[Function] = set()
    for function in module.functions:
        if problem := _problem_in(function, earlier):
            raise Error(f"the IR of {function.name} is malformed: {problem}; mend the code that built it")
        earlier.add(function)


def _problem_in(function: Function, callable_functions: Collection[Function]) -> str | None:
    numbers = {block: number for number, block in enumerate(function.blocks)}
    if any(successor not in numbers for block in function.blocks for successor in block.successors):
        return "it jumps to a block that is not its own"
    dominators = _dominators(function, numbers)
    homes: dict[Value, int] = {}

    def is_assigned(operands: Iterable[Operand], number: int) -> bool:
        return all(x in homes and dominators[number] >> homes[x] & 1 for x in operands if type(x) is Value)

    for number, block in enumerate(function.blocks):
        if any(value in homes for value in block.parameters):
            return f"a parameter of block{number} is assigned twice"
        homes |= dict.fromkeys(block.parameters, number)
        for instruction in block.instructions:
            if not is_assigned(instruction.operands, number):
                return f"{_shown(instruction)} may use a value before it is assigned"
            if not _has_right_types(instruction, callable_functions):
                return f"{_shown(instruction)} has the wrong operands or results"
            for result in instruction.results:
                if result in homes:
                    return f"{_shown(instruction)} assigns a value for the second time"
                homes[result] = number
        if not block.terminator or not _ends_rightly(block, function):
            return f"block{number} lacks a terminator with the right operands"
        if not is_assigned(block.terminator.operands, number):
            return f"the terminator of block{number} may use a value before it is assigned"
    return None


def _dominators(function: Function, numbers: dict[BasicBlock, int]) -> list[int]:
    """Return for each block a bit for every block that it cannot be reached without, itself included."""
    dominators = [1] + [-1] * (len(function.blocks) - 1)
    has_changed = True
    while has_changed:
        has_changed = False
        for number, block in enumerate(function.blocks):
            for successor in map(numbers.__getitem__, block.successors):
                narrowed = dominators[successor] & (dominators[number] | 1 << successor)
                has_changed |= narrowed != dominators[successor]
                dominators[successor] = narrowed
    return dominators


def _has_right_types(instruction: Instruction, callable_functions: Collection[Function]) -> bool:
    operands, results = _types(instruction.operands), _types(instruction.results)
    match instruction.op:
        case Op.CALL:
            callee = instruction.attribute
            is_known = callee in callable_functions
            return is_known and (operands, results) == (_types(callee.parameters), callee.result_types)
        case Op.FAIL_IF:
            return operands[:1] == (Type.BOOL,) and _fits(instruction.attribute, operands[1:]) and not results
        case Op.PICK:
            return operands[:1] == (Type.INT,) and len(results) == 1 and {*operands[1:]} == {*results}
    return (operands, results) in SIGNATURES[instruction.op]


def _ends_rightly(block: BasicBlock, function: Function) -> bool:
    match block.terminator:
        case Jump(target, operands):
            return _types(operands) == _types(target.parameters) and target is not function.blocks[0]
        case Branch(condition, if_true, if_false):
            return condition.type is Type.BOOL and not if_true.parameters and not if_false.parameters
        case Return(operands):
            return _types(operands) == function.result_types
        case Fail(message, operands, _):
            return _fits(message, _types(operands))
    return False


def _fits(message: tuple[str, ...], shown: tuple[Type, ...]) -> bool:
    return shown == (Type.INT,) * (len(message) - 1) and len(shown) <= MAX_SHOWN_INTEGERS


def _types(operands: Iterable[Operand]) -> tuple[Type, ...]:
    return tuple([operand.type for operand in operands])


def _shown(instruction: Instruction) -> str:
    operands = ", ".join(operand.type.value for operand in instruction.operands)
    return f"{instruction.op.name.lower()}({operands}) at {instruction.location}"
