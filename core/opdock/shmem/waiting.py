"""Wait for other PEs, and detect failures, deadlocks and timeouts meanwhile.

Each PE keeps its status where the others can read it, so an error can say what every PE is doing.
"""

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
from opdock.shmem.segments import MAX_WATCHED, State, decode_text, encode_text
from opdock.shmem.transports.base import Delivery, Transport, fetch_array

QUICK_POLLS = 30
YIELDING_SECONDS = 0.001
"""After this long, a wait sleeps between polls, for a tenth of its age and at most this long."""
CHECK_SECONDS = 0.1
DEADLOCK_SECONDS = 1.0
PES_SHOWN = 16


class WaitReason(NamedTuple):
    """What a wait is for, as the other PEs and error messages see it."""

    text: str
    """The words that follow "PE 2 waits" in a message."""
    watched: range = range(0)
    """The offsets of the bytes whose change could end the wait."""
    awaited: Callable[[], list[int]] | None = None
    """A function that gives the PEs that must all act first, if they are known."""
    task: Task | None = None
    """The stream's task that waits, if it is not the program's own thread."""
    is_timed: bool = True


class Waiter:
    """The polling loop of all of a PE's waits, and the writer of its status record."""

    def __init__(self, transport: Transport, timeout: float | None) -> None:
        self.delivery: Delivery = transport
        self.status = segments.status_of(transport.segment)
        self.collectives = 0
        """The number of collective barriers that this PE has entered."""
        self._transport = transport
        self._timeout = timeout
        self._first_failed = transport.segment[segments.FIRST_FAILED_PE :][:8].data.cast("q")
        self._reasons: dict[threading.Thread, WaitReason] = {}
        self._tested: list[range] = []
        self._lock = threading.Lock()

    def status_of(self, pe: int) -> np.void:
        """Return a copy of a PE's status record."""
        status: np.void = fetch_array(self._transport, pe, 0, segments.STATUS)[0]
        return status

    def until(self, is_over: Callable[[], object], describe: Callable[[], WaitReason]) -> None:
        """Poll until `is_over()` is true. `describe` is called only if the wait lasts."""
        for _ in range(QUICK_POLLS):
            if is_over():
                return
            os.sched_yield()
        reason, start = describe(), time.monotonic()
        checked, snapshot = start, _StuckSnapshot(start, None)
        with self.announce(reason):
            while not is_over() and not (reason.task and reason.task.is_over()):
                self.status["polls"] += 1
                if (age := (now := time.monotonic()) - start) < YIELDING_SECONDS:
                    os.sched_yield()
                    continue
                time.sleep(min(age / 10, YIELDING_SECONDS))
                if now - checked > CHECK_SECONDS:
                    checked = now
                    try:
                        snapshot = self._check_for_failures(reason, age, snapshot)
                    except JobError:
                        if not is_over():  # a PE may have done its part just before it left
                            raise

    @contextmanager
    def announce(self, reason: WaitReason) -> Iterator[None]:
        """Show the other PEs that this thread waits, and why, for the length of a `with` block."""
        thread, (file, line) = threading.current_thread(), reason.task.site if reason.task else call_site()
        text = f"waits {reason.text}, at {os.path.basename(file)}:{line}"  # noqa: PTH119
        self._publish_wait(thread, reason._replace(text=text))
        try:
            yield
        finally:
            self._publish_wait(thread, None)

    def note_test(self, watched: range) -> None:
        """Tell the other PEs that this one has tested these bytes, and is likely to do so again."""
        with self._lock:
            if watched not in self._tested:
                self._tested = _merge_oldest([*self._tested, watched])
                self._publish_watched()
            self.status["polls"] += 1

    def enter_collective(self) -> None:
        """Count a collective, and forget earlier tests, whose bytes may now come to hold other data."""
        self.collectives += 1
        if self._tested:
            with self._lock:
                self._tested = []
                self._publish_watched()

    def require_healthy_job(self) -> None:
        if pe := self._first_failed[0]:
            raise JobError(f"the job has failed: PE {pe - 1} {decode_text(self.status_of(pe - 1)['text'])}")

    def require_awaited_pes(self, reason: WaitReason) -> None:
        """Raise `JobError` if a PE that the wait depends on has left the job."""
        if reason.awaited is None:
            return
        for pe in reason.awaited():
            # It is asked for again, since it may have done its part just before it left.
            if (status := self.status_of(pe))["state"] == State.ENDED and pe in reason.awaited():
                raise JobError(
                    f"PE {pe} {decode_text(status['text'])}, "
                    f"but PE {self._transport.me} waits for it {reason.text}"
                )

    def publish_exit(self, state: State, text: str) -> None:
        """Tell the other PEs that this one has ended or failed. `text` follows "PE 2" in a message."""
        with self._lock:
            self.status["text"] = encode_text(text)
            self._transport.refresh()
            self.status["state"] = state
        for pe in range(self._transport.n_pes) if state is State.FAILED else ():
            self._transport.atomic(
                pe, segments.FIRST_FAILED_PE, AtomicOp.COMPARE_SWAP, 8, self._transport.me + 1, 0
            )

    def _publish_wait(self, thread: threading.Thread, reason: WaitReason | None) -> None:
        with self._lock:
            if reason:
                self._reasons[thread] = reason
            else:
                self._reasons.pop(thread, None)
            reasons, status = list(self._reasons.values()), self.status
            if status["state"] > State.WAITING:
                return
            status["serial"] += 1
            status["is_stuck"] = False
            self._tested = []
            self._publish_watched()
            status["text"] = encode_text(", and ".join(each.text for each in reasons))
            status["state"] = State.WAITING if reasons else State.RUNNING

    def _publish_watched(self) -> None:
        ranges = _merge_oldest(
            [*self._tested, *(reason.watched for reason in self._reasons.values() if reason.watched)]
        )
        unused = [(0, 0)] * (MAX_WATCHED - len(ranges))
        # In one copy, so that no PE reads a new start with an old stop.
        self.status["watched"] = np.array([*((each.start, each.stop) for each in ranges), *unused])

    def _check_for_failures(
        self, reason: WaitReason, age: float, snapshot: "_StuckSnapshot"
    ) -> "_StuckSnapshot":
        """Raise if the job has failed, timed out or deadlocked. Return the snapshot for the next check."""
        self.require_healthy_job()
        self.require_awaited_pes(reason)
        me, awaited = self._transport.me, reason.awaited() if reason.awaited else []
        self.status["is_stuck"] = self._is_stuck()
        if reason.is_timed and self._timeout and age > self._timeout:
            whom = f" for PE {', '.join(map(str, awaited[:PES_SHOWN]))}" if awaited else ""
            raise TimeoutError(
                f"PE {me} has waited{whom} for {self._timeout:g} s; look at what the PEs do, "
                f"or raise OPDOCK_SHMEM_TIMEOUT{self._describe_pes(awaited)}",
                code=Status.SHMEM_TIMEOUT,
            )
        # The PEs are looked at one after another, so only a snapshot that lasts proves a deadlock.
        if (serials := self._stuck_serials()) != snapshot.serials:
            return _StuckSnapshot(time.monotonic(), serials)
        if serials and time.monotonic() - snapshot.since > DEADLOCK_SECONDS:
            raise JobError(
                f"PE {me} would wait for ever, since no PE is left that could act"
                f"{self._describe_pes(awaited)}"
            )
        return snapshot

    def _stuck_serials(self) -> list[int] | None:
        """Return the serial number of each PE's status if all are stuck or have ended, and otherwise None."""
        serials = []
        for pe in range(self._transport.n_pes):
            status = self.status_of(pe)
            if status["state"] != State.ENDED and not status["is_stuck"]:
                return None
            serials.append(int(status["serial"]))
        return serials

    def _is_stuck(self) -> bool:
        """Return whether no thread, stream or transfer of this process can act by itself."""
        reasons = dict(self._reasons)
        waiting = {reason.task.timeline for reason in reasons.values() if reason.task}
        for timeline in process.all_timelines():
            timeline.poll()
            if not timeline.is_idle and timeline not in waiting:
                return False
        return not self.delivery.is_busy and all(
            thread in reasons or is_held_up(thread) for thread in threading.enumerate()
        )

    def _describe_pes(self, awaited: list[int]) -> str:
        shown = [*dict.fromkeys([self._transport.me, *awaited, *range(self._transport.n_pes)])][:PES_SHOWN]
        texts = {pe: decode_text(self.status_of(pe)["text"]) for pe in sorted(shown)}
        return "".join(
            f"\n  PE {pe} {text or 'is running, in no wait of SHMEM'}" for pe, text in texts.items()
        )


class _StuckSnapshot(NamedTuple):
    """The result of `Waiter._stuck_serials`, and the time since which it has stayed the same."""

    since: float
    serials: list[int] | None


def _merge_oldest(ranges: list[range]) -> list[range]:
    """Return no more ranges than a status holds. If there are more, one range spans the oldest."""
    if len(ranges) <= MAX_WATCHED:
        return ranges
    oldest, newest = ranges[: 1 - MAX_WATCHED], ranges[1 - MAX_WATCHED :]
    return [range(min(each.start for each in oldest), max(each.stop for each in oldest)), *newest]
