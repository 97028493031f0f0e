"""Streams."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from opdock.plugin import ArgumentError, Status, StepKind, TensorSpec
from opdock.runtime.execution.commands import Step, Work
from opdock.runtime.memory import transfers
from opdock.runtime.scheduling.capture import Capture, Graph, Mark
from opdock.runtime.scheduling.tasks import Task, checked_timeout
from opdock.runtime.scheduling.timeline import Timeline
from opdock.runtime.streams import copies
from opdock.runtime.streams.events import Event, Notify, expired, timing_step
from opdock.runtime.support.call_sites import call_site, caller
from opdock.runtime.support.interrupts import WithCleanup
from opdock.runtime.tensors.tensor import Tensor

if TYPE_CHECKING:
    from opdock.runtime.device import Device


class Stream:
    """A queue of work that runs in order, apart from the caller and from other streams."""

    def __init__(
        self, device: "Device", timeline: Timeline | None = None, *, is_private: bool = False
    ) -> None:
        self._device = device
        self._context = device._context
        self._timeline = timeline or self._context.new_timeline(self, is_private=is_private)
        self._capture: Capture | None = None

    @property
    def device(self) -> "Device":
        return self._device

    # Work

    def copy(self, target: Tensor | np.ndarray[Any, Any], source: Tensor | npt.ArrayLike) -> None:
        """Queue a copy. An array as the source is read at once; one as the target makes the call wait."""
        transfer = copies.copy(self._device, target, source, is_queued=True)  # this checks the arguments
        if not isinstance(target, np.ndarray):
            self._queue(transfer.as_step())
            return
        self._require_running("copy to an array, which is not a host tensor,", Status.CAPTURED_COPY_TO_ARRAY)
        # Only this thread fills the array, so a call that is interrupted cannot write to it later.
        staging = transfers.empty_on_host(TensorSpec(target.shape, target.dtype))
        step = copies.copy(self._device, staging, source, is_queued=True).as_step()
        Event(self._device, self._queue(step)).synchronize()
        np.copyto(target, staging)

    def memset(self, tensor: Tensor, byte: int) -> None:
        """Queue setting every byte of a tensor."""
        self._queue(copies.memset(self._device, tensor, byte).as_step())

    def call(self, function: Callable[..., object], *args: object) -> None:
        """Queue a call on the host. Later work waits for it. It must not use any device."""
        if not callable(function):
            raise ArgumentError(f"{function!r} is not callable; give a function, and then its arguments")

        def call_back(task: Task) -> None:
            function(*args)

        self._queue(
            Step(f"callback {getattr(function, '__name__', function)}", call_back, kind=StepKind.USER_CODE)
        )

    # Order between streams

    def record(self, *, timing: bool = False) -> Event:
        """An event for the work queued so far. With `timing`, it notes when it is reached."""
        self._context.check_open()
        if timing:
            self._require_running("record an event with timing")
            times: list[float] = []
            return Event(self._device, self._queue(timing_step(times)), times=times)
        with self._context.lock:
            if self._capture:
                return Event(self._device, None, mark=self._capture.mark(self))
        turn = self._timeline.last_turn  # first, so that the task does not come before it
        return Event(self._device, self._timeline.tail(), turn=turn)

    def signal(self, notify: Notify) -> None:
        """Queue setting a notify."""
        if not isinstance(notify, Notify):
            raise ArgumentError(f"cannot signal {notify!r}; give an od.Notify")
        self._queue(notify._signal_step())

    def wait(self, signal: Event | Notify, timeout: float | None = None) -> None:
        """Hold this stream's later work until an event is reached, or a notify set. The caller does not wait.

        A wait for a notify clears it, and fails after `timeout` seconds.
        """
        self._context.check_open()
        if isinstance(signal, Notify):
            self._require_running("wait for a notify")
            self._queue(signal._wait_step(self._context, checked_timeout(timeout)))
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
            self._queue(*signal._wait_steps())

    # The host's waits

    def query(self) -> bool:
        """Whether the work queued so far is over, without waiting. A failure is left for a wait to raise."""
        self._require_running("query a stream")
        turn = self._timeline.last_turn
        self._timeline.poll()
        is_idle = self._timeline.is_idle
        if is_idle:
            self._context.host_waited(turn)
        return is_idle

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait for the work queued so far, for at most `timeout` seconds, and raise if any of it failed."""
        self._require_running("synchronize a stream")
        turn, task = self._timeline.last_turn, self._timeline.tail()
        if not self._timeline.wait(task, checked_timeout(timeout)):
            raise expired("the stream did not finish", timeout, Status.STREAM_SYNC_TIMEOUT)
        self._context.host_waited(turn)
        self._timeline.forget(turn)
        if task and task.failure:
            raise task.failure.report()
        self._context.report_findings()

    # Capture

    def capture(self) -> AbstractContextManager[Graph]:
        """Store the work of this stream, and of those that wait for it, in place of running it.

        Returns:
            A context manager that gives the graph, which can run once the block has ended.
        """
        capture = Capture(self)
        return WithCleanup(self._capturing(capture), capture.stop)

    @contextmanager
    def _capturing(self, capture: Capture) -> Iterator[Graph]:
        context, graph = self._context, Graph(self._device)
        context.check_open()
        with context.lock:
            self._require_running("begin another capture")
            if self._is_default:
                raise ArgumentError(
                    "the default stream cannot be captured; make one with dev.stream()",
                    code=Status.DEFAULT_STREAM_CAPTURED,
                )
            capture.start()
        yield graph
        capture.stop()
        graph._work = context.work(capture.result())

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
            capture.wait(self, mark)

    def _require_running(self, action: str, code: int = Status.STREAM_CAPTURED) -> None:
        self._context.check_open()
        if capture := self._capture:
            raise capture.refusal(f"cannot {action} during its capture; end the capture first", code)

    def _queue(self, *steps: Step) -> Task | None:
        return self._submit(self._context.work(steps))

    def _submit(self, work: Work) -> Task | None:
        context = self._context
        context.check_open()
        if self._capture:
            with context.lock:
                if self._capture:
                    work.check()
                    self._capture.add(self, work, call_site())
                    return None
        if dumper := context.dumper:
            work = dumper.attached_to(work, context)
        if profiler := context.profiler:
            work = profiler.timed(work, self._timeline.name)
        task = self._timeline.submit(work, caller())
        if work.fallbacks:
            with context.lock:
                context.fallbacks.update(work.fallbacks)
        return task
