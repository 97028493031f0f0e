"""Join the executables of many calls into one, as a model does for each new size."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from opdock.plugin import Binding
from opdock.runtime.driver.connection import Connection
from opdock.runtime.execution.commands import Command
from opdock.runtime.execution.executable import Executable


class Link(NamedTuple):
    """One place in a chain."""

    executable: int
    """Which of the chain's executables runs here. One of them may run at many places."""
    bindings: slice
    """The part of the chain's binding table that is this executable's own table."""
    node: str | None
    """The name of the model's node, which a profile shows."""


def chained(connection: Connection, executables: Sequence[Executable], links: Sequence[Link]) -> Executable:
    """Return an executable that runs each link in turn."""
    can_join = connection.scheduler and connection.scheduler.joins_batches
    is_all_queued = all(each.is_one_batch or not each.commands for each in executables)
    if can_join and is_all_queued and any(each.commands for each in executables):
        return _JoinedBatches(connection, executables, links)
    return Executable(connection, _relocated_commands(executables, links))


class _JoinedBatches(Executable):
    """A chain that binds each link by itself and joins their batches, so that making it costs nothing.

    Only a failure, a profile or a dump needs its commands, so they are listed when first asked for.
    """

    def __init__(
        self, connection: Connection, executables: Sequence[Executable], links: Sequence[Link]
    ) -> None:
        super().__init__(connection, ())
        self.is_one_batch = True
        self._executables = executables
        self._links = links
        self._listed: tuple[Command, ...] = ()

    @property
    def commands(self) -> tuple[Command, ...]:
        self._listed = self._listed or tuple(_relocated_commands(self._executables, self._links))
        return self._listed

    @commands.setter
    def commands(self, commands: tuple[Command, ...]) -> None:
        self._listed = commands

    def bind(self, bindings: list[Binding], scalars: bytes) -> Any:
        assert self._scheduler
        binders = [each.is_one_batch and (each.binder or each.bind) for each in self._executables]
        return self._scheduler.join(
            [binder(bindings[part], b"") for number, part, _ in self._links if (binder := binders[number])]
        )


def _relocated_commands(executables: Sequence[Executable], links: Sequence[Link]) -> list[Command]:
    commands = []
    for number, part, node in links:
        places = [(binding, 0) for binding in range(part.start, part.stop)]
        commands += [x.relocated(places, b"", label=x.label_in(node)) for x in executables[number].commands]
    return commands
