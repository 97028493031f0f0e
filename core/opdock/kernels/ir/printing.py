"""Print the IR as text for people."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from opdock.kernels.ir.nodes import (
    BasicBlock,
    Branch,
    Constant,
    Fail,
    Function,
    Instruction,
    Jump,
    Operand,
    Return,
    Value,
)

COMMENT_COLUMN = 72


def module_text(functions: Sequence[Function]) -> str:
    """Return the text of some functions, which include all that they call."""
    uses: Counter[str] = Counter()
    names = {function: _unique(function.name, uses) for function in functions}
    return "\n\n".join("\n".join(_FunctionPrinter(function, names).lines()) for function in functions)


def _unique(name: str, uses: Counter[str]) -> str:
    """Return a name as one word, with a number behind it from its second use on."""
    word = "".join(letter if letter.isalnum() else "_" for letter in name)
    uses[word] += 1
    return f"{word}.{uses[word]}" if word and uses[word] > 1 else word or str(uses[word])


class _FunctionPrinter:
    def __init__(self, function: Function, function_names: Mapping[Function, str]) -> None:
        self._function = function
        self._function_names = function_names
        self._labels = {block: f"block{number}" for number, block in enumerate(function.blocks)}
        self._value_names: dict[Value, str] = {}
        self._uses: Counter[str] = Counter()
        self._line = 0

    def lines(self) -> Iterator[str]:
        function = self._function
        results = ", ".join(each.value for each in function.result_types)
        header = f"function {self._function_names[function]}({self._declared(function.parameters)})"
        yield f"{header} -> {results}:" if results else f"{header}:"
        for block in function.blocks:
            if block is not function.blocks[0]:
                parameters = f"({self._declared(block.parameters)})" if block.parameters else ""
                yield f"  {'parallel ' * block.is_parallel_loop}{self._labels[block]}{parameters}:"
            yield from map(self._instruction, block.instructions)
            yield f"    {self._terminator(block)}"

    def _instruction(self, instruction: Instruction) -> str:
        words = [instruction.op.name.lower()]
        if instruction.results:
            words.insert(0, f"{self._declared(instruction.results)} =")
        if isinstance(attribute := instruction.attribute, Function):
            words.append(self._function_names[attribute])
        elif attribute is not None:
            words.append(repr("{}".join(attribute) if isinstance(attribute, tuple) else attribute))
        text = f"    {' '.join(words)} {self._listed(instruction.operands)}".rstrip()
        is_new_line, self._line = instruction.location.line != self._line, instruction.location.line
        return f"{text:{COMMENT_COLUMN}}  # line {self._line}" if is_new_line else text

    def _terminator(self, block: BasicBlock) -> str:
        match block.terminator:
            case Jump(target, operands):
                return f"jump {self._labels[target]}" + (f"({self._listed(operands)})" if operands else "")
            case Branch(condition, if_true, if_false):
                return f"branch {self._shown(condition)}, {self._labels[if_true]}, {self._labels[if_false]}"
            case Return(operands):
                return f"return {self._listed(operands)}".rstrip()
            case Fail(message, operands, _):
                return f"fail {'{}'.join(message)!r} {self._listed(operands)}".rstrip()
        return "(no terminator)"

    def _declared(self, values: Iterable[Value]) -> str:
        return ", ".join(f"{self._shown(value)}: {value.type.value}" for value in values)

    def _listed(self, operands: Iterable[Operand]) -> str:
        return ", ".join(map(self._shown, operands))

    def _shown(self, operand: Operand) -> str:
        if isinstance(operand, Constant):
            return repr(operand.value) if operand.type.is_scalar else "unused"
        if operand not in self._value_names:
            self._value_names[operand] = f"%{_unique(operand.name, self._uses)}"
        return self._value_names[operand]
