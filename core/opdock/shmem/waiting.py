"""Waits that see why they cannot end, and say so. Each PE keeps its status where the others can read it."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from opdock.plugin import AtomicOp, Status, TimeoutError
from opdock.runtime import process
from opdock.runtime.scheduling.deadlocks import is_held_up
from opdock.runtime.scheduling.tasks import Task
from opdock.runtime.support.call_sites import call_site
from opdock.shmem import segments
from opdock.shmem.errors import JobError
from opdock.shmem.segments import MAX_WATCHED, State, decoded, encoded
from opdock.shmem.transports.base import Delivery, Transport, fetched

QUICK_POLLS = 30
YIELDING_SECONDS = 0.001
"""After this long, a wait sleeps between polls, for a tenth of its age and at most this long."""
CHECK_SECONDS = 0.1
DEADLOCK_SECONDS = 1.0
PES_SHOWN = 16


class Need(NamedTuple):
    """What a wait is for."""

    text: str
    """It follows "PE 2 waits"."""
    watched: range = range(0)
    awaited: Callable[[], list[int]] | None = None
    """The PEs that must all act first, if they are known."""
    task: Task | None = None
    is_timed: bool = True


class Waiter:
    def __init__(self, transport: Transport, timeout: float | None) -> None:
        self.delivery: Delivery = transport
        self.status = segments.status_of(transport.segment)
        self.collectives = 0
        """How many times this PE has met others in a collective."""
        self._transport = transport
        self._timeout = timeout
        self._culprit = transport.segment[segments.CULPRIT :][:8].data.cast("q")
        self._needs: dict[threading.Thread, Need] = {}
        self._tested: list[range] = []
        self._lock = threading.Lock()

    def status_of(self, pe: int) -> np.void:
        status: np.void = fetched(self._transport, pe, 0, segments.STATUS)[0]
        return status

    def until(self, is_over: Callable[[], object], describe: Callable[[], Need]) -> None:
        """`describe` is called only if the wait lasts."""
        for _ in range(QUICK_POLLS):
            if is_over():
                return
            os.sched_yield()
        need, start = describe(), time.monotonic()
        checked, picture = start, _Picture(start, None)
        with self.announced(need):
            while not is_over() and not (need.task and need.task.is_over()):
                self.status["polls"] += 1
                if (age := (now := time.monotonic()) - start) < YIELDING_SECONDS:
                    os.sched_yield()
                    continue
                time.sleep(min(age / 10, YIELDING_SECONDS))
                if now - checked > CHECK_SECONDS:
                    checked = now
                    try:
                        picture = self._look_around(need, age, picture)
                    except JobError:
                        if not is_over():  # a PE may have done its part just before it left
                            raise

    @contextmanager
    def announced(self, need: Need) -> Iterator[None]:
        thread, (file, line) = threading.current_thread(), need.task.site if need.task else call_site()
        self._publish(thread, need._replace(text=f"waits {need.text}, at {os.path.basename(file)}:{line}"))  # noqa: PTH119
        try:
            yield
        finally:
            self._publish(thread, None)

    def tested(self, watched: range) -> None:
        """A look at these bytes found nothing yet, and is likely to be repeated."""
        with self._lock:
            if watched not in self._tested:
                self._tested = _few([*self._tested, watched])
                self._watch()
            self.status["polls"] += 1

    def enter_collective(self) -> None:
        """Count a collective, and forget earlier tests, whose bytes may now come to hold other data."""
        self.collectives += 1
        if self._tested:
            with self._lock:
                self._tested = []
                self._watch()

    def require_healthy_job(self) -> None:
        if pe := self._culprit[0]:
            raise JobError(f"the job has failed: PE {pe - 1} {decoded(self.status_of(pe - 1)['text'])}")

    def require_present(self, need: Need) -> None:
        if need.awaited is None:
            return
        for pe in need.awaited():
            # It is asked for again, since it may have done its part just before it left.
            if (status := self.status_of(pe))["state"] == State.ENDED and pe in need.awaited():
                raise JobError(
                    f"PE {pe} {decoded(status['text'])}, but PE {self._transport.me} waits for it {need.text}"
                )

    def leave(self, state: State, text: str) -> None:
        with self._lock:
            self.status["text"] = encoded(text)
            self._transport.refresh()
            self.status["state"] = state
        for pe in range(self._transport.n_pes) if state is State.FAILED else ():
            self._transport.atomic(pe, segments.CULPRIT, AtomicOp.COMPARE_SWAP, 8, self._transport.me + 1, 0)

    def _publish(self, thread: threading.Thread, need: Need | None) -> None:
        with self._lock:
            if need:
                self._needs[thread] = need
            else:
                self._needs.pop(thread, None)
            needs, status = list(self._needs.values()), self.status
            if status["state"] > State.WAITING:
                return
            status["serial"] += 1
            status["is_stuck"] = False
            self._tested = []
            self._watch()
            status["text"] = encoded(", and ".join(each.text for each in needs))
            status["state"] = State.WAITING if needs else State.RUNNING

    def _watch(self) -> None:
        ranges = _few([*self._tested, *(need.watched for need in self._needs.values() if need.watched)])
        unused = [(0, 0)] * (MAX_WATCHED - len(ranges))
        # In one copy, so that no PE reads a new start with an old stop.
        self.status["watched"] = np.array([*((each.start, each.stop) for each in ranges), *unused])

    def _look_around(self, need: Need, age: float, picture: "_Picture") -> "_Picture":
        self.require_healthy_job()
        self.require_present(need)
        me, awaited = self._transport.me, need.awaited() if need.awaited else []
        self.status["is_stuck"] = self._is_stuck()
        if need.is_timed and self._timeout and age > self._timeout:
            whom = f" for PE {', '.join(map(str, awaited[:PES_SHOWN]))}" if awaited else ""
            raise TimeoutError(
                f"PE {me} has waited{whom} for {self._timeout:g} s; look at what the PEs do, "
                f"or raise OPDOCK_SHMEM_TIMEOUT{self._overview(awaited)}",
                code=Status.SHMEM_TIMEOUT,
            )
        # The PEs are looked at one after another, so only what stays the same for a while is so.
        if (serials := self._stuck_serials()) != picture.serials:
            return _Picture(time.monotonic(), serials)
        if serials and time.monotonic() - picture.since > DEADLOCK_SECONDS:
            raise JobError(
                f"PE {me} would wait for ever, since no PE is left that could act{self._overview(awaited)}"
            )
        return picture

    def _stuck_serials(self) -> list[int] | None:
        serials = []
        for pe in range(self._transport.n_pes):
            status = self.status_of(pe)
            if status["state"] != State.ENDED and not status["is_stuck"]:
                return None
            serials.append(int(status["serial"]))
        return serials

    def _is_stuck(self) -> bool:
        needs = dict(self._needs)
        waiting = {need.task.timeline for need in needs.values() if need.task}
        for timeline in process.all_timelines():
            timeline.poll()
            if not timeline.is_idle and timeline not in waiting:
                return False
        return not self.delivery.is_busy and all(
            thread in needs or is_held_up(thread) for thread in threading.enumerate()
        )

    def _overview(self, awaited: list[int]) -> str:
        shown = [*dict.fromkeys([self._transport.me, *awaited, *range(self._transport.n_pes)])][:PES_SHOWN]
        texts = {pe: decoded(self.status_of(pe)["text"]) for pe in sorted(shown)}
        return "".join(
            f"\n  PE {pe} {text or 'is running, in no wait of SHMEM'}" for pe, text in texts.items()
        )


class _Picture(NamedTuple):
    since: float
    serials: list[int] | None


def _few(ranges: list[range]) -> list[range]:
    """As many as a status holds. If there are more, one range spans the oldest."""
    if len(ranges) <= MAX_WATCHED:
        return ranges
    oldest, newest = ranges[: 1 - MAX_WATCHED], ranges[1 - MAX_WATCHED :]
    return [range(min(each.start for each in oldest), max(each.stop for each in oldest)), *newest]
