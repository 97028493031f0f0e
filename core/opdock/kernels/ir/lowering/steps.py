"""Lower the steps that do not jump, by running them on a frame of symbolic values."""

from dataclasses import replace
from typing import Any

from opdock.kernels.ir.lowering import calls, members, operators, sequences
from opdock.kernels.ir.lowering.builder import Builder, require_one_kind
from opdock.kernels.ir.lowering.flow import CodeBlock, Flow
from opdock.kernels.ir.lowering.symbolic import (
    BLOCK,
    UNASSIGNED,
    Buffer,
    Items,
    Method,
    ParallelIterator,
    RefusalError,
    Registers,
    Symbolic,
    constant,
    walk,
)
from opdock.kernels.ir.nodes import Value
from opdock.kernels.language.freezing import FrozenFunction
from opdock.kernels.language.instructions import Action

Slots = dict[str | int, Any]
"""What a frame holds: its variables by name, and its stack by position."""


def is_parallel_iterator(value: Symbolic) -> bool:
    return isinstance(value, ParallelIterator)


class Frame:
    """The variables and the stack of a function, on the way through one code block."""

    def __init__(
        self, builder: Builder, source: FrozenFunction, flow: Flow, code_block: CodeBlock, slots: Slots
    ) -> None:
        self.variables = {key: value for key, value in slots.items() if isinstance(key, str)}
        self.stack: list[Any] = [slots[position] for position in range(len(slots) - len(self.variables))]
        self._builder = builder
        self._source = source
        self._flow = flow
        self._code_block = code_block

    def slots_for(self, code_block: CodeBlock) -> Slots:
        """Return what the frame holds that a following code block may need."""
        slots: Slots = {name: value for name, value in self.variables.items() if name in code_block.live}
        return slots | dict(enumerate(self.stack))

    def execute(self, number: int) -> None:
        """Lower one step."""
        action, argument, _, _ = self._source.steps[number]
        builder, stack = self._builder, self.stack
        match action:
            case Action.LOAD_LOCAL:
                stack.append(self._variable(argument, number))
            case Action.STORE_LOCAL:
                self._assign(argument, stack.pop())
            case Action.LOAD_GLOBAL:
                stack.append(constant(self._source.names[argument]))
            case Action.LOAD_CONSTANT:
                stack.append(constant(argument))
            case Action.BINARY:
                stack.append(operators.binary(builder, argument, *self._take(2)))
            case Action.UNARY:
                stack.append(operators.unary(builder, argument, stack.pop()))
            case Action.LOAD_ATTRIBUTE:
                stack.append(members.attribute(builder, stack.pop(), argument))
            case Action.LOAD_ITEM:
                stack.append(members.read_item(builder, *self._take(2)))
            case Action.STORE_ITEM:
                value, container, index = self._take(3)
                members.write_item(builder, container, index, value)
            case Action.CALL:
                self._call(number, *argument)
            case Action.MAKE_TUPLE:
                stack.append(Items(tuple(self._take(argument))))
            case Action.MAKE_TEXT:
                self._take(argument)
                stack.append(builder.printable())
            case Action.UNPACK:
                stack += reversed(sequences.unpacked(builder, stack.pop(), argument))
            case Action.COPY:
                stack.append(stack[-argument])
            case Action.SWAP:
                stack[-1], stack[-argument] = stack[-argument], stack[-1]
            case Action.POP:
                if is_parallel_iterator(stack.pop()):
                    raise RefusalError(
                        "this leaves a loop over block.parallel, whose iterations run in any order; "
                        "use `continue`, or loop over the plain range"
                    )
            case Action.ITERATE:
                stack.append(sequences.iterator_over(builder, stack.pop()))
                if is_parallel_iterator(stack[-1]) and builder.is_in_parallel_loop:
                    raise RefusalError(
                        "a loop over block.parallel is inside another; make one of them a plain loop, "
                        "or join the two and split the index with divmod"
                    )

    def _take(self, count: int) -> list[Any]:
        start = len(self.stack) - count
        taken, self.stack[start:] = self.stack[start:], []
        return taken

    def _variable(self, name: str, number: int) -> Symbolic:
        value = self.variables.get(name, UNASSIGNED)
        if value is UNASSIGNED and self._flow.may_be_assigned(name, self._code_block, number):
            # Constants have ruled the assignment out, and may well keep the kernel from coming here too.
            self._builder.fail(f"undefined value: the variable {name} is read, but was not assigned")
        if value is UNASSIGNED:
            raise RefusalError(
                f"the variable {name} is read before any path has assigned it; assign it first"
            )
        return require_one_kind(value, f"the variable {name} holds either")

    def _assign(self, name: str, value: Any) -> None:
        self.variables[name] = value
        named = (
            value.data
            if isinstance(value, Buffer)
            else value.table
            if isinstance(value, Registers)
            else value
        )
        if type(named) is Value and not named.name:
            named.name = name

    def _call(self, number: int, count: int, keywords: tuple[str, ...]) -> None:
        callee, *arguments = self._take(count + 1)
        positional = count - len(keywords)
        by_keyword = dict(zip(keywords, arguments[positional:], strict=True))
        result = calls.call(self._builder, callee, arguments[:positional], by_keyword)
        if type(callee) is Method and callee.owner is BLOCK and callee.name == "registers":
            self._require_no_earlier_table(number)
            result = replace(result, origins=frozenset({(self._source, number)}))
        self.stack.append(result)

    def _require_no_earlier_table(self, number: int) -> None:
        """In compiled code, all tables from one call of `block.registers` are the same memory."""
        live = self._flow.live_before(self._code_block, number)
        for holder, value in [*self.variables.items(), *(("an expression", each) for each in self.stack)]:
            is_needed = holder in live or holder not in self.variables
            tables = (each for each in walk(value) if isinstance(each, Registers))
            if is_needed and any((self._source, number) in table.origins for table in tables):
                raise RefusalError(
                    f"this makes new registers while {holder} still holds those of an earlier turn; "
                    "make both tables before the loop, and copy their vectors one by one"
                )
