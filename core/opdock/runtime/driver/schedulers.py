"""A backend's scheduler and queues, held to the contract, with stand-ins for the optional parts."""

from collections.abc import Sequence
from typing import Any

from opdock.backends import Backend
from opdock.plugin import (
    Binder,
    BindingScheduler,
    BriefWorkQueue,
    Fault,
    InlineQueue,
    Launch,
    Queue,
    ResizingScheduler,
    Scheduler,
    TimingScheduler,
    UnboundLaunch,
)


class CheckedScheduler:
    """Calls a backend's scheduler, and blames the backend for a wrong result."""

    def __init__(self, backend: Backend, scheduler: Scheduler) -> None:
        self._backend = backend
        self._scheduler = scheduler
        self._binds = isinstance(scheduler, BindingScheduler)
        self.keeps_time = isinstance(scheduler, TimingScheduler)
        self.resizes = isinstance(scheduler, ResizingScheduler)

    def prepare(self, launches: Sequence[Launch], times: Any = None) -> Any:
        """Return a batch. Given `times`, it is run once, and writes when each launch starts and ends."""
        method, arguments = ("prepare", []) if times is None else ("prepare_timed", [times])
        if (batch := self._call(method, launches, *arguments)) is None:
            raise self._backend.nonsense(f"opdock_scheduler's {method}", batch, "a batch")
        return batch

    def own_binder(self, launches: Sequence[UnboundLaunch]) -> Binder | None:
        """Return the backend's function that binds these launches, or None if it has none."""
        binder: Binder | None = self._call("prepare_unbound", launches) if self._binds else None
        if binder is not None and not callable(binder):
            raise self._backend.nonsense("opdock_scheduler's prepare_unbound", binder, "a function or None")
        return binder

    def binder(self, launches: Sequence[UnboundLaunch], times: Any = None) -> Binder:
        """Return a function that makes each submission's batch, by the backend's binding or by the core's."""
        if times is None and (binder := self.own_binder(launches)):
            return binder
        return lambda bindings, scalars: self.prepare([x.bound(bindings, scalars) for x in launches], times)

    def resizable_binder(self, launch: UnboundLaunch) -> Binder | None:
        """Return the backend's function that binds a launch at any size, or None if it has none."""
        binder: Binder | None = self._call("prepare_resizable", launch) if self.resizes else None
        if binder is not None and not callable(binder):
            raise self._backend.nonsense("opdock_scheduler's prepare_resizable", binder, "a function or None")
        return binder

    def join(self, batches: list[Any]) -> Any:
        """Return one batch that runs these in order."""
        if (batch := self._call("join", batches)) is None:
            raise self._backend.nonsense("opdock_scheduler's join", batch, "a batch")
        return batch

    def transfer_function(self, method: str) -> Any:
        """Return the result of `copy_function` or `fill_function`, or None if the scheduler lacks it."""
        return self._call(method) if hasattr(self._scheduler, method) else None

    def create_queue(self) -> "CheckedQueue":
        queue = self._call("create_queue")
        if not isinstance(queue, Queue):
            raise self._backend.nonsense("opdock_scheduler's create_queue", queue, "a plugin.Queue")
        return CheckedQueue(self._backend, queue)

    def _call(self, method: str, *arguments: object) -> Any:
        return self._backend.guarded("scheduler", getattr(self._scheduler, method), *arguments)


class CheckedQueue:
    """Calls a backend's queue, and counts the batches that it was given."""

    def __init__(self, backend: Backend, queue: Queue) -> None:
        self._backend = backend
        self._queue = queue
        self.submit = queue.submit
        self.close = queue.close
        self.run_if_idle = queue.run_if_idle if isinstance(queue, InlineQueue) else lambda batch: False
        self.run_if_brief = queue.run_if_brief if isinstance(queue, BriefWorkQueue) else lambda batch: False
        self.submitted = 0
        """Whoever submits a batch counts it first, as another thread may see it finish at once."""

    def prepare_wait(self, other: "CheckedQueue", count: int) -> Any:
        """Return a batch that waits for another queue's, or None if this queue cannot do that."""
        prepare = getattr(self._queue, "prepare_wait", None)
        return prepare(other._queue, count) if prepare else None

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
