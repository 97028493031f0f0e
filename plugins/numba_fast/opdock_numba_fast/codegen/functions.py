"""Translate the functions of a kernel: their blocks, calls, results and failures."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from opdock.kernels import ir
from opdock.plugin import UnsupportedError
from opdock_numba_fast import abi
from opdock_numba_fast.codegen import arithmetic, dots, lanes, memory  # noqa: F401 - importing registers their rules
from opdock_numba_fast.codegen.writer import BLOCK_STATE, RULES, ModuleWriter, Term, Writer, without_marks


class Callee(NamedTuple):
    """A function that has been written."""

    symbol: str
    returned_types: list[str]
    may_fail: bool
    """Whether it returns a message before its results."""

    @property
    def return_type(self) -> str:
        if len(self.returned_types) > 1:
            return f"{{{', '.join(self.returned_types)}}}"
        return self.returned_types[0] if self.returned_types else "void"


def write_functions(module: ModuleWriter, kernel: ir.Module) -> Callee:
    """Write all functions of a kernel, and return its entry."""
    callees: dict[ir.Function, Callee] = {}
    for function in kernel.functions:
        callees[function] = _FunctionWriter(module, function, callees).write(
            is_entry=function is kernel.entry
        )
    return callees[kernel.entry]


def write_call(out: Writer, callee: Callee, arguments: Sequence[Term]) -> list[Term]:
    """Write a call, and return all that it returns."""
    call = f"call {callee.return_type} {callee.symbol}({', '.join(map(str, (*BLOCK_STATE, *arguments)))})"
    if not callee.returned_types:
        out.write(call)
        return []
    returned = out.emit(callee.return_type, call)
    if len(callee.returned_types) == 1:
        return [returned]
    return [out.emit(each, f"extractvalue {returned}, {at}") for at, each in enumerate(callee.returned_types)]


class _FunctionWriter:
    def __init__(
        self, module: ModuleWriter, function: ir.Function, callees: dict[ir.Function, Callee]
    ) -> None:
        self._function = function
        self._callees = callees
        may_fail = (
            module.options.checks_bounds
            or any(isinstance(block.terminator, ir.Fail) for block in function.blocks)
            or any(
                each.op is ir.Op.FAIL_IF or (each.op is ir.Op.CALL and callees[each.attribute].may_fail)
                for each in function.instructions()
            )
        )
        types = [each for kind in function.result_types for each in Writer(module).llvm_types(kind)]
        word = "".join(letter if letter.isascii() and letter.isalnum() else "_" for letter in function.name)
        self._callee = Callee(
            f'@"kernel.{word}.{next(module.numbers)}"', ["ptr"] * may_fail + types, may_fail
        )
        self._out = Writer(module, self._callee.return_type)
        self._labels = {block: f"block{number}" for number, block in enumerate(function.blocks)}
        self._has_vectors = any(x.type.has_lanes for each in function.instructions() for x in each.results)
        self._written: set[ir.BasicBlock] = set()
        self._incoming: dict[Term, list[str]] = defaultdict(list)
        """For each parameter of a block, its value and the label at each jump to that block."""

    def write(self, *, is_entry: bool) -> Callee:
        out, blocks = self._out, self._function.blocks
        for block in blocks:
            for parameter in block.parameters:
                out.bind(parameter, [*map(out.new_term, out.llvm_types(parameter.type))])
        bodies = []
        for block in blocks:
            self._written.add(block)
            out.label, out.lines = self._labels[block], []
            for instruction in block.instructions:
                self._write_instruction(instruction)
            self._write_terminator(block)
            bodies.append(out.lines)
        # Inlined into a large kernel, a register tile competes with all else and is spilled to memory.
        has_tile = any(each.op is ir.Op.REGISTERS for each in self._function.instructions())
        inlining = "noinline" if has_tile and not is_entry else "alwaysinline"
        parameters = ", ".join(map(str, (*BLOCK_STATE, *self._terms(self._function.parameters))))
        head = f"{self._callee.return_type} {self._callee.symbol}({parameters})"
        lines = [f"define internal {head} nounwind {inlining} {{"]
        for block, body in zip(blocks, bodies, strict=True):
            phis = (
                f"  {term.name} = phi {term.type} {', '.join(self._incoming[term])}"
                for term in self._terms(block.parameters)
            )
            lines += f"{self._labels[block]}:", *(out.allocations if block is blocks[0] else phis), *body
        out.module.definitions.append("\n".join([*lines, "}"]))
        return self._callee

    def _terms(self, operands: Sequence[ir.Operand]) -> list[Term]:
        return [term for operand in operands for term in self._out.terms(operand)]

    def _write_instruction(self, instruction: ir.Instruction) -> None:
        out, op = self._out, instruction.op
        out.location = instruction.location
        if op is ir.Op.DEBUG:
            raise UnsupportedError(
                f"{instruction.location}: print, breakpoint, f-strings and `lanes` need an interpreter; "
                "remove the call, or run the kernel on cpu_ref"
            )
        if op is ir.Op.FAIL_IF:
            condition, *shown = self._terms(instruction.operands)
            with out.failing_if(condition):
                out.fail(_message(instruction.attribute), shown)
            return
        if op is ir.Op.CALL:
            results = self._write_call(instruction)
        else:
            given = RULES[op](out, instruction, *map(out.term, instruction.operands))
            results = [given] if isinstance(given, Term) else given or []
        for value in instruction.results:
            count = len(out.llvm_types(value.type))
            out.bind(value, results[:count])
            results = results[count:]

    def _write_call(self, instruction: ir.Instruction) -> list[Term]:
        out, callee = self._out, self._callees[instruction.attribute]
        returned = write_call(out, callee, self._terms(instruction.operands))
        if callee.may_fail:
            message = returned.pop(0)
            with out.failing_if(out.compare("icmp ne", message, NO_MESSAGE)):
                out.pass_on(message)
        return returned

    def _write_terminator(self, block: ir.BasicBlock) -> None:
        out, labels = self._out, self._labels
        match block.terminator:
            case ir.Jump(target, operands):
                for parameter, term in zip(
                    self._terms(target.parameters), self._terms(operands), strict=True
                ):
                    self._incoming[parameter].append(f"[{term.name}, %{out.label}]")
                out.write(f"br label %{labels[target]}{self._loop_hint() if target in self._written else ''}")
            case ir.Branch(condition, if_true, if_false):
                out.write(f"br {out.term(condition)}, label %{labels[if_true]}, label %{labels[if_false]}")
            case ir.Fail(message, operands, out_location):
                out.location = out_location
                out.fail(_message(message), self._terms(operands))
            case ir.Return(operands):
                self._write_return([NO_MESSAGE] * self._callee.may_fail + self._terms(operands))

    def _loop_hint(self) -> str:
        """Return the metadata for a jump that closes a loop.

        Loops over vectors are short, and their authors have unrolled them as far as pays. LLVM would add
        copies for counts that it does not know, which cost compile time and registers.
        """
        if not self._has_vectors:
            return ""
        node = f"!{next(self._out.module.numbers)}"
        self._out.module.declare(f'{node} = distinct !{{{node}, !{{!"llvm.loop.unroll.runtime.disable"}}}}')
        return f", !llvm.loop {node}"

    def _write_return(self, terms: list[Term]) -> None:
        out = self._out
        if len(terms) <= 1:
            out.write(f"ret {terms[0] if terms else 'void'}")
            return
        packed = Term(self._callee.return_type, "poison")
        for position, term in enumerate(terms):
            packed = out.emit(packed.type, f"insertvalue {packed}, {term}, {position}")
        out.write(f"ret {packed}")


NO_MESSAGE = Term("ptr", "null")


def _message(pieces: Sequence[str]) -> str:
    return abi.VALUE_MARK.join(map(without_marks, pieces))
