"""Find the streams that wait for another stream's unfinished work, by an event or a notify."""

from collections.abc import Mapping, Sequence

from opdock.runtime.execution.commands import Command
from opdock.runtime.scheduling.tasks import Task, TaskList


def with_its_waiters(first: TaskList, pending: Mapping[TaskList, Sequence[Task]]) -> list[TaskList]:
    """Return a stream and those that wait for it, through others too, given each stream's pending tasks."""
    commands = {stream: _unfinished_commands(tasks) for stream, tasks in pending.items()}
    awaited = {
        stream: {command.awaits for command in commands[stream] if command.awaits} for stream in pending
    }
    found = [first]
    for stream in found:  # the list grows as waiters are found
        awaitable = {*(command.signals for command in commands[stream]), *pending[stream]}
        found += [other for other in pending if other not in found and awaitable & awaited[other]]
    return found


def _unfinished_commands(tasks: Sequence[Task]) -> list[Command]:
    return [command for task in tasks for command in task.commands[task.stage :]]
