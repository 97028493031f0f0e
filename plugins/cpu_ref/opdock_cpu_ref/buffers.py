"""Give a kernel buffers whose methods check every access."""

import math
import operator
import os
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np

from opdock import lang
from opdock.plugin import CheckError, DeviceInfo, kind_of
from opdock_cpu_ref.accesses import AccessChecker, Memory
from opdock_cpu_ref.atomics import uses_result
from opdock_cpu_ref.findings import Kind, Place
from opdock_cpu_ref.grids import Course
from opdock_cpu_ref.integers import Int64, checked, plain
from opdock_cpu_ref.unsigned import LargeUnsigned, loaded_uint64

Array = np.ndarray[Any, Any]
AnyVector = lang.Vector | lang.IntVector
READ, WRITE, ATOMIC = Kind.READ, Kind.WRITE, Kind.ATOMIC
QUAD = 4
_ATOMICS = threading.Lock()
os.register_at_fork(
    before=_ATOMICS.acquire, after_in_parent=_ATOMICS.release, after_in_child=_ATOMICS.release
)


def required_vector(value: object) -> AnyVector:
    """Return a vector. The IR refuses a scalar, unless its variable holds a vector on other paths."""
    if not isinstance(value, AnyVector):
        raise TypeError("this needs a vector, but got a scalar; start the variable from block.splat")
    return value


class CheckedBuffer(AccessChecker):
    """One block's view of a buffer. The IR has accepted the types of all that its methods are given."""

    def __init__(self, memory: Memory, course: Course, device: DeviceInfo) -> None:
        super().__init__(memory, course, device)
        array = memory.array
        self.size = Int64(array.size)
        self._dtype = array.dtype
        self._is_float = kind_of(array.dtype) == "f"
        self._array = array.view(_STORED.get(array.dtype, array.dtype))
        self._integer_of = _LOADS.get(array.dtype, Int64)
        # A memoryview gives Python scalars fastest, but knows no 16-bit floats.
        self._scalars: Any = (
            _HalfScalars(array) if self._is_float and array.itemsize == 2 else self._array.data
        )

    @property
    def shape(self) -> Any:
        return checked(self._memory.shape)

    @property
    def ndim(self) -> Int64:
        return Int64(len(self.shape))

    def __repr__(self) -> str:
        values = (
            "?" if self._cells.is_undefined(self._first_cell + index * self._cells_each) else repr(value)
            for index, value in enumerate(self._memory.array.tolist())
        )
        return f"{self._name}[{', '.join(values)}]"

    # Elements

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
        stored = self._stored(value)
        self._count(frame := sys._getframe(1))
        self._touch(WRITE, frame, index)
        if stored != stored:
            self._writes_nan(index)
        old, self._scalars[index] = self._scalars[index], stored
        if self._scalars[index] != old:
            self._grid.changes += 1

    def prefetch(self, index: Any, /) -> None:
        """A hint changes nothing, and may lie out of bounds."""
        if isinstance(index, tuple):
            self._shape_for(index)

    def _stored(self, value: Any) -> float:
        """Return a scalar as an element."""
        if self._is_float:
            return float(value)
        if type(value) is LargeUnsigned:
            value = bool(value) if self._dtype.kind == "b" else value.low_bits(8 * self._dtype.itemsize)
        value = plain(checked(value))
        return int(value != 0) if self._dtype.kind == "b" else _wrapped(value, self._array.dtype)

    # Atomics

    def atomic_add(self, index: Any, value: Any, /) -> Any:
        return self._update("atomic_add", index, operator.add, value)

    def atomic_max(self, index: Any, value: Any, /) -> Any:
        return self._update("atomic_max", index, lambda old, new: self._extreme(max, old, new), value)

    def atomic_min(self, index: Any, value: Any, /) -> Any:
        return self._update("atomic_min", index, lambda old, new: self._extreme(min, old, new), value)

    def atomic_exchange(self, index: Any, value: Any, /) -> Any:
        return self._update("atomic_exchange", index, lambda old, new: new, value)

    def atomic_cas(self, index: Any, expected: Any, value: Any, /) -> Any:
        def swap_if(old: Any, wanted: Any, new: Any) -> Any:
            return new if self._bits(old) == self._bits(wanted) else old

        return self._update("atomic_cas", index, swap_if, expected, value)

    def _extreme(self, choose: Callable[..., Any], old: Any, new: Any) -> Any:
        if not self._is_float:
            return choose(old, new, key=lambda value: value % 2**64 if self._dtype.kind == "u" else value)
        if old != old or new != new:
            return math.nan
        return choose(old, new, key=lambda value: (value, math.copysign(1, value)))

    def _bits(self, value: Any) -> Any:
        return self._array.dtype.type(value).tobytes() if self._is_float else value

    def _update(self, name: str, index: Any, combine: Callable[..., Any], *values: Any) -> Any:
        """Replace an element by `combine` of its old value and these, and return the old one."""
        index, frame, self._atomic = self._checked_index(name, index), sys._getframe(2), name
        operands = [self._array.dtype.type(self._stored(value)).item() for value in values]

        def old_and_new() -> tuple[Any, Any, bool]:
            old = self._scalars[index]
            new = combine(old, *operands)
            new = new if self._is_float else _wrapped(new, self._array.dtype)
            # One that leaves the element as it is only polls it, and hands no work on.
            return (
                old,
                new,
                not operands[0] if combine is operator.add else self._bits(new) == self._bits(old),
            )

        rota = None if self._memory.is_local else self._grid.rota
        element = hash((id(self._cells), self._first_cell + index * self._cells_each))
        self._count(frame)
        takes = rota and uses_result(Place(frame.f_code, frame.f_lasti))
        if rota and takes:
            self._course.before_taking(rota, element, is_poll=old_and_new()[2])
        self._touch(ATOMIC, frame, index)
        with _ATOMICS:  # streams run on threads of their own
            old, new, is_poll = old_and_new()
            if not is_poll or self._is_float:  # a poll must not undo a write of the host's
                self._scalars[index] = new
        self._grid.balance += element * (hash(new) - hash(old) if self._is_float else new - old)
        if rota and not is_poll:
            self._course.after_giving(rota, element)
        if rota and takes:
            self._course.after_taking(rota, (element, old), is_poll=is_poll)
        if old != old and not self._memory.is_local:
            self._course.has_read_nan = True
        if new != new:
            self._writes_nan(index)
        return old if self._is_float else self._integer_of(old)

    # Vectors

    def load(self, index: Any, lanes: Any = None, fill: Any = 0, /) -> AnyVector:
        return self._loaded(*self._row(READ, sys._getframe(1), index, lanes), fill)

    def gather(self, index: Any, offsets: lang.IntVector, lanes: Any = None, fill: Any = 0, /) -> AnyVector:
        return self._loaded(*self._scattered(READ, sys._getframe(1), index, offsets.lanes, lanes), fill)

    load_int, gather_int = load, gather

    def load_strided(self, index: Any, stride: Any, count: Any, /) -> AnyVector:
        offsets = np.arange(self._device.vector_width, dtype=object) * operator.index(stride)
        return self._loaded(*self._scattered(READ, sys._getframe(1), index, offsets, count), 0)

    def store(self, index: Any, value: AnyVector, lanes: Any = None, /) -> None:
        self._put(required_vector(value), *self._row(WRITE, sys._getframe(1), index, lanes))

    stream = store

    def scatter(self, index: Any, offsets: lang.IntVector, value: AnyVector, lanes: Any = None, /) -> None:
        self._put(
            required_vector(value), *self._scattered(WRITE, sys._getframe(1), index, offsets.lanes, lanes)
        )

    def load_quads(self, index: Any, count: Any = None, /) -> lang.IntVector:
        quads = np.zeros(QUAD * self._device.vector_width, self._dtype)
        chosen, elements = self._span(READ, sys._getframe(1), index, count, len(quads))
        quads[chosen] = self._array[elements]
        return lang.IntVector(quads.view(np.int32))

    def splat_quad(self, index: Any, /) -> lang.IntVector:
        _, elements = self._span(READ, sys._getframe(1), index, None, QUAD, is_vector=False)
        return lang.IntVector(np.tile(self._array[elements], self._device.vector_width).view(np.int32))

    def store_quads(self, index: Any, value: lang.IntVector, count: Any = None, /) -> None:
        quads = value.lanes.view(self._dtype)
        chosen, elements = self._span(WRITE, sys._getframe(1), index, count, len(quads))
        self._array[elements] = quads[chosen]

    # Each of the next three checks an access, and returns the lanes that take part and their elements.

    def _row(self, kind: Kind, frame: FrameType, index: Any, lanes: Any) -> tuple[Any, Any]:
        width = self._device.vector_width
        if not isinstance(lanes, lang.Mask):
            return self._span(kind, frame, index, lanes, width)
        if lanes.lanes.any():
            self._require_aligned(f"vector {kind.name.lower()}", self._position(index, lanes))
        return self._scattered(kind, frame, index, np.arange(width), lanes)

    def _span(
        self, kind: Kind, frame: FrameType, index: Any, count: Any, most: int, is_vector: bool = True
    ) -> tuple[slice, slice]:
        first, count = (
            self._position(index, count),
            most if count is None else max(0, min(operator.index(count), most)),
        )
        if not count:
            return slice(0), slice(0)
        access = f"vector {kind.name.lower()}"
        self._checked_index(access, first)
        if (last := first + count - 1) >= self._size:
            raise CheckError(
                f"out-of-bounds {access} of {self._name}[{last}], "
                f"the last of {count} lanes from [{first}] on; "
                f"it has {self._size} elements, so give the access a count"
            )
        self._count(frame, changes=kind is WRITE)
        if is_vector:
            self._require_aligned(access, first)
        self._touch(kind, frame, first, count)
        return slice(count), slice(first, first + count)

    def _scattered(
        self, kind: Kind, frame: FrameType, index: Any, offsets: Array, lanes: Any
    ) -> tuple[Array, Array]:
        if isinstance(lanes, lang.Mask):
            chosen = np.flatnonzero(lanes.lanes)
        else:
            chosen = np.arange(len(offsets))[: None if lanes is None else max(operator.index(lanes), 0)]
        first = self._position(index, lanes)
        elements = [first + offset for offset in offsets[chosen].tolist()]
        for lane, element in zip(chosen, elements, strict=True):
            if not 0 <= element < self._size:
                raise CheckError(
                    f"out-of-bounds vector {kind.name.lower()} of {self._name}[{element}], in lane {lane}; "
                    f"it has {self._size} elements, so leave that lane out with a count or a mask"
                )
        self._count(frame, changes=kind is WRITE)
        for element in elements:
            self._touch(kind, frame, element)
        return chosen, np.array(elements, np.intp)

    def _loaded(self, chosen: Any, elements: Any, fill: Any) -> AnyVector:
        source, width = self._memory.array[elements], self._device.vector_width
        if self._is_float:
            lanes = np.full(width, float(fill), np.float32)
            lanes[chosen] = source
            if self._grid.watches_nan and not self._memory.is_local and np.isnan(source).any():
                self._course.has_read_nan = True
            return lang.Vector(lanes)
        if source.itemsize == 8 and (wide := source[source != source.astype(np.int32)]).size:
            raise CheckError(
                f"undefined arithmetic: {wide[0]} is loaded from {self._name} into an integer vector, whose "
                "lanes are int32; load such elements one by one"
            )
        filled: lang.IntVector = lang.IntVector(np.zeros(width, np.int32)) + fill
        filled.lanes[chosen] = self._array[elements] != 0 if self._dtype.kind == "b" else source
        return filled

    def _put(self, value: AnyVector, chosen: Any, elements: Any) -> None:
        lanes = value.lanes[chosen]
        if self._grid.watches_nan and (found := np.isnan(lanes)).any():
            lane = int(found.argmax())
            self._writes_nan(elements.start + lane if isinstance(elements, slice) else elements[lane])
        # Of the lanes that have one element, NumPy stores the last.
        self._array[elements] = lanes != 0 if self._dtype.kind == "b" else lanes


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
