"""An index of a stream's unfinished work, by the memory and the notifies that it uses."""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import NamedTuple

from opdock.plugin import QUEUE_DEPTH, Binding
from opdock.runtime.execution.commands import Command
from opdock.runtime.scheduling.signals import Signal
from opdock.runtime.scheduling.tasks import Task, TaskList
from opdock.runtime.scheduling.uses import Use, UseIndex, uses_of


class QueuedCommand(NamedTuple):
    """A command that has been queued, known by its task and its position in that task."""

    task: Task
    position: int
    name: str

    def is_over(self) -> bool:
        """Return whether the command has ended. Its task may go on, as after a signal in a graph."""
        return self.task.is_over() or self.task.stage > self.position


class UnfinishedWork:
    """An index of one stream's unfinished tasks, which only `update` fills, so that queueing stays quick.

    It keeps no memory alive. An id stands for its lease for as long as a task that uses it is not over.
    """

    def __init__(self, timeline: TaskList) -> None:
        self.timeline = timeline
        self.waits: deque[tuple[Task, Task | Signal | None]] = deque()
        """Each task that waits, with the task or notify that it waits for, if that is known."""
        self.notify_waits = _TasksByNotify()
        self.notify_signals = _TasksByNotify()
        self._last_users: UseIndex[QueuedCommand] = UseIndex()
        self._numbers = itertools.count(1)
        self._tasks_until_pruning = QUEUE_DEPTH

    def update(self) -> None:
        """Add the tasks that were queued since the last call, and number them."""
        for task in self.timeline.unnumbered_tasks():
            if submission := task.submission:  # else it has ended meanwhile
                for position, command in enumerate(submission[0].commands):
                    self._add(command, submission[1], QueuedCommand(task, position, command.name))
            task.number = next(self._numbers)
            self._tasks_until_pruning -= 1
        while self.waits and self.waits[0][0].is_over():
            self.waits.popleft()
        if self._tasks_until_pruning <= 0:
            self._prune()

    def last_conflict(self, uses: Iterable[tuple[Use, str]]) -> tuple[QueuedCommand, str] | None:
        """Return the latest command that conflicts with one of these uses, and the name of that use."""
        conflicts = [
            (earlier, name)
            for use, name in uses
            for earlier in self._last_users.conflicts(use)
            if not earlier.is_over()
        ]
        return max(conflicts, key=lambda each: (each[0].task.number, each[0].position), default=None)

    def _add(self, command: Command, bindings: list[Binding], queued: QueuedCommand) -> None:
        for use, _ in uses_of([command], bindings):
            self._last_users[use] = queued
        if command.awaits or command.may_stall:
            self.waits.append((queued.task, command.awaits))
        if command.awaits and not isinstance(command.awaits, Task):
            self.notify_waits.add(command.awaits, queued.task)
        if command.signals:
            self.notify_signals.add(command.signals, queued.task)

    def _prune(self) -> None:
        """Drop the entries of work that is over, so that the index does not grow with a stream's history."""
        unfinished: UseIndex[QueuedCommand] = UseIndex()
        for use, command in self._last_users.items():
            if not command.is_over():
                unfinished[use] = command
        self._last_users = unfinished
        self.notify_waits.prune()
        self.notify_signals.prune()
        self._tasks_until_pruning = QUEUE_DEPTH


class _TasksByNotify:
    """One stream's tasks that wait for each notify, or those that signal it, oldest first."""

    def __init__(self) -> None:
        self._tasks: defaultdict[Signal, deque[Task]] = defaultdict(deque)

    def add(self, notify: Signal, task: Task) -> None:
        tasks = self._tasks[notify]
        if not tasks or tasks[-1] is not task:
            tasks.append(task)

    def unfinished(self, notify: Signal) -> deque[Task]:
        tasks = self._tasks.get(notify) or deque()
        while tasks and tasks[0].is_over():
            tasks.popleft()
        return tasks

    def prune(self) -> None:
        for notify in list(self._tasks):
            if not self.unfinished(notify):
                del self._tasks[notify]
