"""An operator call without its tensors, and the verdicts of selection on it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from opdock.operators.definition import Definition
from opdock.plugin import ArgumentError, OpImplMode, ParameterKind, Status, TensorSpec

NEAREST_SHOWN = 3


class Preference(NamedTuple):
    """Which kernels a caller prefers."""

    mode: OpImplMode
    deterministic: bool

    @classmethod
    def of(cls, mode: OpImplMode, deterministic: bool) -> "Preference":
        """Return a preference in which HIGH_PERFORMANCE stands in for SUPER_PERFORMANCE."""
        return cls(
            mode | OpImplMode.HIGH_PERFORMANCE if OpImplMode.SUPER_PERFORMANCE in mode else mode,
            deterministic,
        )


class Call(NamedTuple):
    """A checked call, with a spec in place of each tensor."""

    definition: Definition
    inputs: tuple[TensorSpec | None, ...]
    outputs: tuple[TensorSpec, ...]
    attrs: Mapping[str, Any]
    preference: Preference
    choice: int | None = None
    """The number of one of its implementation's choices. None leaves that open."""

    @property
    def formula_mode(self) -> OpImplMode | None:
        """Its mode that changes the result, if any."""
        return self.definition.formula_mode(self.preference.mode)

    @property
    def required_mode(self) -> OpImplMode | None:
        """A mode for which no other may stand in."""
        mode = self.preference.mode
        return self.formula_mode or (mode if mode == OpImplMode.HIGH_PRECISION else None)

    @property
    def has_work(self) -> bool:
        """Whether any output, or any input that it updates, has an element."""
        written = *self.outputs, *self.definition.updated(self.inputs).values()
        return not all(0 in spec.shape for spec in written)

    def access_to(self, position: int) -> ParameterKind:
        """Return how the call as a whole uses one of its inputs."""
        return ParameterKind.INOUT if position in self.definition.updates else ParameterKind.IN

    def __str__(self) -> str:
        return self.definition.describe(self.inputs)

    def refusal(self, problem: str) -> ArgumentError:
        return ArgumentError(f"{self} {problem}", code=Status.INVALID_OPERATOR_CALL)


class Mismatch(NamedTuple):
    field: str
    offered: str
    wanted: str

    def __str__(self) -> str:
        return f"{self.field} is {self.wanted}, but it takes {self.offered}"


class Verdict(NamedTuple):
    """The verdict on one implementation or binary, which may fit, and yet lose to an earlier one."""

    candidate: str
    mismatches: Sequence[Mismatch]
    is_chosen: bool = False


def in_full(verdicts: Sequence[Verdict], outcome: str | None) -> list[str]:
    """Return lines that give every verdict. `outcome` says what happens if none is chosen."""
    lines = []
    for candidate, mismatches, is_chosen in verdicts:
        lines.append(f"{'chosen' if is_chosen else 'rejected':<9}{candidate}")
        reasons = [] if is_chosen else [*map(str, mismatches)] or ["it fits, but another comes first"]
        lines += (f"{'':<11}{reason}" for reason in reasons)
    return [*lines, outcome] if outcome else lines


def in_short(verdicts: Sequence[Verdict]) -> str:
    """Return why the nearest few candidates do not fit."""
    nearest = sorted(verdicts, key=lambda verdict: len(verdict.mismatches))[:NEAREST_SHOWN]
    reasons = [
        f"{candidate}: {', and '.join(map(str, mismatches[:2]))}" for candidate, mismatches, _ in nearest
    ]
    more = (
        [f"{len(verdicts) - len(nearest)} more, which `opdock explain` lists"]
        if len(verdicts) > len(nearest)
        else []
    )
    return " | ".join(reasons + more) or "it has none for this operator"
