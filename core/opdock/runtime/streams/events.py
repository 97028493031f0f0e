"""Events and notifies, which order work between streams."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from opdock.plugin import ArgumentError, CheckError, Status, TimeoutError, Turn
from opdock.runtime import process
from opdock.runtime.context import Context, DeviceBase
from opdock.runtime.execution.commands import HostCall
from opdock.runtime.scheduling.capture import Mark
from opdock.runtime.scheduling.deadlocks import DeadlockWatch, Stall
from opdock.runtime.scheduling.signals import Signal
from opdock.runtime.scheduling.tasks import Task, TaskList, checked_timeout
from opdock.runtime.support.failures import Failure, OwedFailures
from opdock.runtime.support.interrupts import this_thread


class Event:
    """A point in a stream: all the work that was queued there before `Stream.record`."""

    def __init__(
        self,
        device: DeviceBase,
        task: Task | None,
        *,
        times: list[float] | None = None,
        mark: Mark | None = None,
        turn: Turn | None = None,
        owed: OwedFailures | None = None,
    ) -> None:
        self._turn = turn or (task.turns[-1] if task and task.turns else None)
        self._device = device
        self._task = task
        self._times = times
        self._mark = mark
        self._recorder = this_thread.identity
        self._owed = owed.to_this_thread() if owed else None  # after the task, so that none slips between
        """An earlier failure of the recording thread's work, which only another thread has seen."""
        self._has_taken_owed = False

    def query(self) -> bool:
        """Return whether that work is over, without waiting. A failure is left for a wait to raise."""
        self._refuse_if_captured()
        if self._task:
            self._task.timeline.poll()
        is_over = self._task is None or self._task.is_over()
        if is_over:
            self._device._context.host_waited(self._turn)
        return is_over

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait for that work.

        Args:
            timeout: The most seconds to wait, or None for no limit.

        Raises:
            TimeoutError: If the time ran out. The work goes on.
            Error: The failure of that work, if it had one.
        """
        self._refuse_if_captured()
        task, timeout = self._task, checked_timeout(timeout)
        if task and not task.timeline.wait(task, timeout):
            raise expired("the event was not reached", timeout, Status.EVENT_SYNC_TIMEOUT)
        self._device._context.host_waited(self._turn)
        if failure := self._take_owed_failure() or (task and task.failure):
            failure.untold.discard(self._recorder)  # this thread is told in the recording thread's place
            raise failure.report()
        self._device._context.report_findings()

    def elapsed_ms(self, end: "Event") -> float:
        """Wait for this event and for `end`, and return the milliseconds between them.

        Raises:
            ArgumentError: If either was recorded without timing.
        """
        if not isinstance(end, Event) or self._times is None or end._times is None:
            raise ArgumentError(
                "elapsed_ms needs two events from stream.record(timing=True)",
                code=Status.EVENT_WITHOUT_TIMING,
            )
        self.synchronize()
        end.synchronize()
        return (end._times[0] - self._times[0]) * 1e3

    def _take_owed_failure(self) -> Failure | None:
        """Return the earlier failure of the recording thread's work, unless it has been told in another way.

        From then on the failure is this event's alone, so that the thread's later events are free of it.
        """
        if self._owed and self._recorder in self._owed.untold:
            self._has_taken_owed = True
            self._owed.untold.discard(self._recorder)
        return self._owed if self._has_taken_owed else None

    def _refuse_if_captured(self) -> None:
        self._device._context.check_open()
        if self._mark:
            raise self._mark.capture.refusal(
                "the event was recorded during a capture, so it is never reached; "
                "only that capture's streams can wait for it",
                Status.EVENT_CAPTURED,
            )

    def _wait_commands(self) -> Iterator[HostCall]:
        """Yield what makes a stream wait for it and share its failure, which may be nothing."""
        other, turn = self._task, self._turn

        def wait(task: Task) -> None:
            if other:
                with _stalled(Stall(task, lambda: not other.is_over(), lambda: [other.timeline])):
                    task.wait_for(lambda seconds: other.timeline.wait_briefly(other, seconds))
            if turn and task.turn and not task.is_over():
                task.turn.follow(turn)
            if other and other.failure:
                raise other.failure.passed_on()

        def pass_on_owed(task: Task) -> None:
            if failure := self._take_owed_failure():
                raise failure.passed_on()

        if turn or (other and (other.failure or not other.is_over())):
            yield HostCall(name="waiting for an event", action=wait, awaits=other)
        if self._owed:  # on its own, since a backend's queue may do the wait, and knows nothing of this
            yield HostCall(name="waiting for an event", action=pass_on_owed)


@contextmanager
def _stalled(stall: Stall) -> Iterator[None]:
    stall.task.timeline.stall = stall
    try:
        yield
    finally:
        stall.task.timeline.stall = None


def expired(what: str, timeout: float | None, code: int) -> TimeoutError:
    return TimeoutError(
        f"{what} within {timeout} s; the work goes on, so wait again or allow longer", code=code
    )


class Notify:
    """A flag that one stream sets and one other waits for and clears, on any devices.

    Unlike with an event, the wait may be queued first. Two signals with no wait between count as one.
    """

    def __init__(self) -> None:
        self._signal = Signal()

    def _signal_command(self) -> HostCall:
        signal = self._signal
        return HostCall(
            name="signalling a notify", action=lambda task: signal.set(task, None, task.turn), signals=signal
        )

    def _wait_command(self, context: Context, timeout: float | None) -> HostCall:
        def is_taken(task: Task, watch: DeadlockWatch | None, seconds: float) -> bool:
            is_hopeless = context.closed_because and not self._signallers(task)
            if self._signal.take(task, seconds):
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
            watch = DeadlockWatch(process.all_timelines) if context.observer else None
            stall = Stall(
                task,
                lambda: timeout is None and not self._signal.is_set,
                partial(self._signallers, task),
            )
            try:
                with _stalled(stall):
                    has_ended = task.wait_for(partial(is_taken, task, watch), timeout)
            finally:
                task.has_waited = True  # a wait that gives up leaves a late signal to the next one
            if not has_ended:
                raise TimeoutError(
                    f"no signal came within {timeout} s; queue one, or allow longer", code=Status.WAIT_TIMEOUT
                )

        return HostCall(name="waiting for a notify", action=wait, may_stall=True, awaits=self._signal)

    def _signallers(self, task: Task) -> Sequence[TaskList]:
        """Return the other streams that have a signal queued."""
        others = [timeline for timeline in process.all_timelines() if timeline is not task.timeline]
        return [timeline for timeline in others if timeline.has_queued(lambda x: x.signals is self._signal)]
