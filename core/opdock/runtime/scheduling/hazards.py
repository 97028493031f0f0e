"""Refuse work that conflicts with another stream's unfinished work, when nothing orders the two.

The usual cause is a forgotten `stream=`. Only unfinished work can conflict, and only an unfinished wait
can order it, so no history is kept. Nothing is even looked at while one stream alone has work.
"""

import itertools
import math
import threading
from collections.abc import Iterator, Sequence

from opdock.plugin import Binding, CheckError
from opdock.runtime.driver.connection import Connection
from opdock.runtime.execution.executable import Executable
from opdock.runtime.scheduling.capture import Capture
from opdock.runtime.scheduling.signals import Signal
from opdock.runtime.scheduling.tasks import Task, TaskList
from opdock.runtime.scheduling.unfinished_work import QueuedCommand, UnfinishedWork
from opdock.runtime.scheduling.uses import uses_of

CHECKS_BETWEEN_POLLS = 64
"""Work that has ended counts as unfinished until its stream is polled, which takes microseconds."""


class HazardCheck:
    """Checks the work that a user queues on the streams of one device, and knows which are captured."""

    def __init__(self, connection: Connection) -> None:
        self.sole_stream: TaskList | None = None
        """The stream that needs no check, since no other has work and nothing is being captured."""
        self.captures: list[Capture] = []
        """The active captures. The list is replaced and never edited, so it can be read without the lock."""
        self._connection = connection
        self._indexes: dict[TaskList, UnfinishedWork] = {}
        self._last_checked: TaskList | None = None
        self._checks = itertools.count(1)
        self._lock = threading.RLock()

    def add_stream(self, timeline: TaskList) -> None:
        with self._lock:
            self._indexes[timeline] = UnfinishedWork(timeline)

    def remove_stream(self, timeline: TaskList) -> None:
        with self._lock:
            self._indexes.pop(timeline, None)

    def streams(self) -> list[TaskList]:
        """Return the device's streams, without the private ones."""
        return list(self._indexes)

    def add_capture(self, capture: Capture) -> None:
        with self._lock:
            self.sole_stream = None
            self.captures = [*self.captures, capture]

    def remove_capture(self, capture: Capture) -> None:
        with self._lock:
            self.captures = [other for other in self.captures if other is not capture]

    def capture_of(self, timeline: TaskList) -> Capture | None:
        """Return the capture that stores a stream's work in place of running it, if there is one."""
        for capture in self.captures:
            if timeline in capture.clocks:
                return capture
        return None

    def capture_of_this_thread(self) -> Capture | None:
        """Return the innermost capture whose `with` block this thread is in, if there is one."""
        thread = threading.current_thread() if self.captures else None
        return next((capture for capture in reversed(self.captures) if capture.thread is thread), None)

    def check(self, timeline: TaskList, executable: Executable, bindings: list[Binding]) -> None:
        """Raise `CheckError` if a submission must not be queued now on this stream, which is not private."""
        for capture in self.captures:
            capture.check_outside_work(executable.commands, bindings, timeline.name)
        with self._lock:
            # An observer finds these races itself, and also those with work that happens to have ended.
            others = () if self._connection.observer else self._indexes
            busy = [other for other in others if other is not timeline and not other.is_idle]
            # Only at the second call in a row, since another thread's work may be checked but not yet queued.
            is_alone = not busy and not self.captures and self._last_checked is timeline
            self.sole_stream = timeline if is_alone else None
            self._last_checked = timeline
            unordered = self._unordered(timeline, executable, bindings, busy) if busy else []
        if busy and next(self._checks) % CHECKS_BETWEEN_POLLS == 0:
            for other in busy:
                other.poll()
        for earlier, name in unordered:
            task = earlier.task
            task.timeline.poll()
            # After a failure the work will only be skipped, as were the waits that ordered it.
            if not earlier.is_over() and not timeline.unreported_failure:
                executable.check_damage(bindings)  # damaged memory is the first thing to tell
                raise CheckError(
                    f"{name} on {timeline.name} would race with {earlier.name} on {task.timeline.name}, "
                    "which uses the same tensor and has not finished; give both the same stream=, "
                    "or order them with later_stream.wait(earlier_stream.record())\n"
                    f"  the earlier one was launched at {task.site[0]}:{task.site[1]}"
                )

    def may_follow_later_work(self, timeline: TaskList) -> bool:
        """Return whether a stream waits for a signal that has yet to be queued, through others too."""
        with self._lock:
            for index in self._indexes.values():
                index.update()
            return None in self._awaited_before(timeline, math.inf)

    def _unordered(
        self, timeline: TaskList, executable: Executable, bindings: list[Binding], busy: list[TaskList]
    ) -> list[tuple[QueuedCommand, str]]:
        """Return the commands that the work would race with, each with the name of the work's own command."""
        for each in (timeline, *busy):
            self._indexes[each].update()
        uses = set(uses_of(executable.commands, bindings))
        conflicts = filter(None, (self._indexes[other].last_conflict(uses) for other in busy))
        return [
            (command, name) for command, name in conflicts if not self._may_be_ordered(timeline, command.task)
        ]

    def _may_be_ordered(self, timeline: TaskList, task: Task) -> bool:
        """Return whether a stream's new work may follow another's task, or that task may follow the work."""
        for awaited in self._awaited_before(timeline, math.inf):
            if awaited is None or (awaited.timeline is task.timeline and awaited.number >= task.number):
                return True
        # A task that was queued first still runs last, if it waits for a signal that comes after the work.
        return None in self._awaited_before(task.timeline, task.number)

    def _awaited_before(self, timeline: TaskList, number: float) -> Iterator[Task | None]:
        """Yield the unfinished tasks that waits may put before a stream's task, through other streams too.

        None stands for any task at all, as when a wait's signal has yet to be queued.
        """
        reached = {timeline: number}
        unvisited = [timeline]
        while unvisited:
            index = self._indexes[unvisited.pop()]
            for waiting, awaited in reversed(index.waits):
                if waiting.number > reached[index.timeline] or waiting.is_over():
                    continue
                for task in self._tasks_behind(awaited):
                    # A wait passes a failure on. A task with no number was queued during this very check.
                    if task is None or task.failure or not (task.number or task.is_over()):
                        yield None
                    elif not task.is_over() and task.number > reached.get(task.timeline, 0):
                        yield task
                        reached[task.timeline] = task.number
                        unvisited.append(task.timeline)

    def _tasks_behind(self, awaited: Task | Signal | None) -> Sequence[Task | None]:
        """Return the tasks that may end a wait for this. None stands for any task at all."""
        if awaited is None or isinstance(awaited, Task):
            return [awaited]
        return self._last_signals(awaited)

    def _last_signals(self, notify: Signal) -> Sequence[Task | None]:
        """Return each stream's last signal of a notify, or [None] if some wait may need a later one."""
        # Streams run meanwhile. In this order no wait is missed, and no signal is counted twice.
        has_skipped_waits = bool(notify.skipped_waits)
        waits = sum(len(index.notify_waits.unfinished(notify)) for index in self._indexes.values())
        is_set = notify.is_set
        queued = [
            tasks for index in self._indexes.values() if (tasks := index.notify_signals.unfinished(notify))
        ]
        # A signal that has begun may be the very one that set the flag.
        signals = int(is_set) + sum(len(tasks) - int(tasks[0].has_begun) for tasks in queued)
        if signals < waits or (is_set and notify.failure) or has_skipped_waits:
            return [None]
        return [tasks[-1] for tasks in queued]
