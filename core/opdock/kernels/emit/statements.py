"""Write the instructions of a basic block as statements."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from opdock.kernels.emit.effects import Effect, Effects
from opdock.kernels.emit.expressions import ACROSS_LANES, Expression, call, expression_of, vector_word
from opdock.kernels.emit.interface import Failure
from opdock.kernels.emit.names import comment_on
from opdock.kernels.emit.threads import ThreadPlan
from opdock.kernels.emit.variables import Variables
from opdock.kernels.ir import BasicBlock, Function, Instruction, Location, Op, Type
from opdock.kernels.ir.verification import MAX_SHOWN_INTEGERS
from opdock.plugin import UnsupportedError

BARRIER = "OD_BARRIER();"


@dataclass
class Context:
    """What all functions of one kernel share while they are written."""

    effects: Effects
    threads: ThreadPlan
    failures: dict[Failure, int]
    """The number of each failure of the whole source, from 1."""
    function_names: dict[Function, str] = field(default_factory=dict)

    def may_fail(self, function: Function) -> bool:
        """Return whether a function can fail, in which case it returns whether it has."""
        return Effect.FAILS in self.effects.of_functions[function]

    def returns_its_result(self, function: Function) -> bool:
        """Return whether a function returns its one result. Otherwise it writes any through pointers."""
        return len(function.result_types) == 1 and not self.may_fail(function)

    def failing(self, message: Sequence[str], location: Location, shown: Sequence[Expression]) -> str:
        """Return the call that records a failure in the block."""
        number = self.failures.setdefault(Failure(tuple(message), str(location)), len(self.failures) + 1)
        return call("od_fail", "block", str(number), *shown, *["0"] * (MAX_SHOWN_INTEGERS - len(shown))).text


class StatementWriter:
    """Writes the instructions of one function's blocks."""

    def __init__(self, context: Context, variables: Variables) -> None:
        self._context = context
        self._variables = variables

    def write(self, block: BasicBlock, on_failure: str) -> list[str]:
        """Return a block's statements. `on_failure` is the one that leaves once a failure is recorded."""
        lines: list[str] = []
        threads, line_number = self._context.threads, None
        is_shared = threads.has_several_threads and block not in threads.per_thread_blocks
        needed = dict(self._variables.instructions_of(block))
        for original in block.instructions:
            if original in threads.barriers:  # later accesses count on it, even if this one is dropped
                lines += *self._variables.flush_pending_reads(), BARRIER
            if original not in needed:
                continue
            statements = self._statements(needed[original], on_failure, is_shared)
            if statements and original.location.line != line_number:
                line_number = original.location.line
                statements[-1] += f" {comment_on(original.location, names_file=False)}"
            lines += statements
        return lines

    def _statements(self, instruction: Instruction, on_failure: str, is_shared: bool) -> list[str]:
        variables, op, effect = self._variables, instruction.op, self._context.effects.of(instruction)
        if op is Op.DEBUG:
            raise UnsupportedError(
                f"{instruction.location}: print, breakpoint, f-strings and `lanes` need an interpreter; "
                "remove the call, or run the kernel on cpu_ref"
            )
        # Only the first thread evaluates the operands of a store, but all must reach a barrier.
        may_have_barrier = is_shared and (op in ACROSS_LANES or op is Op.CALL)
        is_expression = len(instruction.results) == 1 and not effect & Effect.LASTING and op is not Op.PICK
        operands = [*map(variables.use, instruction.operands)]
        if is_expression and not may_have_barrier:
            return variables.define(instruction, self._expression(instruction, operands), bool(effect))
        reads = variables.flush_pending_reads()
        if op is Op.FAIL_IF:
            failing = self._context.failing(instruction.attribute, instruction.location, operands[1:])
            return [*reads, f"if ({operands[0].text}) {{ {failing}; {on_failure} }}"]
        if op is Op.PICK:
            return [*reads, *self._pick(instruction, operands)]
        if op is Op.REGISTERS:
            return [*reads, *self._registers(instruction, operands[0])]
        if is_shared and effect is Effect.WRITES_SCALAR and op is not Op.CALL:
            return [*reads, *self._by_first_thread(instruction, expression_of(instruction, operands))]
        results = [*map(variables.variable_of, instruction.results)]
        if len(results) == 1 and (
            op is not Op.CALL or self._context.returns_its_result(instruction.attribute)
        ):
            return [*reads, f"{results[0]} = {self._expression(instruction, operands).text};"]
        text = self._expression(instruction, [*operands, *(Expression(f"&{name}") for name in results)]).text
        return [*reads, f"if ({text}) {on_failure}" if Effect.FAILS in effect else f"{text};"]

    def _expression(self, instruction: Instruction, operands: Sequence[Expression]) -> Expression:
        if instruction.op is Op.CALL:
            return call(self._context.function_names[instruction.attribute], "block", *operands)
        return expression_of(instruction, operands)

    def _pick(self, instruction: Instruction, operands: Sequence[Expression]) -> list[str]:
        (index, *options, last), result = operands, self._variables.variable_of(instruction.results[0])
        cases = (f"case {number}: {result} = {option.text}; break;" for number, option in enumerate(options))
        return [f"switch ({index.text}) {{", *cases, f"default: {result} = {last.text};", "}"]

    def _registers(self, instruction: Instruction, count: Expression) -> list[str]:
        (table,) = instruction.results
        storage = self._variables.declare(table.type.element, f"{table.name}_storage", instruction.attribute)
        name = self._variables.variable_of(table)
        return [f"{name} = {storage};", f"od_clear_{vector_word(table.type.element)}({name}, {count.text});"]

    def _by_first_thread(self, instruction: Instruction, action: Expression) -> list[str]:
        """Return a store or an atomic. An old value that is used is passed to the other threads."""
        if not any(map(self._variables.is_used, instruction.results)):
            return [f"if (OD_THREAD == 0) {action.text};"]
        (old,) = instruction.results
        broadcast = "od_broadcast_int" if old.type is Type.INT else "od_broadcast_float"
        return [
            f"{self._variables.variable_of(old)} = {broadcast}(block, OD_THREAD == 0 ? {action.text} : 0);"
        ]
