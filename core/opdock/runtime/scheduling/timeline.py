"""The order of one stream's work, and what a failure does to it.

Launches go straight to the backend's queue. Anything that needs Python (a blocking launch, a host
kernel, a copy, a wait for another stream) goes to a backlog that a thread of the core's works
through, and so does all that follows it until the backlog is empty. A backend's queue thus never
runs Python and never waits for another queue.

Queueing and waiting happen on the user's thread. If an interrupt breaks into either, `cancel` gives up the
queue and all pending tasks, whatever state they are in.
"""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from itertools import takewhile

from opdock.backends import closed_device
from opdock.plugin import QUEUE_DEPTH, Error, Fault, LaunchError, ObservedStream, Status, Turn
from opdock.plugin.errors import is_interrupt
from opdock.runtime.execution.commands import Region, Segment, Step, Work
from opdock.runtime.memory.pool import Allocation, spoilage
from opdock.runtime.scheduling.deadlocks import Stall, wait_on_host
from opdock.runtime.scheduling.hazards import HazardCheck
from opdock.runtime.scheduling.indirect_launch import LateLauncher
from opdock.runtime.scheduling.schedulers import CheckedQueue, CheckedScheduler
from opdock.runtime.scheduling.tasks import Task
from opdock.runtime.scheduling.waiters import waiters_of
from opdock.runtime.support.call_sites import Caller, caller
from opdock.runtime.support.failures import Failure
from opdock.runtime.support.interrupts import WAIT_SLICE, Wakeup, shielded, start_thread, this_thread

THREAD_LINGER = 1.0
"""Seconds that the backlog's thread stays after its last task."""


REPLAY_DEPTH = 4
"""The frames between `caller` and a user's replay: itself, `resubmit`, the device's and the public method."""


class Timeline:
    """The queued work of one stream.

    A private one belongs to a model, whose runs take turns on it. Only a wait for that very stream raises
    its failure, and its memory is nobody else's.
    """

    def __init__(
        self,
        name: str,
        scheduler: CheckedScheduler | None,
        observed: ObservedStream | None,
        hazards: HazardCheck,
        *,
        is_private: bool,
    ) -> None:
        self.name = name
        self.is_private = is_private
        self._hazards = hazards
        self.stall: Stall | None = None
        self.last_turn: Turn | None = None
        self._observed = observed
        self._scheduler = scheduler
        self._lock = threading.RLock()
        self._changed = Wakeup()
        self._pending: deque[Task] = deque()
        self._backlog: deque[Task] = deque()
        self._thread_token: object = None
        """Stands for the thread that works through the backlog, if there is one."""
        self._queue: CheckedQueue | None = None
        self.late_launcher = LateLauncher(scheduler)
        self._cancelled: list[tuple[CheckedQueue | None, list[Segment]]] = []
        self._last: Task | None = None
        self._failure: Failure | None = None
        self._closed = False

    # Queueing

    def submit(self, work: Work, origin: Caller) -> Task | None:
        """Accept all of the work or none of it, and return its last task."""
        if self._hazards.sole_stream is not self and not self.is_private:
            self._hazards.check(self, work)
        if not self._queue and (work.lone_batch or len(work.segments) > 1):
            shielded(self._open_queue)
        tasks = [Task(self, segment, origin) for segment in work.segments]
        # Any wait is in the backlog, and the answer matters only to work on damaged memory.
        needs_answer = self._backlog and not self.is_private and work.check()
        may_follow_a_graph = bool(needs_answer) and self._hazards.may_follow_later_work(self)
        try:
            while True:
                with self._lock:
                    if len(self._pending) < QUEUE_DEPTH:
                        self._accept(work, tasks, may_follow_a_graph)
                        return tasks[-1] if tasks else None
                    halfway = self._pending[QUEUE_DEPTH // 2]
                self.wait(halfway)
        except BaseException:
            self._cancel_if_accepted(tasks[-1] if tasks else None)
            raise

    def resubmit(self, work: Work) -> bool:
        """Queue again one batch that was accepted before. Return False if it needs the slower `submit`."""
        if self._hazards.sole_stream is not self and not self.is_private:
            self._hazards.check(self, work)
        task = None
        try:
            with self._lock:
                segment, queue = work.lone_batch, None if self._closed else self._queue
                # After a failure there is no queue, until `submit` has accepted new work.
                if not segment or not queue or work.sound_at is not spoilage.mark or self._backlog:
                    return False
                if work.is_brief and queue.run_if_idle(segment.batch):
                    return True
                if len(self._pending) >= QUEUE_DEPTH:
                    return False
                self._last = task = Task(self, segment, caller(REPLAY_DEPTH))
                self._pending.append(task)
                if not self._dispatch(task):
                    self._defer(task)
                return True
        except BaseException:
            self._cancel_if_accepted(task)
            raise

    def _cancel_if_accepted(self, task: Task | None) -> None:
        """Cancel the stream if a task whose queueing raised is pending, since its state is then unknown."""
        if task in self._pending.copy():
            self.cancel()

    def _accept(self, work: Work, tasks: list[Task], may_follow_a_graph: bool) -> None:
        if self._closed:
            raise closed_device()
        failure = self.unreported_failure
        if work.needs_host and not failure:
            self._start_thread()
        is_damaged = work.check() and not failure
        damage_left = work.damage_after(may_follow_a_graph=may_follow_a_graph) if is_damaged else {}
        if not tasks:
            return
        # All that can refuse the work has run. From here on it is pending, where `cancel` finds it.
        self._last = tasks[-1]
        self._pending += tasks
        for allocation, damage in damage_left.items():
            allocation.damage = damage
        for task in tasks:
            segment = task.segment
            assert segment
            if self._observed:
                task.turns = self._observed.queued(task.site, [step.observed() for step in segment.steps])
                self.last_turn = task.turns[-1]
            if not failure and (self._backlog or segment.batch is None or not self._dispatch(task)):
                self._defer(task)
        if failure:
            failure.note_skipped_work()
            self._skip_pending(0, failure)

    def _dispatch(self, task: Task) -> bool:
        """Hand a batch to the queue. If the backend refuses it, the task will fail in its turn."""
        assert task.segment
        queue = None
        try:
            queue = self._queue or self._start_queue()
            queue.submitted += 1
            queue.submit(task.segment.batch)
        except Exception as error:
            if is_interrupt(error):
                raise
            if queue:
                queue.submitted -= 1
            task.segment = task.segment.failing_with(error)
            return False
        task.ticket = queue.submitted
        return True

    def _open_queue(self) -> None:
        """Make the queue ahead of `_dispatch`, which tries again if this fails, and then fails the launch."""
        with self._lock, suppress(Error):
            if not (self._queue or self._closed or self.unreported_failure):
                self._start_queue()

    def _start_queue(self) -> CheckedQueue:
        assert self._scheduler
        self._queue = self._scheduler.create_queue()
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
    def is_idle(self) -> bool:
        return not self._pending

    @property
    def is_winding_down(self) -> bool:
        """Whether all that is left is cancelled work that has yet to reach the end of a block."""
        return bool(self._cancelled) and len(self._pending) == 1

    @property
    def unreported_failure(self) -> Failure | None:
        failure = self._failure
        return failure if failure and not failure.reported else None

    def tail(self) -> Task | None:
        """The task that stands for all work so far, or None if all went well and is over."""
        with self._lock:
            return self._last if self._pending or self.unreported_failure else None

    def unnumbered_tasks(self) -> list[Task]:
        """Return the pending tasks that no check for hazards has seen, oldest first."""
        with self._lock:
            return [*takewhile(lambda task: not task.number, reversed(self._pending))][::-1]

    def forget(self, turn: Turn | None) -> None:
        """The host has waited for it, so all that is queued from now on follows it anyway."""
        with self._lock:
            self.last_turn = None if self.last_turn is turn else self.last_turn

    def last_user(self, region: Region) -> Task | None:
        return self._last_with(lambda segment: segment.uses(region))

    def last_holder(self, allocation: Allocation) -> Task | None:
        return self._last_with(
            lambda segment: any(
                each.allocation is allocation for step in segment.steps for each in step.regions
            )
        )

    def _last_with(self, holds: Callable[[Segment], bool]) -> Task | None:
        with self._lock:
            return next(
                (task for task in reversed(self._pending) if task.segment and holds(task.segment)), None
            )

    def has_queued(self, holds: Callable[[Step], bool]) -> bool:
        with self._lock:
            return any(holds(step) for task in self._pending if task.segment for step in task.segment.steps)

    def poll(self) -> None:
        """Let go of the work that has finished."""
        if self._pending and (queue := self._queue):
            self._collect(queue, queue.submitted, 0)

    def wait(self, task: Task | None, timeout: float | None = None) -> bool:
        """Whether the task finished, failed or was skipped in time. Ctrl-C cancels the stream's work."""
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
                task.segment = None
                del pending[0]
        if isinstance(progress, Fault):
            shielded(self._fail_queue, queue, progress)

    # Failing and stopping

    def _fail_queue(self, queue: CheckedQueue, fault: Fault) -> None:
        with self._lock:
            if queue is self._queue and self._pending:
                self._fail(fault.launch, fault.error)

    def _fail(self, step_index: int, cause: BaseException) -> Failure:
        """The oldest pending task failed at this step, and all later ones are skipped."""
        failed = self._pending[0]
        assert failed.segment
        step = failed.segment.steps[step_index]
        self._failure = failure = Failure(step.name, cause, failed.site, step.captured_at)
        queue, self._queue = self._queue, None
        try:
            if queue:
                queue.close()
        except Exception as error:
            failure.message += f"\n  and closing its queue raised {type(error).__name__}: {error}"
        self._skip_pending(step_index, failure)
        return failure

    def _skip_pending(self, first_step: int, failure: Failure) -> None:
        while self._pending:
            self._pending[0].abandon(first_step, failure)
            del self._pending[0]
            first_step = 0
        self._changed.notify_all()

    def cancel(self) -> None:
        """Drop the work that has not finished, without waiting. Its outputs count as damaged.

        The streams that wait for that work are cancelled too. Otherwise their waits would fail a moment
        later, and make them skip new work that has nothing to do with it.
        """
        if self._pending:
            shielded(self._cancel_with_waiters)

    def _cancel_with_waiters(self) -> None:
        streams = [self] if self.is_private else self._hazards.streams()
        with ExitStack() as locks:
            for stream in streams:  # every thread takes them in this one order
                locks.enter_context(stream._lock)
            waiters = waiters_of(self, {stream: stream._pending for stream in (self, *streams)})
            for stream in waiters.streams:
                stream._cancel()
            for notify in waiters.notifies:
                notify._drop_skipped_signal()

    def _cancel(self) -> None:
        with self._lock:
            self.poll()
            if failure := self.unreported_failure:  # it stays, for the next wait to raise
                self._skip_pending(0, failure)
            if not self._pending or self.is_winding_down:
                return
            segments = [task.segment for task in self._pending if task.segment]
            origin = self._pending[0].caller
            self._cancelled.append((self._queue, segments))
            self._queue = None
            self._fail(0, LaunchError("it was cancelled", code=Status.CANCELLED)).reported = True
            # A block may still be running. This task stands for it, and holds its memory.
            regions: dict[Region, None] = {
                r: None for segment in segments for step in segment.steps for r in step.regions
            }
            self._last = Task(
                self, Segment((Step("cancelled work", self._wind_down, tuple(regions)),)), origin
            )
            self._pending.append(self._last)
            self._defer(self._last)

    def discard_leftovers(self) -> None:
        """Leave nothing of an earlier user of a private stream: no work that still runs, and no failure."""
        if self._pending:
            self.cancel()
            self.wait(self.tail())
        self._failure = None

    def _wind_down(self, task: Task) -> None:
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
        self.late_launcher.close()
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
                is_dispatched = task.segment and task.segment.batch is not None and self._dispatch(task)
            problem = None if is_dispatched else self._run_on_host(task)
            with self._lock:
                if problem and not task.is_over():
                    self._fail(*problem)
                elif not is_dispatched and not task.is_over():
                    self._pending.popleft().segment = None
                del problem
                self._backlog.popleft()
                self._changed.notify_all()

    def _run_on_host(self, task: Task) -> tuple[int, BaseException] | None:
        """Run the task's steps in its turn. Return the one that failed, with the cause."""
        with self._lock:
            earlier = (
                [] if task.is_over() else list(takewhile(lambda other: other is not task, self._pending))
            )
        self.wait(earlier[-1] if earlier else None)
        segment = task.segment
        for index, step in enumerate(segment.steps if segment else ()):
            assert callable(step.action)
            try:
                task.has_begun, task.stage = True, index
                if task.is_over():
                    break
                if task.turn:
                    task.turn.run(partial(step.action, task), task.is_over)
                else:
                    step.action(task)
            except BaseException as error:  # nobody else can report it: this is the stream's own thread
                return index, error
        return None
