"""Time the work that is queued while a profile is open."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from opdock.plugin import Launch
from opdock.runtime.execution.commands import COPIES, Step, Work
from opdock.runtime.scheduling.schedulers import CheckedScheduler
from opdock.runtime.scheduling.tasks import Task
from opdock.runtime.support.interrupts import this_thread
from opdock.runtime.tracing.profiles import HOST, Placement, ProfileRecord


class Profiler:
    """Times are pairs of `time.monotonic_ns`. What never finishes keeps an end of 0."""

    def __init__(self, scheduler: CheckedScheduler | None) -> None:
        self._scheduler = scheduler
        self._origin = 0
        self._entries: list[tuple[ProfileRecord, Any]] = []

    def start(self) -> None:
        """Count the times of its records from now."""
        self._origin = time.monotonic_ns()

    def timed(self, work: Work, stream: str) -> Work:
        """The same work, for one run."""
        device_times: list[Any] = []

        def prepare(launches: list[Launch]) -> Any:
            assert self._scheduler
            device_times.append(np.zeros((len(launches), 2), np.int64))
            return self._scheduler.prepare_timed(launches, device_times[-1])

        timed = Work((self._timed_on_host(step, stream) for step in work.steps), prepare)
        batches = (segment for segment in timed.segments if segment.batch is not None)
        for segment, times in zip(batches, device_times, strict=True):
            self._entries += zip((_record(step, stream) for step in segment.steps), times, strict=True)
        return timed

    def note_copy(self, name: str, start: int) -> None:
        """One that began then, and has just ended. A stream's own copies are steps."""
        if not this_thread.serves_a_stream:
            self._entries.append(
                (ProfileRecord(name, "copy", HOST, 0, 0, "host"), (start, time.monotonic_ns()))
            )

    def records(self) -> Iterator[ProfileRecord]:
        for record, (start, end) in sorted(self._entries, key=lambda entry: entry[1][0]):
            if end:
                yield replace(record, start=int(start - self._origin) / 1e9, duration=int(end - start) / 1e9)

    def _timed_on_host(self, step: Step, stream: str) -> Step:
        action, times = step.action, [0, 0]
        if isinstance(action, Launch) and self._scheduler and self._scheduler.keeps_time:
            return step

        def run(task: Task) -> None:
            times[0] = time.monotonic_ns()
            if isinstance(action, Launch):
                task.timeline.late_launcher.run(task, action)
            else:
                action(task)
            times[1] = time.monotonic_ns()

        self._entries.append((_record(step, stream), times))
        return step._replace(action=run)


def _record(step: Step, stream: str) -> ProfileRecord:
    if step.label is None:
        return ProfileRecord(step.name, "copy" if step.name in COPIES else "other", stream, 0, 0, "host")
    op_type, kernel, tiling_key, node, block_dim, config = step.label
    placement: Placement = "fallback" if step.fallback else "host" if block_dim is None else "device"
    return ProfileRecord(
        op_type or kernel, "launch", stream, 0, 0, placement, kernel, tiling_key, node, block_dim, config
    )
