"""Move bytes now, whatever is queued. The caller sees to the order."""

import time
from typing import Any

import numpy as np

from opdock.plugin import OutOfMemoryError, TensorSpec
from opdock.runtime.context import Context
from opdock.runtime.execution.commands import Region
from opdock.runtime.memory.conversion import with_canonical_bools
from opdock.runtime.memory.pool import Chunk

Array = np.ndarray[Any, Any]
FILL_PIECE = 2**22


def host_is_full(nbytes: int) -> OutOfMemoryError:
    return OutOfMemoryError(f"the host has no room for {nbytes:,} bytes; use a smaller tensor")


def empty_on_host(spec: TensorSpec) -> Array:
    """Return an uninitialised array, or raise `OutOfMemoryError` if the host has no room for it."""
    try:
        return np.empty(spec.shape, spec.dtype)
    except MemoryError as error:
        raise host_is_full(spec.nbytes) from error


def read(context: Context, region: Region, spec: TensorSpec) -> Array:
    array = empty_on_host(spec)
    chunk, out, began = region.lease.chunk, _bytes(array), time.monotonic_ns()
    if chunk.on_host:
        out[:] = chunk.memory[region.start : region.start + out.size]
    elif out.size:
        _call(context, "opdock_read", chunk, offset=region.start, out=out.data)
    if profiler := context.profiler:
        profiler.note_copy("a copy to the host", began)
    return array


def write(context: Context, region: Region, array: Array, offset: int = 0) -> None:
    began = time.monotonic_ns()
    data = _bytes(with_canonical_bools(np.ascontiguousarray(array)))
    chunk, start = region.lease.chunk, region.start + offset
    if chunk.on_host:
        chunk.memory[start : start + data.size] = data
    elif data.size:
        _call(context, "opdock_write", chunk, offset=start, data=data.data)
    if profiler := context.profiler:
        profiler.note_copy("a copy to the device", began)


def mapped(context: Context, region: Region) -> Array | None:
    """The region's own bytes, if the host can address them."""
    chunk = region.lease.chunk
    view = chunk.memory if chunk.on_host else _call(context, "opdock_map", chunk)
    return None if view is None else np.frombuffer(view, np.uint8)[region.start : region.stop]


def copy(
    target_context: Context, target: Region, source_context: Context, source: Region, dtype: np.dtype[Any]
) -> None:
    """Copy elements of a dtype. Overlapping regions give what a copy through a third place would."""
    data = None if target.overlaps(source) else mapped(source_context, source)
    if data is None:
        data = read(source_context, source, TensorSpec((source.stop - source.start,), np.dtype(np.uint8)))
    write(target_context, target, data.view(dtype))


def fill(context: Context, region: Region, element: np.integer[Any]) -> None:
    nbytes = region.stop - region.start
    piece = _bytes(np.full(min(nbytes, FILL_PIECE) // element.itemsize, element))
    for offset in range(0, nbytes, FILL_PIECE):
        write(context, region, piece[: nbytes - offset], offset)


def _call(context: Context, hook: str, chunk: Chunk, **arguments: object) -> Any:
    return context.backend.call(hook, device=context.handle, memory=chunk.memory, **arguments)


def _bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)
