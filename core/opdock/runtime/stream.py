"""Streams, events and captured graphs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from opdock.plugin import ArgumentError, LaunchError
from opdock.runtime.sites import call_site
from opdock.runtime.timeline import Task, Timeline
from opdock.runtime.work import Step, Work

if TYPE_CHECKING:
    from opdock.runtime.device import Device


class Event:
    """A point in a stream: all the work that was queued there before `Stream.record`."""

    def __init__(self, device: "Device", timeline: Timeline) -> None:
        self._device = device
        self._timeline = timeline
        self._task = timeline.tail()

    def synchronize(self) -> None:
        """Wait for that work, and raise if it failed."""
        self._device._context.check_open()
        self._timeline.wait(self._task)
        if self._task and self._task.failure:
            raise self._task.failure.report()


class Stream:
    """A queue of work that runs in order, apart from the caller and from other streams."""

    def __init__(self, device: "Device", timeline: Timeline | None = None) -> None:
        self._device = device
        self._timeline = timeline or device._context.new_timeline(self)
        self._captured: list[Step] | None = None

    @property
    def device(self) -> "Device":
        return self._device

    def record(self) -> Event:
        """An event for the work queued so far."""
        self._require_running("record an event on")
        return Event(self._device, self._timeline)

    def wait(self, event: Event) -> None:
        """Hold this stream's later work until the event is reached. The caller does not wait."""
        self._require_running("wait for an event on")
        if not isinstance(event, Event) or event._device is not self._device:
            raise ArgumentError(
                f"cannot wait for {event!r}; give an event that a stream of this device recorded"
            )
        timeline, task = event._timeline, event._task
        if task and (task.segment or task.failure):
            self._submit(Work([Step("waiting for an event", lambda: _wait_for(timeline, task))], None))

    def synchronize(self) -> None:
        """Wait for the work queued so far, and raise if any of it failed."""
        self._require_running("synchronize")
        self._timeline.wait(self._timeline.tail())
        if failure := self._timeline.unreported_failure:
            raise failure.report()

    @contextmanager
    def capture(self) -> Iterator["Graph"]:
        """Store the stream's work in a graph in place of running it."""
        self._require_running("begin a second capture on")
        if self._timeline is self._device._default_timeline:
            raise ArgumentError(
                "the default stream cannot be captured; make one with dev.stream()", code=107031
            )
        graph = Graph(self._device)
        steps: list[Step] = []
        self._captured = steps
        try:
            yield graph
        finally:
            self._captured = None
        graph._work = Work(steps, self._device._context.scheduler)

    def _require_running(self, action: str) -> None:
        self._device._context.check_open()
        if self._captured is not None:
            raise ArgumentError(
                f"cannot {action} a stream during its capture; end the capture first", code=107027
            )

    def _submit(self, work: Work) -> None:
        context = self._device._context
        context.check_open()
        site = call_site()
        is_damaged = work.check()
        if self._captured is not None:
            self._captured += [step._replace(captured_at=step.captured_at or site) for step in work.steps]
            return
        if is_damaged and not self._timeline.unreported_failure:
            work.repair()
        if work.fallbacks:
            with context.lock:
                context.fallbacks.update(work.fallbacks)
        for segment in work.segments:
            self._timeline.submit(segment, site)


def _wait_for(timeline: Timeline, task: Task) -> None:
    timeline.wait(task)
    if task.failure:
        raise LaunchError(f"on the event's stream, {task.failure.message}") from task.failure.cause


class Graph:
    """Captured work. Tensors and scalars are fixed; the tensors' contents are read on each run."""

    def __init__(self, device: "Device") -> None:
        self._device = device
        self._work: Work | None = None

    def run(self, stream: Stream | None = None) -> None:
        """Queue all of the work, on any stream of the device."""
        if self._work is None:
            raise ArgumentError(
                "the graph's capture failed or has not ended; run it after its `with` block", code=507903
            )
        self._device._stream(stream)._submit(self._work)
