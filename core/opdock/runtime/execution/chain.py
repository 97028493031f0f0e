"""Join the launches of many calls into one executable, as a model does for each new size."""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from opdock.plugin import Binder, Binding
from opdock.runtime.driver.connection import Connection
from opdock.runtime.execution.commands import Command, KernelLaunch
from opdock.runtime.execution.executable import Executable


class ResizedLaunch(NamedTuple):
    """A launch that is like an earlier one, but for its arguments and its number of blocks."""

    binder: Binder
    """What the scheduler's `prepare_resizable` has made of the earlier one."""
    words: bytes
    """Its packed arguments, and then a word with its number of blocks."""
    earlier: KernelLaunch

    def command(self) -> KernelLaunch:
        """Return it as a command of its own."""
        earlier, arguments = self.earlier, self.words[:-8]
        (blocks,) = struct.unpack("<q", self.words[-8:])
        buffers = [
            buffer._replace(nbytes=_bytes_at(slot, arguments, earlier, buffer.nbytes))
            for slot, buffer in zip(earlier.slots, earlier.buffers, strict=True)
        ]
        filled = replace(earlier.filled_config, total_blocks=blocks)
        return replace(
            earlier, arguments=arguments, block_dim=blocks, buffers=tuple(buffers), filled_config=filled
        )


def _bytes_at(slot: int, arguments: bytes, earlier: KernelLaunch, earlier_bytes: int) -> int:
    """Return the size of the buffer in a slot. The word after that counts its elements."""
    count, earlier_count = (
        struct.unpack_from("<q", each, slot + 8)[0] for each in (arguments, earlier.arguments)
    )
    nbytes: int = count * (earlier_bytes // earlier_count if earlier_count else 1)
    return nbytes


Piece = Executable | list[ResizedLaunch]
"""What one call does."""


class Link(NamedTuple):
    """One place in a chain."""

    piece: int
    """Which of the chain's pieces runs here. One of them may run at many places."""
    bindings: slice
    """The part of the chain's binding table that is this piece's own table."""
    node: str | None
    """The name of the model's node, which a profile shows."""


def chained(connection: Connection, pieces: Sequence[Piece], links: Sequence[Link]) -> Executable:
    """Return an executable that runs each link in turn."""
    if connection.scheduler and connection.scheduler.resizes:
        binders = [*map(_binders_of, pieces)]
        if None not in binders and any(binders):
            return JoinedBatches(connection, pieces, binders, links)
    return Executable(connection, _relocated_commands(pieces, links))


def _binders_of(piece: Piece) -> Sequence[tuple[Binder, bytes, object]] | None:
    """Return a binder and its scalars for each batch of a piece, or None if it has work for the host."""
    if isinstance(piece, list):
        return piece
    if piece.is_one_batch:
        return [(piece.binder or piece.new_binder(), b"", None)]
    return None if piece.commands else []


class JoinedBatches(Executable):
    """A chain that binds each link by itself and joins their batches, so that making it costs nothing.

    Only a failure, a profile or a dump needs its commands, so they are listed when first asked for.
    """

    def __init__(
        self, connection: Connection, pieces: Sequence[Piece], binders: Sequence[Any], links: Sequence[Link]
    ) -> None:
        super().__init__(connection, ())
        self.is_one_batch = True
        self.has_steady_time = all(
            (x[0].earlier if isinstance(x, list) else x).has_steady_time for x in pieces
        )
        self.pieces = pieces
        self._binders = binders
        self.links = links
        self._listed: tuple[Command, ...] = ()

    @property
    def commands(self) -> tuple[Command, ...]:
        self._listed = self._listed or tuple(_relocated_commands(self.pieces, self.links))
        return self._listed

    @commands.setter
    def commands(self, commands: tuple[Command, ...]) -> None:
        self._listed = commands

    def bind(self, bindings: list[Binding], scalars: bytes) -> Any:
        return self.join(self.batches(self.links, bindings))

    def batches(self, links: Iterable[Link], bindings: list[Binding]) -> list[Any]:
        """Return the batches of some of its links, given the whole chain's binding table."""
        binders = self._binders
        return [bind(bindings[part], words) for piece, part, _ in links for bind, words, _ in binders[piece]]

    def join(self, batches: list[Any]) -> Any:
        """Return one batch with the launches of these."""
        assert self._scheduler
        return self._scheduler.join(batches)


def _relocated_commands(pieces: Sequence[Piece], links: Sequence[Link]) -> list[Command]:
    listed = [[x.command() for x in piece] if isinstance(piece, list) else piece.commands for piece in pieces]
    commands: list[Command] = []
    for piece, part, node in links:
        places = [(binding, 0) for binding in range(part.start, part.stop)]
        commands += [x.relocated(places, b"", label=x.label_in(node)) for x in listed[piece]]
    return commands
