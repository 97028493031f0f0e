"""The flag behind a notify, which one stream's thread sets and another's takes.

A failure skips signals and waits at once, out of their order. They are paired off all the same, since a
signal that was left over would let every later wait pass one signal too early.
"""

import threading
from collections import deque

from opdock.plugin import Turn
from opdock.runtime.scheduling.tasks import Task
from opdock.runtime.support.failures import Failure


class Signal:
    """A flag that carries the signaller's turn, and its failure if the signal was skipped."""

    def __init__(self) -> None:
        self.is_set = False
        self.failure: Failure | None = None
        self.skipped_waits: deque[Failure] = deque()
        """For each wait that was skipped before its signal came, the failure that skipped it."""
        self._merged_signals = 0
        """How many skipped signals found the flag set already. Only skipped waits take these."""
        self._turn: Turn | None = None
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)  # only the threads of streams wait on it

    def set(self, task: Task, failure: Failure | None, turn: Turn | None) -> None:
        """Set the flag, unless a skipped wait takes this task's signal. A skipped one has a `failure`."""
        with self._lock:
            while self.skipped_waits:
                # Once the user knows of the failure, a new signal is meant for a new wait.
                if task.queued_at < self.skipped_waits.popleft().reported_at:
                    return
            self._merged_signals += bool(self.is_set and failure)
            # Of two signals that count as one, the wait might have taken only the first.
            self._turn = self._turn if self.is_set else turn
            self.is_set, self.failure = True, failure
            self._changed.notify_all()

    def skip_wait(self, task: Task, failure: Failure) -> None:
        """Take the signal of a wait that a failure skips, now or when it comes."""
        with self._lock:
            if task.has_waited:
                return
            task.has_waited = True
            if self.is_set:
                self.is_set, self.failure, self._turn = False, None, None
            elif self._merged_signals:
                self._merged_signals -= 1
            else:
                self.skipped_waits.append(failure)

    def take(self, task: Task, seconds: float) -> bool:
        """Wait some seconds for the flag, clear it, and return whether it came."""
        with self._lock:
            if not self._changed.wait_for(lambda: self.is_set, seconds) or task.has_waited:
                return False
            task.timeline.stall = None  # before the flag is cleared, when it would seem to hold again
            self.is_set, task.has_waited = False, True
            turn, failure = self._turn, self.failure
            if not failure:
                self._merged_signals = 0
        if task.turn and turn and type(turn) is type(task.turn):  # else it is another backend's
            task.turn.follow(turn)
        if failure:
            raise failure.passed_on()
        return True
