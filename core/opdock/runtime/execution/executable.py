"""The executable: an immutable list of commands, which each submission gives its own bindings.

Operator calls, plans, graphs, launches and transfers are all executables. A binding table is a list with a
`(memory, offset, lease)` for each number that the commands' buffers name.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from opdock.plugin import ArgumentError, Binder, Binding, CheckError, ParameterKind, UnboundLaunch
from opdock.runtime.driver.connection import Connection
from opdock.runtime.execution.cache import ENTRY_BYTES, CacheEntry
from opdock.runtime.execution.commands import BufferRef, Command, HostCall, KernelLaunch
from opdock.runtime.memory.leases import ANY_STREAM, Lease, Region, failure_in, memory_epoch, repaired
from opdock.runtime.support.failures import OnlyCaptured

COMMAND_BYTES = 1024


class AtomicClean(NamedTuple):
    """A buffer that is filled before a launch, and so must not overlap the launch's other buffers."""

    launch_name: str
    filled: BufferRef
    others: tuple[BufferRef, ...]


class Executable(CacheEntry):
    """Commands in order, for one device. It holds no tensor and no memory.

    Its commands never change. Its maker may set its other fields until its first submission.
    """

    def __init__(
        self,
        connection: Connection,
        commands: Iterable[Command],
        cleans: Sequence[AtomicClean] = (),
        *,
        uses_queue: bool = True,
    ) -> None:
        super().__init__()
        self.commands = listed = tuple(commands)
        self.cleans = cleans
        self._scheduler = connection.scheduler if uses_queue else None
        launches = [command for command in listed if isinstance(command, KernelLaunch)]
        is_mixed = self._scheduler and 0 < len(launches) < len(listed)
        runs = (
            itertools.groupby(listed, lambda command: isinstance(command, KernelLaunch)) if is_mixed else ()
        )
        self.parts = [Executable(connection, run) for _, run in runs]
        """If it mixes the device's and the host's commands, an executable for each run of one sort."""
        self.is_one_batch = bool(self._scheduler and launches) and not is_mixed
        """Whether all of it goes to the backend's queue, and none to a thread of the core's."""
        self.may_run_inline = False
        """Whether it is sure to end sooner than another thread could take it over."""
        self.has_steady_time = all(launch.has_steady_time for launch in launches)
        """Whether every run of its launches takes about as long, and so may be known to be brief."""
        self.times: Any = None
        """For a profile, the array that its one run fills with the start and the end of each command."""
        self.fallbacks = [x.fallback for x in listed if isinstance(x, HostCall) and x.fallback]
        self.binder: Binder | None = None
        arguments = sum([len(launch.arguments) for launch in launches])
        self.nbytes = ENTRY_BYTES + COMMAND_BYTES * len(listed) + 2 * arguments  # the backend's too

    def bind(self, bindings: list[Binding], scalars: bytes) -> Any:
        """Return the batch of a submission: None for the host's commands, and a list if it has parts."""
        if not self.is_one_batch:
            return [part.bind(bindings, scalars) for part in self.parts] or None
        return (self.binder or self.new_binder())(bindings, scalars)

    def new_binder(self) -> Binder:
        """Have the backend prepare the launches of an executable that is one batch, and return its binder."""
        assert self._scheduler
        made = self._scheduler.binder(self.unbound_launches(), self.times)
        self.binder = self.binder or made  # another thread's may be first, and its batches need it
        return self.binder

    def unbound_launches(self) -> list[UnboundLaunch]:
        return [command.unbound() for command in self.commands if isinstance(command, KernelLaunch)]

    def regions(self, bindings: Sequence[Binding]) -> Iterator[Region]:
        return (ref.region(bindings) for command in self.commands for ref in command.buffers)

    def conflicts_with(self, bindings: Sequence[Binding], region: Region) -> bool:
        """Return whether the host must wait for a submission before it accesses the region."""
        numbers = {number for number, binding in enumerate(bindings) if binding[2] is region.lease}
        return bool(numbers) and any(
            ref.binding in numbers and region.conflicts_with(ref.region(bindings))
            for command in reversed(self.commands)
            for ref in command.buffers
        )

    def check_cleans(self, bindings: Sequence[Binding]) -> None:
        for name, filled, others in self.cleans:
            if any(filled.region(bindings).overlaps(other.region(bindings)) for other in others):
                raise ArgumentError(
                    f"{name} cleans a buffer that overlaps another of its arguments; "
                    "give that buffer memory of its own"
                )

    def check_damage(self, bindings: Sequence[Binding], *, may_follow_a_graph: bool = False) -> list[Region]:
        """Raise if a submission would read damaged bytes. Return what it writes of leases that have some.

        With `may_follow_a_graph`, it may read outputs that are only captured, whose graph can run first.
        """
        left = {lease: lease.damage for _, _, lease in bindings if lease.damage}
        repairs = []
        for command in self.commands if left else ():
            regions = [region for region in command.regions(bindings) if region.lease in left]
            for lease, start, stop, access, _ in regions:
                failure = None if access is ParameterKind.OUT else failure_in(left[lease], start, stop)
                if failure and not (may_follow_a_graph and isinstance(failure, OnlyCaptured)):
                    raise failure.report_damage()
            for region in regions:
                if region.access is ParameterKind.OUT:
                    left[region.lease] = repaired(left[region.lease], region.start, region.stop)
                    repairs.append(region)
        return repairs


class BoundExecutable:
    """An executable with default bindings, as a plan or a graph has them. It is bound only once."""

    def __init__(self, executable: Executable, bindings: list[Binding]) -> None:
        self.executable = executable
        self.bindings = bindings
        self.checked_at: object = None
        """The memory epoch at which none of its tensors was found freed."""
        for _, _, lease in bindings:
            lease.stream = ANY_STREAM
        self.submission = executable, bindings, b"", executable.bind(bindings, b"")

    def refuse_freed_memory(self) -> None:
        epoch = memory_epoch.current
        if not all(lease.live_allocations for _, _, lease in self.bindings):
            users = (
                x
                for x in self.executable.commands
                if not all(r.lease.live_allocations for r in x.regions(self.bindings))
            )
            raise CheckError(
                f"{next((command.name for command in users), 'a plan')} uses a tensor that was freed; "
                "free a tensor only after the last run of the plans and graphs that hold it"
            )
        self.checked_at = epoch


class ExecutableBuilder:
    """Joins submissions into one executable, with one binding for each lease that they use."""

    def __init__(self) -> None:
        self.commands: list[Command] = []
        self.bindings: list[Binding] = []
        self._numbers: dict[Lease, int] = {}

    def places_of(self, bindings: Sequence[Binding]) -> list[tuple[int, int]]:
        """Add a submission's memory to the table, and return the places for `Command.relocated`."""
        for memory, _, lease in bindings:
            if lease not in self._numbers:
                lease.stream = ANY_STREAM
                self.bindings.append((memory, 0, lease))
                self._numbers[lease] = len(self.bindings) - 1
        return [(self._numbers[lease], offset) for _, offset, lease in bindings]

    def uses(self, lease: Lease) -> bool:
        return lease in self._numbers

    def finish(self, connection: Connection) -> BoundExecutable:
        return BoundExecutable(Executable(connection, self.commands), self.bindings)
