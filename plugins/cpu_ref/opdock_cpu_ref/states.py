"""What a cell's number stands for: the accesses to its element that a later one could conflict with."""

from array import array
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from opdock_cpu_ref.findings import Kind, Place, Side

UNTOUCHED, UNDEFINED = 0, 1
KIND_BITS = {kind: 1 << number for number, kind in enumerate(Kind)}
Numbers = np.ndarray[Any, Any]


class Argument(NamedTuple):
    name: str
    offset: int
    itemsize: int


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
        kind, (name, offset, itemsize), place = self.instruction
        return Side(kind, f"{name}[{(byte - offset) // itemsize}]", self.block, place)


class ConflictError(Exception):
    """An access meets an earlier one, or with None, no value."""

    def __init__(self, earlier: Access | None) -> None:
        self.earlier = earlier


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


class _Link(NamedTuple):
    access: Access
    peers: "_Link | None"
    """The others of its group: accesses of one kind, which need no order among themselves."""
    before: "_Link | None"
    """The group that they all come after."""


class OrderedStates:
    """For blocks that atomics may order. What follows all of one group follows all earlier groups too."""

    def __init__(self) -> None:
        self._links: list[_Link | None] = [None, None]
        self._kinds = array("B", [0, 0])

    def after(self, state: int, access: Access, follows: Follows) -> int:
        last, kind = self._links[state], access.instruction.kind
        if not last or last.access.instruction.kind is not kind:
            link = _Link(access, None, _require_after(last, access, follows))
        elif last.access.block == access.block:
            if last.access.since == access.since:
                return state
            link = last._replace(access=access)
        elif kind is Kind.WRITE:
            _require_after(last, access, follows)
            link = last._replace(access=access)
        else:
            link = _Link(access, last, _require_after(last.before, access, follows))
        self._links.append(link)
        self._kinds.append(self._kinds[state] | KIND_BITS[kind])
        return len(self._links) - 1

    def accesses(self, state: int) -> Iterator[Access]:
        link = self._links[state]
        while link:
            yield link.access
            link = link.before

    def kinds(self, states: Numbers) -> Numbers:
        return np.frombuffer(self._kinds, np.uint8)[states]


def _require_after(group: _Link | None, access: Access, follows: Follows) -> _Link | None:
    link = group
    while link:
        if link.access.block != access.block and not follows(link.access):
            raise ConflictError(link.access)
        link = link.peers
    return group
