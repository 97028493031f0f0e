"""A device's one cache of prepared calls, which is bounded in bytes."""

import threading
from dataclasses import dataclass
from typing import Any, TypeVar

from opdock.runtime.support.weak import entry_lives_with

MAX_BYTES = 32 * 2**20
ENTRY_BYTES = 4096
"""About what an entry's key and Python objects take, beside the arguments and attributes that it holds."""


@dataclass(eq=False, slots=True, weakref_slot=True, kw_only=True)
class CacheEntry:
    """The base of all that the cache can hold."""

    nbytes: int = ENTRY_BYTES
    last_used: int = 0
    """The cache's `clock` when the entry was last found."""
    owner: Any = None
    """A weak reference to what the entry was made for, which removes the entry when that goes."""


Entry = TypeVar("Entry", bound=CacheEntry)


class CallCache:
    """Keeps the entries that were used last. One with an owner, such as a model, also goes with that."""

    def __init__(self) -> None:
        self.entries: dict[object, Any] = {}
        self.clock = 0
        self._nbytes = 0
        """An upper bound, since entries also go with their owners."""
        self._lock = threading.RLock()

    def get(self, key: object, owner: object = None) -> Any:
        if entry := self.entries.get(key if owner is None else _owned(key, owner)):
            entry.last_used = self.clock
        return entry

    def put(self, key: object, entry: Entry, owner: object = None) -> Entry:
        """Add an entry, make room for it, and return it."""
        if owner is not None:
            key = _owned(key, owner)
            entry.owner = entry_lives_with(owner, self.entries, key)
        with self._lock:
            entry.last_used = self.clock + 1
            self.clock += 2
            self._nbytes += entry.nbytes
            self.entries[key] = entry
            if self._nbytes > MAX_BYTES:
                self._evict(kept=entry)
        return entry

    def drop(self, owner: object) -> None:
        """Remove the entries of one owner."""
        for key, entry in self.entries.copy().items():
            if entry.owner and entry.owner() is owner:
                self.entries.pop(key, None)

    def _evict(self, kept: CacheEntry) -> None:
        """Drop the entries that were used longest ago, and more than is needed, so that this is rare."""
        entries = sorted(self.entries.copy().items(), key=lambda item: item[1].last_used)
        nbytes = sum(entry.nbytes for _, entry in entries)
        for key, entry in entries:
            if nbytes > MAX_BYTES * 7 // 8 and entry is not kept:
                self.entries.pop(key, None)
                nbytes -= entry.nbytes
        self._nbytes = nbytes


def _owned(key: object, owner: object) -> object:
    # A set remembers its hash, so removing the key runs no `__hash__` in which an interrupt would be lost.
    return frozenset([(id(owner), key)])
