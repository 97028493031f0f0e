"""The block that an interpreted kernel is given."""

import math
import operator
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from opdock import lang
from opdock.plugin import ALIGNMENT, CheckError, DeviceInfo, LaunchConfig, LaunchError
from opdock_cpu_ref.accesses import Memory
from opdock_cpu_ref.buffers import AnyVector, CheckedBuffer, required_vector
from opdock_cpu_ref.cells import Cells
from opdock_cpu_ref.findings import Place, next_instruction
from opdock_cpu_ref.grids import Course
from opdock_cpu_ref.integers import Int64, Range, progress
from opdock_cpu_ref.parallel_loops import ParallelLoop
from opdock_cpu_ref.states import Argument, SerialStates

MAX_REGISTERS = 64
"""The most rows, and the most columns, of a table of registers."""


class CheckedBlock:
    def __init__(self, course: Course, config: LaunchConfig, device: DeviceInfo) -> None:
        self.index = Int64(course.index)
        self.count = Int64(config.total_blocks)
        self.width = Int64(device.vector_width)
        self.local_bytes = Int64(config.local_memory_size)
        self._course = course
        self._device = device
        self._local_used = 0

    def __repr__(self) -> str:
        return f"<block {self.index} of {self.count}>"

    def range(self, size: Any, step: Any = 1, /) -> Range:
        size, step, index = operator.index(size), operator.index(step), self.index.value
        if step < 1:
            raise ValueError("the step of block.range must be 1 or more")
        each, spare = divmod(len(range(0, size, step)), self.count.value)
        first = index * each + min(index, spare)
        last = first + each + (index < spare)
        return Range(min(first * step, size), min(last * step, size), step)

    def parallel(self, indices: Range, /) -> "_ParallelRange":
        return _ParallelRange(indices, self._course)

    def local(self, size: Any, dtype: np.dtype[Any], /) -> CheckedBuffer:
        shape = tuple(map(operator.index, size if isinstance(size, tuple) else [size]))
        if isinstance(size, tuple) and (least := min(shape, default=0)) < 0:
            raise ValueError(f"block.local got an axis of {least} elements; give sizes from 0 up")
        nbytes = math.prod(shape) * dtype.itemsize
        free = max(self.local_bytes.value - self._local_used, 0)
        if not 0 <= nbytes <= free:
            raise CheckError(
                f"block.local asks for {nbytes} bytes, with {free} of {self.local_bytes} left; "
                "take from 0 bytes to what is left, outside any loop"
            )
        self._local_used += -(-nbytes // ALIGNMENT) * ALIGNMENT
        frame = sys._getframe(1)
        stored = next_instruction(Place(frame.f_code, frame.f_lasti))
        # From Python 3.13 on, one instruction may store this variable and go on to another.
        names = stored.argval if isinstance(stored.argval, tuple) else [stored.argval]
        name = names[0] if stored.opname.startswith("STORE_FAST") else "local"
        why = f"nothing has written it since block.local gave it, on line {frame.f_lineno}"
        index = self.index.value
        memory = Memory(
            Argument(name, 0, dtype.itemsize),
            np.zeros(nbytes, np.uint8).view(dtype),
            Cells(dtype.itemsize, lambda runs: [(runs[0], runs[1])], SerialStates(range(index, index + 1))),
            lambda byte: why,
            is_local=True,
            shape=shape,
        )
        return CheckedBuffer(memory, self._course, self._device)

    def splat(self, value: float, /) -> lang.Vector:
        return lang.Vector(np.full(self.width.value, float(value), np.float32))

    def splat_int(self, value: Any, /) -> lang.IntVector:
        return lang.IntVector(np.full(self.width.value, operator.index(value), np.int64).astype(np.int32))

    def lane_numbers(self) -> lang.IntVector:
        return lang.IntVector(np.arange(self.width.value, dtype=np.int32))

    def mask(self, count: Any, /) -> lang.Mask:
        return lang.Mask(np.arange(self.width.value) < operator.index(count))

    def fail(self, message: str, /, *values: int) -> NoReturn:
        for value in values:
            message = message.replace("{}", str(int(operator.index(value))), 1)
        raise LaunchError(message)

    def registers(self, rows: Any, columns: Any, dtype: Any = np.float32, /) -> "CheckedRegisters":
        rows, columns = int(operator.index(rows)), int(operator.index(columns))
        most = max(MAX_REGISTERS, self.width.value)  # a square tile must fit at every width
        if not (1 <= rows <= most and 1 <= columns <= most):
            raise LaunchError(
                f"block.registers asks for {rows} by {columns} vectors; give sizes from 1 to {most}"
            )
        return CheckedRegisters(rows, columns, self.splat_int(0) if dtype == np.int32 else self.splat(0.0))


class _ParallelRange:
    """A range whose loop tells the block's buffers which iteration they are in."""

    def __init__(self, indices: Range, course: Course) -> None:
        self._indices = indices
        self._course = course

    def __iter__(self) -> Iterator[Int64]:
        self._course.parallel_loop = loop = ParallelLoop(self._course.index)
        for index in self._indices:
            loop.iteration = index.value
            yield index
        self._course.parallel_loop = None


class CheckedRegisters:
    def __init__(self, rows: int, columns: int, zero: AnyVector) -> None:
        self._shape = rows, columns
        self._vectors = {(row, column): zero for row in range(rows) for column in range(columns)}

    def __repr__(self) -> str:
        return f"<registers {self._vectors}>"

    def __getitem__(self, index: tuple[int, int]) -> AnyVector:
        return self._vectors[self._checked(index)]

    def __setitem__(self, index: tuple[int, int], value: AnyVector) -> None:
        self._vectors[self._checked(index)] = required_vector(value)
        progress.register_writes += 1

    def _checked(self, index: tuple[int, int]) -> tuple[int, int]:
        index = operator.index(index[0]), operator.index(index[1])
        if index not in self._vectors:
            raise CheckError(f"out-of-bounds register {index}; the table's shape is {self._shape}")
        return index
