"""What the blocks of a running launch share, and what each knows of the others."""

from collections import Counter
from collections.abc import Hashable
from types import FrameType
from typing import Any

from opdock import lang
from opdock.plugin import CheckError, LaunchError
from opdock_cpu_ref.atomics import Knowledge, Ledger
from opdock_cpu_ref.integers import plain, progress
from opdock_cpu_ref.rota import Rota

READS_PER_PROBE = 512
PROBES_KEPT = 256
REPEATS_OF_A_SPIN = 16
"""More than one, since a loop over a tuple with equal items may look the same in several rounds."""
LONGEST_TURN = 1000
"""In probes and in atomics whose result is used."""


class Grid:
    """With a rota, its blocks may wait for each other. Otherwise they run one by one."""

    def __init__(self, blocks: int, rota: Rota | None, host_may_write: bool, watches_nan: bool) -> None:
        self.rota = rota
        self.ledger = Ledger()
        self.changes = 0
        """Counts the writes of all blocks."""
        self.has_failed = False
        self.watches_nan = watches_nan
        self._cores = rota.cores if rota else 1
        self._unfinished = blocks
        self._host_may_write = host_may_write
        self._spinning: dict[int, int] = {}

    def end_block(self, index: int) -> None:
        self._unfinished -= 1
        self._spinning.pop(index, None)

    def spins(self, index: int) -> None:
        """A block goes round in a circle that only others can break."""
        self._spinning[index] = self.changes
        stuck = sum(changes == self.changes for changes in self._spinning.values())
        if self._host_may_write or stuck < min(self._cores, self._unfinished):
            return
        waiting = self._unfinished - stuck
        step = (
            f"{waiting} block(s) start only when it ends, "
            "so blocks may wait for each other only by atomic_add, "
            "with schedule_mode='batch' and no more of them than cores"
            if waiting
            else "no other block can change what it reads, and a kernel must not wait for another launch"
        )
        raise CheckError(f"this loop can never end; {step}")


class Course:
    """One block's way through its kernel."""

    def __init__(self, grid: Grid, index: int) -> None:
        self.grid = grid
        self.index = index
        self.knowledge = Knowledge(grid.ledger, index)
        self.transitions: dict[tuple[int, int, int], Any] = {}
        self.reads_left = READS_PER_PROBE
        self.has_read_nan = False
        self._changes = -1, -1
        self._seen: Counter[Hashable] = Counter()
        self._turn_left = LONGEST_TURN
        self._polled: dict[Hashable, tuple[int, int]] = {}

    def before_taking(self, rota: Rota, element: Hashable, *, is_poll: bool) -> None:
        """In a batch launch, of an atomic whose result is used."""
        if is_poll:
            changes, polls = self._polled.get(element, (-1, 0))
            polls = polls + 1 if changes == rota.changes else 0
            self._polled[element] = rota.changes, polls
            if polls % READS_PER_PROBE == 1:
                rota.wait()
        self._count_down(rota)
        self.knowledge.take(element)

    def after_giving(self, rota: Rota, element: Hashable) -> None:
        self.knowledge.give(element)
        self.transitions.clear()
        rota.changed()

    def probe(self, frame: FrameType | None) -> None:
        """Look for a loop that is back where it was, with nothing changed."""
        self.reads_left = READS_PER_PROBE
        rota = self.grid.rota
        if rota:
            self._count_down(rota)
        changes = self.grid.changes, progress.register_writes
        if changes != self._changes or len(self._seen) > PROBES_KEPT:
            self._changes = changes
            self._seen.clear()
            return
        parts: list[Hashable] = [*progress.ranges.values()]
        while frame and is_kernel_frame(frame):
            parts.append((frame.f_lasti, *map(_identity, frame.f_locals.values())))
            frame = frame.f_back
        self._seen[state := tuple(parts)] += 1
        if self._seen[state] > REPEATS_OF_A_SPIN:
            self.grid.spins(self.index)
            if rota:
                rota.wait()

    def _count_down(self, rota: Rota) -> None:
        if self.grid.has_failed:
            raise LaunchError("another block has failed")
        self._turn_left -= 1
        if not self._turn_left:
            self._turn_left = LONGEST_TURN
            rota.step_back()


def is_kernel_frame(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "opdock_kernel"


def _identity(value: Any) -> Hashable:
    if isinstance(value, lang.Vector | lang.Mask):
        return value.lanes.tobytes()
    if isinstance(value, tuple):
        return tuple(map(_identity, value))
    return repr(value) if isinstance(plain(value), int | float) else id(value)
