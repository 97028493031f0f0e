"""Launches that a host call makes in its turn, as when their arguments are in device memory."""

from opdock.plugin import Fault, Launch
from opdock.runtime.driver.schedulers import CheckedQueue, CheckedScheduler
from opdock.runtime.scheduling.tasks import Task


class IndirectLauncher:
    """Launches for one stream's thread, on a queue apart from the stream's own, which is idle meanwhile."""

    def __init__(self, scheduler: CheckedScheduler | None) -> None:
        self._scheduler = scheduler
        self._queue: CheckedQueue | None = None

    def run(self, task: Task, launch: Launch) -> None:
        if self._scheduler is None:
            launch.function(launch, task.is_over)
            return
        if self._queue is None:
            self._queue = self._scheduler.create_queue()
        batch = self._scheduler.prepare([launch])
        try:
            self._queue.submitted += 1
            self._queue.submit(batch)
            task.wait_for(self._has_finished)
        except BaseException:
            self.close()
            raise
        if task.is_over():
            self.close()

    def _has_finished(self, seconds: float) -> bool:
        assert self._queue
        progress = self._queue.wait(self._queue.submitted, seconds)
        if isinstance(progress, Fault):
            raise progress.error
        return progress == self._queue.submitted

    def close(self) -> None:
        queue, self._queue = self._queue, None
        if queue:
            queue.close()
