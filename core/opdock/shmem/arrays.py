"""Symmetric arrays. Making and freeing one is collective."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

from opdock.plugin import ArgumentError, Error
from opdock.runtime.memory.conversion import checked_array, number_kind
from opdock.runtime.tensors.specs import checked_shape
from opdock.shmem import checks
from opdock.shmem.allocator import GRAIN
from opdock.shmem.checks import Array
from opdock.shmem.constants import MALLOC
from opdock.shmem.errors import BadArgumentError, WrongTypeError
from opdock.shmem.groups import call
from opdock.shmem.job import current
from opdock.shmem.segments import ALIGNMENT, HEAP

Shape = int | Sequence[int]
Order = Literal["C", "F"]


def _allocate(
    nbytes: int, align: int | None, hints: int | None, fill: Callable[[Array], object], of: str = ""
) -> Array:
    """It is filled before the barrier, so that another PE may write to it straight afterwards."""
    job, alignment = current.job, max(checks.integer("align", align or 1, 1, ALIGNMENT), GRAIN)
    if align and align & (align - 1):
        raise BadArgumentError(f"align is {align}; give a power of two")
    checks.integer("hints", hints or 0, 0, sum(MALLOC))
    allocation = call(
        f"an allocation of {nbytes:,} bytes{of}" + f", aligned to {alignment}" * (alignment > GRAIN)
    )
    job.delivery.quiet(0)
    try:
        block = job.heap.take(nbytes, alignment)
    except Error:
        job.world.meet(allocation)  # if the others asked for less, that is the fault
        raise
    try:
        fill(block.root)
        job.world.meet(allocation)
    except BaseException:
        job.heap.give_back(block)
        raise
    return block.root


def _new(
    shape: Shape, dtype: npt.DTypeLike, order: Order, align: int | None, hints: int | None, values: Any
) -> Array:
    extents, kind = checked_shape(shape), _checked_dtype(dtype)
    _require_order(order)

    def fill(root: Array) -> None:
        try:
            if values is _CLEAR:
                root.fill(0)
            elif values is not _AS_IS:
                np.copyto(_view(root, extents, kind, order), np.asarray(values), casting="unsafe")
        except (TypeError, ValueError, OverflowError) as error:
            raise BadArgumentError(f"cannot fill an array of {kind}{list(extents)}: {error}") from None

    root = _allocate(math.prod(extents) * kind.itemsize, align, hints, fill, f" of {kind}")
    return _view(root, extents, kind, order)


_CLEAR, _AS_IS = object(), object()


def _view(root: Array, shape: Shape, dtype: np.dtype[Any], order: Order) -> Array:
    return np.ndarray(shape, dtype, root, order=order)


def _checked_dtype(dtype: npt.DTypeLike | None) -> np.dtype[Any]:
    try:
        kind = np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        kind = None
    if kind is None or kind.hasobject or not kind.itemsize or kind.shape:
        raise BadArgumentError(f"dtype is {dtype!r}; give one of a fixed size that holds no Python objects")
    return kind


def _require_order(order: Order) -> None:
    if order not in ("C", "F"):
        raise BadArgumentError(f"order is {order!r}; give 'C' or 'F'")


def _as_array(name: str, data: Any, dtype: npt.DTypeLike | None, order: Any = "K") -> Array:
    """Return the data as an array of the dtype, if no value changes by more than a float's rounding."""
    try:
        if dtype is None or number_kind(kind := np.dtype(dtype)):
            return np.array(checked_array(data, dtype, role=name), order=order, copy=None)
        if isinstance(data, np.ndarray):
            data = checked_array(data, role=name)  # which refuses a mask
        values = np.array(data, kind, order=order, copy=None)
        if kind.kind in "SU" and (values != np.array(data, kind.kind)).any():
            raise ArgumentError(f"{name} has text that is too long for {kind}; give a longer dtype")
        return values
    except ArgumentError as error:
        raise BadArgumentError(str(error)) from None
    except (TypeError, ValueError, OverflowError) as error:
        raise BadArgumentError(f"cannot make an array of this {type(data).__name__}: {error}") from None


def alloc(
    count: int, size: int = 1, align: int | None = None, hints: int | None = None, clear: bool = True
) -> memoryview:
    """`count` items of `size` bytes."""
    nbytes = checks.integer("count", count, 0) * checks.integer("size", size, 0)
    return _allocate(nbytes, align, hints, lambda root: root.fill(0) if clear else None).data


def fromalloc(
    mem: memoryview, shape: Shape | None = None, dtype: npt.DTypeLike | None = None, order: Order = "C"
) -> Array:
    """An array on what `alloc` gave."""
    if not isinstance(mem, memoryview) or not mem.c_contiguous:
        raise WrongTypeError(f"mem is of type {type(mem).__name__}; give what shmem.alloc returned")
    heap, data, kind = current.job.heap, np.frombuffer(mem, np.uint8), _checked_dtype(dtype)
    block = heap.block_of("memory", data)
    start = heap.offset_of("memory", data) - block.offset if data.size else 0
    _require_order(order)
    try:
        flat = block.root[start : start + data.size].view(kind)
        return flat if shape is None else flat.reshape(shape, order=order)
    except (TypeError, ValueError) as error:
        raise BadArgumentError(f"cannot view {data.size} bytes as {kind} of shape {shape}: {error}") from None


def new_array(
    shape: Shape,
    dtype: npt.DTypeLike = float,
    order: Order = "C",
    *,
    align: int | None = None,
    hints: int | None = None,
    clear: bool = True,
) -> Array:
    return _new(shape, dtype, order, align, hints, _CLEAR if clear else _AS_IS)


def empty(
    shape: Shape,
    dtype: npt.DTypeLike = float,
    order: Order = "C",
    *,
    align: int | None = None,
    hints: int | None = None,
) -> Array:
    return _new(shape, dtype, order, align, hints, _AS_IS)


def zeros(
    shape: Shape,
    dtype: npt.DTypeLike = float,
    order: Order = "C",
    *,
    align: int | None = None,
    hints: int | None = None,
) -> Array:
    return _new(shape, dtype, order, align, hints, _CLEAR)


def ones(
    shape: Shape,
    dtype: npt.DTypeLike = float,
    order: Order = "C",
    *,
    align: int | None = None,
    hints: int | None = None,
) -> Array:
    return _new(shape, dtype, order, align, hints, 1)


def full(
    shape: Shape,
    fill_value: Any,
    dtype: npt.DTypeLike | None = None,
    order: Order = "C",
    *,
    align: int | None = None,
    hints: int | None = None,
) -> Array:
    value = _as_array("fill_value", fill_value, dtype)
    return _new(shape, value.dtype, order, align, hints, value)


def array(
    obj: Any,
    dtype: npt.DTypeLike | None = None,
    *,
    order: Literal["K", "A", "C", "F"] = "K",
    align: int | None = None,
    hints: int | None = None,
) -> Array:
    """A copy of this PE's `obj`, which must be as large as that of the others."""
    values = _as_array("obj", obj, dtype, order)
    is_fortran = order == "F" or values.flags.fnc
    return _new(values.shape, values.dtype, "F" if is_fortran else "C", align, hints, values)


def free(mem: memoryview | Array) -> None:
    """Free the allocation that holds it, once all transfers and the queued work on it are over."""
    if not isinstance(mem, memoryview | np.ndarray):
        checks.refuse_array("array to free", mem)
    job = current.job
    block = job.heap.block_of("array to free", np.asarray(mem))
    block.finish_work()
    job.quiet_all()
    job.world.meet(call(f"free of the {block.root.size:,} bytes at {block.offset - HEAP:,}"))
    job.heap.give_back(block)


def del_array(a: Array) -> None:
    free(a)


def addr_accessible(addr: Array, pe: int) -> bool:
    job = current.job
    return pe in range(job.n_pes) and isinstance(addr, np.ndarray) and job.heap.find(addr) is not None


def ptr(target: Array, pe: int) -> Array | None:
    """That PE's array itself, or None if this process cannot address it."""
    job = current.job
    if not isinstance(target, np.ndarray):
        checks.refuse_array("target", target)
    job.heap.block_of("target", target)
    if (pe := checks.integer("pe", pe, 0, job.n_pes - 1)) not in job.transport.mapped:
        return None
    offset = target.ctypes.data - job.transport.segment.ctypes.data
    return np.ndarray(target.shape, target.dtype, job.transport.segment_of(pe), offset, target.strides)
