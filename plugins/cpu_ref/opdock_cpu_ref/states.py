"""What a cell's number stands for: the accesses to its element that a later one could conflict with."""

from array import array
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from opdock_cpu_ref.findings import Kind, Place, Side

UNTOUCHED, UNDEFINED = 0, 1
KIND_BITS = {kind: 1 << number for number, kind in enumerate(Kind)}
_ROW = 5
Numbers = np.ndarray[Any, Any]


class Argument(NamedTuple):
    name: str
    offset: int
    itemsize: int
    is_input: bool = False


class Instruction(NamedTuple):
    kind: Kind
    argument: Argument
    place: Place


class Access(NamedTuple):
    block: int
    instruction: Instruction
    since: int = 0
    """The launch's count of atomics when its block last handed its work on."""

    def side_at(self, byte: int) -> Side:
        kind, (name, offset, itemsize, _), place = self.instruction
        return Side(kind, f"{name}[{(byte - offset) // itemsize}]", self.block, place)


class ConflictError(Exception):
    """An access meets an earlier one, or with None, no value."""

    def __init__(self, earlier: Access | None) -> None:
        self.earlier = earlier


class OverlapError(Exception):
    """An input is read where the launch has written through another argument."""

    def __init__(self, write: Access) -> None:
        self.write = write


Follows = Callable[[Access], bool]
"""Whether an access of another block comes before the running one."""


class States(Protocol):
    def after(self, state: int, access: Access, follows: Follows) -> int:
        """The state that an access leads to. Raises `ConflictError`."""

    def accesses(self, state: int) -> Iterator[Access]:
        """At least one of each kind that was made."""

    def kinds(self, states: Numbers) -> Numbers:
        """The `KIND_BITS` of each."""


class SerialStates:
    """For blocks that run one by one, with nothing to order them.

    The first access of a kind conflicts with whatever a later one would, and blocks share an element only
    with one kind. So a state is one block and a pattern of instructions, and takes no room for each block.
    """

    def __init__(self, blocks: range) -> None:
        self._blocks = blocks
        self._patterns: list[tuple[Instruction, ...]] = [(), ()]
        self._numbers: dict[tuple[Instruction, ...], int] = {}

    def after(self, state: int, access: Access, follows: Follows) -> int:
        number, block = divmod(state, len(self._blocks))
        pattern, kind = self._patterns[number], access.instruction.kind
        if self._blocks[block] != access.block:
            for earlier in pattern:
                if earlier.kind.conflicts_with(kind):
                    raise ConflictError(Access(self._blocks[block], earlier))
        if any(earlier.kind is kind for earlier in pattern):
            return state
        pattern = (*pattern, access.instruction)
        if (number := self._numbers.setdefault(pattern, len(self._patterns))) == len(self._patterns):
            self._patterns.append(pattern)
        return number * len(self._blocks) + access.block - self._blocks.start

    def accesses(self, state: int) -> Iterator[Access]:
        number, block = divmod(state, len(self._blocks))
        return (Access(self._blocks[block], instruction) for instruction in self._patterns[number])

    def kinds(self, states: Numbers) -> Numbers:
        bits = [sum(KIND_BITS[each.kind] for each in pattern) for pattern in self._patterns]
        return np.array(bits, np.uint8)[states // np.int64(len(self._blocks))]


class OrderedStates:
    """For blocks that atomics may order.

    A state is an access with two links: to the others of its group, which are of one kind and need no order
    among themselves, and to the group that they all come after. To follow one is to follow those before.
    """

    def __init__(self) -> None:
        self._instructions: list[Instruction] = []
        self._numbers: dict[Instruction, int] = {}
        self._rows = array("I", [0] * 2 * _ROW)
        self._kinds = array("B", [0, 0])

    def after(self, state: int, access: Access, follows: Follows) -> int:
        kind = access.instruction.kind
        last, peers, before = self._row(state) if state > UNDEFINED else (None, 0, 0)
        if not last or last.instruction.kind is not kind:
            self._require_after(state, access, follows)
            peers, before = 0, state
        elif last.block == access.block:
            if last.since == access.since:
                return state
        elif kind is Kind.WRITE:
            self._require_after(state, access, follows)
        else:
            self._require_after(before, access, follows)
            peers = state
        if (number := self._numbers.setdefault(access.instruction, len(self._numbers))) == len(
            self._instructions
        ):
            self._instructions.append(access.instruction)
        self._rows.extend((access.block, number, access.since, peers, before))
        self._kinds.append(self._kinds[state] | KIND_BITS[kind])
        return len(self._kinds) - 1

    def accesses(self, state: int) -> Iterator[Access]:
        while state > UNDEFINED:
            access, _, state = self._row(state)
            yield access

    def kinds(self, states: Numbers) -> Numbers:
        return np.frombuffer(self._kinds, np.uint8)[states]

    def _row(self, state: int) -> tuple[Access, int, int]:
        block, number, since, peers, before = self._rows[state * _ROW : (state + 1) * _ROW]
        return Access(block, self._instructions[number], since), peers, before

    def _require_after(self, group: int, access: Access, follows: Follows) -> None:
        while group > UNDEFINED:
            earlier, group, _ = self._row(group)
            if earlier.block != access.block and not follows(earlier):
                raise ConflictError(earlier)
