"""What the blocks of a running launch share, and what each knows of the others."""

from collections import Counter
from collections.abc import Hashable
from types import FrameType
from typing import Any

from opdock import lang
from opdock.plugin import CheckError, Launch, LaunchError, ScheduleMode
from opdock_cpu_ref.atomics import Knowledge, Ledger
from opdock_cpu_ref.integers import plain, progress
from opdock_cpu_ref.parallel_loops import ParallelLoop
from opdock_cpu_ref.rota import Rota
from opdock_cpu_ref.unsigned import LargeUnsigned

READS_PER_PROBE = 512
PROBES_KEPT = 256
REPEATS_OF_A_SPIN = 16
"""More than one, since a loop over a tuple with equal items may look the same in several rounds."""
LONGEST_TURN = 1000
"""In probes and in atomics whose result is used."""


class Grid:
    """With a rota, its blocks may wait for each other. Otherwise they run one by one."""

    def __init__(self, launch: Launch, rota: Rota | None, host_may_write: bool, watches_nan: bool) -> None:
        self.rota = rota
        self.ledger = Ledger()
        self.changes = 0
        """Counts the plain writes of all blocks."""
        self.balance = 0
        """A checksum of all that atomics have added, so that an add and its undoing change nothing."""
        self.has_failed = False
        self.watches_nan = watches_nan
        self._cores = rota.cores if rota else 1
        self._blocks = self._unfinished = launch.block_dim
        self._is_batch = launch.config.schedule_mode == ScheduleMode.BATCH
        self._host_may_write = host_may_write
        self.spinning: set[int] = set()

    def end_block(self, index: int) -> None:
        self._unfinished -= 1
        self.spinning.discard(index)

    def spins(self, index: int) -> None:
        """A block goes round in a circle that only others can break."""
        self.spinning.add(index)
        if not self._host_may_write and len(self.spinning) >= min(self._cores, self._unfinished):
            raise CheckError(f"this loop can never end; {self._remedy()}")

    def _remedy(self) -> str:
        if not (waiting := self._unfinished - len(self.spinning)):
            return "no other block can change what it reads, and a kernel must not wait for another launch"
        if self.rota:
            return (
                f"{waiting} block(s) start only when it ends, "
                f"so launch no more than the {self._cores} cores, "
                f"not {self._blocks}"
            )
        if self._is_batch:
            return "a plain read cannot wait for another block, so poll with atomic_add(index, 0)"
        return (
            f"{waiting} block(s) start only when it ends, "
            "so blocks may wait for each other only by atomic_add, "
            "with schedule_mode='batch' and no more of them than cores"
        )


class Course:
    """One block's way through its kernel."""

    def __init__(self, grid: Grid, index: int) -> None:
        self.grid = grid
        self.index = index
        self.knowledge = Knowledge(grid.ledger, index)
        self.transitions: dict[tuple[int, int, int], Any] = {}
        self.reads_left = READS_PER_PROBE
        self.has_read_nan = False
        self.parallel_loop: ParallelLoop | None = None
        """The loop over `block.parallel` that the block is in."""
        self._seen: Counter[Hashable] = Counter()
        self._turn_left = LONGEST_TURN
        self._polled: dict[int, tuple[int, int]] = {}
        self._last_result: object = None
        self._is_retrying = False

    def before_taking(self, rota: Rota, element: int, *, is_poll: bool) -> None:
        """In a batch launch, of an atomic whose result is used."""
        if is_poll:
            changes, polls = self._polled.get(element, (-1, 0))
            polls = polls + 1 if changes == rota.changes else 0
            self._polled[element] = rota.changes, polls
            if polls % READS_PER_PROBE == 1:
                rota.wait()
        elif self._is_retrying:
            rota.step_back()
        self._count_down(rota)
        self.knowledge.take(element)

    def after_taking(self, rota: Rota, result: object, *, is_poll: bool) -> None:
        """One that retries a lock yields only once it has undone its try, or nobody might get the lock."""
        self._is_retrying, self._last_result = not is_poll and result == self._last_result, result
        if rota.is_fair and not self._is_retrying:
            rota.step_back()

    def after_giving(self, rota: Rota, element: int) -> None:
        self.knowledge.give(element)
        self.transitions.clear()
        rota.changed()

    def probe(self, frame: FrameType | None) -> None:
        """Look for a loop that is back where it was, with nothing changed."""
        self.reads_left = READS_PER_PROBE
        rota = self.grid.rota
        if rota:
            self._count_down(rota)
        if len(self._seen) > PROBES_KEPT:
            self._seen.clear()
        grid = self.grid
        parts: list[Hashable] = [
            grid.changes,
            grid.balance,
            progress.register_writes,
            *progress.ranges.values(),
        ]
        while frame and is_kernel_frame(frame):
            parts.append((frame.f_lasti, *map(_identity, frame.f_locals.values())))
            frame = frame.f_back
        self._seen[state := tuple(parts)] += 1
        if self._seen[state] > REPEATS_OF_A_SPIN:
            grid.spins(self.index)
            if rota:
                rota.wait()
        elif self._seen[state] == 1:
            grid.spinning.discard(self.index)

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
    if isinstance(value, lang.Vector | lang.IntVector | lang.Mask):
        return value.lanes.tobytes()
    if isinstance(value, tuple):
        return tuple(map(_identity, value))
    return repr(value) if isinstance(plain(value), int | float | LargeUnsigned) else id(value)
