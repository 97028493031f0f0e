"""The order of one stream's work, and what a failure does to it.

Launches go straight to the backend's queue. Anything that needs Python (a blocking launch, a host kernel,
and a copy or a wait that the queue cannot do) goes to a backlog that a thread of the core's works through,
and so does all that follows it until the backlog is empty. A backend's queue thus never runs Python.

Queueing and waiting happen on the user's thread. If an interrupt breaks into either, `cancel` gives up the
queue and all pending tasks, whatever state they are in.
"""

import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import takewhile
from typing import Any

from opdock.backends import closed_device
from opdock.plugin import QUEUE_DEPTH, Binding, Error, Fault, Launch, LaunchError, Status, Turn
from opdock.plugin.errors import is_interrupt
from opdock.runtime.driver.connection import Connection
from opdock.runtime.driver.schedulers import CheckedQueue
from opdock.runtime.execution.commands import Command, HostCall, refs_to
from opdock.runtime.execution.executable import BoundExecutable, Executable
from opdock.runtime.memory.leases import ANY_STREAM, Region, damaged_leases, memory_epoch
from opdock.runtime.scheduling.deadlocks import wait_on_host
from opdock.runtime.scheduling.hazards import HazardCheck
from opdock.runtime.scheduling.indirect_launch import IndirectLauncher
from opdock.runtime.scheduling.tasks import Submission, Task, TaskList
from opdock.runtime.scheduling.waiters import with_its_waiters
from opdock.runtime.support.failures import Failure
from opdock.runtime.support.interrupts import (
    WAIT_SLICE,
    ThreadIdentity,
    Wakeup,
    shielded,
    start_thread,
    this_thread,
)

THREAD_LINGER = 1.0
"""Seconds that the backlog's thread stays after its last task."""
CAUSE_PATIENCE = 1.0
"""Seconds that a stream whose wait has failed gives the awaited stream to find the cause."""


class Timeline(TaskList):
    """Runs the submissions of one stream in order."""

    def __init__(self, name: str, connection: Connection, hazards: HazardCheck, *, is_private: bool) -> None:
        super().__init__(name, is_private)
        self.last_turn: Turn | None = None
        self._connection = connection
        self._hazards = hazards
        self._observed = connection.observer.stream(name) if connection.observer else None
        self._changed = Wakeup()
        self._backlog: deque[Task] = deque()
        self._thread_token: object = None
        """Stands for the thread that works through the backlog, if there is one."""
        self._queue: CheckedQueue | None = None
        self._indirect = IndirectLauncher(connection.scheduler)
        self._cancelled: list[tuple[CheckedQueue | None, list[Submission]]] = []
        self._closed = False

    # Queueing

    def submit(
        self,
        executable: Executable,
        bindings: list[Binding],
        scalars: bytes = b"",
        bound: BoundExecutable | None = None,
    ) -> Task | None:
        """Accept all of a submission or none of it. Every call, launch and replay comes through here.

        `bound` is given if these are its executable and bindings. The result is the submission's last task,
        or None if it has run already, is only captured or has no commands.
        """
        connection = self._connection
        if connection.closed_because or this_thread.serves_a_stream:
            connection.check_open()
        if bound and bound.checked_at is not memory_epoch.current:
            bound.refuse_freed_memory()
        if self._hazards.sole_stream is not self and not self.is_private:
            if self._hazards.captures and self._capture(executable, bindings, scalars):
                return None
            self._hazards.check(self, executable, bindings)
        if connection.dumper or connection.profiler:
            executable, bound = self._traced(executable), None
        try:
            batch = (
                bound.submission[3] if bound else (executable.binder or executable.bind)(bindings, scalars)
            )
        except Exception as error:
            connection.backend.blame("scheduler", error)

        task = None
        try:
            with self._lock:
                # The usual case: one batch, for a queue that is open, sound and up to date. After a failure
                # there is no queue, until new work has been accepted in the longer way.
                queue = (
                    self._queue if executable.is_one_batch and not (self._backlog or self._closed) else None
                )
                if damaged_leases and _has_damage(bindings):
                    queue = None
                try:
                    if queue and executable.may_run_inline:
                        if queue.run_if_idle(batch):
                            return None
                    elif queue and executable.has_steady_time and queue.run_if_brief(batch):
                        return None
                except Exception as error:
                    method = "run_if_idle" if executable.may_run_inline else "run_if_brief"
                    connection.backend.blame(f"scheduler's {method}", error)
                if not bound:
                    for _, _, lease in bindings:
                        if lease.stream is not self:
                            lease.stream = self if lease.stream is None else ANY_STREAM
                if queue and len(self._pending) < QUEUE_DEPTH:
                    submission = bound.submission if bound else (executable, bindings, scalars, batch)
                    self._last = task = Task(self, submission)
                    self._pending.append(task)
                    try:  # as `_dispatch` does, without the cost of a call
                        queue.submitted += 1
                        queue.submit(batch)
                        task.ticket = queue.submitted
                    except Exception as error:
                        self._note_refusal(task, queue, error)
                        self._defer(task)
                    return task
            parts = zip(executable.parts, batch, strict=True) if executable.parts else [(executable, batch)]
            tasks = [
                Task(self, (part, bindings, scalars, x))
                for part, x in parts
                if part.is_one_batch or part.commands
            ]
            task = tasks[-1] if tasks else None
            self._accept_when_there_is_room(executable, bindings, tasks)
            return task
        except BaseException:
            if task in self._pending.copy():  # the stream's state is then unknown
                self.cancel()
            elif executable.has_steady_time:
                shielded(self._close_queue_if_idle)
            raise

    def _close_queue_if_idle(self) -> None:
        """Start afresh, since a queue may hold the fault of a brief batch that is now never submitted."""
        with self._lock:
            self.poll()
            if self.is_idle and (queue := self._queue):
                self._queue = None
                queue.close()

    def run(self, command: Command, regions: Sequence[Region] = ()) -> Task | None:
        """Submit one command, with a binding for each of these regions."""
        return self.submit(Executable(self._connection, [command]), [region.binding for region in regions])

    def call(self, name: str, action: Callable[..., object], *regions: Region, **fields: Any) -> Task | None:
        """Submit one `HostCall` on these regions."""
        return self.run(HostCall(name=name, action=action, buffers=refs_to(regions), **fields), regions)

    def _capture(self, executable: Executable, bindings: list[Binding], scalars: bytes) -> bool:
        """Add a submission to the stream's capture, and return whether there is one."""
        with self._connection.lock:
            if capture := self._hazards.capture_of(self):
                capture.add(self, executable, bindings, scalars)
            return bool(capture)

    def _traced(self, executable: Executable) -> Executable:
        for tracer in filter(None, (self._connection.dumper, self._connection.profiler)):
            executable = tracer.traced(executable, self.name)
        return executable

    def _accept_when_there_is_room(
        self, executable: Executable, bindings: list[Binding], tasks: list[Task]
    ) -> None:
        if not self._queue and (executable.is_one_batch or executable.parts):
            shielded(self._open_queue)
        # A wait for a signal is in the backlog, and the answer matters only to work on damaged memory.
        needs_answer = self._backlog and not self.is_private and _has_damage(bindings)
        may_follow_a_graph = bool(needs_answer) and self._hazards.may_follow_later_work(self)
        while True:
            with self._lock:
                if len(self._pending) < QUEUE_DEPTH:
                    self._accept(executable, bindings, tasks, may_follow_a_graph)
                    break
                halfway = self._pending[QUEUE_DEPTH // 2]
            self.wait(halfway)
        if executable.fallbacks:
            with self._connection.lock:
                self._connection.fallbacks.update(executable.fallbacks)

    def _accept(
        self, executable: Executable, bindings: list[Binding], tasks: list[Task], may_follow_a_graph: bool
    ) -> None:
        if self._closed:
            raise closed_device()
        if not tasks:
            return
        failure = self.unreported_failure
        if not (failure or executable.is_one_batch or self._leave_wait_to_queue(tasks[0])):
            self._start_thread()
        repairs = [] if failure else executable.check_damage(bindings, may_follow_a_graph=may_follow_a_graph)

        for task in tasks:
            task.queued_at = time.monotonic_ns()

        # All that can refuse the work has run. From here on it is pending, where `cancel` finds it.
        self._last = tasks[-1]
        self._pending += tasks
        for region in repairs:
            region.lease.mark_written(region.start, region.stop)
        for task in tasks:
            assert task.submission
            if self._observed:
                task.turns = self._observed.queued(task.site, [x.observed(bindings) for x in task.commands])
                self.last_turn = task.turns[-1]
            if not failure and (self._backlog or task.submission[3] is None or not self._dispatch(task)):
                self._defer(task)
        if failure:
            failure.note_skipped_work()
            self._skip_pending(0, failure)

    def _leave_wait_to_queue(self, task: Task) -> bool:
        """Give a wait for an event a batch, if the backend's queues have all that comes before both."""
        awaited = task.commands[0].awaits
        if not (isinstance(awaited, Task) and awaited.ticket and self._queue) or self._backlog:
            return False
        assert task.submission
        assert isinstance(awaited.timeline, Timeline)
        theirs = awaited.timeline._queue  # first, since a task that is not over is still in that queue
        if not theirs or awaited.is_over() or self._connection.profiler:
            return False
        batch = self._connection.backend.guarded(
            "scheduler", self._queue.prepare_wait, theirs, awaited.ticket
        )
        task.submission = (*task.submission[:3], batch)
        return batch is not None

    def _dispatch(self, task: Task) -> bool:
        """Hand a batch to the queue. If the backend refuses it, the task will fail in its turn."""
        assert task.submission
        queue = None
        try:
            queue = self._queue or self._start_queue()
            queue.submitted += 1
            queue.submit(task.submission[3])
        except Exception as error:
            self._note_refusal(task, queue, error)
            return False
        task.ticket = queue.submitted
        return True

    def _note_refusal(self, task: Task, queue: CheckedQueue | None, error: Exception) -> None:
        if is_interrupt(error):
            raise error
        if queue:
            queue.submitted -= 1
        task.refusal = error

    def _open_queue(self) -> None:
        """Make the queue ahead of `_dispatch`, which tries again if this fails, and then fails the launch."""
        with self._lock, suppress(Error):
            if not (self._queue or self._closed or self.unreported_failure):
                self._start_queue()

    def _start_queue(self) -> CheckedQueue:
        assert self._connection.scheduler
        self._queue = self._connection.scheduler.create_queue()
        return self._queue

    def _defer(self, task: Task) -> None:
        self._start_thread()
        self._backlog.append(task)
        self._changed.notify_all()

    def _start_thread(self) -> None:
        if not self._thread_token:
            token = object()
            start_thread(partial(self._work_through_backlog, token), "opdock-stream")
            self._thread_token = token

    # Asking and waiting

    @property
    def is_winding_down(self) -> bool:
        """Whether all that is left is cancelled work that has yet to reach the end of a block."""
        return bool(self._cancelled) and len(self._pending) == 1

    def forget_turn(self, turn: Turn | None) -> None:
        """Forget a turn that the host has waited for, since all later work follows it anyway."""
        with self._lock:
            self.last_turn = None if self.last_turn is turn else self.last_turn

    def poll(self) -> None:
        if self._pending and (queue := self._queue):
            self._collect(queue, queue.submitted, 0)

    def wait(self, task: Task | None, timeout: float | None = None) -> bool:
        if task is None or task.is_over():
            return True
        try:
            # A queue's own work is never stalled, and most of it ends within one slice.
            if timeout is None and task.ticket and self.wait_briefly(task, WAIT_SLICE):
                return True
            return wait_on_host([task], timeout, partial(self.wait_briefly, task))
        except BaseException:
            self.cancel()
            raise

    def wait_briefly(self, task: Task, seconds: float) -> bool:
        with self._lock:
            if task.is_over():
                return True
            queue = self._queue if task.ticket else None
            wait_for_change = None if queue else self._changed.next()
        if queue:
            self._collect(queue, task.ticket, seconds)
        elif wait_for_change:
            wait_for_change(seconds)
        return task.is_over()

    def _collect(self, queue: CheckedQueue, ticket: int, seconds: float) -> None:
        try:
            progress = queue.wait(ticket, seconds)
        except Exception as error:
            if is_interrupt(error):
                raise
            progress = Fault(0, 0, error)
        with self._lock:
            if queue is not self._queue:
                return
            finished = progress.batch if isinstance(progress, Fault) else progress
            pending = self._pending
            while pending and 0 < (task := pending[0]).ticket <= finished:
                task.submission = None
                del pending[0]
        if isinstance(progress, Fault):
            shielded(self._fail_queue, queue, progress)

    # Failing and stopping

    def _fail_queue(self, queue: CheckedQueue, fault: Fault) -> None:
        with self._lock:
            awaited = self._pending[0].commands[0].awaits if queue is self._queue and self._pending else None
        cause: BaseException = fault.error
        if isinstance(awaited, Task):  # the queue knows only that the other one has stopped, and not why
            awaited.timeline.wait(awaited, CAUSE_PATIENCE)
            cause = awaited.failure.passed_on() if awaited.failure else cause
        with self._lock:
            if queue is self._queue and self._pending:
                position = fault.launch
                if position >= len(self._pending[0].commands):
                    wanted = "a Fault in one of its batch's launches"
                    cause = self._connection.backend.nonsense("opdock_scheduler's wait", fault, wanted)
                    position = 0
                last_tasks = {x.name: x._last and weakref.ref(x._last) for x in self._hazards.streams()}
                self._fail(position, cause).note_discovery(self.name, last_tasks)

    def _fail(self, position: int, cause: BaseException) -> Failure:
        """Fail the oldest pending task at this command, and skip all later ones."""
        failed = self._pending[0]
        command = failed.commands[position]
        self._failure = failure = Failure(command.name, cause, failed.site, command.captured_at)
        queue, self._queue = self._queue, None
        try:
            if queue:
                queue.close()
        except Exception as error:
            failure.message += f"\n  and closing its queue raised {type(error).__name__}: {error}"
        self._skip_pending(position, failure)
        return failure

    def _skip_pending(self, position: int, failure: Failure) -> None:
        if not self.is_private:
            self.owed.add(failure, {task.submitter for task in self._pending})
        while self._pending:
            self._pending[0].abandon(position, failure)
            del self._pending[0]
            position = 0
        self._changed.notify_all()

    def cancel(self) -> None:
        """Drop the work that has not finished, without waiting. Its outputs count as damaged.

        The streams that wait for that work are cancelled too. Otherwise their waits would fail a moment
        later, and make them skip new work that has nothing to do with it.
        """
        if self._pending:
            shielded(self._cancel_with_waiters, this_thread.identity)

    def _cancel_with_waiters(self, interrupted: ThreadIdentity) -> None:
        streams = [self] if self.is_private else self._hazards.streams()
        with ExitStack() as locks:
            for stream in streams:  # every thread takes them in this one order
                locks.enter_context(stream._lock)
            for stream in streams:
                stream.poll()
            for stream in with_its_waiters(self, {stream: stream._pending for stream in (self, *streams)}):
                assert isinstance(stream, Timeline)
                stream._cancel(interrupted)

    def _cancel(self, interrupted: ThreadIdentity) -> None:
        with self._lock:
            if failure := self.unreported_failure:  # it stays, for the next wait to raise
                self._skip_pending(0, failure)
            if not self._pending or self.is_winding_down:
                return
            submissions = [task.submission for task in self._pending if task.submission]
            self._cancelled.append((self._queue, submissions))
            self._queue = None
            failure = self._fail(0, LaunchError("it was cancelled", code=Status.CANCELLED))
            failure.mark_reported()
            failure.untold.discard(interrupted)

            # A block may still be running. This task stands for it, and holds its memory.
            regions = list(
                {x: None for executable, bindings, _, _ in submissions for x in executable.regions(bindings)}
            )
            command = HostCall(name="cancelled work", action=self._wind_down, buffers=refs_to(regions))
            bindings = [region.binding for region in regions]
            self._last = Task(self, (Executable(self._connection, [command]), bindings, b"", None))
            self._pending.append(self._last)
            self._defer(self._last)

    def forget_failure(self) -> None:
        """Let an idle private stream take new work, whether or not its last user saw its failure."""
        self._failure = None

    def _wind_down(self, task: Task, *held: Region) -> None:
        while self._cancelled:
            if queue := self._cancelled[0][0]:
                queue.close()
            del self._cancelled[0]

    def close(self) -> None:
        """Refuse new work, wait for what was accepted, and stop the queues."""
        with self._lock:
            self._closed = True
            self._changed.notify_all()
        self.wait(self.tail())
        self._indirect.close()
        queue, self._queue = self._queue, None
        if queue:
            queue.close()

    # The backlog's thread

    def _work_through_backlog(self, token: object) -> None:
        this_thread.serves_a_stream = this_thread.is_shielded = True
        while True:
            with self._lock:
                if self._thread_token is not token:  # Ctrl-C came as it was being started
                    return
                wait_for_change = None if self._backlog or self._closed else self._changed.next()
            if wait_for_change:
                wait_for_change(THREAD_LINGER)
            with self._lock:
                if not self._backlog:
                    self._thread_token = None
                    return
                task = self._backlog[0]
                has_batch = task.submission and task.submission[3] is not None and not task.refusal
                is_dispatched = has_batch and self._dispatch(task)
            problem = None if is_dispatched else self._run_on_host(task)
            with self._lock:
                if problem and not task.is_over():
                    self._fail(*problem)
                elif not is_dispatched and not task.is_over():
                    self._pending.popleft().submission = None
                del problem
                self._backlog.popleft()
                self._changed.notify_all()

    def _run_on_host(self, task: Task) -> tuple[int, BaseException] | None:
        """Run the task's commands in its turn. Return the one that failed, with the cause."""
        with self._lock:
            earlier = (
                [] if task.is_over() else list(takewhile(lambda other: other is not task, self._pending))
            )
        self.wait(earlier[-1] if earlier else None)
        return task.run_on_host()

    def launch_now(self, task: Task, launch: Launch) -> None:
        self._indirect.run(task, launch)


def _has_damage(bindings: list[Binding]) -> bool:
    for _, _, lease in bindings:  # noqa: SIM110 - on the path of every call, where any() is slower
        if lease.damage:
            return True
    return False
