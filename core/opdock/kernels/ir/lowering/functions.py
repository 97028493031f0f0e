"""Lower one function, by following its code blocks in order and joining their paths."""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

from opdock.kernels.ir.lowering import calls, operators, sequences
from opdock.kernels.ir.lowering.builder import Builder, KernelContext, PathEndedError, require_one_kind
from opdock.kernels.ir.lowering.flow import CodeBlock, Flow
from opdock.kernels.ir.lowering.steps import Frame, Slots, is_parallel_iterator
from opdock.kernels.ir.lowering.symbolic import (
    NONE,
    UNASSIGNED,
    Conflict,
    Failure,
    RefusalError,
    Registers,
    Static,
    Symbolic,
    describe,
    walk,
)
from opdock.kernels.ir.lowering.templates import (
    filled,
    hole_types,
    joined,
    new_values,
    template_of,
    without_constants,
)
from opdock.kernels.ir.nodes import BasicBlock, Constant, Function, Location, Operand, Return
from opdock.kernels.language.freezing import FrozenFunction
from opdock.kernels.language.instructions import Action
from opdock.plugin import CompileError

Path = tuple[BasicBlock, Slots]
"""A block that has no terminator yet, and what the frame holds at its end."""


class Request(NamedTuple):
    """What decides a function's IR."""

    source: FrozenFunction
    arguments: tuple[Symbolic, ...]
    """A template for each parameter."""
    is_in_parallel_loop: bool = False
    is_kernel: bool = False


class Lowered(NamedTuple):
    function: Function
    result: Symbolic | None
    """The template of what it returns, or None if it always fails."""


def lower_function(kernel: KernelContext, request: Request, flow: Flow) -> Lowered:
    """Return a function's IR, or raise `CompileError`.

    What a variable holds at the top of a loop is guessed from what it holds before the loop. If a turn of the
    loop leaves something wider in it, such as a vector for a scalar, the whole function is lowered again.
    """
    widened: dict[CodeBlock, Slots] = defaultdict(dict)
    while True:
        attempt = _Attempt(kernel, request, flow, widened)
        lowered = attempt.lower()
        if not attempt.misfits:
            if attempt.refusal:
                raise attempt.refusal
            return lowered
        # A conflict may be gone once the others are wider, as when a comparison then gives a mask.
        joinable = [misfit for misfit in attempt.misfits if not isinstance(misfit[-1], Conflict)]
        for code_block, key, wider in joinable or attempt.misfits:
            widened[code_block][key] = template_of(joined(widened[code_block].get(key, wider), wider))


class _Attempt:
    """One pass through a function. A refusal ends only its path, since wider variables may yet lift it."""

    def __init__(
        self, kernel: KernelContext, request: Request, flow: Flow, widened: dict[CodeBlock, Slots]
    ) -> None:
        self.misfits: list[tuple[CodeBlock, str | int, Symbolic]] = []
        """Each loop and variable whose template is too narrow for what a turn leaves, with a wider one."""
        self.refusal: CompileError | None = None
        self._request = request
        self._code = code = request.source.code
        self._steps = request.source.steps
        self._flow = flow
        self._widened = widened
        self._builder = Builder(
            kernel, Function(code.co_name), Location(code.co_filename, code.co_firstlineno)
        )
        self._waiting: dict[CodeBlock, list[Path]] = defaultdict(list)
        self._loops: dict[CodeBlock, tuple[BasicBlock, Slots]] = {}
        """For each loop that was entered, its first block and the templates of that block's variables."""
        self._returns: list[tuple[BasicBlock, Symbolic]] = []
        self._result: Symbolic | None = None

    def lower(self) -> Lowered:
        builder, slots = self._builder, Slots()
        for name, template in zip(self._code.co_varnames, self._request.arguments, strict=False):
            parameters = new_values(template, name)
            slots[name] = filled(template, iter(parameters))
            builder.block.parameters += parameters
        entry = self._flow.code_blocks[0]
        self._waiting[entry].append(
            (builder.block, {key: x for key, x in slots.items() if key in entry.live})
        )
        for code_block in self._flow.code_blocks:
            try:
                if paths := self._waiting.pop(code_block, None):
                    self._lower_code_block(code_block, paths)
            except PathEndedError:
                pass
            except RefusalError as refusal:
                self.refusal = self.refusal or CompileError(f"{builder.location}: {refusal}")
            except CompileError as error:  # from a callee, so it has a location of its own
                self.refusal = self.refusal or error
        if self._result is not None and not self.refusal:
            self._finish_returns(self._result)
        return Lowered(builder.function, self._result)

    def _lower_code_block(self, code_block: CodeBlock, paths: Sequence[Path]) -> None:
        builder = self._builder
        self._locate(code_block.start)
        frame = Frame(builder, self._request.source, self._flow, code_block, self._enter(code_block, paths))
        builder.is_in_parallel_loop = self._request.is_in_parallel_loop or any(
            map(is_parallel_iterator, frame.stack)
        )
        for number in range(code_block.start, code_block.stop - 1):
            self._locate(number)
            frame.execute(number)
        self._locate(code_block.stop - 1)
        self._leave(code_block, frame)

    def _locate(self, number: int) -> None:
        if (line := self._steps[number].line) != self._builder.location.line:
            self._builder.location = Location(self._code.co_filename, line)

    # Entering a code block

    def _enter(self, code_block: CodeBlock, paths: Sequence[Path]) -> Slots:
        """Go on where some paths meet, and return what the frame holds there."""
        builder = self._builder
        if len(paths) == 1 and code_block.assigned_in_loop is None:
            builder.block, slots = paths[0]
            return slots
        keys = dict.fromkeys(key for _, slots in paths for key in slots)
        templates = {key: reduce(joined, [slots.get(key, UNASSIGNED) for _, slots in paths]) for key in keys}
        is_parallel = code_block.assigned_in_loop is not None and self._widen_for_loop(code_block, templates)
        for key, template in templates.items():
            if isinstance(key, int):  # a variable's conflict matters only once that is read
                require_one_kind(template)
        builder.is_in_parallel_loop = False
        slots = builder.meet(paths, templates)
        if code_block.assigned_in_loop is not None:
            builder.block.is_parallel_loop = is_parallel
            self._loops[code_block] = builder.block, templates
        return slots

    def _widen_for_loop(self, code_block: CodeBlock, templates: Slots) -> bool:
        """Make the templates fit every turn of a loop, as far as is known. Return whether it is parallel."""
        carried = sorted(code_block.live.intersection(code_block.assigned_in_loop or ()))
        for name in carried:
            templates[name] = without_constants(templates.get(name, UNASSIGNED))
        is_parallel = False
        if self._steps[code_block.start].action is Action.NEXT_ITEM:
            top = max(key for key in templates if isinstance(key, int))
            templates[top] = sequences.iterator_template(templates[top])
            is_parallel = is_parallel_iterator(templates[top])
        if is_parallel and carried:
            raise RefusalError(
                f"the variable {carried[0]} carries a value out of an iteration of block.parallel; "
                "assign and use it within each iteration, and pass results on in a buffer or by an atomic"
            )
        for key, template in self._widened[code_block].items():
            templates[key] = joined(template, templates.get(key, UNASSIGNED))
        return is_parallel

    # Leaving a code block

    def _leave(self, code_block: CodeBlock, frame: Frame) -> None:
        builder, (action, argument, _, target) = self._builder, self._steps[code_block.stop - 1]
        if action is Action.RETURN:
            self._add_return(NONE if self._request.is_kernel else frame.stack.pop())
        elif action is Action.RAISE:
            builder.fail(_message_of(frame.stack.pop()))
        elif target is None:
            frame.execute(code_block.stop - 1)
            self._go_to(code_block.stop, frame)
        elif action is Action.JUMP:
            self._go_to(target, frame)
        elif action is Action.JUMP_IF:
            for truth, block in self._outcomes(operators.truth(builder, frame.stack.pop())):
                builder.block = block
                self._go_to(target if truth == argument else code_block.stop, frame)
        else:
            has_item, take_item = sequences.advance(builder, frame.stack.pop())
            for truth, block in self._outcomes(has_item):
                builder.block = block
                frame.stack += take_item() if truth else ()
                self._go_to(code_block.stop if truth else target, frame)

    def _outcomes(self, condition: Operand) -> list[tuple[bool, BasicBlock]]:
        """Return the values that a condition may have, false first, each with the block that goes on."""
        if type(condition) is Constant:
            return [(condition.value, self._builder.block)]
        if_true, if_false = self._builder.branch(condition)
        return [(False, if_false), (True, if_true)]

    def _go_to(self, start: int, frame: Frame) -> None:
        code_block = self._flow.code_block_at[start]
        slots = frame.slots_for(code_block)
        if code_block not in self._loops:
            self._waiting[code_block].append((self._builder.block, slots))
            return
        header, templates = self._loops[code_block]
        for key, value in slots.items():
            template = templates.get(key, UNASSIGNED)
            if (wider := joined(template, value)) != template:
                self.misfits.append((code_block, key, wider))
        if not self.misfits:
            self._builder.jump(header, templates, slots)

    def _add_return(self, value: Symbolic) -> None:
        source = self._request.source
        for each in walk(value):
            if isinstance(each, Registers) and any(maker is source for maker, _ in each.origins):
                raise RefusalError("registers cannot be returned; make them in the caller, and pass them in")
        result = template_of(value if self._result is None else joined(self._result, value))
        self._result = require_one_kind(result, f"{self._code.co_name} returns either")
        self._returns.append((self._builder.block, value))

    def _finish_returns(self, result: Symbolic) -> None:
        builder = self._builder
        builder.is_in_parallel_loop = False
        builder.function.result_types = tuple(hole_types(result))
        for block, value in self._returns:
            builder.block = block
            builder.block.terminator = Return(tuple(builder.operands_for(result, value)))


def _message_of(raised: Any) -> str:
    if isinstance(raised, Static) and isinstance(raised.value, type) and issubclass(raised.value, Exception):
        raised = calls.exception(raised.value, ())
    if not isinstance(raised, Failure):
        raise RefusalError(f"this raises {describe(raised)}; raise a built-in exception, such as ValueError")
    return raised.message
