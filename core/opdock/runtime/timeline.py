"""The order of one stream's work, and what a failure does to it.

Launches go straight to the backend's queue. Anything that needs Python (a blocking launch, a host
kernel, a copy, a wait for another stream) goes to a backlog that a thread of the core's works
through, and so does all that follows it until the backlog is empty. A backend's queue thus never
runs Python and never waits for another queue.
"""

import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import takewhile

from opdock.plugin import (
    QUEUE_DEPTH,
    Fault,
    LaunchError,
    ObservedStream,
    Turn,
    UnsupportedError,
)
from opdock.runtime.failures import Failure, closed_device
from opdock.runtime.late import LateLauncher
from opdock.runtime.memory import Allocation, spoilage
from opdock.runtime.schedulers import CheckedQueue, CheckedScheduler
from opdock.runtime.sites import Caller
from opdock.runtime.stalls import Stall, host_waiting
from opdock.runtime.tasks import WAIT_SLICE, Task, this_thread, within
from opdock.runtime.work import Region, Segment, Step, Work

THREAD_LINGER = 1.0
"""Seconds that the backlog's thread stays after its last task."""

CANCELLED = 107023


class Timeline:
    def __init__(
        self, name: str, scheduler: CheckedScheduler | None, observed: ObservedStream | None
    ) -> None:
        self.name = name
        self.stall: Stall | None = None
        self.last_turn: Turn | None = None
        self._observed = observed
        self._scheduler = scheduler
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._pending: deque[Task] = deque()
        self._backlog: deque[Task] = deque()
        self._thread: threading.Thread | None = None
        self._queue: CheckedQueue | None = None
        self.late_launcher = LateLauncher(scheduler)
        self._cancelled: list[tuple[CheckedQueue | None, list[Segment]]] = []
        self._last: Task | None = None
        self._failure: Failure | None = None
        self._closed = False

    # Queueing

    def submit(self, work: Work, caller: Caller) -> Task | None:
        """Accept all of the work or none of it, and return its last task."""
        while True:
            with self._lock:
                if len(self._pending) < QUEUE_DEPTH:
                    return self._accept(work, caller)
                halfway = self._pending[QUEUE_DEPTH // 2]
            self.wait(halfway)

    def resubmit(self, work: Work, caller: Caller) -> bool:
        """The short way, for one batch that was accepted before. False means that it needs `submit`."""
        with self._lock:
            segment, queue = work.lone_batch, None if self._closed else self._queue
            # After a failure there is no queue, until `submit` has accepted new work.
            if not segment or not queue or work.sound_at is not spoilage.mark or self._backlog:
                return False
            if work.is_brief and queue.run_if_idle(segment.batch):
                return True
            if len(self._pending) >= QUEUE_DEPTH:
                return False
            try:
                self._last = task = Task(self, segment, caller)
                self._pending.append(task)
                if not self._dispatch(task):
                    self._defer(task)
            except KeyboardInterrupt:
                self.cancel()
                raise
            return True

    def _accept(self, work: Work, caller: Caller) -> Task | None:
        if self._closed:
            raise closed_device()
        failure = self.unreported_failure
        if work.needs_host and not failure:
            self._start_thread()
        if work.check() and not failure:
            work.repair()
        task = None
        try:
            for segment in work.segments:
                self._last = task = Task(self, segment, caller)
                if self._observed:
                    task.turns = self._observed.queued(task.site, [step.observed() for step in segment.steps])
                    self.last_turn = task.turns[-1]
                if failure:
                    task.abandon(0, failure)
                    continue
                self._pending.append(task)
                if self._backlog or segment.batch is None or not self._dispatch(task):
                    self._defer(task)
        except KeyboardInterrupt:
            self.cancel()  # else a wait for this task might never end
            for turn in task.turns if task else ():
                turn.skip()
            raise
        return task

    def _dispatch(self, task: Task) -> bool:
        """Hand a batch to the queue. If the backend refuses it, the task will fail in its turn."""
        assert task.segment
        queue = None
        try:
            queue = self._queue or self._start_queue()
            queue.submitted += 1
            queue.submit(task.segment.batch)
        except Exception as error:
            if queue:
                queue.submitted -= 1
            task.segment = task.segment.failing_with(error)
            return False
        task.ticket = queue.submitted
        return True

    def _start_queue(self) -> CheckedQueue:
        assert self._scheduler
        self._queue = self._scheduler.create_queue()
        return self._queue

    def _defer(self, task: Task) -> None:
        self._start_thread()
        self._backlog.append(task)
        self._changed.notify_all()

    def _start_thread(self) -> None:
        if self._thread:
            return
        thread = threading.Thread(target=self._work_through_backlog, name="opdock-stream", daemon=True)
        try:
            thread.start()
        except RuntimeError as error:
            raise UnsupportedError(
                f"a stream needs a thread, but {error}; "
                "use fewer streams, and finish before the main thread does",
                code=207008,
            ) from error
        self._thread = thread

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
            with host_waiting([task], timeout):
                return within(timeout, lambda seconds: self.wait_briefly(task, seconds))
        except KeyboardInterrupt:
            self.cancel()
            raise

    def wait_briefly(self, task: Task, seconds: float) -> bool:
        with self._lock:
            queue = self._queue
            if not task.is_over() and (queue is None or not task.ticket):
                self._changed.wait(seconds)
                return task.is_over()
        if queue and not task.is_over():
            self._collect(queue, task.ticket, seconds)
        return task.is_over()

    def _collect(self, queue: CheckedQueue, ticket: int, seconds: float) -> None:
        try:
            progress = queue.wait(ticket, seconds)
        except Exception as error:
            progress = Fault(0, 0, error)
        with self._lock:
            if queue is not self._queue:
                return
            finished = progress.batch if isinstance(progress, Fault) else progress
            pending = self._pending
            while pending and 0 < (task := pending[0]).ticket <= finished:
                task.segment = None  # in this order, Ctrl-C in between loses nothing
                pending.popleft()
            if isinstance(progress, Fault) and self._pending:
                self._fail(progress.launch, progress.error)

    # Failing and stopping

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
        while self._pending:
            task = self._pending.popleft()
            task.abandon(step_index if task is failed else 0, failure)
        self._changed.notify_all()
        return failure

    def cancel(self) -> None:
        """Drop the work that has not finished, without waiting. Its outputs count as damaged."""
        with self._lock:
            self.poll()
            if not self._pending or self.is_winding_down:
                return
            segments = [task.segment for task in self._pending if task.segment]
            caller = self._pending[0].caller
            self._cancelled.append((self._queue, segments))
            self._queue = None
            self._fail(0, LaunchError("it was cancelled", code=CANCELLED)).reported = True
            # A block may still be running. This task stands for it, and holds its memory.
            regions: dict[Region, None] = {
                r: None for segment in segments for step in segment.steps for r in step.regions
            }
            self._last = Task(
                self, Segment((Step("cancelled work", self._wind_down, tuple(regions)),)), caller
            )
            self._pending.append(self._last)
            self._defer(self._last)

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

    def _work_through_backlog(self) -> None:
        this_thread.serves_a_stream = True
        while True:
            with self._lock:
                if self._thread is not threading.current_thread():  # Ctrl-C came as it was being started
                    return
                self._changed.wait_for(lambda: self._backlog or self._closed, THREAD_LINGER)
                if not self._backlog:
                    self._thread = None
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
                task.stage = index
                if task.is_over():
                    break
                if task.turn:
                    task.turn.run(partial(step.action, task), task.is_over)
                else:
                    step.action(task)
            except BaseException as error:  # nobody else can report it: this is the stream's own thread
                return index, error
        return None
