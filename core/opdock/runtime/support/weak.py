"""Weak references whose callbacks run no Python code.

Python prints and then drops any exception in a finaliser, an interrupt too, and the rest of the finaliser
is skipped. That goes for `__del__`, `weakref.finalize` and the standard weak dictionaries alike.
"""

import weakref
from functools import partial
from typing import Any, Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


def entry_lives_with(owner: V, mapping: dict[K, Any], key: K) -> "weakref.ref[V]":
    """Return a weak reference that removes a key once its owner goes. Store it in that key's entry."""
    # The callback's argument becomes the default of `pop`.
    return weakref.ref(owner, partial(mapping.pop, key))


class WeakKeys(Generic[K, V]):
    """A dictionary whose keys count by identity, and whose entries go when nothing else refers to them."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[K], V]] = {}

    def get(self, key: K) -> V | None:
        entry = self._entries.get(id(key))
        return entry[1] if entry else None

    def __setitem__(self, key: K, value: V) -> None:
        self._entries[id(key)] = entry_lives_with(key, self._entries, id(key)), value

    def clear(self) -> None:
        """Drop every value now. The callbacks hold the dictionary, so dropping that would not."""
        self._entries.clear()


class WeakValues(Generic[K, V]):
    """A dictionary whose entries go when nothing else refers to their values."""

    def __init__(self) -> None:
        self._references: dict[K, weakref.ref[V]] = {}

    def get(self, key: K) -> V | None:
        reference = self._references.get(key)
        return None if reference is None else reference()

    def __setitem__(self, key: K, value: V) -> None:
        self._references[key] = entry_lives_with(value, self._references, key)

    def items(self) -> list[tuple[K, V]]:
        entries = [(key, reference()) for key, reference in self._references.copy().items()]
        return [(key, value) for key, value in entries if value is not None]

    def clear(self) -> None:
        self._references.clear()
