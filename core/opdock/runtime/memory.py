"""Pooled device memory.

Memory is reused only when the last reference to its `Lease` goes. Queued work holds leases, so a
tensor may be dropped or freed at any time.
"""

import threading
from collections import defaultdict, deque
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple

from opdock.backends import Backend
from opdock.plugin import ALIGNMENT, HostMemory

if TYPE_CHECKING:
    from opdock.runtime.failures import Failure

IDLE_BYTES = 256 * 2**20
"""Before it grows, the pool gives its idle memory back if there is more than this."""


class Chunk:
    """One allocation of the backend's, or with `on_host`, a NumPy array of bytes."""

    __slots__ = ("memory", "nbytes", "on_host")

    def __init__(self, memory: Any, nbytes: int, on_host: bool = False) -> None:
        self.on_host = on_host
        self.memory = memory
        self.nbytes = nbytes


class Lease:
    """The right to use a chunk."""

    __slots__ = ("_returned", "chunk", "record")

    def __init__(self, chunk: Chunk, returned: deque[Chunk]) -> None:
        self.chunk = chunk
        self.record: Any = None  # the observer's
        self._returned = returned

    def __del__(self) -> None:
        # This may run on any thread, under any lock, so it takes none.
        self._returned.append(self.chunk)


class Damage(NamedTuple):
    """Bytes that failed or skipped work should have written."""

    start: int
    stop: int
    failure: "Failure"


class _Spoilage:
    mark = object()


spoilage = _Spoilage()
"""Its `mark` is replaced whenever any memory is freed or damaged. Until then, checked work stays sound."""


class Allocation:
    """What a tensor and its views share."""

    __slots__ = ("damage", "lease")

    def __init__(self, lease: Lease) -> None:
        self.lease: Lease | None = lease
        self.damage: tuple[Damage, ...] = ()

    def free(self) -> None:
        self.lease = None
        spoilage.mark = object()

    def failure_in(self, start: int, stop: int) -> "Failure | None":
        overlapping = (part for part in self.damage if max(part.start, start) < min(part.stop, stop))
        return next((part.failure for part in overlapping), None)

    def mark_written(self, start: int, stop: int) -> None:
        before = [part._replace(stop=min(part.stop, start)) for part in self.damage if part.start < start]
        after = [part._replace(start=max(part.start, stop)) for part in self.damage if part.stop > stop]
        self.damage = (*before, *after)

    def mark_damaged(self, start: int, stop: int, failure: "Failure") -> None:
        self.mark_written(start, stop)
        self.damage += (Damage(start, stop, failure),)
        spoilage.mark = object()


class MemoryStats(NamedTuple):
    """In bytes. Sizes are rounded up as the pool rounds them."""

    allocated: int
    """Held by tensors, and by the plans, graphs and unfinished work that use them."""
    peak_allocated: int
    reserved: int
    """Taken from the backend: what is allocated, and what the pool keeps for reuse."""
    limit: int
    total: int
    """The device's size."""


def host_lease(nbytes: int) -> Lease:
    """Host memory, which needs no pool."""
    return Lease(Chunk(HostMemory().opdock_alloc(nbytes), nbytes, on_host=True), deque(maxlen=0))


def size_class(nbytes: int) -> int:
    """Round up by at most an eighth, so that similar sizes share chunks."""
    step = max(ALIGNMENT, 1 << max(nbytes.bit_length() - 4, 0))
    return max(-(-nbytes // step) * step, ALIGNMENT)


class Pool:
    """Keeps returned chunks for reuse, and holds the device to its memory limit."""

    def __init__(self, backend: Backend, device: object, total: int) -> None:
        self._backend = backend
        self._device = device
        self._total = self.limit = total
        self._peak = 0
        self._lock = threading.RLock()
        self._chunks: set[Chunk] = set()
        self._borrowed: set[Chunk] = set()
        self._idle: defaultdict[int, list[Chunk]] = defaultdict(list)
        self._returned: deque[Chunk] = deque()
        self._idle_bytes = 0
        self.reserved_bytes = 0

    def reuse(self, nbytes: int) -> Lease | None:
        size = size_class(nbytes)
        with self._lock:
            self._take_returns()
            if not self._idle.get(size) or self.reserved_bytes > self.limit:
                return None
            self._idle_bytes -= size
            return self._lease(self._idle[size].pop())

    def grow(self, nbytes: int) -> Lease | None:
        """A new chunk from the backend, or None if there is no room."""
        size = size_class(nbytes)
        with self._lock:
            if self._idle_bytes > IDLE_BYTES:
                self.trim()
            if self.reserved_bytes + size > self.limit:
                return None
            try:
                chunk = Chunk(self._backend.require("opdock_alloc", device=self._device, nbytes=size), size)
            except MemoryError:
                return None
            self._chunks.add(chunk)
            self.reserved_bytes += size
            return self._lease(chunk)

    def borrow(self, chunk: Chunk) -> Lease | None:
        """Count memory that is not the pool's while it is in use. None if there is no room."""
        with self._lock:
            if self.reserved_bytes + chunk.nbytes > self.limit:
                return None
            self._borrowed.add(chunk)
            self.reserved_bytes += chunk.nbytes
            return self._lease(chunk)

    def _lease(self, chunk: Chunk) -> Lease:
        self._peak = max(self._peak, self.reserved_bytes - self._idle_bytes)
        return Lease(chunk, self._returned)

    def stats(self) -> MemoryStats:
        with self._lock:
            self._take_returns()
            allocated = self.reserved_bytes - self._idle_bytes
            return MemoryStats(allocated, self._peak, self.reserved_bytes, self.limit, self._total)

    def trim(self) -> None:
        """Give every idle chunk back to the backend."""
        with self._lock:
            self._take_returns()
            idle = [chunk for chunks in self._idle.values() for chunk in chunks]
            self._idle.clear()
            self._idle_bytes = 0
            for chunk in idle:
                self._free(chunk)

    def close(self) -> None:
        with self._lock, ExitStack() as frees:  # one that fails must not stop the others
            self._borrowed.clear()
            for chunk in self._chunks:
                frees.callback(self._free, chunk)

    def _take_returns(self) -> None:
        while self._returned:
            chunk = self._returned.popleft()
            if chunk in self._chunks:
                self._idle[chunk.nbytes].append(chunk)
                self._idle_bytes += chunk.nbytes
            elif chunk in self._borrowed:
                self._borrowed.remove(chunk)
                self.reserved_bytes -= chunk.nbytes

    def _free(self, chunk: Chunk) -> None:
        self._chunks.remove(chunk)
        self.reserved_bytes -= chunk.nbytes
        memory, chunk.memory = chunk.memory, None
        self._backend.call("opdock_free", device=self._device, memory=memory)
