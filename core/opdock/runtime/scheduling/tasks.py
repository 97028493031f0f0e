"""A task is one queued submission, and a task list is what a stream has left to do."""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

from opdock.plugin import ArgumentError, Binding, Launch, ParameterKind, Site, Turn
from opdock.runtime.execution.commands import Command, HostCall, KernelLaunch
from opdock.runtime.execution.executable import Executable
from opdock.runtime.memory.leases import Lease, Region
from opdock.runtime.support.call_sites import OUR_FILES, site_of, users_frame
from opdock.runtime.support.failures import Failure, OwedFailures
from opdock.runtime.support.interrupts import WAIT_SLICE, this_thread

Submission = tuple[Executable, list[Binding], bytes, Any]
"""An executable with no parts, its bindings and scalars, and its batch, or None if it runs on the host."""
OWN_FRAMES = 3
"""The frames that are always ours when a task is made: its own, `Timeline.submit`, and that one's caller."""


class Task:
    """A submission that a stream has accepted. It is over once its `submission` is None."""

    # These start as the class's, since every queued call makes a task and must be quick.
    ticket = 0
    """Its number in the backend's queue, from 1, once it is there."""
    number = 0
    """Its place in its stream, from 1, once a check for hazards has needed that."""
    failure: Failure | None = None
    refusal: Exception | None = None
    """What the backend's queue raised in place of taking its batch. The task fails with that in its turn."""
    turns: Sequence[Turn] = ()
    """The observer's turns, one for each command."""
    has_begun = False
    """Whether its commands have begun to run on the host."""
    stage = 0
    """The position of the command that is running on the host."""
    queued_at = 0
    """When its stream accepted it, by `time.monotonic_ns`. A task that is one batch may lack this."""
    has_waited = False
    """Whether its wait for a notify has taken a signal, has given up or was skipped."""

    def __init__(self, timeline: "TaskList", submission: Submission) -> None:
        self.timeline = timeline
        self.submission: Submission | None = submission
        self.submitter = this_thread.identity
        try:
            frame = sys._getframe(OWN_FRAMES)
        except ValueError:  # the call came straight from C, as a bare thread's target does
            frame = sys._getframe()
        self._code = code = frame.f_code
        if code.co_filename.startswith(OUR_FILES):
            frame = users_frame(frame)
            self._code = frame.f_code
        self._offset = frame.f_lasti

    @property
    def site(self) -> Site:
        """The file and line of the user's call that made it."""
        return site_of(self._code, self._offset)

    @property
    def turn(self) -> Turn | None:
        return self.turns[self.stage] if self.turns else None

    @property
    def commands(self) -> Sequence[Command]:
        """Its commands, or none once it is over."""
        return submission[0].commands if (submission := self.submission) else ()

    def is_over(self) -> bool:
        """Return whether it has ended. To one of its own commands, that means that it was cancelled."""
        return self.submission is None

    def wait_for(self, attempt: Callable[[float], bool], timeout: float | None = None) -> bool:
        """Wait inside one of its commands as `within` does, but not beyond a cancellation."""
        return within(timeout, lambda seconds: self.is_over() or attempt(seconds))

    def run_on_host(self) -> tuple[int, BaseException] | None:
        """Run its commands on this thread. Return the position of one that fails, with the cause."""
        if not (submission := self.submission):
            return None
        if refusal := self.refusal:
            self.refusal = None
            return 0, refusal
        executable, bindings, scalars, _ = submission
        for position, command in enumerate(executable.commands):
            try:
                self.has_begun, self.stage = True, position
                if self.is_over():
                    break
                if isinstance(command, KernelLaunch):
                    launch = command.unbound().bound(bindings, scalars)
                    action = partial(self.timeline.launch_now, self, launch)
                else:
                    assert isinstance(command, HostCall)
                    action = partial(command.action, self, *command.regions(bindings))
                start = time.monotonic_ns()
                if self.turn:
                    self.turn.run(action, self.is_over)
                else:
                    action()
                if executable.times is not None:
                    executable.times[position] = start, time.monotonic_ns()
            except BaseException as error:  # nobody else can report it: this is the stream's own thread
                return position, error
        return None

    def abandon(self, first: int, failure: Failure) -> None:
        """Skip its commands from this one on, and count what they should have written as damaged."""
        if not (submission := self.submission):
            return
        for turn in self.turns[first:]:
            turn.skip()
        for command in self.commands[first:]:
            if command.signals:
                command.signals.set(self, failure, self.turns[-1] if self.turns else None)
            if command.awaits and not isinstance(command.awaits, Task):
                command.awaits.skip_wait(self, failure)
            for lease, start, stop, access, _ in command.regions(submission[1]):
                if access is not ParameterKind.IN:
                    lease.mark_damaged(start, stop, failure)
        self.failure = failure
        self.submission = None


class TaskList:
    """The unfinished tasks of one stream, and what others may ask of them. `Timeline` runs them.

    A private one belongs to one of a model's runs at a time. Only a wait for that very stream raises
    its failure, and its memory is nobody else's.
    """

    def __init__(self, name: str, is_private: bool) -> None:
        self.name = name
        self.is_private = is_private
        self.stall: Any = None
        """The `Stall` of a wait with no timeout, while the stream is in one."""
        self._lock = threading.RLock()
        self._pending: deque[Task] = deque()
        self._last: Task | None = None
        self._failure: Failure | None = None
        self.owed = OwedFailures()

    def poll(self) -> None:
        """Let go of the work that has finished."""
        raise NotImplementedError

    def wait(self, task: Task | None, timeout: float | None = None) -> bool:
        """Return whether the task ended in time, however it did. Ctrl-C cancels the stream's work."""
        raise NotImplementedError

    def wait_briefly(self, task: Task, seconds: float) -> bool:
        """Wait once for the stream to move, and return whether the task is over."""
        raise NotImplementedError

    def launch_now(self, task: Task, launch: Launch) -> None:
        """Make a launch from inside one of the task's host calls, and wait for it."""
        raise NotImplementedError

    @property
    def is_idle(self) -> bool:
        return not self._pending

    @property
    def unreported_failure(self) -> Failure | None:
        failure = self._failure
        return failure if failure and not failure.reported else None

    def dismiss_seen_failure(self) -> None:
        """Drop a failure that a wait has raised already, on another stream that it reached."""
        if (failure := self.unreported_failure) and not failure.is_unseen:
            failure.mark_reported()

    def tail(self) -> Task | None:
        """Return the task that stands for all work so far, or None if all went well and is over."""
        with self._lock:
            return self._last if self._pending or self.unreported_failure else None

    def unnumbered_tasks(self) -> list[Task]:
        """Return the pending tasks that no check for hazards has seen, oldest first."""
        with self._lock:
            return [*takewhile(lambda task: not task.number, reversed(self._pending))][::-1]

    def last_user(self, region: Region) -> Task | None:
        """Return the last task that the host must wait for before it accesses the region."""
        return self._last_with(lambda executable, bindings: executable.conflicts_with(bindings, region))

    def last_holder(self, lease: Lease | None) -> Task | None:
        return self._last_with(lambda _, bindings: any(binding[2] is lease for binding in bindings))

    def has_queued(self, holds: Callable[[Command], bool]) -> bool:
        return bool(self._last_with(lambda executable, _: any(map(holds, executable.commands))))

    def _last_with(self, holds: Callable[[Executable, list[Binding]], bool]) -> Task | None:
        with self._lock:
            tasks = reversed(self._pending)
            return next((task for task in tasks if task.submission and holds(*task.submission[:2])), None)


def within(timeout: float | None, attempt: Callable[[float], bool]) -> bool:
    """Repeat an attempt that blocks for at most the seconds it is given. False means that time ran out."""
    deadline = None if timeout is None else time.monotonic() + timeout
    while True:
        left = WAIT_SLICE if deadline is None else deadline - time.monotonic()
        if attempt(max(min(left, WAIT_SLICE), 0)):
            return True
        if left <= 0:
            return False


def checked_timeout(timeout: float | None) -> float | None:
    if timeout is not None and not (
        isinstance(timeout, int | float) and 0 < timeout <= threading.TIMEOUT_MAX
    ):
        raise ArgumentError(f"timeout is {timeout!r}; give seconds above 0, or None to wait for ever")
    return timeout
