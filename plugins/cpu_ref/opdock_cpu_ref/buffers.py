"""Buffers that check every access."""

import os
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from opdock import lang
from opdock.plugin import CheckError

_ATOMICS = threading.Lock()
os.register_at_fork(
    before=_ATOMICS.acquire, after_in_parent=_ATOMICS.release, after_in_child=_ATOMICS.release
)


class CheckedBuffer:
    def __init__(self, name: str, array: np.ndarray[Any, Any], width: int, writable: bool) -> None:
        self.size = array.size
        self._name = name
        self._dtype = array.dtype
        self._width = width
        self._writable = writable
        # Scalars are int64, so bool loads as 0 or 1, and uint64 as signed.
        self._array = array.view({"bool": np.uint8, "uint64": np.int64}.get(array.dtype.name, array.dtype))
        # A memoryview gives Python scalars fastest, but knows no float16.
        self._scalars: Any = _HalfScalars(array) if array.dtype == np.float16 else self._array.data
        self._to_stored = _store_rule(name, self._dtype, self._array.dtype)

    def __repr__(self) -> str:
        return f"{self._name}{self._array.tolist()}"

    def __getitem__(self, index: int) -> Any:
        if type(index) is not int or not 0 <= index < self.size:
            raise self._bad_index("read", index)
        return self._scalars[index]

    def __setitem__(self, index: int, value: float) -> None:
        if type(index) is not int or not 0 <= index < self.size:
            raise self._bad_index("write", index)
        self._require_writable()
        self._scalars[index] = self._to_stored(value)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the buffer {self._name} has no attribute {name}; it is flat, and has a size")

    def __iter__(self) -> Any:
        raise TypeError(f"a buffer cannot be iterated; loop over range({self._name}.size)")

    def atomic_add(self, index: int, value: float, /) -> Any:
        if self._dtype.itemsize < 4:
            raise TypeError(f"atomic_add needs 32 or 64 bits, but {self._name} is {self._dtype}")
        with _ATOMICS:  # streams run on threads of their own
            old = self[index]
            # The addend is rounded to the buffer's dtype first.
            self[index] = old + self._array.dtype.type(self._to_stored(value)).item()
        return old

    def load(self, index: int, count: int | None = None, fill: float = 0.0, /) -> lang.Vector:
        lanes = np.full(self._width, float(fill), np.float32)
        source = self._lanes("read", index, 1, count)
        lanes[: len(source)] = source
        return lang.Vector(lanes)

    def load_strided(self, index: int, stride: int, count: int, /) -> lang.Vector:
        lanes = np.zeros(self._width, np.float32)
        source = self._lanes("read", index, stride, count)
        lanes[: len(source)] = source
        return lang.Vector(lanes)

    def store(self, index: int, value: lang.Vector, count: int | None = None, /) -> None:
        if not isinstance(value, lang.Vector):
            raise TypeError(f"store takes a vector; write a scalar with {self._name}[index] = value")
        self._require_writable()
        target = self._lanes("write", index, 1, count)
        target[:] = value.lanes[: len(target)]

    def prefetch(self, index: int, /) -> None:
        """A hint changes nothing."""

    def _lanes(self, access: str, index: int, stride: int, count: int | None) -> np.ndarray[Any, Any]:
        if self._dtype not in (np.float32, np.float16):
            raise TypeError(f"vectors need a float32 or float16 buffer, but {self._name} is {self._dtype}")
        count = self._width if count is None else max(0, min(count, self._width))
        if not count:
            return self._array[:0]
        for end in (index, index + (count - 1) * stride):
            if type(end) is not int or not 0 <= end < self.size:
                raise self._bad_index(f"vector {access}", end)
        if stride == 1:
            return self._array[index : index + count]
        return self._array[index + stride * np.arange(count)]

    def _require_writable(self) -> None:
        if not self._writable:
            raise CheckError(f"write to {self._name}, which is declared od.In; declare it od.Out or od.InOut")

    def _bad_index(self, access: str, index: object) -> Exception:
        if type(index) is not int:
            return TypeError(
                f"the index into {self._name} is {index!r}; buffers are flat, so give one integer"
            )
        return CheckError(
            f"out-of-bounds {access} of {self._name}[{index}]; it has {self.size} elements, "
            "and indices do not wrap around"
        )


class _HalfScalars:
    def __init__(self, array: np.ndarray[Any, Any]) -> None:
        self._array = array

    def __getitem__(self, index: int) -> float:
        return float(self._array[index])

    def __setitem__(self, index: int, value: float) -> None:
        self._array[index] = np.float32(value)


def _store_rule(name: str, dtype: np.dtype[Any], stored: np.dtype[Any]) -> Callable[[Any], float]:
    """How a scalar becomes an element."""
    if dtype.kind == "f":
        return float
    lowest, modulus = int(np.iinfo(stored).min), 1 << 8 * stored.itemsize

    def to_integer(value: Any) -> int:
        if not isinstance(value, int):
            raise TypeError(f"cannot store {value!r} in {name}, which is {dtype}; convert it with int()")
        return int(value != 0) if dtype.kind == "b" else (value - lowest) % modulus + lowest

    return to_integer
