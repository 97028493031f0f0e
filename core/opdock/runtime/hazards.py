"""Refuse work that conflicts with another stream's unfinished work, when nothing orders the two.

The usual cause is a forgotten `stream=`. Only unfinished work can conflict, and only an unfinished wait
can order it, so no history is kept. Nothing is even looked at while one stream alone has work.
"""

import itertools
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from opdock.plugin import QUEUE_DEPTH, CheckError, ParameterKind, StepKind
from opdock.runtime.tasks import Task
from opdock.runtime.work import COPIES, Step, Work

if TYPE_CHECKING:
    from opdock.runtime.capture import Capture
    from opdock.runtime.timeline import Timeline

CHECKS_BETWEEN_POLLS = 64
"""Work that has ended counts as unfinished until its stream is polled, which takes microseconds."""


class Use(NamedTuple):
    """Bytes of one allocation that a step is given."""

    start: int
    stop: int
    may_write: bool
    uses_all: bool
    """True for an operator or a copy. A kernel that is launched by itself may use only some of them."""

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
                    yield (
                        id(allocation),
                        Use(start, stop, access is not ParameterKind.IN, uses_all),
                        step.name,
                    )


class _Index:
    """One stream's unfinished tasks, by the memory that they use. It is filled only when it is asked.

    It keeps no memory alive. An id stands for its allocation for as long as a task that uses it is not over.
    """

    def __init__(self, timeline: "Timeline") -> None:
        self.timeline = timeline
        self.waits: deque[tuple[Task, Task | None]] = deque()
        """Each task that waits, with the task that it waits for, if that is known."""
        self._last_users: dict[int, dict[Use, tuple[Task, str]]] = {}
        self._numbers = itertools.count(1)
        self._tasks_until_pruning = QUEUE_DEPTH

    def update(self) -> None:
        """Add the tasks that were queued since the last call, and number them."""
        for task in self.timeline.unnumbered_tasks():
            steps = segment.steps if (segment := task.segment) else ()
            for allocation, use, name in uses_of(steps):
                self._last_users.setdefault(allocation, {})[use] = task, name
            self.waits += [(task, step.awaits) for step in steps if step.awaits or step.may_stall]
            task.number = next(self._numbers)
            self._tasks_until_pruning -= 1
        while self.waits and self.waits[0][0].is_over():
            self.waits.popleft()
        if self._tasks_until_pruning <= 0:
            self._last_users = {
                allocation: unfinished
                for allocation, users in self._last_users.items()
                if (unfinished := {use: user for use, user in users.items() if not user[0].is_over()})
            }
            self._tasks_until_pruning = QUEUE_DEPTH

    def last_conflict(self, uses: Iterable[tuple[int, Use, str]]) -> tuple[Task, str, str] | None:
        """Return the latest task that conflicts with these uses, with the names of its step and of theirs."""
        conflicts = [
            (task, earlier_name, name)
            for allocation, use, name in uses
            for earlier, (task, earlier_name) in self._last_users.get(allocation, {}).items()
            if task.segment and use.conflicts_with(earlier)
        ]
        return max(conflicts, key=lambda conflict: conflict[0].number, default=None)


class HazardCheck:
    """Checks the work that a user queues on the streams of one device."""

    def __init__(self, has_observer: bool) -> None:
        self.sole_stream: Timeline | None = None
        """The stream that needs no check, since no other has work and nothing is being captured."""
        self.captures: list[Capture] = []
        self._has_observer = has_observer
        self._indexes: dict[Timeline, _Index] = {}
        self._last_checked: Timeline | None = None
        self._checks = itertools.count(1)
        self._lock = threading.RLock()

    def add_stream(self, timeline: "Timeline") -> None:
        with self._lock:
            self._indexes[timeline] = _Index(timeline)

    def remove_stream(self, timeline: "Timeline") -> None:
        with self._lock:
            self._indexes.pop(timeline, None)

    def add_capture(self, capture: "Capture") -> None:
        with self._lock:
            self.sole_stream = None
            self.captures = [*self.captures, capture]

    def remove_capture(self, capture: "Capture") -> None:
        with self._lock:
            self.captures = [other for other in self.captures if other is not capture]

    def check(self, timeline: "Timeline", work: Work) -> None:
        """Raise `CheckError` if the work must not be queued on this stream now."""
        if timeline.is_private:
            return
        with self._lock:
            for capture in self.captures:
                capture.refuse_early_read(work, timeline.name)
            # An observer finds these races itself, and also those with work that happens to have ended.
            others = () if self._has_observer else self._indexes
            busy = [other for other in others if other is not timeline and not other.is_idle]
            # Only at the second call in a row, since another thread's work may be checked but not yet queued.
            is_alone = not busy and not self.captures and self._last_checked is timeline
            self.sole_stream, self._last_checked = timeline if is_alone else None, timeline
            unordered = self._unordered(timeline, work, busy) if busy else []
        if busy and next(self._checks) % CHECKS_BETWEEN_POLLS == 0:
            for other in busy:
                other.poll()
        for task, earlier_name, name in unordered:
            task.timeline.poll()
            # After a failure the work will only be skipped, as were the waits that ordered it.
            if not task.is_over() and not timeline.unreported_failure:
                if work.check():  # freed or damaged memory is the first thing to tell
                    work.damage_after()
                raise CheckError(
                    f"{name} on {timeline.name} would race with {earlier_name} on {task.timeline.name}, "
                    "which uses the same tensor and has not finished; give both the same stream=, "
                    "or order them with later_stream.wait(earlier_stream.record())\n"
                    f"  the earlier one was launched at {task.site[0]}:{task.site[1]}"
                )

    def _unordered(
        self, timeline: "Timeline", work: Work, busy: list["Timeline"]
    ) -> list[tuple[Task, str, str]]:
        for each in (timeline, *busy):
            self._indexes[each].update()
        uses = set(uses_of(work.steps))
        conflicts = [self._indexes[other].last_conflict(uses) for other in busy]
        return [conflict for conflict in conflicts if conflict and not self._follows(timeline, conflict[0])]

    def _follows(self, timeline: "Timeline", earlier: Task) -> bool:
        """Return whether the stream's unfinished waits may hold its new work back until after a task."""
        reached: dict[Timeline, float] = {timeline: float("inf")}
        unvisited = [timeline]
        while unvisited:
            index = self._indexes[unvisited.pop()]
            for waiting, awaited in reversed(index.waits):
                if waiting.number > reached[index.timeline] or waiting.is_over():
                    continue
                if awaited is None:  # nobody knows yet what will end a wait for a notify
                    return True
                if awaited.is_over():
                    if awaited.failure:  # which the wait will pass on
                        return True
                    continue
                if not awaited.number:  # another thread has queued it during this very check
                    return True
                if awaited.timeline is earlier.timeline and awaited.number >= earlier.number:
                    return True
                if awaited.number > reached.get(awaited.timeline, 0):
                    reached[awaited.timeline] = awaited.number
                    unvisited.append(awaited.timeline)
        return False
