"""What the blocks of a running launch share, and what each knows of the others."""

import threading
from collections.abc import Hashable
from types import FrameType
from typing import Any

from opdock import lang
from opdock.plugin import CheckError, Launch, LaunchError, ScheduleMode
from opdock_cpu_ref.integers import plain, progress

READS_PER_PROBE = 512
PROBES_KEPT = 256


class Grid:
    def __init__(self, launch: Launch, threads: int, host_may_write: bool, watches_nan: bool) -> None:
        self.is_concurrent = launch.block_dim > 1 and launch.config.schedule_mode == ScheduleMode.BATCH
        self.lock = threading.RLock()
        self.changes = 0
        """Counts the writes of all blocks."""
        self.has_failed = False
        self.handed_on: dict[Hashable, dict[int, int]] = {}
        """For each element that atomics have changed, the epochs of the blocks that came before."""
        self.watches_nan = watches_nan
        self._threads = threads
        self._unfinished = launch.block_dim
        self._host_may_write = host_may_write
        self._spinning: dict[int, int] = {}

    def end_block(self, index: int) -> None:
        with self.lock:
            self._unfinished -= 1
            self._spinning.pop(index, None)

    def spins(self, index: int) -> None:
        """A block goes round in a circle that only others can break."""
        self._spinning[index] = self.changes
        stuck = sum(changes == self.changes for changes in self._spinning.values())
        if self._host_may_write or stuck < min(self._threads, self._unfinished):
            return
        waiting = self._unfinished - stuck
        step = (
            f"{waiting} block(s) start only when it ends, "
            "so blocks may wait for each other only with schedule_mode='batch' and no more of them than cores"
            if waiting
            else "no other block can change what it reads, and a kernel must not wait for another launch"
        )
        raise CheckError(f"this loop can never end; {step}")


class Course:
    """One block's way through its kernel."""

    def __init__(self, grid: Grid, index: int) -> None:
        self.grid = grid
        self.index = index
        self.epoch = 0
        self.known: dict[int, int] = {}
        """For other blocks, how many of their epochs come before this one's next access."""
        self.transitions: dict[tuple[int, int, int], Any] = {}
        self.reads_left = READS_PER_PROBE
        self.has_read_nan = False
        self._changes = -1, -1
        self._seen: set[Hashable] = set()

    def exchange(self, element: Hashable, *, gives: bool, takes: bool) -> None:
        """In a batch launch, an atomic orders the earlier work of those that changed its element."""
        handed = self.grid.handed_on.setdefault(element, {})
        if takes:
            self.known.update(
                {block: epoch for block, epoch in handed.items() if epoch > self.known.get(block, 0)}
            )
        if gives:
            self.epoch += 1
            handed.update(
                {block: epoch for block, epoch in self.known.items() if epoch > handed.get(block, 0)}
            )
            handed[self.index] = self.epoch
            self.transitions.clear()

    def probe(self, frame: FrameType | None) -> None:
        """Look for a loop that is back where it was, with nothing changed."""
        self.reads_left = READS_PER_PROBE
        if self.grid.has_failed and self.grid.is_concurrent:
            raise LaunchError("another block has failed")
        changes = self.grid.changes, progress.register_writes
        if changes != self._changes or len(self._seen) > PROBES_KEPT:
            self._changes = changes
            self._seen.clear()
            return
        state: list[Hashable] = [*progress.ranges.values()]
        while frame and is_kernel_frame(frame):
            state.append((frame.f_lasti, *map(_identity, frame.f_locals.values())))
            frame = frame.f_back
        if tuple(state) in self._seen:
            self.grid.spins(self.index)
        self._seen.add(tuple(state))


def is_kernel_frame(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "opdock_kernel"


def _identity(value: Any) -> Hashable:
    if isinstance(value, lang.Vector | lang.Mask):
        return value.lanes.tobytes()
    if isinstance(value, tuple):
        return tuple(map(_identity, value))
    return repr(value) if isinstance(plain(value), int | float) else id(value)
