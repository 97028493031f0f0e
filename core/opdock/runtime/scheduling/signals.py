"""The flag behind a notify, which one stream's thread sets and another's takes."""

import threading

from opdock.plugin import Turn
from opdock.runtime.scheduling.tasks import Task
from opdock.runtime.support.failures import Failure


class Signal:
    """A flag that carries the signaller's turn, and its failure if the signal was skipped."""

    def __init__(self) -> None:
        self.is_set = False
        self.failure: Failure | None = None
        self._turn: Turn | None = None
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)  # only the threads of streams wait on it

    def set(self, failure: Failure | None, turn: Turn | None) -> None:
        with self._lock:
            # Of two signals that count as one, the wait might have taken only the first.
            self._turn = self._turn if self.is_set else turn
            self.is_set, self.failure = True, failure
            self._changed.notify_all()

    def drop_if_skipped(self) -> None:
        """Clear a signal that was cancelled together with its wait, so that it fails no later wait."""
        with self._lock:
            if self.failure:
                self.is_set, self.failure, self._turn = False, None, None

    def take(self, task: Task, seconds: float) -> bool:
        """Wait some seconds for the flag, clear it, and return whether it came."""
        with self._lock:
            if not self._changed.wait_for(lambda: self.is_set, seconds) or task.is_over():
                return False
            task.timeline.stall = None  # before the flag is cleared, when it would seem to hold again
            self.is_set = False
            turn, failure = self._turn, self.failure
        if task.turn and turn and type(turn) is type(task.turn):  # else it is another backend's
            task.turn.follow(turn)
        if failure:
            raise failure.passed_on()
        return True
