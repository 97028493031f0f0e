"""Streams, and the graphs that are captured on them."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt

from opdock.plugin import ArgumentError, ParameterKind, Status, StepKind, TensorSpec
from opdock.runtime.context import DeviceBase
from opdock.runtime.execution.executable import BoundExecutable
from opdock.runtime.memory.transfers import Array
from opdock.runtime.scheduling.capture import Capture, Mark
from opdock.runtime.scheduling.tasks import checked_timeout
from opdock.runtime.scheduling.timeline import Timeline
from opdock.runtime.streams import copies
from opdock.runtime.streams.events import Event, Notify, expired
from opdock.runtime.support.interrupts import WithCleanup
from opdock.runtime.tensors.tensor import Tensor


class Graph:
    """Captured work. Tensors and scalars are fixed; the tensors' contents are read on each run."""

    def __init__(self, device: DeviceBase) -> None:
        self._device = device
        self._bound: BoundExecutable | None = None

    def run(self, stream: "Stream | None" = None) -> None:
        """Queue all of the work, in the order in which it was captured, on any one stream of the device.

        Raises:
            ArgumentError: If the capture failed, or has not ended.
            CheckError: If one of its tensors was freed.
        """
        if not (bound := self._bound):
            raise ArgumentError(
                "the graph's capture failed or has not ended; run it after its `with` block",
                code=Status.CAPTURE_INVALIDATED,
            )
        timeline_of(self._device, stream).submit(bound.executable, bound.bindings, b"", bound)


class Stream:
    """A queue of work that runs in order, apart from the caller and from other streams.

    Its methods raise `ArgumentError` for bad arguments, and for what cannot be part of a capture.
    """

    def __init__(
        self, device: DeviceBase, timeline: Timeline | None = None, *, is_private: bool = False
    ) -> None:
        self._device = device
        self._context = device._context
        self._timeline = timeline or self._context.new_timeline(self, is_private=is_private)

    @property
    def device(self) -> Any:
        """The `Device` that it belongs to."""
        return self._device

    # Work

    def copy(self, target: Tensor | Array, source: Tensor | npt.ArrayLike) -> None:
        """Queue a copy between two tensors, or a tensor and an array, of one shape and dtype.

        An array as the source is read at once, and one as the target makes the call wait.
        """
        if not isinstance(target, np.ndarray):
            copies.copy(self._device, target, source, self._timeline)
            return
        region = copies.checked_source(self._device, target, source)
        self._require_running("copy to an array, which is not a host tensor,", Status.CAPTURED_COPY_TO_ARRAY)
        # Only this thread fills the array, so a call that is interrupted cannot write to it later.
        staged: list[Array] = []
        spec = TensorSpec(target.shape, target.dtype)
        Event(
            self._device, copies.queue_read(self._context, self._timeline, region, spec, staged)
        ).synchronize()
        np.copyto(target, staged[0])

    def memset(self, tensor: Tensor, byte: int) -> None:
        """Queue setting every byte of a tensor to a value from 0 to 255."""
        copies.memset(self._device, tensor, byte, self._timeline)

    def call(self, function: Callable[..., object], *args: object) -> None:
        """Queue `function(*args)` on the host. Later work waits for it. It must not use any device."""
        if not callable(function):
            raise ArgumentError(f"{function!r} is not callable; give a function, and then its arguments")
        name = f"callback {getattr(function, '__name__', function)}"
        self._timeline.call(name, lambda task: function(*args), kind=StepKind.USER_CODE)

    # Order between streams

    def record(self, *, timing: bool = False) -> Event:
        """Return an event for the work queued so far. With `timing`, it notes when it is reached."""
        timeline = self._timeline
        self._context.check_open()
        if timing:
            self._require_running("record an event with timing")
            times: list[float] = []
            task = timeline.call("recording an event", lambda task: times.append(time.perf_counter()))
            return Event(self._device, task, times=times, owed=timeline.owed)
        with self._context.lock:
            if capture := self._capture:
                return Event(self._device, None, mark=capture.mark(timeline))
        turn = timeline.last_turn  # first, so that the task does not come before it
        return Event(self._device, timeline.tail(), turn=turn, owed=timeline.owed)

    def signal(self, notify: Notify) -> None:
        """Queue setting a notify."""
        if not isinstance(notify, Notify):
            raise ArgumentError(f"cannot signal {notify!r}; give an od.Notify")
        self._timeline.run(notify._signal_command())

    def wait(self, signal: Event | Notify, timeout: float | None = None) -> None:
        """Hold this stream's later work until an event is reached, or a notify set. The caller does not wait.

        A wait for a notify clears it, and fails after `timeout` seconds.
        """
        self._context.check_open()
        if isinstance(signal, Notify):
            self._require_running("wait for a notify")
            self._timeline.run(signal._wait_command(self._context, checked_timeout(timeout)))
        elif not isinstance(signal, Event) or signal._device is not self._device:
            raise ArgumentError(f"cannot wait for {signal!r}; give an event of this device, or an od.Notify")
        elif timeout is not None:
            raise ArgumentError(
                f"timeout is {timeout!r}, but only a wait for a notify takes one; leave it out"
            )
        elif signal._mark:
            self._join(signal._mark)
        else:
            self._require_running("wait for an event from outside the capture", Status.CAPTURE_DEPENDENCY)
            for command in signal._wait_commands():
                self._timeline.run(command)

    # The host's waits

    def query(self) -> bool:
        """Return whether the work queued so far is over. A failure is left for a wait to raise."""
        self._require_running("query a stream")
        turn = self._timeline.last_turn
        self._timeline.poll()
        is_idle = self._timeline.is_idle
        if is_idle:
            self._context.host_waited(turn)
        return is_idle

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait for the work queued so far.

        Args:
            timeout: The most seconds to wait, or None for no limit.

        Raises:
            TimeoutError: If the time ran out. The work goes on.
            Error: A failure of that work which nobody has seen, or of this thread's work which it has not.
        """
        self._require_running("synchronize a stream")
        timeline = self._timeline
        turn, task = timeline.last_turn, timeline.tail()
        if not timeline.wait(task, checked_timeout(timeout)):
            raise expired("the stream did not finish", timeout, Status.STREAM_SYNC_TIMEOUT)
        self._context.host_waited(turn)
        timeline.forget_turn(turn)
        if failure := timeline.owed.to_this_thread() or (task and task.failure):
            raise failure.report()
        self._context.report_findings()

    # Capture

    def capture(self) -> AbstractContextManager[Graph]:
        """Store the work of this stream, and of those that wait for it, in place of running it.

        Returns:
            A context manager that gives the graph, which can run once the block has ended.
        """
        capture = Capture(self._context, self._timeline)
        return WithCleanup(self._capturing(capture), partial(self._stop, capture))

    @contextmanager
    def _capturing(self, capture: Capture) -> Iterator[Graph]:
        context, graph = self._context, Graph(self._device)
        with context.lock:
            self._require_running("begin another capture")
            if self._is_default:
                raise ArgumentError(
                    "the default stream cannot be captured; make one with dev.stream()",
                    code=Status.DEFAULT_STREAM_CAPTURED,
                )
            capture.thread = threading.current_thread()
            context.hazards.add_capture(capture)
        yield graph
        self._stop(capture)
        graph._bound = capture.result()

    def _stop(self, capture: Capture) -> None:
        """Let the streams run their work again. This is safe to repeat, and if the capture never began."""
        with self._context.lock:
            self._context.hazards.remove_capture(capture)
            capture.deactivate()

    @property
    def _capture(self) -> Capture | None:
        return self._context.hazards.capture_of(self._timeline)

    @property
    def _is_default(self) -> bool:
        return self._timeline is self._device._default_timeline

    def _join(self, mark: Mark) -> None:
        with self._context.lock:
            capture = mark.capture
            if not capture.is_active:
                raise (self._capture or capture).refusal(
                    "the event is from a capture that has ended; record a new one", Status.EVENT_CAPTURED
                )
            if self._is_default:
                raise capture.refusal(
                    "the default stream cannot join a capture; make one with dev.stream()",
                    Status.DEFAULT_STREAM_CAPTURED,
                )
            if self._capture is not capture:
                self._require_running("wait for an event of another capture", Status.CAPTURE_DEPENDENCY)
            capture.wait(self._timeline, mark)

    def _require_running(self, action: str, code: int = Status.STREAM_CAPTURED) -> None:
        require_running(self._device, self._timeline, action, code)


def require_running(device: DeviceBase, timeline: Timeline, action: str, code: int) -> None:
    """Refuse an action that cannot be captured, if the stream's work is being stored in place of run."""
    device._context.check_open()
    if capture := device._context.hazards.capture_of(timeline):
        raise capture.refusal(f"cannot {action} during its capture; end the capture first", code)


def timeline_of(device: DeviceBase, stream: Stream | None) -> Timeline:
    """Return the timeline of a user's `stream=`, which must be None or a stream of this device."""
    if stream is None:
        return device._default_timeline
    if not isinstance(stream, Stream) or stream._device is not device:
        raise ArgumentError(
            f"stream is {stream!r}; give one from this device's stream()", code=Status.WRONG_CONTEXT
        )
    return stream._timeline


def implicit_stream(device: DeviceBase, operands: Sequence[Tensor] = ()) -> Stream | None:
    """Return the stream for what takes no `stream=`: the one that this thread is capturing, or else None.

    Raises:
        ArgumentError: If an operand is a result of work that was queued beside the capture.
    """
    if not (capture := device._context.hazards.capture_of_this_thread()):
        return None
    for tensor in operands:
        capture.refuse_outside_result(tensor._region(ParameterKind.IN))
    assert isinstance(capture.origin, Timeline)
    return Stream(device, capture.origin)
