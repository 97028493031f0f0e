"""The order of one stream's work, and what a failure does to it.

Launches go straight to the backend's queue. Anything that needs Python (a blocking launch, a
fallback, a wait for another stream) goes to a backlog that a thread of the core's works through,
and so does all that follows it until the backlog is empty. A backend's queue thus never runs
Python and never waits for another queue.
"""

import threading
from collections import deque
from collections.abc import Callable
from itertools import takewhile

from opdock.plugin import QUEUE_DEPTH, Fault, LaunchError, Queue, Scheduler
from opdock.runtime.failures import Failure
from opdock.runtime.sites import Site
from opdock.runtime.work import Region, Segment

WAIT_SLICE = 0.1
"""Seconds between chances for Ctrl-C to interrupt a wait."""

THREAD_LINGER = 1.0
"""Seconds that the backlog's thread stays after its last task."""


class Task:
    """One queued run of a segment. It is done once `segment` is None."""

    __slots__ = ("failure", "segment", "site", "ticket")

    def __init__(self, segment: Segment, site: Site) -> None:
        self.segment: Segment | None = segment
        self.site = site
        self.ticket = 0  # its number in the backend's queue, from 1, once it is there
        self.failure: Failure | None = None


class Timeline:
    def __init__(self, scheduler: Scheduler | None) -> None:
        self._scheduler = scheduler
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._pending: deque[Task] = deque()
        self._backlog: deque[Task] = deque()
        self._thread: threading.Thread | None = None
        self._queue: Queue | None = None
        self._tickets = 0
        self._last: Task | None = None
        self._failure: Failure | None = None
        self._closed = False

    @property
    def is_idle(self) -> bool:
        return not self._pending

    @property
    def unreported_failure(self) -> Failure | None:
        failure = self._failure
        return failure if failure and not failure.reported else None

    def submit(self, segment: Segment, site: Site) -> None:
        while len(self._pending) >= QUEUE_DEPTH or not self._accept(Task(segment, site)):
            with self._lock:
                halfway = self._pending[len(self._pending) // 2] if self._pending else None
            self.wait(halfway)

    def tail(self) -> Task | None:
        """The task that stands for all work so far, or None if all went well and is over."""
        with self._lock:
            return self._last if self._pending or self.unreported_failure else None

    def last_user(self, region: Region) -> Task | None:
        with self._lock:
            return next(
                (task for task in reversed(self._pending) if task.segment and task.segment.uses(region)), None
            )

    def poll(self) -> None:
        """Let go of the work that has finished."""
        if self._pending and (queue := self._queue):
            self._collect(queue, queue.wait(self._tickets, 0))

    def wait(self, task: Task | None) -> None:
        """Return once the task has finished, failed or been skipped. Ctrl-C cancels the stream's work."""
        try:
            while task and task.segment:
                self._wait_briefly(task)
        except KeyboardInterrupt:
            self.cancel()
            raise

    def cancel(self) -> None:
        """Drop the work that has not finished. Its outputs count as damaged."""
        with self._lock:
            self.poll()
            if self._pending:
                self._fail(0, LaunchError("it was cancelled", code=107023)).reported = True

    def close(self) -> None:
        with self._lock:
            self.cancel()
            self._close_queue()
            self._closed = True
            self._changed.notify_all()

    def _accept(self, task: Task) -> bool:
        with self._lock:
            if len(self._pending) >= QUEUE_DEPTH:
                return False
            if self._closed:
                raise LaunchError("the device is closed; open a new one with od.open()", code=107002)
            self._last = task
            if self._failure and not self._failure.reported:
                _abandon(task, 0, self._failure)
                return True
            self._pending.append(task)
            try:
                if self._backlog or (task.segment and task.segment.batch is None):
                    self._defer(task)
                else:
                    self._dispatch(task)
            except BaseException:
                self.cancel()  # else a wait for this task would never end
                raise
            return True

    def _dispatch(self, task: Task) -> None:
        assert self._scheduler
        assert task.segment
        if self._queue is None:
            self._queue, self._tickets = self._scheduler.create_queue(), 0
        self._queue.submit(task.segment.batch)
        self._tickets += 1
        task.ticket = self._tickets

    def _defer(self, task: Task) -> None:
        self._backlog.append(task)
        if self._thread is None:
            thread = threading.Thread(target=self._work_through_backlog, name="opdock-stream", daemon=True)
            thread.start()
            self._thread = thread
        self._changed.notify_all()

    def _wait_briefly(self, task: Task) -> None:
        with self._lock:
            queue = self._queue
            if task.segment is None:
                return
            if queue is None or not task.ticket:
                self._changed.wait(WAIT_SLICE)
                return
        self._collect(queue, queue.wait(task.ticket, WAIT_SLICE))

    def _collect(self, queue: Queue, progress: int | Fault) -> None:
        with self._lock:
            if queue is not self._queue:
                return
            finished = progress.batch if isinstance(progress, Fault) else progress
            while self._pending and 0 < self._pending[0].ticket <= finished:
                self._pending.popleft().segment = None
            if isinstance(progress, Fault):
                self._fail(progress.launch, progress.error)

    def _fail(self, step_index: int, cause: BaseException) -> Failure:
        """The oldest pending task failed at this step, and all later ones are skipped."""
        self._close_queue()
        failed = self._pending[0]
        assert failed.segment
        step = failed.segment.steps[step_index]
        self._failure = failure = Failure(step.name, cause, failed.site, step.captured_at)
        while self._pending:
            task = self._pending.popleft()
            _abandon(task, step_index if task is failed else 0, failure)
        self._changed.notify_all()
        return failure

    def _close_queue(self) -> None:
        if self._queue is not None:
            self._queue.close()
            self._queue = None

    def _work_through_backlog(self) -> None:
        while True:
            with self._lock:
                self._changed.wait_for(lambda: self._backlog or self._closed, THREAD_LINGER)
                if not self._backlog:
                    self._thread = None
                    return
                task = self._backlog[0]
            self._run_deferred(task)
            with self._lock:
                self._backlog.popleft()
                self._changed.notify_all()

    def _run_deferred(self, task: Task) -> None:
        # Holding the segment keeps its memory from reuse, even if the task is cancelled meanwhile.
        segment = task.segment
        if segment is None:
            return
        if segment.batch is not None:
            with self._lock:
                self._attempt(task, 0, lambda: self._dispatch(task))
            return
        self._wait_for_turn(task)
        for index, step in enumerate(segment.steps):
            assert callable(step.action)
            self._attempt(task, index, step.action)
        with self._lock:
            if task.segment:
                self._pending.popleft().segment = None

    def _wait_for_turn(self, task: Task) -> None:
        with self._lock:
            earlier = list(takewhile(lambda other: other is not task, self._pending))
        if earlier and task.segment:
            self.wait(earlier[-1])

    def _attempt(self, task: Task, step_index: int, action: Callable[[], None]) -> None:
        if task.segment is None:
            return
        try:
            action()
        except BaseException as error:  # nobody else can report it: this is the stream's own thread
            self._wait_for_turn(task)
            with self._lock:
                if task.segment:
                    self._fail(step_index, error)


def _abandon(task: Task, first_step: int, failure: Failure) -> None:
    assert task.segment
    task.segment.mark_damaged(first_step, failure)
    task.failure = failure
    task.segment = None
