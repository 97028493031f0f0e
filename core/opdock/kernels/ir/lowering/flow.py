"""Cut a function's steps into straight runs, and find its loops and where each variable is still needed."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from opdock.kernels.language.instructions import Action, Step

_NEVER_FALLS_THROUGH = Action.JUMP, Action.RETURN, Action.RAISE


@dataclass(eq=False)
class Run:
    """Steps that are entered only at the first, and left only after the last."""

    start: int
    stop: int
    successors: list["Run"] = field(default_factory=list)
    predecessors: list["Run"] = field(default_factory=list)
    live: set[str] = field(default_factory=set)
    """The variables whose values on entry may yet be read."""
    assigned_in_loop: set[str] | None = None
    """The variables that the loop which starts here assigns, or None if none starts here."""


class Flow:
    """The runs of one function."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps
        starts = {0, len(steps), *(step.target for step in steps if step.target is not None)}
        starts.update(
            number + 1
            for number, step in enumerate(steps)
            if step.target is not None or step.action in _NEVER_FALLS_THROUGH
        )
        self.run_at = {start: Run(start, stop) for start, stop in itertools.pairwise(sorted(starts))}
        for run in self.run_at.values():
            last = steps[run.stop - 1]
            following = None if last.action in _NEVER_FALLS_THROUGH else run.stop
            # The search visits these in order, so the run that follows in the source comes out first.
            run.successors = [self.run_at[start] for start in (last.target, following) if start is not None]
        self.runs = _reverse_postorder(self.run_at[0])
        """Those that can be reached. Each comes before its successors, but for the jumps that close loops."""
        self._find_loops()
        self._find_live_variables()

    def live_before(self, run: Run, number: int) -> set[str]:
        """Return the variables whose values before one of a run's steps may yet be read."""
        live = {name for successor in run.successors for name in successor.live}
        for step in reversed(self._steps[number : run.stop]):
            if step.action is Action.STORE_LOCAL:
                live.discard(step.argument)
            elif step.action is Action.LOAD_LOCAL:
                live.add(step.argument)
        return live

    def _find_live_variables(self) -> None:
        has_changed = True
        while has_changed:
            has_changed = False
            for run in reversed(self.runs):
                live = self.live_before(run, run.start)
                has_changed |= live != run.live
                run.live = live

    def _find_loops(self) -> None:
        order = {run: number for number, run in enumerate(self.runs)}
        for run in self.runs:
            for successor in run.successors:
                successor.predecessors.append(run)
        for header in self.runs:
            pending = [run for run in header.predecessors if order[run] >= order[header]]
            if not pending:
                continue
            body = {header}
            while pending:
                if (run := pending.pop()) not in body:
                    body.add(run)
                    pending += run.predecessors
            steps = (step for run in body for step in self._steps[run.start : run.stop])
            header.assigned_in_loop = {step.argument for step in steps if step.action is Action.STORE_LOCAL}


def _reverse_postorder(entry: Run) -> list[Run]:
    finished, seen, path = [], {entry}, [(entry, iter(entry.successors))]
    while path:
        _, successors = path[-1]
        if successor := next((each for each in successors if each not in seen), None):
            seen.add(successor)
            path.append((successor, iter(successor.successors)))
        else:
            finished.append(path.pop()[0])
    return finished[::-1]
