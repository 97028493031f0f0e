"""Pooled device memory.

Memory is reused only when the last reference to its `Lease` goes. Queued work holds leases, so a
tensor may be dropped or freed at any time.

The pool changes its counts and lists with no call in between, so an interrupt cannot part them.
"""

import itertools
import threading
import weakref
from collections import defaultdict, deque
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple

from opdock.backends import Backend
from opdock.plugin import ALIGNMENT, HostMemory

if TYPE_CHECKING:
    from opdock.runtime.support.failures import Failure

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

    __slots__ = ("__weakref__", "chunk", "record")

    def __init__(self, chunk: Chunk) -> None:
        self.chunk = chunk
        self.record: Any = None  # the observer's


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
        self.lease, spoilage.mark = None, object()  # in one step, which no interrupt can part

    def failure_in(self, start: int, stop: int) -> "Failure | None":
        overlapping = (part for part in self.damage if max(part.start, start) < min(part.stop, stop))
        return next((part.failure for part in overlapping), None)

    def mark_written(self, start: int, stop: int) -> None:
        before = [part._replace(stop=min(part.stop, start)) for part in self.damage if part.start < start]
        after = [part._replace(start=max(part.start, stop)) for part in self.damage if part.stop > stop]
        self.damage = (*before, *after)

    def mark_damaged(self, start: int, stop: int, failure: "Failure") -> None:
        self.mark_written(start, stop)
        self.damage, spoilage.mark = (*self.damage, Damage(start, stop, failure)), object()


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
    return Lease(Chunk(HostMemory().opdock_alloc(nbytes), nbytes, on_host=True))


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
        self._leased: dict[int, tuple[weakref.ref[Lease], Chunk, bool]] = {}
        """By the id of a weak reference to each lease: that reference, the chunk, and whether it is ours."""
        self._returned: deque[weakref.ref[Lease]] = deque()
        self._idle: defaultdict[int, list[Chunk]] = defaultdict(list)
        self._idle_bytes = 0
        self.reserved_bytes = 0

    def reuse(self, nbytes: int) -> Lease | None:
        """Return a lease on an idle chunk, or None if there is none of that size."""
        size = size_class(nbytes)
        with self._lock:
            self._take_returns()
            if not (idle := self._idle.get(size)) or self.reserved_bytes > self.limit:
                return None
            return self._lease(idle[-1], idle=idle)

    def grow(self, nbytes: int) -> Lease | None:
        """Return a lease on a new chunk from the backend, or None if there is no room."""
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
            return self._lease(chunk)

    def borrow(self, chunk: Chunk) -> Lease | None:
        """Count memory that is not the pool's while it is in use. None if there is no room."""
        with self._lock:
            if self.reserved_bytes + chunk.nbytes > self.limit:
                return None
            return self._lease(chunk, is_ours=False)

    def _lease(self, chunk: Chunk, *, idle: list[Chunk] | None = None, is_ours: bool = True) -> Lease:
        """Lease a new chunk, or else the last of an `idle` list."""
        lease = Lease(chunk)
        reference = weakref.ref(lease, self._returned.append)  # which needs no lock, and runs no Python
        self._leased[id(reference)] = reference, chunk, is_ours
        if idle:
            del idle[-1]
            self._idle_bytes -= chunk.nbytes
        else:
            self.reserved_bytes += chunk.nbytes
        self._peak = max(self._peak, self.reserved_bytes - self._idle_bytes)
        return lease

    def stats(self) -> MemoryStats:
        with self._lock:
            self._take_returns()
            allocated = self.reserved_bytes - self._idle_bytes
            return MemoryStats(allocated, self._peak, self.reserved_bytes, self.limit, self._total)

    def trim(self) -> None:
        """Give every idle chunk back to the backend."""
        with self._lock:
            self._take_returns()
            for size, idle in self._idle.items():
                while idle:
                    chunk = idle[-1]
                    del idle[-1]
                    self._idle_bytes -= size
                    self.reserved_bytes -= size
                    self._free(chunk)
            self._idle.clear()

    def close(self) -> None:
        """Give every chunk back to the backend, leased or not."""
        with self._lock, ExitStack() as frees:  # one that fails must not stop the others
            leased = [chunk for _, chunk, is_ours in self._leased.values() if is_ours]
            for chunk in itertools.chain(leased, *self._idle.values()):
                frees.callback(self._free, chunk)
            self._leased.clear()
            self._idle.clear()
            self._idle_bytes = self.reserved_bytes = 0

    def _take_returns(self) -> None:
        while self._returned:
            if (key := id(self._returned[0])) in self._leased:
                _, chunk, is_ours = self._leased[key]
                del self._leased[key]
                if is_ours:
                    self._idle[chunk.nbytes] += (chunk,)  # an interrupt could land after a call of `append`
                    self._idle_bytes += chunk.nbytes
                else:
                    self.reserved_bytes -= chunk.nbytes
            del self._returned[0]

    def _free(self, chunk: Chunk) -> None:
        memory, chunk.memory = chunk.memory, None
        self._backend.call("opdock_free", device=self._device, memory=memory)
