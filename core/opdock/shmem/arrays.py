"""Allocate and free symmetric arrays. Those calls are collective, and each has a barrier."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

from opdock.plugin import ArgumentError, Error
from opdock.runtime.memory.conversion import checked_array, number_kind
from opdock.runtime.tensors.specs import checked_shape
from opdock.shmem import checks
from opdock.shmem.allocator import MIN_ALIGNMENT
from opdock.shmem.checks import Array
from opdock.shmem.constants import MALLOC
from opdock.shmem.errors import BadArgumentError, WrongTypeError
from opdock.shmem.groups import collective_call
from opdock.shmem.job import current
from opdock.shmem.segments import ALIGNMENT, HEAP

Shape = int | Sequence[int]
Order = Literal["C", "F"]


def _allocate(
    nbytes: int, align: int | None, hints: int | None, fill: Callable[[Array], object], of: str = ""
) -> Array:
    """Take a block from the heap, and fill it before the barrier, after which other PEs may write to it."""
    job, alignment = current.job, max(checks.integer("align", align or 1, 1, ALIGNMENT), MIN_ALIGNMENT)
    if align and align & (align - 1):
        raise BadArgumentError(f"align is {align}; give a power of two")
    checks.integer("hints", hints or 0, 0, sum(MALLOC))
    allocation = collective_call(
        f"an allocation of {nbytes:,} bytes{of}" + f", aligned to {alignment}" * (alignment > MIN_ALIGNMENT)
    )
    job.delivery.quiet(0)
    try:
        block = job.heap.take(nbytes, alignment)
    except Error:
        job.world.barrier(allocation)  # if the others asked for less, that is the fault
        raise
    try:
        fill(block.root)
        job.world.barrier(allocation)
    except BaseException:
        job.heap.give_back(block)
        raise
    return block.root


def _allocate_array(
    shape: Shape, dtype: npt.DTypeLike, order: Order, align: int | None, hints: int | None, values: Any
) -> Array:
    extents, kind = checked_shape(shape), _checked_dtype(dtype)
    _require_order(order)

    def fill(root: Array) -> None:
        try:
            if values is _ZEROS:
                root.fill(0)
            elif values is not _UNINITIALISED:
                np.copyto(_view(root, extents, kind, order), np.asarray(values), casting="unsafe")
        except (TypeError, ValueError, OverflowError) as error:
            raise BadArgumentError(f"cannot fill an array of {kind}{list(extents)}: {error}") from None

    root = _allocate(math.prod(extents) * kind.itemsize, align, hints, fill, f" of {kind}")
    return _view(root, extents, kind, order)


_ZEROS, _UNINITIALISED = object(), object()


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
    """Allocate symmetric bytes. This call is collective.

    Args:
        count: The number of items.
        size: The bytes in one item.
        align: The alignment in bytes, a power of two up to 4,096.
        hints: Any of the `MALLOC` flags, which change nothing here.
        clear: Whether to fill the memory with zeros.

    Returns:
        The memory, which `fromalloc` views as an array.

    Raises:
        ArgumentError: If an argument is wrong.
        OutOfMemoryError: If the symmetric heap is full.
        JobError: If the PEs' calls differ, or a PE has failed or left.
    """
    nbytes = checks.integer("count", count, 0) * checks.integer("size", size, 0)
    return _allocate(nbytes, align, hints, lambda root: root.fill(0) if clear else None).data


def fromalloc(
    mem: memoryview, shape: Shape | None = None, dtype: npt.DTypeLike | None = None, order: Order = "C"
) -> Array:
    """View symmetric memory as an array, without a copy.

    Args:
        mem: What `alloc` returned, or a contiguous part of it.
        shape: The array's shape. By default it is flat.
        dtype: Its dtype. By default float64.
        order: "C" or "F".

    Returns:
        The symmetric array.

    Raises:
        ArgumentError: If the memory is not symmetric, or the shape and dtype do not fit it.
    """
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
    """Allocate a symmetric array. This call is collective.

    Args:
        shape: The array's shape.
        dtype: Its dtype.
        order: "C" or "F".
        align: Its alignment in bytes, a power of two up to 4,096.
        hints: Any of the `MALLOC` flags, which change nothing here.
        clear: Whether to fill it with zeros.

    Returns:
        The array.

    Raises:
        ArgumentError: If an argument is wrong.
        OutOfMemoryError: If the symmetric heap is full.
        JobError: If the PEs' calls differ, or a PE has failed or left.
    """
    return _allocate_array(shape, dtype, order, align, hints, _ZEROS if clear else _UNINITIALISED)


def empty(
    shape: Shape,
    dtype: npt.DTypeLike = float,
    order: Order = "C",
    *,
    align: int | None = None,
    hints: int | None = None,
) -> Array:
    """Allocate a symmetric array, and leave it uninitialised. This call is collective.

    Args:
        shape: The array's shape.
        dtype: Its dtype.
        order: "C" or "F".
        align: Its alignment in bytes, a power of two up to 4,096.
        hints: Any of the `MALLOC` flags, which change nothing here.

    Returns:
        The array.

    Raises:
        ArgumentError: If an argument is wrong.
        OutOfMemoryError: If the symmetric heap is full.
        JobError: If the PEs' calls differ, or a PE has failed or left.
    """
    return _allocate_array(shape, dtype, order, align, hints, _UNINITIALISED)


def zeros(
    shape: Shape,
    dtype: npt.DTypeLike = float,
    order: Order = "C",
    *,
    align: int | None = None,
    hints: int | None = None,
) -> Array:
    """Allocate a symmetric array of zeros. This call is collective.

    Args:
        shape: The array's shape.
        dtype: Its dtype.
        order: "C" or "F".
        align: Its alignment in bytes, a power of two up to 4,096.
        hints: Any of the `MALLOC` flags, which change nothing here.

    Returns:
        The array.

    Raises:
        ArgumentError: If an argument is wrong.
        OutOfMemoryError: If the symmetric heap is full.
        JobError: If the PEs' calls differ, or a PE has failed or left.
    """
    return _allocate_array(shape, dtype, order, align, hints, _ZEROS)


def ones(
    shape: Shape,
    dtype: npt.DTypeLike = float,
    order: Order = "C",
    *,
    align: int | None = None,
    hints: int | None = None,
) -> Array:
    """Allocate a symmetric array of ones. This call is collective.

    Args:
        shape: The array's shape.
        dtype: Its dtype.
        order: "C" or "F".
        align: Its alignment in bytes, a power of two up to 4,096.
        hints: Any of the `MALLOC` flags, which change nothing here.

    Returns:
        The array.

    Raises:
        ArgumentError: If an argument is wrong.
        OutOfMemoryError: If the symmetric heap is full.
        JobError: If the PEs' calls differ, or a PE has failed or left.
    """
    return _allocate_array(shape, dtype, order, align, hints, 1)


def full(
    shape: Shape,
    fill_value: Any,
    dtype: npt.DTypeLike | None = None,
    order: Order = "C",
    *,
    align: int | None = None,
    hints: int | None = None,
) -> Array:
    """Allocate a symmetric array, and fill it with a value. This call is collective.

    Args:
        shape: The array's shape.
        fill_value: The value, which may differ between PEs.
        dtype: Its dtype. By default that of the value.
        order: "C" or "F".
        align: Its alignment in bytes, a power of two up to 4,096.
        hints: Any of the `MALLOC` flags, which change nothing here.

    Returns:
        The array.

    Raises:
        ArgumentError: If an argument is wrong, or the dtype cannot hold the value.
        OutOfMemoryError: If the symmetric heap is full.
        JobError: If the PEs' calls differ, or a PE has failed or left.
    """
    value = _as_array("fill_value", fill_value, dtype)
    return _allocate_array(shape, value.dtype, order, align, hints, value)


def array(
    obj: Any,
    dtype: npt.DTypeLike | None = None,
    *,
    order: Literal["K", "A", "C", "F"] = "K",
    align: int | None = None,
    hints: int | None = None,
) -> Array:
    """Copy this PE's data into a new symmetric array. This call is collective.

    Args:
        obj: An array or the like, of the same size and dtype on every PE.
        dtype: The array's dtype. By default that of the data.
        order: The memory order, as for `np.array`.
        align: Its alignment in bytes, a power of two up to 4,096.
        hints: Any of the `MALLOC` flags, which change nothing here.

    Returns:
        The array.

    Raises:
        ArgumentError: If an argument is wrong, or the dtype cannot hold a value.
        OutOfMemoryError: If the symmetric heap is full.
        JobError: If the PEs' calls differ, or a PE has failed or left.
    """
    values = _as_array("obj", obj, dtype, order)
    is_fortran = order == "F" or values.flags.fnc
    return _allocate_array(values.shape, values.dtype, "F" if is_fortran else "C", align, hints, values)


def free(mem: memoryview | Array) -> None:
    """Free an allocation, once all transfers and the queued work on it are over. This call is collective.

    Args:
        mem: The symmetric array or memory. A slice frees the whole allocation.

    Raises:
        ArgumentError: If it is not symmetric, or was freed.
        JobError: If the PEs' calls differ, or a PE has failed or left.
    """
    if not isinstance(mem, memoryview | np.ndarray):
        checks.refuse_array("array to free", mem)
    job = current.job
    block = job.heap.block_of("array to free", np.asarray(mem))
    block.finish_work()
    job.quiet_all()
    job.world.barrier(collective_call(f"free of the {block.root.size:,} bytes at {block.offset - HEAP:,}"))
    job.heap.give_back(block)


def del_array(a: Array) -> None:
    """Free a symmetric array, as `free` does. This call is collective.

    Args:
        a: The array.

    Raises:
        ArgumentError: If it is not symmetric, or was freed.
        JobError: If the PEs' calls differ, or a PE has failed or left.
    """
    free(a)


def addr_accessible(addr: Array, pe: int) -> bool:
    """Tell whether transfers can reach an array on a PE.

    Args:
        addr: The array.
        pe: The PE's number.

    Returns:
        Whether the array is symmetric and not freed, and the PE is in the job.
    """
    job = current.job
    return pe in range(job.n_pes) and isinstance(addr, np.ndarray) and job.heap.find(addr) is not None


def ptr(target: Array, pe: int) -> Array | None:
    """View another PE's copy of a symmetric array, for plain reads and writes.

    Args:
        target: The symmetric array.
        pe: The PE's number.

    Returns:
        That PE's array itself, or None if this process cannot address its memory.

    Raises:
        ArgumentError: If the array is not symmetric, or the PE is not in the job.
    """
    job = current.job
    if not isinstance(target, np.ndarray):
        checks.refuse_array("target", target)
    job.heap.block_of("target", target)
    if (pe := checks.integer("pe", pe, 0, job.n_pes - 1)) not in job.transport.mapped:
        return None
    offset = target.ctypes.data - job.transport.segment.ctypes.data
    return np.ndarray(target.shape, target.dtype, job.transport.segment_of(pe), offset, target.strides)
