"""Find the streams that wait for another stream's unfinished work, by an event or a notify."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from opdock.runtime.execution.commands import Step
from opdock.runtime.scheduling.tasks import Task

if TYPE_CHECKING:
    from opdock.runtime.scheduling.timeline import Timeline
    from opdock.runtime.streams.events import Notify


class Waiters(NamedTuple):
    """The streams whose work cannot end before one stream's has."""

    streams: list["Timeline"]
    """That one stream comes first."""
    notifies: set["Notify"]
    """The notifies that one of these streams has yet to signal, and one of them waits for."""


def waiters_of(first: "Timeline", pending: Mapping["Timeline", Sequence[Task]]) -> Waiters:
    """Return the streams that wait for `first`, through others too, given each stream's pending tasks."""
    steps = {stream: _unfinished_steps(tasks) for stream, tasks in pending.items()}
    awaited = {stream: {step.awaits for step in steps[stream] if step.awaits} for stream in pending}
    found = Waiters([first], set())
    for stream in found.streams:  # the list grows as waiters are found
        signalled = {step.signals for step in steps[stream] if step.signals}
        awaitable = {*signalled, *pending[stream]}
        for other in pending:
            found.notifies.update(signalled & awaited[other])
            if other not in found.streams and awaitable & awaited[other]:
                found.streams.append(other)
    return found


def _unfinished_steps(tasks: Sequence[Task]) -> list[Step]:
    return [step for task in tasks if task.segment for step in task.segment.steps[task.stage :]]
