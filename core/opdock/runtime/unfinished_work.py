"""An index of a stream's unfinished work, by the memory and the notifies that it uses."""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from opdock.plugin import QUEUE_DEPTH, ParameterKind, StepKind
from opdock.runtime.tasks import Task
from opdock.runtime.work import COPIES, Step

if TYPE_CHECKING:
    from opdock.runtime.events import Notify
    from opdock.runtime.timeline import Timeline


class Use(NamedTuple):
    """Bytes of one allocation that a step is given."""

    start: int
    stop: int
    may_write: bool
    uses_all: bool
    """Whether the step uses every byte, as an operator or a copy does. A lone kernel may use only some."""

    def conflicts_with(self, other: "Use") -> bool:
        """Return whether the two are sure to meet in some byte, and either may write it."""
        if not (self.may_write or other.may_write):
            return False
        if self.uses_all and other.uses_all:
            return self.start < other.stop and other.start < self.stop
        whole, part = (self, other) if self.uses_all else (other, self)
        return whole.uses_all and whole.start <= part.start and part.stop <= whole.stop


def uses_of(steps: Iterable[Step]) -> Iterator[tuple[int, Use, str]]:
    """Yield the id of each allocation that launches and copies use, with the use and the step's name."""
    for step in steps:
        uses_all = step.name in COPIES or bool(step.label and step.label.op_type)
        if uses_all or step.kind is StepKind.LAUNCH:
            for allocation, _, start, stop, access, _ in step.regions:
                if start < stop:
                    may_write = access is not ParameterKind.IN
                    yield id(allocation), Use(start, stop, may_write, uses_all), step.name


class QueuedStep(NamedTuple):
    """A step that has been queued, known by its task and its position in that task."""

    task: Task
    position: int
    name: str

    def is_over(self) -> bool:
        """Return whether the step has ended. Its task may go on, as after a signal in a graph."""
        return self.task.is_over() or self.task.stage > self.position


class UnfinishedWork:
    """An index of one stream's unfinished tasks, which only `update` fills, so that queueing stays quick.

    It keeps no memory alive. An id stands for its allocation for as long as a task that uses it is not over.
    """

    def __init__(self, timeline: "Timeline") -> None:
        self.timeline = timeline
        self.waits: deque[tuple[Task, Task | Notify | None]] = deque()
        """Each task that waits, with the task or notify that it waits for, if that is known."""
        self.notify_waits = _TasksByNotify()
        self.notify_signals = _TasksByNotify()
        self._last_users: dict[int, dict[Use, QueuedStep]] = {}
        self._numbers = itertools.count(1)
        self._tasks_until_pruning = QUEUE_DEPTH

    def update(self) -> None:
        """Add the tasks that were queued since the last call, and number them."""
        for task in self.timeline.unnumbered_tasks():
            if segment := task.segment:  # else it has ended meanwhile
                for position, step in enumerate(segment.steps):
                    self._add(step, QueuedStep(task, position, step.name))
            task.number = next(self._numbers)
            self._tasks_until_pruning -= 1
        while self.waits and self.waits[0][0].is_over():
            self.waits.popleft()
        if self._tasks_until_pruning <= 0:
            self._prune()

    def last_conflict(self, uses: Iterable[tuple[int, Use, str]]) -> tuple[QueuedStep, str] | None:
        """Return the latest step that conflicts with one of these uses, and the name of that use."""
        conflicts = [
            (earlier, name)
            for allocation, use, name in uses
            for earlier_use, earlier in self._last_users.get(allocation, {}).items()
            if not earlier.is_over() and use.conflicts_with(earlier_use)
        ]
        return max(conflicts, key=lambda each: (each[0].task.number, each[0].position), default=None)

    def _add(self, step: Step, queued: QueuedStep) -> None:
        for allocation, use, _ in uses_of([step]):
            self._last_users.setdefault(allocation, {})[use] = queued
        if step.awaits or step.may_stall:
            self.waits.append((queued.task, step.awaits))
        if step.awaits and not isinstance(step.awaits, Task):
            self.notify_waits.add(step.awaits, queued.task)
        if step.signals:
            self.notify_signals.add(step.signals, queued.task)

    def _prune(self) -> None:
        """Drop the entries of work that is over, so that the index does not grow with a stream's history."""
        self._last_users = {
            allocation: unfinished
            for allocation, users in self._last_users.items()
            if (unfinished := {use: step for use, step in users.items() if not step.is_over()})
        }
        self.notify_waits.prune()
        self.notify_signals.prune()
        self._tasks_until_pruning = QUEUE_DEPTH


class _TasksByNotify:
    """One stream's tasks that wait for each notify, or those that signal it, oldest first."""

    def __init__(self) -> None:
        self._tasks: defaultdict[Notify, deque[Task]] = defaultdict(deque)

    def add(self, notify: "Notify", task: Task) -> None:
        tasks = self._tasks[notify]
        if not tasks or tasks[-1] is not task:
            tasks.append(task)

    def unfinished(self, notify: "Notify") -> deque[Task]:
        tasks = self._tasks.get(notify) or deque()
        while tasks and tasks[0].is_over():
            tasks.popleft()
        return tasks

    def prune(self) -> None:
        for notify in list(self._tasks):
            if not self.unfinished(notify):
                del self._tasks[notify]
