"""Share memory between a device and other libraries, in either direction."""

import ctypes
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from opdock.plugin import ArgumentError, ParameterKind, UnsupportedError
from opdock.runtime.context import Context
from opdock.runtime.memory import dlpack, transfers
from opdock.runtime.memory.conversion import with_canonical_bools
from opdock.runtime.memory.leases import ANY_STREAM, Allocation, Chunk, Lease, Region
from opdock.runtime.memory.transfers import Array
from opdock.runtime.support.call_sites import call_site
from opdock.runtime.support.text import type_name
from opdock.runtime.tensors.specs import checked_dtype, checked_shape

WRAP_ALIGNMENT = 16
"""What `opdock_wrap` is promised."""


class SharingError(ArgumentError, BufferError):
    """Some memory cannot be shared, and could only be copied."""


class _LeasedArray(np.ndarray[Any, Any]):
    """An exported view, which keeps the pool from reusing its memory."""

    lease: Lease
    watch: object


def export(context: Context, region: Region) -> Array | None:
    """Return the region's own bytes for another library to keep, or None if the host cannot address them."""
    if (mapped := transfers.mapped(context, region)) is None:
        return None
    shared, watched = mapped.view(_LeasedArray), mapped.view(_LeasedArray)
    lease = shared.lease = watched.lease = region.lease
    lease.stream = ANY_STREAM
    if region.nbytes and not lease.chunk.is_borrowed:
        origin = mapped.ctypes.data - region.start
        context.shared_ranges.add(origin, origin + lease.chunk.nbytes, origin, lease)
    if context.observer:
        shared.watch = context.observer.exported(region.span, watched, call_site())
    return shared


def shared_array(producer: Any) -> Array:
    """Return an array on a DLPack object's own memory, if a tensor can lie there as it is."""

    def refusal(problem: str, step: str = "") -> SharingError:
        return SharingError(
            f"cannot share this {type_name(producer)}, since {problem}; {step}copy it with dev.tensor"
        )

    if not hasattr(producer, "__dlpack__"):
        raise refusal("it has no __dlpack__")
    if isinstance(producer, np.ma.MaskedArray) or (hasattr(producer, "is_neg") and producer.is_neg()):
        raise refusal("its values are not those in its memory, but masked or negated")
    try:
        # NumPy cannot export bfloat16, and its own arrays need no exchange.
        array = (
            np.asarray(producer) if isinstance(producer, np.ndarray) else dlpack.view_of(producer, copy=False)
        )
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise refusal(f"it gives no array on the host ({error})", "mend that, and share it or ") from error
    checked_shape(array.shape)
    if checked_dtype(array.dtype) != array.dtype:
        raise refusal(f"its dtype {array.dtype} is not in this machine's byte order")
    if not array.flags.c_contiguous:
        raise refusal(
            f"its strides {array.strides} are not those of C order", "make it contiguous first, or "
        )
    if not array.flags.aligned:
        raise refusal(f"its address is no multiple of {array.itemsize}")
    if with_canonical_bools(array) is not array:
        raise refusal("some true in it is not the byte 1")
    return array


def import_memory(context: Context, producer: Any, array: Array) -> tuple[Allocation, int]:
    """Return an allocation on the memory of a producer's `shared_array`, and the array's offset in it.

    Races and overlaps are found by lease. So the lease covers all that the array is a view of, and every
    other import from there gets the same one.
    """
    first, last = byte_bounds(array)
    with context.shared_ranges.lock:
        known = context.shared_ranges.overlapping(first, last)
        if any(lease.chunk.on_host for _, lease in known):
            raise SharingError(
                "cannot share the memory of a host tensor, which kernels cannot use; copy it with dev.tensor"
            )
        if known and known[0][0].start <= first and last <= known[0][0].stop:
            origin, lease = known[0][0].origin, known[0][1]
        elif known:
            raise SharingError(
                f"cannot share this {type_name(producer)}, since the device shares a part of it already; "
                "share the whole buffer first and index that tensor, or copy it with dev.tensor"
            )
        else:
            start, stop = _whole_buffer(producer, array)
            if context.shared_ranges.overlapping(start, stop):
                start, stop = first, last
            origin = start - start % WRAP_ALIGNMENT  # that lies in the same page, and no tensor reaches it
            lease = _wrap(context, origin, stop, array)
            context.shared_ranges.add(start, stop, origin, lease)
    allocation = Allocation(lease)
    if not array.flags.writeable:
        allocation.read_only_because = "shares the memory of a read-only array; copy that with dev.tensor"
    return allocation, first - origin


def _whole_buffer(producer: Any, array: Array) -> tuple[int, int]:
    """Return the addresses of all that the array is a view of, as far as NumPy or torch tells."""
    if hasattr(producer, "untyped_storage"):
        storage = producer.untyped_storage()
        return storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    while isinstance(array.base, np.ndarray) and array.base.flags.forc:
        array = array.base
    return byte_bounds(array)


def _wrap(context: Context, start: int, stop: int, owner: Array) -> Lease:
    """Return a lease on these addresses, which keeps `owner` alive."""
    data: Any = (ctypes.c_uint8 * (stop - start)).from_address(start)
    if (memory := context.call("opdock_wrap", data=memoryview(data).cast("B"))) is None:
        raise UnsupportedError(
            f"the kernels of backend {context.backend.name!r} cannot use the host's memory; "
            "copy the data with dev.tensor"
        )
    lease = Lease(Chunk(memory, len(data)))
    lease.stream, lease.chunk.is_borrowed, lease.keeps_alive = ANY_STREAM, True, owner
    context.adopt(lease, len(data)).free()  # only to tell the observer, since each import has its own
    context.host_write(Region(lease, 0, len(data), ParameterKind.OUT, 1), None, lambda: None)
    return lease
