"""The pool that device memory comes from.

A chunk goes back to it when the last reference to its lease does. Before that, memory that only one
stream's queued work still holds can serve that stream's later outputs, which are written after that work.

The pool changes its counts and lists with no call in between, so an interrupt cannot part them.
"""

import itertools
import threading
import weakref
from collections import defaultdict, deque
from contextlib import ExitStack
from functools import lru_cache, partial
from typing import NamedTuple

from opdock.plugin import ALIGNMENT, HostMemory
from opdock.runtime.driver.connection import Connection
from opdock.runtime.memory.leases import ANY_STREAM, Allocation, Chunk, Lease

IDLE_BYTES = 256 * 2**20
"""Before it grows, the pool gives its idle memory back if there is more than this."""
MAX_ABANDONED = 16
"""How many abandoned leases of one size are remembered. Older ones return when their work ends."""


class MemoryStats(NamedTuple):
    """A device's memory in bytes, with sizes rounded up as the pool rounds them."""

    allocated: int
    """What tensors hold, and the plans, graphs and unfinished work that use them."""
    peak_allocated: int
    reserved: int
    """What was taken from the backend: what is allocated, and what the pool keeps for reuse."""
    limit: int
    total: int
    """The device's size."""


def host_lease(nbytes: int) -> Lease:
    """Return a lease on host memory, which needs no pool."""
    return Lease(Chunk(HostMemory().opdock_alloc(nbytes), nbytes, on_host=True))


@lru_cache(maxsize=1024)
def size_class(nbytes: int) -> int:
    """Round a size up by at most an eighth, so that similar sizes share chunks."""
    step = max(ALIGNMENT, 1 << max(nbytes.bit_length() - 4, 0))
    return max(-(-nbytes // step) * step, ALIGNMENT)


class _Watcher(weakref.ref[Allocation]):
    """A weak reference to an allocation, which leads on to its lease once the allocation is gone."""

    __slots__ = ("lease",)
    lease: weakref.ref[Lease]


class Pool:
    """Keeps returned chunks for reuse, and holds the device to its memory limit. Sizes are size classes."""

    def __init__(self, connection: Connection) -> None:
        self._backend = connection.backend
        self._device = connection.handle
        self._total = self.limit = connection.info.memory_bytes
        self._peak = self._idle_bytes = self._reserved_bytes = 0
        self._lock = threading.RLock()
        self._leased: dict[weakref.ref[Lease], Chunk] = {}
        self._returned: deque[weakref.ref[Lease]] = deque()
        self._on_return = self._returned.append  # which needs no lock, and runs no Python
        self._idle: defaultdict[int, list[Chunk]] = defaultdict(list)
        self._abandoned: defaultdict[int, deque[_Watcher]] = defaultdict(partial(deque, maxlen=MAX_ABANDONED))
        self._unusable = self._abandoned.copy()
        """The abandoned leases that no stream can take over, set aside so that no search meets them."""

    def reuse(self, size: int, stream: object = None) -> Lease | None:
        """Return a lease on memory that is idle, or that is so in the order of `stream`, or else None."""
        with self._lock:
            if stream and self._abandoned[size] and (lease := self._take_abandoned(size, stream)):
                return lease
            returned, leased = self._returned, self._leased
            chunk = leased.get(returned[0]) if len(returned) == 1 else None
            if (
                chunk
                and chunk.nbytes == size
                and not chunk.is_borrowed
                and self._reserved_bytes <= self.limit
            ):
                # In a chain of calls the chunk that was just dropped fits, and then no count changes.
                lease = Lease(chunk)
                leased[weakref.ref(lease, self._on_return)] = chunk
                del leased[returned[0]], returned[0]
                return lease
            self._take_returns()
            if not (idle := self._idle.get(size)) or self._reserved_bytes > self.limit:
                return None
            return self._lease(idle[-1], idle)

    def grow(self, size: int) -> Lease | None:
        """Return a lease on a new chunk from the backend, or None if there is no room."""
        with self._lock:
            if self._idle_bytes > IDLE_BYTES:
                self.trim()
            if self._reserved_bytes + size > self.limit:
                return None
            try:
                chunk = Chunk(self._backend.require("opdock_alloc", device=self._device, nbytes=size), size)
            except MemoryError:
                return None
            return self._lease(chunk)

    def borrow(self, chunk: Chunk) -> Lease | None:
        """Count memory that is not the pool's while it is in use. Return None if there is no room."""
        with self._lock:
            if self._reserved_bytes + chunk.nbytes > self.limit:
                return None
            chunk.is_borrowed = True
            return self._lease(chunk)

    def watch(self, allocation: Allocation) -> None:
        """Count the allocation's lease as abandoned once its tensors are gone, if queued work holds it."""
        if lease := allocation.lease:
            reference = weakref.ref(lease)  # first, so that an interrupt leaves no watcher without it
            watcher = _Watcher(allocation, self._abandoned[lease.chunk.nbytes].append)
            watcher.lease, lease.keeps_alive = reference, watcher

    def note_freed(self, lease: Lease) -> None:
        """Count the lease of a freed tensor as abandoned now, since the user may keep the tensor itself."""
        if isinstance(lease.keeps_alive, _Watcher):
            stand_in = Allocation(lease)
            self.watch(stand_in)  # its watcher replaces the old one, and reports as this call returns
            stand_in.free()

    def abandoned(self, size: int) -> list[Lease]:
        """Return the leases of this size that no tensor holds, in the order in which they were dropped."""
        watchers = self._unusable[size] + self._abandoned[size]
        return [lease for each in watchers if (lease := each.lease())]

    def collect(self) -> None:
        """Take back the chunks whose leases are gone, and so let go of the memory that was borrowed."""
        with self._lock:
            self._take_returns()

    def stats(self) -> MemoryStats:
        with self._lock:
            self._take_returns()
            allocated = self._reserved_bytes - self._idle_bytes
            return MemoryStats(allocated, self._peak, self._reserved_bytes, self.limit, self._total)

    def trim(self) -> None:
        """Give every idle chunk back to the backend."""
        with self._lock:
            self._take_returns()
            for size, idle in self._idle.items():
                while idle:
                    chunk = idle[-1]
                    del idle[-1]
                    self._idle_bytes -= size
                    self._reserved_bytes -= size
                    self._free(chunk)
            self._idle.clear()

    def close(self) -> None:
        """Give every chunk back to the backend, leased or not."""
        with self._lock, ExitStack() as frees:  # one that fails must not stop the others
            for chunk in itertools.chain(self._leased.values(), *self._idle.values()):
                if not chunk.is_borrowed:
                    frees.callback(self._free, chunk)
            for container in (self._leased, self._idle, self._abandoned, self._unusable):
                container.clear()
            self._idle_bytes = self._reserved_bytes = 0

    def _take_abandoned(self, size: int, stream: object) -> Lease | None:
        watchers = self._abandoned[size]
        for _ in range(len(watchers)):
            watcher = watchers.pop()
            if (lease := watcher.lease()) and lease.stream is stream:
                lease.live_allocations = 0
                if lease.damage:
                    lease.set_damage(())
                return lease
            if lease and lease.stream is ANY_STREAM:
                self._unusable[size].append(watcher)
            elif lease:
                watchers.appendleft(watcher)
        return None

    def _lease(self, chunk: Chunk, idle: list[Chunk] | None = None) -> Lease:
        """Lease a new chunk, or else the last of an `idle` list."""
        lease = Lease(chunk)
        self._leased[weakref.ref(lease, self._on_return)] = chunk
        if idle:
            del idle[-1]
            self._idle_bytes -= chunk.nbytes
        else:
            self._reserved_bytes += chunk.nbytes
        self._peak = max(self._peak, self._reserved_bytes - self._idle_bytes)
        return lease

    def _take_returns(self) -> None:
        while self._returned:
            if chunk := self._leased.get(self._returned[0]):
                del self._leased[self._returned[0]]
                if chunk.is_borrowed:
                    self._reserved_bytes -= chunk.nbytes
                else:
                    self._idle[chunk.nbytes] += (chunk,)  # an interrupt could land after a call of `append`
                    self._idle_bytes += chunk.nbytes
            del self._returned[0]

    def _free(self, chunk: Chunk) -> None:
        memory, chunk.memory = chunk.memory, None
        self._backend.call("opdock_free", device=self._device, memory=memory)
