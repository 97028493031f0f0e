"""Who holds a piece of device memory, and which of its bytes hold no result.

A tensor and its views share an `Allocation`, which holds a `Lease` on a `Chunk` of the backend's. Queued
work, graphs and exports hold the lease alone, so a tensor may be dropped or freed at any time.
"""

import os
import threading
import weakref
from typing import Any, NamedTuple

from opdock.plugin import Binding, ParameterKind, Span
from opdock.runtime.support.failures import Failure
from opdock.runtime.support.weak import entry_lives_with

ANY_STREAM = object()
"""The `Lease.stream` of memory that several streams have used, or that a plan, a graph or DLPack holds."""

damaged_leases: dict[int, "weakref.ref[Lease]"] = {}
"""The leases of the process that have damage now. While there is none, a submission looks for none."""
_damage_lock = threading.RLock()
"""Guards changes of damage, since streams that write parts of one tensor may fail at the same moment."""
os.register_at_fork(
    before=_damage_lock.acquire, after_in_parent=_damage_lock.release, after_in_child=_damage_lock.release
)


class _Epoch:
    def __init__(self) -> None:
        self.current = object()


memory_epoch = _Epoch()
"""Its `current` is replaced whenever a tensor is freed. Until then, a replay can skip its validation."""


class Chunk:
    """One allocation of the backend's, or with `on_host`, a NumPy array of bytes."""

    __slots__ = ("is_borrowed", "memory", "nbytes", "on_host")

    def __init__(self, memory: Any, nbytes: int, on_host: bool = False) -> None:
        self.on_host = on_host
        self.memory = memory
        self.nbytes = nbytes
        self.is_borrowed = False


class Damage(NamedTuple):
    """Bytes that failed or skipped work should have written."""

    start: int
    stop: int
    failure: Failure


def failure_in(damage: tuple[Damage, ...], start: int, stop: int) -> Failure | None:
    """Return the failure that has damaged some of these bytes, if any."""
    return next((part.failure for part in damage if max(part.start, start) < min(part.stop, stop)), None)


def repaired(damage: tuple[Damage, ...], start: int, stop: int) -> tuple[Damage, ...]:
    """Return the damage that is left once these bytes have been written."""
    before = [part._replace(stop=min(part.stop, start)) for part in damage if part.start < start]
    after = [part._replace(start=max(part.start, stop)) for part in damage if part.stop > stop]
    return (*before, *after)


class Lease:
    """The right to use a chunk. The pool takes the chunk back once nothing refers to its lease."""

    __slots__ = ("__weakref__", "chunk", "damage", "keeps_alive", "live_allocations", "record", "stream")

    def __init__(self, chunk: Chunk) -> None:
        self.chunk = chunk
        self.damage: tuple[Damage, ...] = ()
        self.live_allocations = 0
        """How many of its allocations were not freed. Only memory that is shared by DLPack has several."""
        self.record: Any = None
        """What the observer knows of the memory."""
        self.stream: object = None
        """The one stream that has had work queued on the memory, `ANY_STREAM`, or None at first."""
        self.keeps_alive: object = None
        """The array that imported memory belongs to, or the pool's watcher of the allocation."""

    def set_damage(self, damage: tuple[Damage, ...]) -> None:
        if damage:
            damaged_leases[id(self)] = entry_lives_with(self, damaged_leases, id(self))
        self.damage = damage
        if not damage:
            damaged_leases.pop(id(self), None)

    def mark_written(self, start: int, stop: int) -> None:
        if self.damage:
            with _damage_lock:
                self.set_damage(repaired(self.damage, start, stop))

    def mark_damaged(self, start: int, stop: int, failure: Failure) -> None:
        with _damage_lock:
            self.set_damage((*repaired(self.damage, start, stop), Damage(start, stop, failure)))


class Allocation:
    """What a tensor and its views share. Its lease is None once it is freed."""

    __slots__ = ("__weakref__", "lease", "read_only_because")

    def __init__(self, lease: Lease) -> None:
        self.lease: Lease | None = lease
        self.read_only_because: str | None = None
        lease.live_allocations += 1

    def free(self) -> None:
        epoch = object()
        if lease := self.lease:  # in one step, which no interrupt can part
            self.lease, memory_epoch.current = None, epoch
            lease.live_allocations -= 1


class Region(NamedTuple):
    """Bytes of a lease that a command or the host uses."""

    lease: Lease
    start: int
    stop: int
    access: ParameterKind
    itemsize: int

    @property
    def nbytes(self) -> int:
        return self.stop - self.start

    @property
    def binding(self) -> Binding:
        return self.lease.chunk.memory, self.start, self.lease

    @property
    def span(self) -> Span:
        return Span(self.lease.record, self.start, self.nbytes, self.access, self.itemsize)

    def overlaps(self, other: "Region") -> bool:
        return self.lease is other.lease and max(self.start, other.start) < min(self.stop, other.stop)

    def conflicts_with(self, other: "Region") -> bool:
        """Return whether the two overlap, and either of them may write."""
        return self.overlaps(other) and (self.access, other.access) != (ParameterKind.IN, ParameterKind.IN)
