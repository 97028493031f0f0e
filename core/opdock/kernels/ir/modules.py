"""Define a whole kernel in the IR, and what the runtime and the checker want to know of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from opdock.kernels.ir.nodes import Function, Location, Operand
from opdock.kernels.ir.operations import ATOMICS
from opdock.kernels.ir.printing import module_text
from opdock.plugin import LanguagePart


class Summary(NamedTuple):
    """What a kernel uses, in the code that can be reached."""

    parts: Mapping[LanguagePart, Location]
    """The optional parts of the language, each with its first use."""
    uses_atomics: bool
    uses_atomic_results: bool
    """Whether it looks at what an atomic returns, without which no block can wait for another."""

    def joined(self, other: "Summary") -> "Summary":
        """Return what either of two kernels uses."""
        return Summary(
            {**other.parts, **self.parts},
            self.uses_atomics or other.uses_atomics,
            self.uses_atomic_results or other.uses_atomic_results,
        )


@dataclass(frozen=True, eq=False)
class Module:
    """A kernel with the functions that it calls. `str` gives its text."""

    functions: tuple[Function, ...]
    """Each comes after all that it calls."""
    vector_width: int | None

    @property
    def entry(self) -> Function:
        """The kernel itself. It has one parameter for each of its `KernelCode`'s, and no results."""
        return self.functions[-1]

    def summary(self) -> Summary:
        """Return what the kernel uses."""
        instructions = [each for function in self.functions for each in function.instructions()]
        old_values = {each.results[0] for each in instructions if each.op in ATOMICS}
        used: set[Operand] = set()
        for function in self.functions if old_values else ():
            for block in function.blocks:
                assert block.terminator
                used.update(block.terminator.operands, *(each.operands for each in block.instructions))
        return Summary(self.entry.parts, bool(old_values), not used.isdisjoint(old_values))

    def __str__(self) -> str:
        return module_text(self.functions)
