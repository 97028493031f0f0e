"""A backend's scheduler and queues, held to what the contract says that they return."""

from collections.abc import Sequence
from typing import Any

from opdock.backends import Backend
from opdock.plugin import Fault, InlineQueue, Launch, Queue, Scheduler, TimingScheduler


class CheckedScheduler:
    def __init__(self, backend: Backend, scheduler: Scheduler) -> None:
        self._backend = backend
        self._scheduler: Any = scheduler
        self.keeps_time = isinstance(scheduler, TimingScheduler)

    def prepare(self, launches: Sequence[Launch]) -> Any:
        return self._checked(self._backend.guarded("scheduler", self._scheduler.prepare, launches))

    def prepare_timed(self, launches: Sequence[Launch], times: Any) -> Any:
        return self._checked(
            self._backend.guarded("scheduler", self._scheduler.prepare_timed, launches, times)
        )

    def _checked(self, batch: Any) -> Any:
        if batch is None:
            raise self._backend.nonsense("opdock_scheduler's prepare", batch, "a batch")
        return batch

    def create_queue(self) -> "CheckedQueue":
        queue = self._backend.guarded("scheduler", self._scheduler.create_queue)
        if not isinstance(queue, Queue):
            raise self._backend.nonsense("opdock_scheduler's create_queue", queue, "a plugin.Queue")
        return CheckedQueue(self._backend, queue)


class CheckedQueue:
    def __init__(self, backend: Backend, queue: Queue) -> None:
        self._backend = backend
        self._queue = queue
        self.submit = queue.submit
        self.run_if_idle = queue.run_if_idle if isinstance(queue, InlineQueue) else lambda batch: False
        self.submitted = 0
        """Whoever submits a batch counts it first, as another thread may see it finish at once."""

    def close(self) -> None:
        self._queue.close()

    def wait(self, count: int, timeout: float) -> int | Fault:
        match progress := self._queue.wait(count, timeout):
            case int() if not isinstance(progress, bool) and 0 <= progress <= self.submitted:
                return progress
            case Fault(int(batch), int(launch), BaseException()) if (
                0 <= batch < self.submitted and launch >= 0
            ):
                return progress
        raise self._backend.nonsense(
            "opdock_scheduler's wait", progress, "a count of its batches or a Fault in one"
        )
