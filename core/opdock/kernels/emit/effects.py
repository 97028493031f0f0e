"""Say what instructions and functions do beside giving results."""

import enum
from collections.abc import Iterable

from opdock.kernels.ir import BasicBlock, Fail, Function, Instruction, Module, Op
from opdock.kernels.ir.operations import ATOMICS


class Effect(enum.Flag):
    """One thing that an instruction may do."""

    NONE = 0
    READS = enum.auto()
    WRITES_SCALAR = enum.auto()
    """Of a block's threads, the first does this for all."""
    WRITES_LANES = enum.auto()
    """Each thread writes elements of its own."""
    READS_STATE = enum.auto()
    """The state is what each thread has for itself: its registers, and its count of local bytes."""
    CHANGES_STATE = enum.auto()
    FAILS = enum.auto()
    TAKES_LOCAL_MEMORY = enum.auto()

    WRITES = WRITES_SCALAR | WRITES_LANES
    ON_MEMORY = READS | WRITES
    LASTING = WRITES | CHANGES_STATE | FAILS
    """An instruction with one of these is kept in its place, whether or not its results are used."""


_READING = Op.LOAD, Op.LOAD_VECTOR, Op.LOAD_STRIDED, Op.GATHER, Op.LOAD_QUADS, Op.SPLAT_QUAD
_EFFECTS = {
    **dict.fromkeys(_READING, Effect.READS),
    **dict.fromkeys((Op.STORE, *ATOMICS), Effect.WRITES_SCALAR),
    **dict.fromkeys((Op.STORE_VECTOR, Op.STREAM, Op.SCATTER, Op.STORE_QUADS), Effect.WRITES_LANES),
    **dict.fromkeys((Op.GET_REGISTER, Op.FREE_LOCAL_BYTES), Effect.READS_STATE),
    **dict.fromkeys((Op.REGISTERS, Op.SET_REGISTER, Op.PREFETCH, Op.DEBUG), Effect.CHANGES_STATE),
    Op.LOCAL: Effect.CHANGES_STATE | Effect.TAKES_LOCAL_MEMORY,
    Op.FAIL_IF: Effect.FAILS,
}


class Effects:
    """The effects of one module's instructions and functions."""

    def __init__(self, module: Module) -> None:
        self.of_functions: dict[Function, Effect] = {}
        """What each function and its callees may do."""
        for function in module.functions:
            self.of_functions[function] = self.of_blocks(function.blocks)

    def of(self, instruction: Instruction) -> Effect:
        """Return what an instruction may do."""
        if instruction.op is Op.CALL:
            return self.of_functions[instruction.attribute]
        return _EFFECTS.get(instruction.op, Effect.NONE)

    def of_blocks(self, blocks: Iterable[BasicBlock]) -> Effect:
        """Return what any of these blocks may do."""
        found = Effect.NONE
        for block in blocks:
            for effect in {*map(self.of, block.instructions)}:
                found |= effect
            if isinstance(block.terminator, Fail):
                found |= Effect.FAILS
            if block.is_parallel_loop:  # every thread then stores, and all must meet afterwards
                found |= Effect.CHANGES_STATE
        return found
