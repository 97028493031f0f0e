"""The shadow of one launch's memory: for each element, which blocks have used it, how, and from which line.

A cell holds a number into a table of states. Cells come in pages, made when first touched.
"""

import zlib
from array import array
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opdock_cpu_ref.findings import Kind, Place, Side
from opdock_cpu_ref.runs import Pieces, Runs, marked_runs

PAGE_BITS = 10
PAGE = 1 << PAGE_BITS
UNTOUCHED, UNDEFINED = 0, 1


class Argument(NamedTuple):
    name: str
    offset: int
    itemsize: int


class Access(NamedTuple):
    block: int
    kind: Kind
    argument: Argument
    place: Place
    epoch: int
    """How often its block had handed its work on by an atomic."""

    def side_at(self, byte: int) -> Side:
        name, offset, itemsize = self.argument
        return Side(self.kind, f"{name}[{(byte - offset) // itemsize}]", self.block, self.place)


class ConflictError(Exception):
    """An access meets an earlier one, or with None, no value."""

    def __init__(self, earlier: Access | None) -> None:
        self.earlier = earlier


Gaps = Callable[[Runs], list[tuple[int, int]]]


class Cells(dict[int, "array[int]"]):
    """Its pages, by number. `gaps` gives the parts of some bytes that hold no value."""

    def __init__(self, cell_bytes: int, gaps: Gaps, is_concurrent: bool = False) -> None:
        self.cell_bytes = cell_bytes
        self.states: list[tuple[Access, ...]] = [(), ()]
        self._gaps = gaps
        self._is_concurrent = is_concurrent

    def __missing__(self, number: int) -> "array[int]":
        page, start = array("B", bytes(PAGE)), number * PAGE * self.cell_bytes
        for low, high in self._gaps((start, start + PAGE * self.cell_bytes)):
            first, stop = (low - start) // self.cell_bytes, -(-(high - start) // self.cell_bytes)
            page[first:stop] = array("B", [UNDEFINED]) * (stop - first)
        self[number] = page
        return page

    def widen(self, number: int) -> "array[int]":
        """A page starts with one byte for each cell."""
        self[number] = page = array("H" if len(self.states) < 2**16 else "I", self[number])
        return page

    def after(self, state: int, access: Access, known: Mapping[int, int]) -> int:
        """The state that an access leads to. `known` gives the epochs of other blocks that come before it."""
        if state == UNDEFINED and access.kind is not Kind.WRITE:
            raise ConflictError(None)
        earlier = self.states[state]
        for other in earlier:
            is_ordered = other.block == access.block or other.epoch < known.get(other.block, 0)
            if not is_ordered and other.kind.conflicts_with(access.kind):
                raise ConflictError(other)
        # Where blocks run one by one, the first access of a kind conflicts with whatever a later one would.
        same = [
            other
            for other in earlier
            if other.kind is access.kind and (not self._is_concurrent or other.block == access.block)
        ]
        if same and same[0].epoch == access.epoch:
            return state
        self.states.append((*(other for other in earlier if other not in same), access))
        return len(self.states) - 1

    def uses(self) -> Iterator[tuple[Pieces, Kind, Callable[[int], Side]]]:
        """For each kind of access, its bytes, and a way to tell who made it that takes little memory."""
        record = _Record(self)
        for kind in Kind:
            has_kind = np.array([any(access.kind is kind for access in state) for state in self.states])
            if has_kind.any():
                yield partial(self._pieces, has_kind), kind, partial(record.side_at, kind)

    def _pieces(self, is_marked: np.ndarray[Any, Any]) -> Iterator[Runs]:
        for number in sorted(self):
            yield marked_runs(
                is_marked[np.asarray(self[number])], number * PAGE * self.cell_bytes, self.cell_bytes
            )


class _Record:
    def __init__(self, cells: Cells) -> None:
        self._cell_bytes = cells.cell_bytes
        self._states = cells.states
        self._pages = {number: (page.typecode, zlib.compress(page, 1)) for number, page in cells.items()}

    def side_at(self, kind: Kind, byte: int) -> Side:
        number, cell = divmod(byte // self._cell_bytes, PAGE)
        typecode, packed = self._pages[number]
        state = self._states[array(typecode, zlib.decompress(packed))[cell]]
        return next(access for access in state if access.kind is kind).side_at(byte)


class Transitions(dict[int, int]):
    """From state to state, for one instruction in one block."""

    def __init__(self, cells: Cells, access: Access, known: Mapping[int, int]) -> None:
        self._cells = cells
        self._access = access
        self._known = known

    def __missing__(self, state: int) -> int:
        self[state] = following = self._cells.after(state, self._access, self._known)
        return following
