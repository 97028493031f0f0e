"""Buffers that check every access."""

import itertools
import os
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from opdock import lang
from opdock.plugin import CheckError, DeviceInfo, kind_of
from opdock_cpu_ref.atomics import uses_result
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
from opdock_cpu_ref.integers import Int64, checked, plain, required_integer
from opdock_cpu_ref.states import Access, Argument, ConflictError, Instruction, OverlapError
from opdock_cpu_ref.unsigned import LargeUnsigned, loaded_uint64

READ, WRITE, ATOMIC = Kind.READ, Kind.WRITE, Kind.ATOMIC
_serials = itertools.count()
_ATOMICS = threading.Lock()
os.register_at_fork(
    before=_ATOMICS.acquire, after_in_parent=_ATOMICS.release, after_in_child=_ATOMICS.release
)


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


class CheckedBuffer:
    """One block's view of a buffer."""

    def __init__(self, memory: Memory, course: Course, device: DeviceInfo) -> None:
        (name, offset, itemsize, is_input), array = memory.argument, memory.array
        self._memory = memory
        self._cells = memory.cells
        self._is_writable = not is_input
        self._discards_contents = memory.discards_contents
        self.size = Int64(array.size)
        self._size = array.size
        self._serial = next(_serials)
        self._name = name
        self._dtype = array.dtype
        self._is_float = kind_of(array.dtype) == "f"
        self._course = course
        self._grid = course.grid
        self._device = device
        self._first_cell = offset // self._cells.cell_bytes
        self._cells_each = itemsize // self._cells.cell_bytes
        self._array = array.view(_STORED.get(array.dtype, array.dtype))
        self._integer_of = _LOADS.get(array.dtype, Int64)
        # A memoryview gives Python scalars fastest, but knows no 16-bit floats.
        self._scalars: Any = _HalfScalars(array) if self._is_float and itemsize == 2 else self._array.data

    def __repr__(self) -> str:
        values = (
            "?" if self._cells.is_undefined(self._first_cell + index * self._cells_each) else repr(value)
            for index, value in enumerate(self._memory.array.tolist())
        )
        return f"{self._name}[{', '.join(values)}]"

    def __getitem__(self, index: Any) -> Any:
        index = self._checked_index("read", index)
        self._count(frame := sys._getframe(1))
        self._touch(READ, frame, index)
        value = self._scalars[index]
        if not self._is_float:
            return self._integer_of(value)
        if value != value and not self._memory.is_local:
            self._course.has_read_nan = True
        return value

    def __setitem__(self, index: Any, value: Any) -> None:
        index = self._checked_index("write", index)
        stored = self._stored(index, value)
        self._count(frame := sys._getframe(1))
        self._touch(WRITE, frame, index)
        if stored != stored:
            self._writes_nan(index)
        old, self._scalars[index] = self._scalars[index], stored
        if self._scalars[index] != old:
            self._grid.changes += 1

    def __iter__(self) -> Any:
        raise TypeError(f"a buffer cannot be iterated; loop over range({self._name}.size)")

    def atomic_add(self, index: Any, value: Any, /) -> Any:
        if self._dtype.itemsize < 4:
            raise TypeError(f"atomic_add needs 32 or 64 bits, but {self._name} is {self._dtype}")
        index, frame = self._checked_index("atomic_add", index), sys._getframe(1)
        addend = self._array.dtype.type(
            self._stored(index, value)
        ).item()  # rounded to the buffer's dtype first
        rota = None if self._memory.is_local else self._grid.rota
        element = hash((id(self._cells), self._first_cell + index * self._cells_each))
        self._count(frame)
        takes = rota and uses_result(Place(frame.f_code, frame.f_lasti))
        if rota and takes:
            self._course.before_taking(rota, element, is_poll=not addend)
        self._touch(ATOMIC, frame, index)
        with _ATOMICS:  # streams run on threads of their own
            old = self._scalars[index]
            new = old + addend if self._is_float else _wrapped(old + addend, self._array.dtype)
            if addend or self._is_float:  # a poll must not undo a write of the host's
                self._scalars[index] = new
        self._grid.balance += element * (hash(new) - hash(old) if self._is_float else new - old)
        if rota and addend:
            self._course.after_giving(rota, element)
        if rota and takes:
            self._course.after_taking(rota, (element, old), is_poll=not addend)
        if old != old and not self._memory.is_local:
            self._course.has_read_nan = True
        if new != new:
            self._writes_nan(index)
        return old if self._is_float else self._integer_of(old)

    def load(self, index: Any, count: Any = None, fill: Any = 0.0, /) -> lang.Vector:
        return self._loaded(self._lanes(READ, sys._getframe(1), index, None, count), fill)

    def load_strided(self, index: Any, stride: Any, count: Any, /) -> lang.Vector:
        return self._loaded(self._lanes(READ, sys._getframe(1), index, stride, count), 0.0)

    def store(self, index: Any, value: lang.Vector, count: Any = None, /) -> None:
        if not isinstance(value, lang.Vector):
            raise TypeError(f"store takes a vector; write a scalar with {self._name}[index] = value")
        if not self._is_writable:
            raise self._write_to_input(index)
        target = self._lanes(WRITE, sys._getframe(1), index, None, count)
        lanes = value.lanes[: len(target)]
        if self._grid.watches_nan and (found := np.isnan(lanes)).any():
            self._writes_nan(plain(index) + int(found.argmax()))
        target[:] = lanes

    stream = store

    def prefetch(self, index: Any, /) -> None:
        """A hint changes nothing, and may lie out of bounds."""
        required_integer(index, "the index of prefetch")

    def _loaded(self, source: np.ndarray[Any, Any], fill: Any) -> lang.Vector:
        lanes = np.full(self._device.vector_width, float(fill), np.float32)
        lanes[: len(source)] = source
        if self._grid.watches_nan and not self._memory.is_local and np.isnan(source).any():
            self._course.has_read_nan = True
        return lang.Vector(lanes)

    def _lanes(
        self, kind: Kind, frame: FrameType, index: Any, stride: Any, count: Any
    ) -> np.ndarray[Any, Any]:
        if not self._is_float or self._dtype.itemsize > 4:
            raise TypeError(
                f"vectors need a float32, float16 or bfloat16 buffer, but {self._name} is {self._dtype}"
            )
        width = self._device.vector_width
        count = width if count is None else max(0, min(required_integer(count, "the count of lanes"), width))
        if not count:
            return self._array[:0]
        access = f"vector {kind.name.lower()}"
        step = 1 if stride is None else required_integer(stride, "the stride")
        first = self._checked_index(access, index)
        if not 0 <= (last := first + (count - 1) * step) < self._size:
            raise CheckError(
                f"out-of-bounds {access} of {self._name}[{last}], "
                f"the last of {count} lanes from [{first}] on; "
                f"it has {self._size} elements, so give the access a count"
            )
        self._count(frame, changes=kind is WRITE)
        if stride is not None:
            for each in range(count):
                self._touch(kind, frame, first + each * step)
            return np.asarray(self._array[first + step * np.arange(count)])
        self._require_aligned(access, first)
        self._touch(kind, frame, first, count)
        return self._array[first : first + count]

    def _count(self, frame: FrameType, changes: bool = False) -> None:
        """Comes before an access, since a probe may let other blocks run."""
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
        if self._discards_contents and kind is not WRITE:
            self._require_no_old_value(kind, index, count)
        first = self._first_cell + index * self._cells_each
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
        """Zeros pass, since a caller may clear an accumulator by hand."""
        for index in range(first, first + count):
            value = self._scalars[index]
            if value and self._cells.holds_old_value(self._first_cell + index * self._cells_each):
                raise stale_output(kind, f"{self._name}[{index}]", self._memory.array[index])

    def _element_at(self, byte: int) -> str:
        argument = self._memory.argument
        return f"{self._name}[{(byte - argument.offset) // argument.itemsize}]"

    def _finding(self, kind: Kind, earlier: Access | None, byte: int) -> CheckError:
        element = self._element_at(byte)
        if earlier is None:
            return uninitialised(kind, element, self._memory.why_undefined(byte))
        return race_between_blocks(earlier.side_at(byte), kind, element, self._course.index)

    def _checked_index(self, access: str, index: Any) -> int:
        if type(index) is Int64:
            index = index.value
        elif type(index) in (bool, LargeUnsigned):
            index = required_integer(index, "the index")
        elif type(index) is not int:
            raise TypeError(
                f"the index into {self._name} is {index!r}; buffers are flat, so give one integer"
            )
        if not 0 <= index < self._size:
            raise CheckError(
                f"out-of-bounds {access} of {self._name}[{index}]; "
                f"it has {self._size} elements, and indices do not wrap around"
            )
        return index  # type: ignore[no-any-return]

    def _require_aligned(self, access: str, index: int) -> None:
        (_, offset, itemsize, _), alignment = self._memory.argument, self._device.vector_alignment
        if (byte := offset + index * itemsize) % alignment:
            raise CheckError(
                f"misaligned {access} of {self._name}[{index}], at byte {byte} of its memory; "
                f"this device needs a multiple of {alignment} bytes, so step by whole vectors, or use scalars"
            )

    def _write_to_input(self, index: Any) -> CheckError:
        return CheckError(
            f"write to {self._name}[{index}], which is declared od.In; declare it od.Out or od.InOut"
        )

    def _stored(self, index: int, value: Any) -> float:
        """A scalar as an element."""
        if not self._is_writable:
            raise self._write_to_input(index)
        if isinstance(value, lang.Vector):
            raise TypeError(
                f"an element takes a scalar; write a vector with {self._name}.store(index, vector)"
            )
        if self._is_float:
            return float(value)
        if type(value) is LargeUnsigned:
            value = bool(value) if self._dtype.kind == "b" else value.low_bits(8 * self._dtype.itemsize)
        if not isinstance(value := plain(checked(value)), int):
            raise TypeError(
                f"cannot store {value!r} in {self._name}, which is {self._dtype}; convert it with int()"
            )
        return int(value != 0) if self._dtype.kind == "b" else _wrapped(value, self._array.dtype)

    def _writes_nan(self, index: int) -> None:
        if self._grid.watches_nan and not self._course.has_read_nan and not self._memory.is_local:
            raise CheckError(
                f"it makes the first NaN, in {self._name}[{index}], having read none; "
                "look for 0 / 0, inf - inf or a value outside a function's domain"
            )


_STORED: dict[np.dtype[Any], np.dtype[Any]] = {
    np.dtype(np.bool_): np.dtype(np.uint8),
    np.dtype(np.uint64): np.dtype(np.int64),
}
_LOADS: dict[np.dtype[Any], Callable[[int], Any]] = {
    np.dtype(np.bool_): lambda byte: Int64(1 if byte else 0),  # any byte but 0 is true, as in NumPy
    np.dtype(np.uint64): loaded_uint64,
}


class _HalfScalars:
    def __init__(self, array: np.ndarray[Any, Any]) -> None:
        self._array = array

    def __getitem__(self, index: int) -> float:
        return float(self._array[index])

    def __setitem__(self, index: int, value: float) -> None:
        self._array[index] = np.float32(value)


def _wrapped(value: int, dtype: np.dtype[Any]) -> int:
    modulus = 1 << 8 * dtype.itemsize
    lowest = -modulus // 2 if dtype.kind == "i" else 0
    return (value - lowest) % modulus + lowest
