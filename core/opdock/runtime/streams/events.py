"""Events and notifies, which order work between streams."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from opdock.plugin import ArgumentError, CheckError, Status, TimeoutError, Turn
from opdock.runtime import process
from opdock.runtime.context import Context
from opdock.runtime.execution.commands import Step
from opdock.runtime.scheduling.deadlocks import Stall, Watch
from opdock.runtime.scheduling.tasks import Task, checked_timeout
from opdock.runtime.scheduling.timeline import Timeline
from opdock.runtime.support.failures import Failure

if TYPE_CHECKING:
    from opdock.runtime.device import Device
    from opdock.runtime.scheduling.capture import Mark


class Event:
    """A point in a stream: all the work that was queued there before `Stream.record`."""

    def __init__(
        self,
        device: "Device",
        task: Task | None,
        *,
        times: list[float] | None = None,
        mark: "Mark | None" = None,
        turn: Turn | None = None,
    ) -> None:
        self._turn = turn or (task.turns[-1] if task and task.turns else None)
        self._device = device
        self._task = task
        self._times = times
        self._mark = mark

    def query(self) -> bool:
        """Whether that work is over, without waiting. A failure is left for a wait to raise."""
        self._require_real()
        if self._task:
            self._task.timeline.poll()
        is_over = self._task is None or self._task.is_over()
        if is_over:
            self._device._context.host_waited(self._turn)
        return is_over

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait for that work, for at most `timeout` seconds, and raise if it failed."""
        self._require_real()
        task, timeout = self._task, checked_timeout(timeout)
        if task and not task.timeline.wait(task, timeout):
            raise expired("the event was not reached", timeout, Status.EVENT_SYNC_TIMEOUT)
        self._device._context.host_waited(self._turn)
        if task and task.failure:
            raise task.failure.report()
        self._device._context.report_findings()

    def elapsed_ms(self, end: "Event") -> float:
        """The milliseconds from this event to `end`. Waits for both, which must be recorded with timing."""
        if not isinstance(end, Event) or self._times is None or end._times is None:
            raise ArgumentError(
                "elapsed_ms needs two events from stream.record(timing=True)",
                code=Status.EVENT_WITHOUT_TIMING,
            )
        self.synchronize()
        end.synchronize()
        return (end._times[0] - self._times[0]) * 1e3

    def _require_real(self) -> None:
        self._device._context.check_open()
        if self._mark:
            raise self._mark.capture.refusal(
                "the event was recorded during a capture, so it is never reached; "
                "only that capture's streams can wait for it",
                Status.EVENT_CAPTURED,
            )

    def _wait_steps(self) -> list[Step]:
        other, turn = self._task, self._turn
        if not turn and (other is None or (other.is_over() and not other.failure)):
            return []

        def wait(task: Task) -> None:
            if other:
                with _stalled(Stall(task, lambda: not other.is_over(), lambda: [other.timeline])):
                    task.wait_for(lambda seconds: other.timeline.wait_briefly(other, seconds))
            if turn and task.turn and not task.is_over():
                task.turn.follow(turn)
            if other and other.failure:
                raise other.failure.passed_on()

        return [Step("waiting for an event", wait, awaits=other)]


@contextmanager
def _stalled(stall: Stall) -> Iterator[None]:
    stall.task.timeline.stall = stall
    try:
        yield
    finally:
        stall.task.timeline.stall = None


def timing_step(times: list[float]) -> Step:
    return Step("recording an event", lambda task: times.append(time.perf_counter()))


def expired(what: str, timeout: float | None, code: int) -> TimeoutError:
    return TimeoutError(
        f"{what} within {timeout} s; the work goes on, so wait again or allow longer", code=code
    )


class Notify:
    """A flag that one stream sets and one other waits for and clears, on any devices.

    Unlike with an event, the wait may be queued first. Two signals with no wait between count as one.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)  # only the threads of streams wait on it
        self._is_set = False
        self._failure: Failure | None = None
        self._turn: Turn | None = None

    def _signal_step(self) -> Step:
        return Step(
            "signalling a notify", lambda task: self._set(None, task.turn), on_skip=self._set, signals=self
        )

    def _wait_step(self, context: Context, timeout: float | None) -> Step:
        def is_taken(task: Task, watch: Watch | None, seconds: float) -> bool:
            is_hopeless = context.closed_because and not self._signallers(task)
            if self._take(task, seconds):
                return True
            if is_hopeless:
                raise CheckError(
                    "this wait can never end: the device was closed, and no stream signals it; "
                    "queue a signal for each wait",
                    code=Status.WAIT_TIMEOUT,
                )
            if watch:
                watch.check(task)
            return False

        def wait(task: Task) -> None:
            watch = Watch(process.all_timelines) if context.observer else None
            stall = Stall(
                task,
                lambda: timeout is None and not self._is_set,
                partial(self._signallers, task),
            )
            with _stalled(stall):
                if not task.wait_for(partial(is_taken, task, watch), timeout):
                    raise TimeoutError(
                        f"no signal came within {timeout} s; queue one, or allow longer",
                        code=Status.WAIT_TIMEOUT,
                    )

        return Step("waiting for a notify", wait, may_stall=True, awaits=self)

    def _signallers(self, task: Task) -> list[Timeline]:
        """The other streams that have a signal queued."""
        others = [timeline for timeline in process.all_timelines() if timeline is not task.timeline]
        return [timeline for timeline in others if timeline.has_queued(lambda step: step.signals is self)]

    def _set(self, failure: Failure | None, turn: Turn | None) -> None:
        """A signal that was skipped passes its stream's failure on."""
        with self._lock:
            # Of two signals that count as one, the wait might have taken only the first.
            self._turn = self._turn if self._is_set else turn
            self._is_set, self._failure = True, failure
            self._changed.notify_all()

    def _drop_skipped_signal(self) -> None:
        """Clear a signal that was cancelled together with its wait, so that it fails no later wait."""
        with self._lock:
            if self._failure:
                self._is_set, self._failure, self._turn = False, None, None

    def _take(self, task: Task, seconds: float) -> bool:
        with self._lock:
            if not self._changed.wait_for(lambda: self._is_set, seconds) or task.is_over():
                return False
            task.timeline.stall = None  # before the flag is cleared, when it would seem to hold again
            self._is_set = False
            turn, failure = self._turn, self._failure
        if task.turn and turn and type(turn) is type(task.turn):  # else it is another backend's
            task.turn.follow(turn)
        if failure:
            raise failure.passed_on()
        return True
