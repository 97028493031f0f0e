"""Find waits for a notify that can never end."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from opdock.plugin import CheckError, Status
from opdock.runtime.scheduling.tasks import Task, TaskList, within

PATIENCE = 5.0
"""Seconds that idle threads get to signal. Notebooks and progress bars have some that never will."""


_host_waits: dict[threading.Thread, Sequence[Task]] = {}


class Stall(NamedTuple):
    """A stream's wait with no timeout."""

    task: Task
    holds: Callable[[], bool]
    releasers: Callable[[], Sequence[TaskList]]
    """The streams whose queued work would end it."""


def wait_on_host(tasks: Sequence[Task], timeout: float | None, attempt: Callable[[float], bool]) -> bool:
    """Wait as `within` does, and meanwhile let the streams know that this thread waits for these tasks."""
    thread = threading.current_thread()
    try:
        if timeout is None and not _is_ours(thread):
            _host_waits[thread] = tasks
        return within(timeout, attempt)
    finally:
        _host_waits.pop(thread, None)


def is_held_up(thread: threading.Thread) -> bool:
    """Return whether the thread can start nothing new until some stream's work ends."""
    return thread in _host_waits or _is_ours(thread) or not thread.is_alive()


class DeadlockWatch:
    """Tells a stream that waits, and that asks again and again, when its wait can never end."""

    def __init__(self, timelines: Callable[[], Sequence[TaskList]]) -> None:
        self._timelines = timelines
        self._seen: object = None
        self._since = 0.0

    def check(self, task: Task) -> None:
        """Raise if the host waits too, and nothing is left that could signal."""
        # First, since a thread may queue a signal and end while the streams are being looked at.
        threads = [thread for thread in threading.enumerate() if thread.is_alive() and not _is_ours(thread)]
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
        releasers = {stall.task.timeline: stall.releasers() for stall in stalls}
        awaited = [
            each.timeline for thread in waiting for each in _host_waits.get(thread, ()) if not each.is_over()
        ]
        if task.timeline not in _closure(awaited, releasers):
            return  # the host may yet signal it, once its own wait has failed
        involved = _closure([task.timeline], releasers)
        is_circle = all(releasers.get(timeline) for timeline in involved)
        is_late = time.monotonic() - self._since > PATIENCE
        free = [thread for thread in threads if thread not in waiting]
        if all(is_late and (is_circle or thread.daemon) for thread in free):
            raise _never_ends(task, [stall for stall in stalls if stall.task.timeline in involved], is_circle)

    def _stalls(self) -> list[Stall]:
        """Return the stalls of all streams, or none if any stream can still move."""
        stalls = []
        for timeline in self._timelines():
            timeline.poll()
            if (stall := timeline.stall) and stall.holds():
                stalls.append(stall)
            elif not timeline.is_idle:
                return []
        return stalls


def _closure(start: Sequence[TaskList], edges: Mapping[TaskList, Sequence[TaskList]]) -> set[TaskList]:
    reached, todo = set(), list(start)
    while todo:
        if (timeline := todo.pop()) not in reached:
            reached.add(timeline)
            todo += edges.get(timeline, ())
    return reached


def _is_ours(thread: threading.Thread) -> bool:
    return thread.daemon and thread.name.startswith("opdock-")


def _never_ends(task: Task, stalls: Sequence[Stall], is_circle: bool) -> CheckError:
    cause = (
        "each signal is queued behind another wait; queue a signal before a wait"
        if is_circle
        else "the host waits too, and no stream can signal; queue one for each wait. "
        "Two with no wait between count as one"
    )
    others = "".join(
        f"\n  {stall.task.timeline.name} waits too, at {stall.task.site[0]}:{stall.task.site[1]}"
        for stall in stalls
        if stall.task is not task
    )
    return CheckError(
        f"this wait on {task.timeline.name} can never end: {cause}{others}", code=Status.WAIT_TIMEOUT
    )
