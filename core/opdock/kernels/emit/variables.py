"""Keep track of how each value of a function is written: as a variable, or inside its only use."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from opdock.kernels.emit.effects import Effect, Effects
from opdock.kernels.emit.expressions import Expression, literal, type_name
from opdock.kernels.emit.names import Names
from opdock.kernels.ir import BasicBlock, Constant, Function, Instruction, Op, Operand, Type, Value

LONGEST_INLINED = 64
"""A longer expression gets a variable, so that lines stay readable."""
NAMES_PER_LINE = 10


class Variables:
    """The values of one function. It also drops the instructions whose results nothing needs."""

    def __init__(self, function: Function, effects: Effects) -> None:
        self._names = Names("v_")
        self._temporaries = 0
        self._known: dict[Value, Expression] = {}
        self._declared: dict[str, list[str]] = defaultdict(list)
        self._pending_reads: dict[Value, None] = {}
        """The inlined values whose expressions read memory, and that have not been used yet."""
        self._reading: set[Value] = set()
        self._makers = {result: each for each in function.instructions() for result in each.results}
        self._simplified = {each: self._with_count_for_mask(each) for each in function.instructions()}
        self._uses: Counter[Operand] = Counter()
        self._needed: set[Instruction] = set()
        self._find_needed(function, effects)
        self._inlined = {value for block in function.blocks for value in self._used_once_within(block)}
        for parameter in function.parameters:
            self._known[parameter] = Expression(self._new_name(parameter.name))

    def instructions_of(self, block: BasicBlock) -> Iterator[tuple[Instruction, Instruction]]:
        """Yield each instruction of a block that is needed, with the form in which to write it."""
        return ((each, self._simplified[each]) for each in block.instructions if each in self._needed)

    def is_used(self, value: Value) -> bool:
        """Return whether anything reads a value."""
        return value in self._uses

    def use(self, operand: Operand) -> Expression:
        """Return the expression of an operand."""
        if isinstance(operand, Constant):
            return literal(operand)
        self._pending_reads.pop(operand, None)
        return self._known.get(operand) or Expression(self.variable_of(operand))

    def variable_of(self, value: Value) -> str:
        """Return the name of a value's variable, and declare that if it is new."""
        if value not in self._known:
            self._known[value] = Expression(self.declare(value.type, value.name))
        return self._known[value].text

    def declare(self, kind: Type, label: str = "", length: int | None = None) -> str:
        """Return the name of a new variable, or of an array with this length."""
        name, (base, star, _) = self._new_name(label), type_name(kind).partition(" *")
        self._declared[base].append(f"{star.strip()}{name}" if length is None else f"{name}[{length}]")
        return name

    def define(self, instruction: Instruction, expression: Expression, reads: bool) -> list[str]:
        """Return the statement that gives an instruction's result its value, or none if that is inlined."""
        (value,) = instruction.results
        if value not in self._inlined or len(expression.text) > LONGEST_INLINED:
            return [f"{self.variable_of(value)} = {expression.text};"]
        self._known[value] = expression
        if reads or not self._reading.isdisjoint(instruction.operands):
            self._reading.add(value)
            self._pending_reads[value] = None
        return []

    def flush_pending_reads(self) -> list[str]:
        """Return statements for the reads that were put off, which a write or a barrier must follow."""
        statements = []
        for value in self._pending_reads:
            text = self._known.pop(value).text
            statements.append(f"{self.variable_of(value)} = {text};")
            self._reading.remove(value)
        self._pending_reads = {}
        return statements

    def assign_at_once(self, targets: Sequence[Value], sources: Sequence[str]) -> list[str]:
        """Return statements that give each target its source, as that was before any of them."""
        pairs = [(x, text) for x, text in zip(targets, sources, strict=True) if self.variable_of(x) != text]
        read_later: set[str] = set()
        statements, last = [], []
        for target, text in reversed(pairs):
            name = self.variable_of(target)
            if name in read_later:
                last.append(f"{name} = {(spare := self.declare(target.type))};")
                name = spare
            statements.append(f"{name} = {text};")
            read_later.update(re.findall(r"\w+", text))
        return [*reversed(statements), *last]

    def declarations(self) -> list[str]:
        """Return the declarations of all variables but the parameters."""
        return [
            f"{base} {', '.join(names[start : start + NAMES_PER_LINE])};"
            for base, names in self._declared.items()
            for start in range(0, len(names), NAMES_PER_LINE)
        ]

    def _new_name(self, label: str) -> str:
        self._temporaries += not label
        return self._names.new(label) if label else f"t{self._temporaries}"

    def _with_count_for_mask(self, instruction: Instruction) -> Instruction:
        """Give a load or store of the first lanes their count, which tells when that is all of them."""
        if instruction.op in (Op.LOAD_VECTOR, Op.STORE_VECTOR):
            *others, last = instruction.operands
            if isinstance(last, Value) and (maker := self._makers.get(last)) and maker.op is Op.FIRST_LANES:
                return replace(instruction, operands=(*others, *maker.operands))
        return instruction

    def _find_needed(self, function: Function, effects: Effects) -> None:
        self._needed = {each for each in function.instructions() if effects.of(each) & Effect.LASTING}
        pending = [operand for each in self._needed for operand in self._simplified[each].operands]
        pending += (x for block in function.blocks if block.terminator for x in block.terminator.operands)
        while pending:
            self._uses[operand := pending.pop()] += 1
            maker = self._makers.get(operand) if isinstance(operand, Value) else None
            if maker and maker not in self._needed:
                self._needed.add(maker)
                pending += self._simplified[maker].operands

    def _used_once_within(self, block: BasicBlock) -> Iterator[Value]:
        """Yield the block's results that have no name in Python, and one use, which is in the block."""
        assert block.terminator
        used = {*block.terminator.operands}
        used.update(*(written.operands for _, written in self.instructions_of(block)))
        for each in block.instructions:
            yield from (x for x in each.results if not x.name and x in used and self._uses[x] == 1)
