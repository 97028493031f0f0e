"""Time the work that is queued while a profile is open."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from opdock.runtime.driver.connection import Connection
from opdock.runtime.execution.commands import Command, HostCall, KernelLaunch
from opdock.runtime.execution.executable import Executable
from opdock.runtime.support.interrupts import this_thread
from opdock.runtime.tracing.profiles import HOST, Placement, ProfileRecord


class Profiler:
    """Collects a start and an end from `time.monotonic_ns` for each command. One that fails keeps zeros."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._origin = 0
        self._entries: list[tuple[ProfileRecord, Any]] = []

    def start(self) -> None:
        """Count the times of its records from now."""
        self._origin = time.monotonic_ns()

    def traced(self, executable: Executable, stream: str) -> Executable:
        """Return the same commands, for one run that is timed."""
        scheduler = self._connection.scheduler
        timed = Executable(
            self._connection, executable.commands, uses_queue=bool(scheduler and scheduler.keeps_time)
        )
        for part in timed.parts or [timed]:
            part.times = np.zeros((len(part.commands), 2), np.int64)
            self._entries += zip(
                (_record(command, stream) for command in part.commands), part.times, strict=True
            )
        return timed

    def note_copy(self, name: str, start: int) -> None:
        """Record a copy that began then and has just ended, unless it is part of a stream's command."""
        if not this_thread.serves_a_stream:
            self._entries.append(
                (ProfileRecord(name, "copy", HOST, 0, 0, "host"), (start, time.monotonic_ns()))
            )

    def records(self) -> Iterator[ProfileRecord]:
        for record, (start, end) in sorted(self._entries, key=lambda entry: entry[1][0]):
            if end:
                yield replace(record, start=int(start - self._origin) / 1e9, duration=int(end - start) / 1e9)


def _record(command: Command, stream: str) -> ProfileRecord:
    launch = command.stands_for if isinstance(command, HostCall) else command
    is_fallback = isinstance(command, HostCall) and command.fallback
    placement: Placement = "fallback" if is_fallback else "device" if launch else "host"
    if command.label is None:
        return ProfileRecord(
            command.name, "copy" if command.is_transfer else "other", stream, 0, 0, placement
        )
    op_type, kernel, tiling_key, node = command.label
    grid = (launch.block_dim, launch.config) if isinstance(launch, KernelLaunch) else (None, None)
    return ProfileRecord(
        op_type or kernel, "launch", stream, 0, 0, placement, kernel, tiling_key, node, *grid
    )
