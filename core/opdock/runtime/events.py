"""Events and notifies, which order work between streams."""

import threading
import time
from functools import partial
from typing import TYPE_CHECKING

from opdock.plugin import ArgumentError, LaunchError, TimeoutError
from opdock.runtime import process
from opdock.runtime.context import Context
from opdock.runtime.failures import Failure
from opdock.runtime.tasks import Task, checked_timeout
from opdock.runtime.work import Step

if TYPE_CHECKING:
    from opdock.runtime.capture import Mark
    from opdock.runtime.device import Device


class Event:
    """A point in a stream: all the work that was queued there before `Stream.record`."""

    def __init__(
        self,
        device: "Device",
        task: Task | None,
        *,
        times: list[float] | None = None,
        mark: "Mark | None" = None,
    ) -> None:
        self._device = device
        self._task = task
        self._times = times
        self._mark = mark

    def query(self) -> bool:
        """Whether that work is over, without waiting. A failure is left for a wait to raise."""
        self._require_real()
        if self._task:
            self._task.timeline.poll()
        return self._task is None or self._task.is_over()

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait for that work, for at most `timeout` seconds, and raise if it failed."""
        self._require_real()
        task, timeout = self._task, checked_timeout(timeout)
        if task and not task.timeline.wait(task, timeout):
            raise expired("the event was not reached", timeout, 507047)
        if task and task.failure:
            raise task.failure.report()

    def elapsed_ms(self, end: "Event") -> float:
        """The milliseconds from this event to `end`. Waits for both, which must be recorded with timing."""
        if not isinstance(end, Event) or self._times is None or end._times is None:
            raise ArgumentError("elapsed_ms needs two events from stream.record(timing=True)", code=107006)
        self.synchronize()
        end.synchronize()
        return (end._times[0] - self._times[0]) * 1e3

    def _require_real(self) -> None:
        self._device._context.check_open()
        if self._mark:
            raise self._mark.capture.refusal(
                "the event was recorded during a capture, so it is never reached; "
                "only that capture's streams can wait for it",
                107028,
            )

    def _wait_steps(self) -> list[Step]:
        other = self._task
        if other is None or (other.is_over() and not other.failure):
            return []

        def wait(task: Task) -> None:
            task.wait_for(lambda seconds: other.timeline.wait_briefly(other, seconds))
            if other.failure:
                raise other.failure.passed_on()

        return [Step("waiting for an event", wait)]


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
        self._changed = threading.Condition()
        self._is_set = False
        self._failure: Failure | None = None

    def _signal_step(self) -> Step:
        return Step("signalling a notify", lambda task: self._set(None), on_skip=self._set)

    def _wait_step(self, context: Context, timeout: float | None) -> Step:
        def is_taken(task: Task, seconds: float) -> bool:
            is_hopeless = context.closed_because and not self._is_signalled_elsewhere(task)
            if self._take(task, seconds):
                return True
            if is_hopeless:
                raise LaunchError(
                    "the device was closed, and no stream signals it; queue a signal for each wait"
                )
            return False

        def wait(task: Task) -> None:
            if not task.wait_for(partial(is_taken, task), timeout):
                raise TimeoutError(
                    f"no signal came within {timeout} s; queue one, or allow longer", code=107019
                )

        return Step("waiting for a notify", wait, may_stall=True)

    def _is_signalled_elsewhere(self, task: Task) -> bool:
        others = [timeline for timeline in process.all_timelines() if timeline is not task.timeline]
        return any(timeline.has_queued(lambda step: step.on_skip == self._set) for timeline in others)

    def _set(self, failure: Failure | None) -> None:
        """A signal that was skipped passes its stream's failure on."""
        with self._changed:
            self._is_set, self._failure = True, failure
            self._changed.notify_all()

    def _take(self, task: Task, seconds: float) -> bool:
        with self._changed:
            if not self._changed.wait_for(lambda: self._is_set, seconds) or task.is_over():
                return False
            self._is_set = False
            if self._failure:
                raise self._failure.passed_on()
            return True
