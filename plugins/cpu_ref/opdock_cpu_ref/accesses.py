"""Check each access to a buffer: its bounds, its alignment, and what else has used its elements."""

import itertools
import operator
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from opdock.plugin import CheckError, DeviceInfo
from opdock_cpu_ref.cells import PAGE, PAGE_BITS, Cells, Transitions
from opdock_cpu_ref.findings import (
    Kind,
    Place,
    overwritten_input,
    race_between_blocks,
    stale_output,
    uninitialised,
)
from opdock_cpu_ref.grids import Course
from opdock_cpu_ref.integers import Int64
from opdock_cpu_ref.states import Access, Argument, ConflictError, Instruction, OverlapError

_serials = itertools.count()


class Memory(NamedTuple):
    """What all blocks share of a buffer."""

    argument: Argument
    array: np.ndarray[Any, Any]
    cells: Cells
    why_undefined: Callable[[int], str]
    """By byte."""
    is_local: bool = False
    discards_contents: bool = False
    """Whether the kernel has declared that it needs none of the values that the buffer starts with."""
    shape: tuple[int, ...] | None = None
    """None unless the kernel may read it."""


class AccessChecker:
    """The checks of one block's view of a buffer."""

    def __init__(self, memory: Memory, course: Course, device: DeviceInfo) -> None:
        name, offset, itemsize, _ = memory.argument
        self._memory = memory
        self._cells = memory.cells
        self._discards_contents = memory.discards_contents
        self._size = memory.array.size
        self._serial = next(_serials)
        self._name = name
        self._course = course
        self._grid = course.grid
        self._device = device
        self._first_cell = offset // self._cells.cell_bytes
        self._cells_each = itemsize // self._cells.cell_bytes
        self._atomic = ""
        """The name of the last atomic, for a finding about it."""

    def _position(self, index: Any, lanes: object = None) -> int:
        """Return the position in C order of an index, or of one index for each axis.

        With `lanes`, the last index may lie outside its axis, since lanes that are left out may.
        """
        if not isinstance(index, tuple):
            return int(operator.index(index))
        shape, position = self._shape_for(index), 0
        for axis, (along, extent) in enumerate(zip(map(operator.index, index), shape, strict=True)):
            if not 0 <= along < extent and (lanes is None or axis < len(shape) - 1):
                raise CheckError(
                    f"out-of-bounds index {along} into axis {axis} of {self._name}; "
                    f"its shape is {list(shape)}, and indices do not wrap around"
                )
            position = position * extent + along
        return position

    def _shape_for(self, indices: tuple[Any, ...]) -> tuple[int, ...]:
        shape = self._memory.shape or ()
        if len(indices) != len(shape):
            raise IndexError(
                f"a buffer with {len(shape)} axes got {len(indices)} indices; "
                "give one for each axis, or a single one"
            )
        return shape

    def _checked_index(self, access: str, index: Any) -> int:
        position = index.value if type(index) is Int64 else self._position(index)
        if not 0 <= position < self._size:
            raise CheckError(
                f"out-of-bounds {access} of {self._name}[{position}]; "
                f"it has {self._size} elements, and indices do not wrap around"
            )
        return position

    def _require_aligned(self, access: str, index: int) -> None:
        (_, offset, itemsize, _), alignment = self._memory.argument, self._device.vector_alignment
        if (byte := offset + index * itemsize) % alignment:
            raise CheckError(
                f"misaligned {access} of {self._name}[{index}], at byte {byte} of its memory; "
                f"this device needs a multiple of {alignment} bytes, so step by whole vectors, or use scalars"
            )

    def _count(self, frame: FrameType, changes: bool = False) -> None:
        """Count an access. This comes before it, since a probe may let other blocks run."""
        if changes:
            self._grid.changes += 1
        elif self._course.reads_left:
            self._course.reads_left -= 1
        else:
            self._course.probe(frame)

    def _touch(self, kind: Kind, frame: FrameType, index: int, count: int = 1) -> None:
        course, cells = self._course, self._cells
        key = self._serial, id(frame.f_code), frame.f_lasti
        if (transitions := course.transitions.get(key)) is None:
            if frame.f_code.co_name == "<module>":  # typed into the debugger
                return
            instruction = Instruction(kind, self._memory.argument, Place(frame.f_code, frame.f_lasti))
            access = Access(course.index, instruction, course.knowledge.since)
            transitions = course.transitions[key] = Transitions(
                cells.states, access, course.knowledge.follows
            )
        if self._discards_contents and kind is not Kind.WRITE:
            self._require_no_old_value(kind, index, count)
        first = self._first_cell + index * self._cells_each
        if loop := course.parallel_loop:
            place = Place(frame.f_code, frame.f_lasti)
            loop.touch(
                kind, place, f"{self._name}[{index}]", id(cells), range(first, first + self._cells_each)
            )
        for cell in range(first, first + count * self._cells_each):
            page = cells[cell >> PAGE_BITS]
            try:
                page[cell % PAGE] = transitions[page[cell % PAGE]]
            except OverflowError:
                cells.set_wide(cell, transitions[page[cell % PAGE]])
            except ConflictError as conflict:
                raise self._finding(kind, conflict.earlier, cell * cells.cell_bytes) from None
            except OverlapError as overlap:
                byte = cell * cells.cell_bytes
                raise overwritten_input(overlap.write.side_at(byte), self._element_at(byte)) from None

    def _require_no_old_value(self, kind: Kind, first: int, count: int) -> None:
        """Refuse to use what an `Out` held before. Zeros pass, since a caller may clear it by hand."""
        for index in range(first, first + count):
            value = self._memory.array[index]
            if value and self._cells.holds_old_value(self._first_cell + index * self._cells_each):
                raise stale_output(kind, self._atomic, f"{self._name}[{index}]", value)

    def _element_at(self, byte: int) -> str:
        argument = self._memory.argument
        return f"{self._name}[{(byte - argument.offset) // argument.itemsize}]"

    def _finding(self, kind: Kind, earlier: Access | None, byte: int) -> CheckError:
        element = self._element_at(byte)
        if earlier is None:
            return uninitialised(kind, element, self._memory.why_undefined(byte), self._atomic)
        return race_between_blocks(earlier.side_at(byte), kind, element, self._course.index)

    def _writes_nan(self, index: int) -> None:
        if self._grid.watches_nan and not self._course.has_read_nan and not self._memory.is_local:
            raise CheckError(
                f"it makes the first NaN, in {self._name}[{index}], having read none; "
                "look for 0 / 0, inf - inf or a value outside a function's domain"
            )
