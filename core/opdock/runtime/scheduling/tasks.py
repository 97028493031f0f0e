"""A task is one queued run of a segment."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from opdock.plugin import ArgumentError, Site, Turn
from opdock.runtime.support.call_sites import Caller, site_of
from opdock.runtime.support.failures import Failure
from opdock.runtime.support.interrupts import WAIT_SLICE

if TYPE_CHECKING:
    from opdock.runtime.execution.commands import Segment
    from opdock.runtime.scheduling.timeline import Timeline


class Task:
    """It is over once `segment` is None. A step that runs on the host is given its task."""

    # These start as the class's, since a replay makes a task and must be quick.
    ticket = 0
    """Its number in the backend's queue, from 1, once it is there."""
    number = 0
    """Its place in its stream, from 1, once a check for hazards has needed that."""
    failure: Failure | None = None
    turns: Sequence[Turn] = ()
    """The observer's, one for each step."""
    has_begun = False
    """Whether its steps have begun to run on the host."""
    stage = 0
    """The step that is running on the host."""

    def __init__(self, timeline: "Timeline", segment: "Segment", caller: Caller) -> None:
        self.timeline = timeline
        self.segment: Segment | None = segment
        self.caller = caller

    @property
    def site(self) -> Site:
        return site_of(self.caller)

    @property
    def turn(self) -> Turn | None:
        return self.turns[self.stage] if self.turns else None

    def is_over(self) -> bool:
        """To its own step, which is still running, this means that it was cancelled."""
        return self.segment is None

    def wait_for(self, attempt: Callable[[float], bool], timeout: float | None = None) -> bool:
        """In one of its steps: wait as `within` does, but not beyond a cancellation."""
        return within(timeout, lambda seconds: self.is_over() or attempt(seconds))

    def abandon(self, first_step: int, failure: Failure) -> None:
        """Skip its steps from this one on, and count what they should have written as damaged."""
        if not self.segment:
            return
        for turn in self.turns[first_step:]:
            turn.skip()
        self.segment.skip_from(first_step, failure, self.turns[-1] if self.turns else None)
        self.failure = failure
        self.segment = None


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
