"""Plan how several threads run one block, which the kernel's author wrote as one sequential program.

All threads compute the same scalars, and each holds some lanes of every vector. The first thread does the
scalar stores and the atomics. The iterations of a parallel loop are dealt out, and within one, a thread is on
its own. A barrier stands between any two accesses to memory that different threads may make, if either
writes. Any two buffers may overlap, so it makes no difference which are used.
"""

from opdock.kernels.emit.effects import Effect, Effects
from opdock.kernels.emit.structure import reachable_from
from opdock.kernels.ir import BasicBlock, Branch, Function, Instruction, Jump, Module, Op


def has_work_for_threads(module: Module) -> bool:
    """Return whether a kernel has vectors or parallel loops. With neither, one thread runs it best."""
    return any(
        block.is_parallel_loop or any(x.type.has_lanes for each in block.instructions for x in each.results)
        for function in module.functions
        for block in function.blocks
    )


class ThreadPlan:
    """Which parts of a module a thread runs alone, and where all meet. It is empty for one thread."""

    def __init__(self, module: Module, effects: Effects, threads: int) -> None:
        self._effects = effects
        self.has_several_threads = threads > 1
        self.parallel_loops: dict[BasicBlock, set[BasicBlock]] = {}
        """The body of each parallel loop, by its header."""
        self.per_thread_blocks: set[BasicBlock] = set()
        """The blocks of those bodies, and of the functions that they call."""
        self.barriers: set[Instruction | BasicBlock] = set()
        """A barrier comes before each of these instructions, and before the jump that ends each block."""
        self._accesses: dict[Function, Effect] = {}
        """What the threads may do to memory in each function."""
        self._unordered_at_return: dict[Function, Effect] = {}
        if self.has_several_threads:
            self._find_what_runs_alone(module)
            for function in module.functions:
                if function.blocks[0] not in self.per_thread_blocks:
                    self._place_barriers(function)

    def _find_what_runs_alone(self, module: Module) -> None:
        for function in reversed(module.functions):  # callers first
            for block in function.blocks:
                if block.is_parallel_loop and isinstance(block.terminator, Branch):
                    self.parallel_loops[block] = body = reachable_from(block.terminator.if_true, block)
                    self.per_thread_blocks |= body
            for block in self.per_thread_blocks.intersection(function.blocks):
                for each in block.instructions:
                    self.per_thread_blocks.update(each.attribute.blocks if each.op is Op.CALL else ())

    def _place_barriers(self, function: Function) -> None:
        """Follow what may have been done since the last barrier through the blocks, until nothing changes."""
        self._accesses[function] = self._unordered_at_return[function] = Effect.NONE
        unordered_at, pending = {function.blocks[0]: Effect.NONE}, [function.blocks[0]]
        while pending:
            block = pending.pop()
            unordered = self._through(function, block, unordered_at[block])
            if not block.successors:
                self._unordered_at_return[function] |= unordered
            for successor in block.successors:
                known = unordered_at.get(successor)
                if successor not in self.per_thread_blocks and (known is None or unordered not in known):
                    unordered_at[successor] = unordered | (known or Effect.NONE)
                    pending.append(successor)

    def _through(self, function: Function, block: BasicBlock, unordered: Effect) -> Effect:
        """Place the barriers that a block needs, and return what is unordered at its end."""
        steps: list[tuple[Instruction | BasicBlock, Effect, Effect]] = []
        for each in block.instructions:
            if each.op is Op.CALL:
                steps.append(
                    (each, self._accesses[each.attribute], self._unordered_at_return[each.attribute])
                )
            elif accesses := self._effects.of(each) & Effect.ON_MEMORY:
                steps.append((each, accesses, accesses))
        if isinstance(block.terminator, Jump) and (body := self.parallel_loops.get(block.terminator.target)):
            accesses = self._effects.of_blocks(body) & Effect.ON_MEMORY
            accesses |= Effect.WRITES_LANES if accesses & Effect.WRITES else Effect.NONE
            steps.append((block, accesses, accesses))
        for step, accesses, left_unordered in steps:
            self._accesses[function] |= accesses
            if step in self.barriers or _conflict(unordered, accesses):
                self.barriers.add(step)
                unordered = Effect.NONE
            unordered |= left_unordered
        return unordered


def _conflict(earlier: Effect, later: Effect) -> bool:
    """Return whether two threads may make these accesses, with a write among them."""
    return bool(earlier and later) and earlier | later not in (Effect.READS, Effect.WRITES_SCALAR)
