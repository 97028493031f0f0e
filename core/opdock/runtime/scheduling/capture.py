"""Capture: store the work of one or more streams, in an order that keeps to their events."""

import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from opdock.plugin import ArgumentError, CheckError, ParameterKind, Site, Status
from opdock.runtime.execution.commands import Region, Segment, Step, Work
from opdock.runtime.memory.pool import Allocation
from opdock.runtime.scheduling.uses import UseIndex, uses_of
from opdock.runtime.support.failures import OnlyCaptured

if TYPE_CHECKING:
    from opdock.runtime.device import Device
    from opdock.runtime.streams.stream import Stream
    from opdock.runtime.tensors.tensor import Tensor

Clock = dict["Stream", int]
"""How many submissions of each stream are known to come earlier."""


class Mark(NamedTuple):
    """What an event stands for if it is recorded during a capture."""

    capture: "Capture"
    clock: Clock
    position: int
    """Of its step, which only an observed device has."""


class Capture:
    """The steps that have been stored so far for one graph.

    `start`, `add`, `mark` and `wait` must be called under the device's lock.
    """

    def __init__(self, origin: "Stream") -> None:
        self.thread = threading.current_thread()
        self.is_active = True
        self._origin = origin
        self._steps: list[Step] = []
        self._clocks: dict[Stream, Clock] = {}
        self._invalidated_by: str | None = None
        self._writes: UseIndex[str] = UseIndex()
        """What the steps may write, with their names."""
        self._new_outputs: set[Allocation] = set()

    def start(self) -> None:
        """Begin to store the first stream's work. The calling thread becomes the capture's."""
        self.thread = threading.current_thread()
        self._origin._context.hazards.add_capture(self)
        self._join(self._origin, {})

    def add(self, stream: "Stream", work: Work, site: Site) -> None:
        steps = [
            self._in_branch(stream, step._replace(captured_at=step.captured_at or site))
            for step in work.steps
        ]
        if not stream._timeline.is_private:  # no other stream can read the memory of a private one
            for use, name in uses_of(steps):
                if use.may_write:
                    self._writes[use] = name
        self._steps += steps
        self._clocks[stream][stream] += 1

    def add_new_outputs(self, tensors: Iterable["Tensor"]) -> None:
        """Note tensors that a captured call has made, and that hold nothing until the graph runs."""
        self._new_outputs.update([tensor._allocation for tensor in tensors])

    def mark(self, stream: "Stream") -> Mark:
        mark = Mark(self, dict(self._clocks[stream]), len(self._steps))
        if stream._context.observer:
            self._steps.append(self._in_branch(stream, Step("recording an event", lambda task: None)))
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
            self._steps.append(self._in_branch(stream, step))

    def _join(self, stream: "Stream", earlier: Clock) -> None:
        clock = self._clocks.setdefault(stream, {stream: 0})
        clock.update({other: max(count, clock.get(other, 0)) for other, count in earlier.items()})
        stream._capture = self

    def _in_branch(self, stream: "Stream", step: Step) -> Step:
        """A step of a graph that is run here has a branch already."""
        number = list(self._clocks).index(stream)
        return step._replace(branch=(number, *step.branch)) if number or step.branch else step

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
                Status.NOT_CAPTURABLE,
            )

    def refuse_early_read(self, work: Work, stream_name: str) -> None:
        """Refuse work that this capture's thread queues outside it, if that reads a captured result."""
        if threading.current_thread() is not self.thread:
            return
        reading = [
            step._replace(regions=tuple(r for r in step.regions if r.access is not ParameterKind.OUT))
            for step in work.steps
        ]
        for use, name in uses_of(reading):
            with self._origin._context.lock:  # another thread may be adding to the capture
                writer = next(self._writes.conflicts(use), None)
            if writer:
                problem = (
                    f"{name} on {stream_name} reads a tensor that {writer} writes, "
                    "which is only captured and has not run"
                )
                self._invalidated_by = self._invalidated_by or problem
                raise CheckError(f"{problem}; give it the capturing stream as its stream=")

    def stop(self) -> None:
        """Let the streams run their work again. This is safe to repeat, and safe without a `start`."""
        context = self._origin._context
        with context.lock:
            self.is_active = False
            for stream in self._clocks:
                if stream._capture is self:
                    stream._capture = None
            context.hazards.remove_capture(self)
            self._forbid_reading_new_outputs()  # also if no graph comes of it
            self._new_outputs = set()

    def result(self) -> list[Step]:
        if self._invalidated_by:
            raise ArgumentError(
                f"the capture is invalid, since {self._invalidated_by}; capture again",
                code=Status.CAPTURE_INVALIDATED,
            )
        joined = self._clocks[self._origin]
        if any(clock[stream] > joined.get(stream, 0) for stream, clock in self._clocks.items()):
            raise ArgumentError(
                "a stream that joined the capture has work that was not joined back; "
                "end with origin.wait(that_stream.record())",
                code=Status.STREAM_UNJOINED,
            )
        return self._steps

    def _forbid_reading_new_outputs(self) -> None:
        """Count as damaged the new bytes that the graph writes before it reads them. Its run repairs them."""
        if not self._new_outputs:
            return
        for step in reversed(self._steps):  # last to first, so that the first use of a byte decides
            regions = [region for region in step.regions if region.allocation in self._new_outputs]
            for allocation, _, start, stop, access, _ in regions:
                if access is ParameterKind.OUT and step.captured_at:
                    allocation.mark_damaged(start, stop, OnlyCaptured(step.name, step.captured_at))
            for allocation, _, start, stop, access, _ in regions:
                if access is not ParameterKind.OUT:
                    allocation.mark_written(start, stop)


class Graph:
    """Captured work. Tensors and scalars are fixed; the tensors' contents are read on each run."""

    def __init__(self, device: "Device") -> None:
        self._device = device
        self._work: Work | None = None

    def run(self, stream: "Stream | None" = None) -> None:
        """Queue all of the work, in the order that it was captured, on any one stream of the device."""
        if self._work is None:
            raise ArgumentError(
                "the graph's capture failed or has not ended; run it after its `with` block",
                code=Status.CAPTURE_INVALIDATED,
            )
        self._device._resubmit(self._work, stream)
