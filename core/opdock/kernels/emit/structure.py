"""Arrange a function's basic blocks as nested loops and branches.

Any arrangement is right, since the writer falls back on `goto`. This one needs that only where Python has a
chained condition, or leaves a loop by another way than its usual end.
"""

from collections import defaultdict

from opdock.kernels.ir import BasicBlock, Branch, Function

MAX_NESTING = 24
"""A longer chain of `elif` goes on with `goto`, since compilers limit how deep braces nest."""


class Structure:
    """Where each block of a function is written."""

    def __init__(self, function: Function) -> None:
        self.order = _reverse_postorder(function.blocks[0])
        self._position = {block: position for position, block in enumerate(self.order)}
        self._predecessors: dict[BasicBlock, list[BasicBlock]] = defaultdict(list)
        for block in self.order:
            for successor in block.successors:
                self._predecessors[successor].append(block)
        self.loops = {header: body for header in self.order if (body := self._loop_of(header))}
        """The blocks of each loop, by its header. An outer loop comes before those inside it."""
        self.arms: set[BasicBlock] = set()
        """The blocks that are written between the braces of the only branch that leads to them."""
        self.followers: dict[BasicBlock, list[BasicBlock]] = defaultdict(list)
        """The blocks that are written after each block, and inside any loop that it heads."""
        self.after_loop: dict[BasicBlock, list[BasicBlock]] = defaultdict(list)
        """The blocks that are written after each loop, by its header."""
        self._place_blocks()

    def _loop_of(self, header: BasicBlock) -> set[BasicBlock]:
        pending = [each for each in self._predecessors[header] if not self._comes_before(each, header)]
        body = {header} if pending else set()
        while pending:
            if (block := pending.pop()) not in body:
                body.add(block)
                pending += self._predecessors[block]
        return body

    def _comes_before(self, first: BasicBlock, second: BasicBlock) -> bool:
        return self._position[first] < self._position[second]

    def _place_blocks(self) -> None:
        headers_around: dict[BasicBlock, list[BasicBlock]] = defaultdict(list)
        for header, body in self.loops.items():
            for block in body:
                headers_around[block].append(header)
        dominators: dict[BasicBlock, BasicBlock] = {}
        depths = {self.order[0]: 0}
        for block in self.order[1:]:
            entries = [each for each in self._predecessors[block] if self._comes_before(each, block)]
            dominators[block] = dominator = self._common_dominator(entries, dominators)
            left_loops = [header for header in headers_around[dominator] if block not in self.loops[header]]
            is_arm = len(self._predecessors[block]) == 1 and isinstance(dominator.terminator, Branch)
            # A `return` or a failure inside a loop reads best where it stands.
            is_early_end = is_arm and not block.successors and dominator not in left_loops
            is_behind_loop_test = dominator in self.loops or dominator.is_parallel_loop
            if left_loops and not is_early_end:
                self.after_loop[left_loops[0]].append(block)
                depths[block] = depths[left_loops[0]]
            elif is_arm and depths[dominator] < MAX_NESTING and not is_behind_loop_test:
                self.arms.add(block)
                depths[block] = depths[dominator] + 1
            else:
                self.followers[dominator].append(block)
                depths[block] = depths[dominator]

    def _common_dominator(
        self, blocks: list[BasicBlock], dominators: dict[BasicBlock, BasicBlock]
    ) -> BasicBlock:
        common, *others = blocks
        for other in others:
            while other is not common:
                if self._comes_before(common, other):
                    other = dominators[other]
                else:
                    common = dominators[common]
        return common


def reachable_from(first: BasicBlock, barred: BasicBlock) -> set[BasicBlock]:
    """Return the blocks that can be reached from one, by paths that stop short of another."""
    found, pending = set(), [first]
    while pending:
        if (block := pending.pop()) is not barred and block not in found:
            found.add(block)
            pending += block.successors
    return found


def _reverse_postorder(entry: BasicBlock) -> list[BasicBlock]:
    """Return the blocks so that only the jumps which close loops lead backwards."""
    finished, seen = [], {entry}
    stack = [(entry, reversed(entry.successors))]
    while stack:
        block, successors = stack[-1]
        if successor := next((each for each in successors if each not in seen), None):
            seen.add(successor)
            stack.append((successor, reversed(successor.successors)))
        else:
            finished.append(block)
            stack.pop()
    return finished[::-1]
