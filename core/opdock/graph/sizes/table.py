"""Turn a trace's guards, and the sizes that its program needs, into one fast function of a run's sizes."""

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any

from opdock.graph.sizes import polynomials
from opdock.graph.sizes.dims import SMALLEST_SYMBOL, SizeScope, polynomial_of
from opdock.graph.sizes.polynomials import Polynomial
from opdock.plugin.errors import is_interrupt

Sizes = tuple[int, ...]
"""The values of all of a table's entries in one run."""
Getter = Callable[[Sizes], tuple[int, ...]]
MAX_TERMS_IN_A_ROW = 50
"""Python's compiler recurses on each `+`, so a longer sum is written as a call of `sum`."""


class SizeTable:
    """Numbers the distinct sizes that a program needs, so that each is computed once for a run."""

    def __init__(self, scope: SizeScope) -> None:
        self._scope = scope
        self._positions: dict[Polynomial, int] = {}

    def position_of(self, size: int) -> int:
        """Return where a plain or symbolic size will be among a run's `Sizes`."""
        return self._positions.setdefault(polynomial_of(size), len(self._positions))

    def getter(self, sizes: Iterable[int]) -> Getter:
        """Return a function that picks these sizes from a run's `Sizes`."""
        positions = [*map(self.position_of, sizes)]
        if len(positions) > 1:
            return operator.itemgetter(*positions)
        return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))

    def finish(self) -> Callable[[Sequence[int]], Sizes | None]:
        """Return a function from the scope's parameters to the `Sizes`, or to None if a guard fails.

        Its source is generated from numbers alone, and holds no name of the model's.
        """
        scope = self._scope
        guards = [*scope.solved, *scope.guards()]
        entries = [*map(scope.simplified, self._positions)]
        names = [f"p{i}" if isinstance(x, int) else _source(x) for i, x in enumerate(scope.parameters)]
        ranges = [
            f"{name} == {x}" if isinstance(x, int) else f"{name} >= {SMALLEST_SYMBOL}"
            for name, x in zip(names, scope.parameters, strict=True)
        ]
        lines = [f"[{', '.join(names)}] = parameters", _refusal_unless(ranges)]
        functions: dict[str, Any] = {}
        for number in self._derived_variables([*entries, *(guard.polynomial for guard in guards)]):
            _, _, functions[f"f{number}"], arguments, _ = scope.variables[number]
            lines.append(f"v{number} = f{number}({', '.join(map(_source, arguments))})")
        lines.append(
            _refusal_unless([f"{_source(polynomial)} {relation} 0" for polynomial, relation in guards])
        )
        lines.append(f"return ({''.join(f'{_source(entry)}, ' for entry in entries)})")
        exec(_compiled("def compute(parameters):\n    " + "\n    ".join(lines)), functions)
        compute: Callable[[Sequence[int]], Sizes | None] = functions.pop("compute")

        def sizes_for(parameters: Sequence[int]) -> Sizes | None:
            try:
                return compute(parameters)
            except Exception as error:
                if is_interrupt(error):
                    raise
                return None  # a divisor is 0, or a shape rule refuses; tracing again will say which

        return sizes_for

    def _derived_variables(self, used: Iterable[Polynomial]) -> list[int]:
        """Return the functions of sizes that these polynomials need, each after those that it needs."""
        variables = self._scope.variables
        needed = {number for polynomial in used for number in polynomials.variables_of(polynomial)}
        for number in reversed(range(len(variables))):
            if number in needed:
                needed.update(*map(polynomials.variables_of, variables[number].arguments))
        return [number for number in sorted(needed) if variables[number].function]


@lru_cache(maxsize=256)
def _compiled(source: str) -> CodeType:
    """Compile a function's source once. The graphs of a model, and their tilings, have many in common."""
    return compile(source, "<sizes>", "exec")


def _source(polynomial: Polynomial) -> str:
    if len(polynomial) > MAX_TERMS_IN_A_ROW:
        return f"sum(({', '.join(_source((term,)) for term in polynomial)}))"
    return polynomials.as_text(polynomial, "v{}".format)


def _refusal_unless(conditions: Sequence[str]) -> str:
    return f"if not ({' and '.join(conditions) or 'True'}): return None"
