"""The block that an interpreted kernel is given."""

import builtins
from typing import NoReturn

import numpy as np
import numpy.typing as npt

from opdock import lang
from opdock.plugin import ALIGNMENT, CheckError, LaunchConfig, LaunchError
from opdock_cpu_ref.buffers import CheckedBuffer


class CheckedBlock:
    def __init__(self, index: int, config: LaunchConfig, width: int) -> None:
        self.index = index
        self.count = config.total_blocks
        self.width = width
        self.local_bytes = config.local_memory_size
        self._local_used = 0

    def range(self, size: int, step: int = 1, /) -> builtins.range:
        if step < 1:
            raise ValueError("the step of block.range must be 1 or more")
        each, spare = divmod(len(range(0, size, step)), self.count)
        first = self.index * each + min(self.index, spare)
        last = first + each + (self.index < spare)
        return range(min(first * step, size), min(last * step, size), step)

    def local(self, size: int, dtype: npt.DTypeLike, /) -> CheckedBuffer:
        if not isinstance(dtype, np.dtype):
            raise TypeError("block.local takes a NumPy dtype, such as np.float32")
        nbytes = size * dtype.itemsize
        free = max(self.local_bytes - self._local_used, 0)
        if not 0 <= nbytes <= free:
            raise CheckError(
                f"block.local asks for {nbytes} bytes, with {free} of {self.local_bytes} left; "
                "take less, and take it outside any loop"
            )
        self._local_used += -(-nbytes // ALIGNMENT) * ALIGNMENT
        # All bits set is NaN in every float dtype, so a read before any write shows in the result.
        return CheckedBuffer("local", np.full(nbytes, 0xFF, np.uint8).view(dtype), self.width, writable=True)

    def splat(self, value: float, /) -> lang.Vector:
        return lang.Vector(np.full(self.width, float(value), np.float32))

    def mask(self, count: int, /) -> lang.Mask:
        return lang.Mask(np.arange(self.width) < count)

    def fail(self, message: str, /, *values: int) -> NoReturn:
        for value in values:
            message = message.replace("{}", str(value), 1)
        raise LaunchError(message)

    def registers(self, rows: int, columns: int, /) -> "CheckedRegisters":
        return CheckedRegisters(rows, columns, self.splat(0.0))


class CheckedRegisters:
    def __init__(self, rows: int, columns: int, zero: lang.Vector) -> None:
        self._shape = rows, columns
        self._vectors = {(row, column): zero for row in range(rows) for column in range(columns)}

    def __getitem__(self, index: tuple[int, int]) -> lang.Vector:
        return self._vectors[self._checked(index)]

    def __setitem__(self, index: tuple[int, int], value: lang.Vector) -> None:
        if not isinstance(value, lang.Vector):
            raise TypeError(f"a register holds a vector, not {value!r}; use block.splat")
        self._vectors[self._checked(index)] = value

    def _checked(self, index: tuple[int, int]) -> tuple[int, int]:
        if index not in self._vectors:
            raise CheckError(f"out-of-bounds register {index}; the table's shape is {self._shape}")
        return index
