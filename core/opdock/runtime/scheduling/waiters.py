"""Find the streams that wait for another stream's unfinished work, by an event or a notify."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opdock.runtime.execution.commands import Command
from opdock.runtime.scheduling.signals import Signal
from opdock.runtime.scheduling.tasks import Task, TaskList


class Waiters(NamedTuple):
    """The streams whose work cannot end before one stream's has."""

    streams: list[TaskList]
    """That one stream comes first."""
    notifies: set[Signal]
    """The notifies that one of these streams has yet to signal, and one of them waits for."""


def waiters_of(first: TaskList, pending: Mapping[TaskList, Sequence[Task]]) -> Waiters:
    """Return the streams that wait for `first`, through others too, given each stream's pending tasks."""
    commands = {stream: _unfinished_commands(tasks) for stream, tasks in pending.items()}
    awaited = {
        stream: {command.awaits for command in commands[stream] if command.awaits} for stream in pending
    }
    found = Waiters([first], set())
    for stream in found.streams:  # the list grows as waiters are found
        signalled = {command.signals for command in commands[stream] if command.signals}
        awaitable = {*signalled, *pending[stream]}
        for other in pending:
            found.notifies.update(signalled & awaited[other])
            if other not in found.streams and awaitable & awaited[other]:
                found.streams.append(other)
    return found


def _unfinished_commands(tasks: Sequence[Task]) -> list[Command]:
    return [command for task in tasks for command in task.commands[task.stage :]]
