"""Write one function of the IR as a function of C."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from opdock.kernels.emit.effects import Effect
from opdock.kernels.emit.expressions import Expression, declaration, type_name
from opdock.kernels.emit.names import comment_on
from opdock.kernels.emit.statements import BARRIER, Context, StatementWriter
from opdock.kernels.emit.structure import Structure
from opdock.kernels.emit.variables import Variables
from opdock.kernels.ir import BasicBlock, Branch, Fail, Function, Jump, Op, Return

INDENT = "    "
RETURN_FAILED = "return true;"


class _Exits(NamedTuple):
    """The blocks that some code reaches with no `goto`."""

    by_its_end: BasicBlock | None
    by_continue: BasicBlock | None = None
    by_break: BasicBlock | None = None


def function_text(function: Function, context: Context, *, is_entry: bool) -> str:
    """Return the definition of a function, whose callees have been written."""
    return _FunctionWriter(function, context).text(is_entry)


class _FunctionWriter:
    def __init__(self, function: Function, context: Context) -> None:
        self._function = function
        self._context = context
        self._structure = Structure(function)
        self._variables = Variables(function, context.effects)
        self._statements = StatementWriter(context, self._variables)
        self._labels = {block: f"block{number}" for number, block in enumerate(self._structure.order)}
        self._used_labels: set[str] = set()
        # A thread that fails in a parallel loop goes to the loop's end, where all threads learn of that.
        self._end_of_failing_loop: dict[BasicBlock, BasicBlock] = {}
        for header, body in context.threads.parallel_loops.items():
            if header in self._labels and Effect.FAILS in context.effects.of_blocks(body):
                self._end_of_failing_loop |= dict.fromkeys(body, header.successors[1])

    def text(self, is_entry: bool) -> str:
        function, context = self._function, self._context
        body = self._in_a_row(function.blocks[:1], _Exits(None))
        unused_labels = {f"{label}:;" for label in self._labels.values() if label not in self._used_labels}
        body = [line for line in body if line.strip() not in unused_labels]

        parameters = [declaration(x.type, self._variables.variable_of(x)) for x in function.parameters]
        if context.returns_its_result(function):
            returned = type_name(function.result_types[0])
        else:
            returned = "bool" if context.may_fail(function) else "void"
            parameters += (declaration(kind, f"*result{n}") for n, kind in enumerate(function.result_types))
        # Inlined into a large kernel, a tile of registers would compete with all else, and be spilled.
        has_tile = not is_entry and any(each.op is Op.REGISTERS for each in function.instructions())
        head = (
            f"{'OD_NOINLINE' if has_tile else 'OD_INLINE'} {returned} {context.function_names[function]}"
            f"({', '.join(['od_block *block', *parameters])}) {{"
        )
        first = next(function.instructions(), None)
        origin = [comment_on(first.location, names_file=True)] if first else []
        return "\n".join([*origin, head, *_indented([*self._variables.declarations(), *body]), "}"])

    def _in_a_row(self, blocks: Sequence[BasicBlock], exits: _Exits) -> list[str]:
        """Write some blocks one after another, each with all that the structure places behind it."""
        structure, lines, stack = self._structure, [], [*reversed(blocks)]
        while stack:
            block = stack.pop()
            is_loop = block in structure.loops
            stack += reversed((structure.after_loop if is_loop else structure.followers)[block])
            following = stack[-1] if stack else exits.by_its_end
            if block not in structure.arms:
                lines.append(f"{self._labels[block]}:;")
            if block in self._end_of_failing_loop.values():
                lines.append(f"if (od_any_thread_failed(block)) {RETURN_FAILED}")
            if is_loop:
                inside, in_loop = structure.followers[block], _Exits(block, block, following)
                header = self._block(block, in_loop._replace(by_its_end=inside[0]) if inside else in_loop)
                lines += "for (;;) {", *_indented([*header, *self._in_a_row(inside, in_loop)]), "}"
            else:
                lines += self._block(block, exits._replace(by_its_end=following))
        return lines

    def _block(self, block: BasicBlock, exits: _Exits) -> list[str]:
        loop_end = self._end_of_failing_loop.get(block)
        on_failure = self._goto(loop_end) if loop_end else RETURN_FAILED
        lines = self._statements.write(block, on_failure)
        if block in self._context.threads.barriers:
            lines += *self._variables.flush_pending_reads(), BARRIER
        assert block.terminator
        operands = [*map(self._variables.use, block.terminator.operands)]
        match block.terminator:
            case Jump(target):
                return [*lines, *self._pass_on(block, target, operands), *self._go(target, exits)]
            case Branch(_, if_true, if_false):
                return [*lines, *_branch(operands[0], self._arm(if_true, exits), self._arm(if_false, exits))]
            case Fail(message, _, location):
                return [*lines, f"{self._context.failing(message, location, operands)};", on_failure]
            case Return():
                return [*lines, *self._return(operands)]

    def _pass_on(self, block: BasicBlock, target: BasicBlock, operands: Sequence[Expression]) -> list[str]:
        """Assign the parameters of a jump's target. Threads take every so many turns of a parallel loop."""
        sources = [each.text for each in operands]
        if (body := self._context.threads.parallel_loops.get(target)) is not None:
            (turn,) = target.parameters
            sources = [f"{self._variables.variable_of(turn)} + OD_THREADS" if block in body else "OD_THREAD"]
        return self._variables.assign_at_once(target.parameters, sources)

    def _arm(self, target: BasicBlock, exits: _Exits) -> list[str]:
        return self._in_a_row([target], exits) if target in self._structure.arms else self._go(target, exits)

    def _go(self, target: BasicBlock, exits: _Exits) -> list[str]:
        if target is exits.by_its_end:
            return []
        if target is exits.by_continue:
            return ["continue;"]
        return ["break;" if target is exits.by_break else self._goto(target)]

    def _goto(self, target: BasicBlock) -> str:
        self._used_labels.add(self._labels[target])
        return f"goto {self._labels[target]};"

    def _return(self, results: Sequence[Expression]) -> list[str]:
        if self._context.returns_its_result(self._function):
            return [f"return {results[0].text};"]
        stores = [f"*result{number} = {each.text};" for number, each in enumerate(results)]
        return [*stores, "return false;" if self._context.may_fail(self._function) else "return;"]


def _branch(condition: Expression, if_true: list[str], if_false: list[str]) -> list[str]:
    test = condition.text
    if not if_true:
        test, if_true, if_false = f"!{condition.nested}", if_false, if_true
    if len(if_true) == 1 and not if_false:
        return [f"if ({test}) {if_true[0]}"]
    otherwise = ["} else {", *_indented(if_false)] if if_false else []
    return [f"if ({test}) {{", *_indented(if_true), *otherwise, "}"]


def _indented(lines: Iterable[str]) -> list[str]:
    return [INDENT + line for line in lines]
