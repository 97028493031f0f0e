"""Find waits for a notify that can never end."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from opdock.plugin import CheckError

if TYPE_CHECKING:
    from opdock.runtime.tasks import Task
    from opdock.runtime.timeline import Timeline

DAEMON_PATIENCE = 5.0
"""Seconds that daemon threads get to signal. Notebooks and progress bars have some that never will."""

NEVER_ENDS = 107019

_host_waits: dict[threading.Thread, Sequence["Task"]] = {}


class Stall(NamedTuple):
    """A stream's wait with no timeout."""

    task: "Task"
    holds: Callable[[], bool]
    has_queued_signal: Callable[[], bool]


@contextmanager
def host_waiting(tasks: Sequence["Task"], timeout: float | None) -> Iterator[None]:
    thread = threading.current_thread()
    if timeout is None and not _is_ours(thread):
        _host_waits[thread] = tasks
    try:
        yield
    finally:
        _host_waits.pop(thread, None)


class Watch:
    """Asked again and again by a stream that waits."""

    def __init__(self, timelines: Callable[[], Sequence["Timeline"]]) -> None:
        self._timelines = timelines
        self._seen: object = None
        self._since = 0.0

    def check(self, task: "Task") -> None:
        """Raise if the host waits too, and nothing is left that could signal."""
        stalls = self._stalls()
        waiting = {
            thread
            for thread, tasks in list(_host_waits.items())
            if not all(each.is_over() for each in list(tasks))
        }
        # The streams are looked at one after another, so only what is seen twice is so.
        seen, earlier = stalls and waiting and (stalls, waiting), self._seen
        if seen != earlier:
            self._seen, self._since = seen, time.monotonic()
        if not seen or seen != earlier:
            return
        is_circle = all(stall.has_queued_signal() for stall in stalls)
        patient = time.monotonic() - self._since < DAEMON_PATIENCE
        free = [
            t
            for t in threading.enumerate()
            if t not in waiting and not _is_ours(t) and (patient or not t.daemon)
        ]
        if is_circle or not free:
            raise _never_ends(task, stalls, is_circle)

    def _stalls(self) -> list[Stall]:
        """All of them, or none if any stream can still move."""
        stalls = []
        for timeline in self._timelines():
            timeline.poll()
            if (stall := timeline.stall) and stall.holds():
                stalls.append(stall)
            elif not timeline.is_idle:
                return []
        return stalls


def _is_ours(thread: threading.Thread) -> bool:
    return thread.name.startswith("opdock-")


def _never_ends(task: "Task", stalls: Sequence[Stall], is_circle: bool) -> CheckError:
    cause = (
        "each signal is queued behind another wait; queue a signal before a wait"
        if is_circle
        else "the host waits too, and no stream can signal; queue one for each wait before the host waits"
    )
    others = "".join(
        f"\n  {stall.task.timeline.name} waits too, at {stall.task.site[0]}:{stall.task.site[1]}"
        for stall in stalls
        if stall.task is not task
    )
    return CheckError(f"this wait on {task.timeline.name} can never end: {cause}{others}", code=NEVER_ENDS)
