"""The shadow of one launch's memory: for each element, which blocks have used it, how, and from which line.

A cell holds the number of a state. Cells come in pages, made when first touched.
"""

import zlib
from array import array
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from opdock_cpu_ref.findings import Kind, Side
from opdock_cpu_ref.runs import Pieces, Runs, marked_runs
from opdock_cpu_ref.states import KIND_BITS, UNDEFINED, Access, ConflictError, Follows, OverlapError, States

PAGE_BITS = 10
PAGE = 1 << PAGE_BITS

Gaps = Callable[[Runs], list[tuple[int, int]]]


class Cells(dict[int, "array[int]"]):
    """Its pages, by number. `gaps` gives the parts of some bytes that hold no value."""

    def __init__(self, cell_bytes: int, gaps: Gaps, states: States) -> None:
        self.cell_bytes = cell_bytes
        self.states = states
        self._gaps = gaps

    def __missing__(self, number: int) -> "array[int]":
        page, start = array("B", bytes(PAGE)), number * PAGE * self.cell_bytes
        for low, high in self._gaps((start, start + PAGE * self.cell_bytes)):
            first, stop = (low - start) // self.cell_bytes, -(-(high - start) // self.cell_bytes)
            page[first:stop] = array("B", [UNDEFINED]) * (stop - first)
        self[number] = page
        return page

    def set_wide(self, cell: int, state: int) -> None:
        """A page starts with one byte for each cell."""
        page = array("H" if state < 2**16 else "I" if state < 2**32 else "Q", self[cell >> PAGE_BITS])
        page[cell % PAGE] = state
        self[cell >> PAGE_BITS] = page

    def is_undefined(self, cell: int) -> bool:
        return self[cell >> PAGE_BITS][cell % PAGE] == UNDEFINED

    def holds_old_value(self, cell: int) -> bool:
        """Return whether the cell still has a value from before the launch."""
        state = self[cell >> PAGE_BITS][cell % PAGE]
        return state != UNDEFINED and _write_in(self.states, state) is None

    def uses(self) -> Iterator[tuple[Pieces, Kind, Callable[[int], Side]]]:
        """For each kind of access, its bytes, and a way to tell who made it that takes little memory."""
        record, made = _Record(self), 0
        for number in self:
            made |= np.bitwise_or.reduce(self._kinds(number))
        for kind, bit in KIND_BITS.items():
            if made & bit:
                yield partial(self._pieces, bit), kind, partial(record.side_at, kind)

    def _kinds(self, number: int) -> np.ndarray[tuple[int], np.dtype[np.uint8]]:
        page = np.asarray(self[number])
        return self.states.kinds(page.view(np.int64) if page.itemsize == 8 else page)

    def _pieces(self, bit: int) -> Iterator[Runs]:
        for number in sorted(self):
            yield marked_runs(self._kinds(number) & bit, number * PAGE * self.cell_bytes, self.cell_bytes)


class _Record:
    def __init__(self, cells: Cells) -> None:
        self._cell_bytes = cells.cell_bytes
        self._states = cells.states
        self._pages = {
            number: (page.typecode, zlib.compress(page, 1, wbits=PAGE_BITS)) for number, page in cells.items()
        }

    def side_at(self, kind: Kind, byte: int) -> Side:
        number, cell = divmod(byte // self._cell_bytes, PAGE)
        typecode, packed = self._pages[number]
        accesses = self._states.accesses(array(typecode, zlib.decompress(packed))[cell])
        return next(access for access in accesses if access.instruction.kind is kind).side_at(byte)


class Transitions(dict[int, int]):
    """From state to state, for one instruction in one block."""

    def __init__(self, states: States, access: Access, follows: Follows) -> None:
        self._states = states
        self._access = access
        self._follows = follows

    def __missing__(self, state: int) -> int:
        if state == UNDEFINED and self._access.instruction.kind is not Kind.WRITE:
            raise ConflictError(None)
        if len(self) > PAGE:  # a block that reads the results of many others meets a new state in each
            self.clear()
        following = self._states.after(state, self._access, self._follows)
        if self._access.instruction.argument.is_input and (write := _write_in(self._states, state)):
            raise OverlapError(write)
        self[state] = following
        return following


def _write_in(states: States, state: int) -> Access | None:
    return next((each for each in states.accesses(state) if each.instruction.kind is not Kind.READ), None)
