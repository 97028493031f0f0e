"""Capture: store the work of one or more streams, in an order that keeps to their events."""

import threading
from typing import TYPE_CHECKING, NamedTuple

from opdock.plugin import ArgumentError, Site
from opdock.runtime.sites import caller
from opdock.runtime.work import Region, Segment, Step, Work

if TYPE_CHECKING:
    from opdock.runtime.device import Device
    from opdock.runtime.stream import Stream

INVALIDATED = 507903
Clock = dict["Stream", int]
"""How many submissions of each stream are known to come earlier."""


class Mark(NamedTuple):
    """What an event stands for if it is recorded during a capture."""

    capture: "Capture"
    clock: Clock
    position: int
    """Of its step, which only an observed device has."""


class Capture:
    """Its methods are called under the device's lock."""

    def __init__(self, origin: "Stream") -> None:
        self.thread = threading.current_thread()
        self.is_active = True
        self._origin = origin
        self._steps: list[Step] = []
        self._clocks: dict[Stream, Clock] = {}
        self._invalidated_by: str | None = None
        self._join(origin, {})

    def add(self, stream: "Stream", work: Work, site: Site) -> None:
        for step in work.steps:
            self._append(stream, step._replace(captured_at=step.captured_at or site))
        self._clocks[stream][stream] += 1

    def mark(self, stream: "Stream") -> Mark:
        mark = Mark(self, dict(self._clocks[stream]), len(self._steps))
        if stream._context.observer:
            self._append(stream, Step("recording an event", lambda task: None))
        return mark

    def wait(self, stream: "Stream", mark: Mark) -> None:
        self._join(stream, mark.clock)
        if stream._context.observer:
            # A graph runs in one piece, so this tells the observer which order the capture really had.
            back = len(self._steps) - mark.position
            step = Step(
                "waiting for an event",
                lambda task: task.turns[task.stage].follow(task.turns[task.stage - back]),
            )
            self._append(stream, step)

    def _join(self, stream: "Stream", earlier: Clock) -> None:
        clock = self._clocks.setdefault(stream, {stream: 0})
        clock.update({other: max(count, clock.get(other, 0)) for other, count in earlier.items()})
        stream._capture = self

    def _append(self, stream: "Stream", step: Step) -> None:
        """A step of a graph that is run here has a branch already."""
        number = list(self._clocks).index(stream)
        self._steps.append(step._replace(branch=(number, *step.branch)) if number or step.branch else step)

    def refusal(self, message: str, code: int) -> ArgumentError:
        """An illegal call spoils the capture, since the graph would lack what that call meant."""
        if self.is_active:
            self._invalidated_by = self._invalidated_by or message.partition(";")[0]
        return ArgumentError(message, code=code)

    def refuse_host_access(self, region: Region) -> None:
        if threading.current_thread() is self.thread and Segment(tuple(self._steps)).uses(region):
            raise self.refusal(
                "the host accessed a tensor that captured work uses, and that work has not run; "
                "end the capture and run the graph first, or capture a stream.copy",
                107030,
            )

    def stop(self) -> None:
        self.is_active = False
        for stream in self._clocks:
            stream._capture = None

    def result(self) -> list[Step]:
        if self._invalidated_by:
            raise ArgumentError(
                f"the capture is invalid, since {self._invalidated_by}; capture again", code=INVALIDATED
            )
        joined = self._clocks[self._origin]
        if any(clock[stream] > joined.get(stream, 0) for stream, clock in self._clocks.items()):
            raise ArgumentError(
                "a stream that joined the capture has work that was not joined back; "
                "end with origin.wait(that_stream.record())",
                code=107025,
            )
        return self._steps


class Graph:
    """Captured work. Tensors and scalars are fixed; the tensors' contents are read on each run."""

    def __init__(self, device: "Device") -> None:
        self._device = device
        self._work: Work | None = None

    def run(self, stream: "Stream | None" = None) -> None:
        """Queue all of the work, in the order that it was captured, on any one stream of the device."""
        if self._work is None:
            raise ArgumentError(
                "the graph's capture failed or has not ended; run it after its `with` block", code=INVALIDATED
            )
        self._device._resubmit(self._work, stream, caller())
