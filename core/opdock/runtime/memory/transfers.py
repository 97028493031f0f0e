"""Move bytes now, whatever is queued. The caller sees to the order."""

import time
from typing import Any

import numpy as np

from opdock.plugin import OutOfMemoryError, TensorSpec
from opdock.runtime.driver.connection import Connection
from opdock.runtime.memory.conversion import with_canonical_bools
from opdock.runtime.memory.leases import Region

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


def read(connection: Connection, region: Region, spec: TensorSpec) -> Array:
    array = empty_on_host(spec)
    chunk, out, began = region.lease.chunk, _bytes(array), time.monotonic_ns()
    if chunk.on_host:
        out[:] = chunk.memory[region.start : region.start + out.size]
    elif out.size:
        connection.call("opdock_read", memory=chunk.memory, offset=region.start, out=out.data)
    if profiler := connection.profiler:
        profiler.note_copy("a copy to the host", began)
    return array


def write(connection: Connection, region: Region, array: Array, offset: int = 0) -> None:
    began = time.monotonic_ns()
    data = _bytes(with_canonical_bools(np.ascontiguousarray(array)))
    chunk, start = region.lease.chunk, region.start + offset
    if chunk.on_host:
        chunk.memory[start : start + data.size] = data
    elif data.size:
        connection.call("opdock_write", memory=chunk.memory, offset=start, data=data.data)
    if profiler := connection.profiler:
        profiler.note_copy("a copy to the device", began)


def mapped(connection: Connection, region: Region) -> Array | None:
    """Return the region's own bytes, if the host can address them."""
    chunk = region.lease.chunk
    view = chunk.memory if chunk.on_host else connection.call("opdock_map", memory=chunk.memory)
    return None if view is None else np.frombuffer(view, np.uint8)[region.start : region.stop]


def copy(
    target_connection: Connection,
    target: Region,
    source_connection: Connection,
    source: Region,
    dtype: np.dtype[Any],
) -> None:
    """Copy elements of a dtype. Overlapping regions give what a copy through a third place would."""
    data = None if target.overlaps(source) else mapped(source_connection, source)
    if data is None:
        data = read(source_connection, source, TensorSpec((source.nbytes,), np.dtype(np.uint8)))
    write(target_connection, target, data.view(dtype))


def fill(connection: Connection, region: Region, element: np.generic) -> None:
    nbytes = region.nbytes
    piece = _bytes(np.full(min(nbytes, FILL_PIECE) // element.itemsize, element))
    for offset in range(0, nbytes, FILL_PIECE):
        write(connection, region, piece[: nbytes - offset], offset)


def _bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)
