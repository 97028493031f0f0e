"""Cut a function's steps into code blocks, and find its loops and where each variable is still needed."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from opdock.kernels.language.instructions import Action, Step

_NEVER_FALLS_THROUGH = Action.JUMP, Action.RETURN, Action.RAISE


@dataclass(eq=False)
class CodeBlock:
    """Steps that are entered only at the first, and left only after the last."""

    start: int
    stop: int
    successors: list["CodeBlock"] = field(default_factory=list)
    predecessors: list["CodeBlock"] = field(default_factory=list)
    live: set[str] = field(default_factory=set)
    """The variables whose values on entry may yet be read."""
    assigned_in_loop: set[str] | None = None
    """The variables that the loop which starts here assigns, or None if none starts here."""


class Flow:
    """The code blocks of one function."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps
        starts = {0, len(steps), *(step.target for step in steps if step.target is not None)}
        starts.update(
            number + 1
            for number, step in enumerate(steps)
            if step.target is not None or step.action in _NEVER_FALLS_THROUGH
        )
        self.code_block_at = {
            start: CodeBlock(start, stop) for start, stop in itertools.pairwise(sorted(starts))
        }
        for code_block in self.code_block_at.values():
            last = steps[code_block.stop - 1]
            following = None if last.action in _NEVER_FALLS_THROUGH else code_block.stop
            # The search visits these in order, so the code block that follows in the source comes out first.
            code_block.successors = [
                self.code_block_at[start] for start in (last.target, following) if start is not None
            ]
        self.code_blocks = _reverse_postorder(self.code_block_at[0])
        """Those that can be reached. Each comes before its successors, but for the jumps that close loops."""
        self._find_loops()
        self._find_live_variables()

    def live_before(self, code_block: CodeBlock, number: int) -> set[str]:
        """Return the variables whose values before one of a code block's steps may yet be read."""
        live = {name for successor in code_block.successors for name in successor.live}
        for step in reversed(self._steps[number : code_block.stop]):
            if step.action is Action.STORE_LOCAL:
                live.discard(step.argument)
            elif step.action is Action.LOAD_LOCAL:
                live.add(step.argument)
        return live

    def may_be_assigned(self, name: str, code_block: CodeBlock, number: int) -> bool:
        """Return whether any path to a step assigns a variable, whatever its conditions."""
        earlier, pending = set(), [*code_block.predecessors]
        while pending:
            if (each := pending.pop()) not in earlier:
                earlier.add(each)
                pending += each.predecessors
        numbers = itertools.chain(
            range(code_block.start, number), *(range(each.start, each.stop) for each in earlier)
        )
        return any(self._steps[at][:2] == (Action.STORE_LOCAL, name) for at in numbers)

    def _find_live_variables(self) -> None:
        has_changed = True
        while has_changed:
            has_changed = False
            for code_block in reversed(self.code_blocks):
                live = self.live_before(code_block, code_block.start)
                has_changed |= live != code_block.live
                code_block.live = live

    def _find_loops(self) -> None:
        order = {code_block: number for number, code_block in enumerate(self.code_blocks)}
        for code_block in self.code_blocks:
            for successor in code_block.successors:
                successor.predecessors.append(code_block)
        for header in self.code_blocks:
            pending = [code_block for code_block in header.predecessors if order[code_block] >= order[header]]
            if not pending:
                continue
            body = {header}
            while pending:
                if (code_block := pending.pop()) not in body:
                    body.add(code_block)
                    pending += code_block.predecessors
            steps = (step for code_block in body for step in self._steps[code_block.start : code_block.stop])
            header.assigned_in_loop = {step.argument for step in steps if step.action is Action.STORE_LOCAL}


def _reverse_postorder(entry: CodeBlock) -> list[CodeBlock]:
    finished, seen, path = [], {entry}, [(entry, iter(entry.successors))]
    while path:
        _, successors = path[-1]
        if successor := next((each for each in successors if each not in seen), None):
            seen.add(successor)
            path.append((successor, iter(successor.successors)))
        else:
            finished.append(path.pop()[0])
    return finished[::-1]
