"""Bind a program run after run, by making only those launches again that have changed.

From one token to the next, a decoder changes its attention and the place of its new rows. The other three
quarters of its launches have the same sizes, weights and places in the arena as before.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from opdock.plugin import Binding
from opdock.runtime.execution.chain import JoinedBatches, Link, Piece
from opdock.runtime.execution.executable import BoundExecutable
from opdock.runtime.memory.leases import ANY_STREAM


class _BoundForOneRun(BoundExecutable):
    """A chain with a batch that is already made. Its run holds every tensor, so none can have been freed."""

    def __init__(self, chain: JoinedBatches, bindings: list[Binding], batch: Any) -> None:
        self.executable, self.bindings, self.checked_at = chain, bindings, None
        self.submission = chain, bindings, b"", batch

    def refuse_freed_memory(self) -> None:
        """Accept all of its memory."""


class Rebinder:
    """Binds the chains of one program in one arena. It keeps none of the memory that a run brings."""

    def __init__(self, table_slots: Sequence[int], bindings: Sequence[Any]) -> None:
        """Take the slot of each entry of the binding table, and the binding of each slot that has one."""
        self._table_slots = table_slots
        self._table = [*map(bindings.__getitem__, table_slots)]
        for _, _, lease in filter(None, bindings):
            lease.stream = ANY_STREAM
        self._last_pieces: Sequence[Piece] = ()
        self._changing: tuple[set[int], set[int]] | None = None
        """The slots that runs bind, and the pieces that change, for which the fields below hold."""
        self._open_entries: list[tuple[int, int]] = []
        """The position in the table and the slot of each entry that a run binds."""
        self._stretches: list[tuple[Any, list[Link]]] = []
        """Each is the batch of some links that stay as they are, or None, and the changing ones next."""

    def bind(self, chain: JoinedBatches, run_bindings: Mapping[int, Binding]) -> BoundExecutable:
        """Return a chain that is bound to the arena, the constants and the memory of one run."""
        pairs = enumerate(zip(chain.pieces, self._last_pieces, strict=False))
        changed = {number for number, (piece, last) in pairs if piece is not last}
        slots, pieces = self._changing or (set(), set())
        if {*run_bindings} != slots or not changed <= pieces:
            self._divide(chain, {*run_bindings}, changed | pieces)
        self._last_pieces = chain.pieces
        table = self._table.copy()
        for position, slot in self._open_entries:
            table[position] = run_bindings[slot]
        for _, _, lease in run_bindings.values():
            lease.stream = ANY_STREAM
        batches = []
        for kept, links in self._stretches:
            batches += [] if kept is None else [kept]
            batches += chain.batches(links, table)
        return _BoundForOneRun(chain, table, chain.join(batches))

    def _divide(self, chain: JoinedBatches, slots: set[int], pieces: set[int]) -> None:
        """Bind the links that use none of these slots and pieces, and join those that follow each other."""

        def changes(link: Link) -> bool:
            return link.piece in pieces or not slots.isdisjoint(self._table_slots[link.bindings])

        self._changing = None  # an interrupt then leaves nothing half made in use
        self._open_entries = [(at, slot) for at, slot in enumerate(self._table_slots) if slot in slots]
        self._stretches = [(None, [])]
        for is_changing, links in itertools.groupby(chain.links, changes):
            if is_changing:
                self._stretches[-1][1].extend(links)
            elif batches := chain.batches(links, self._table):
                self._stretches.append((chain.join(batches), []))
        self._changing = slots, pieces
