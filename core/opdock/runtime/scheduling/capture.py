"""Capture: store the submissions of one or more streams, in an order that keeps to their events."""

import threading
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from opdock.plugin import ArgumentError, Binding, CheckError, ParameterKind, Status
from opdock.runtime.driver.connection import Connection
from opdock.runtime.execution.commands import Command, HostCall
from opdock.runtime.execution.executable import BoundExecutable, Executable, ExecutableBuilder
from opdock.runtime.memory.leases import Lease, Region
from opdock.runtime.scheduling.tasks import Task, TaskList
from opdock.runtime.scheduling.uses import Use, UseIndex, first_write_read_by_next_run, uses_of
from opdock.runtime.support.call_sites import call_site
from opdock.runtime.support.failures import OnlyCaptured
from opdock.runtime.support.weak import WeakKeys

Clock = dict[TaskList, int]
"""How many submissions of each stream are known to come earlier."""


class Mark(NamedTuple):
    """What an event stands for if it is recorded during a capture."""

    capture: "Capture"
    clock: Clock
    position: int
    """The position of its command, which only an observed device has."""


class Capture:
    """The commands that have been stored so far for one graph. Change it only under the device's lock."""

    def __init__(self, connection: Connection, origin: TaskList) -> None:
        self.thread = threading.current_thread()
        self.is_active = True
        self.origin = origin
        self.clocks: dict[TaskList, Clock] = {origin: {origin: 0}}
        """The clock of each stream that takes part."""
        self._filled_once: WeakKeys[Lease, bool] = WeakKeys()
        """The memory that `Device.full` has filled inside the `with` block, which no run fills again."""
        self._outside_writes: WeakKeys[Lease, UseIndex[str]] = WeakKeys()
        """What the `with` block has written on streams that are not captured, with each writer's name."""
        self._connection = connection
        self._graph = ExecutableBuilder()
        self._invalidated_by: str | None = None
        self._writes: UseIndex[str] = UseIndex()
        """What the commands may write, with their names."""
        self._new_outputs: set[Lease] = set()

    def add(self, stream: TaskList, executable: Executable, bindings: list[Binding], scalars: bytes) -> None:
        site, places = call_site(), self._graph.places_of(bindings)
        commands = [
            x.relocated(
                places, scalars, captured_at=x.captured_at or site, branch=self._branch(stream, x.branch)
            )
            for x in executable.commands
        ]
        for use, name in uses_of(executable.commands, bindings):
            if use.may_write:
                self._writes[use] = name
        self._graph.commands += commands
        self.clocks[stream][stream] += 1

    def add_new_outputs(self, bindings: Iterable[Binding]) -> None:
        """Note memory that a captured call has allocated, and that holds nothing until the graph runs."""
        self._new_outputs.update([lease for _, _, lease in bindings])

    def note_filled_once(self, lease: Lease) -> None:
        """Note memory that has just been filled, if this thread is inside the capture's `with` block."""
        if threading.current_thread() is self.thread:
            self._filled_once[lease] = True

    def mark(self, stream: TaskList) -> Mark:
        mark = Mark(self, dict(self.clocks[stream]), len(self._graph.commands))
        if self._connection.observer:
            record = HostCall(
                name="recording an event", action=lambda task: None, branch=self._branch(stream)
            )
            self._graph.commands.append(record)
        return mark

    def wait(self, stream: TaskList, mark: Mark) -> None:
        clock = self.clocks.setdefault(stream, {stream: 0})
        clock.update({other: max(count, clock.get(other, 0)) for other, count in mark.clock.items()})
        back = len(self._graph.commands) - mark.position

        def follow(task: Task) -> None:
            task.turns[task.stage].follow(task.turns[task.stage - back])

        if self._connection.observer:
            # A graph runs in one piece, so this tells the observer which order the capture really had.
            wait = HostCall(name="waiting for an event", action=follow, branch=self._branch(stream))
            self._graph.commands.append(wait)

    def _branch(self, stream: TaskList, inner: tuple[int, ...] = ()) -> tuple[int, ...]:
        """Return a command's branch. One from a graph that is run here has an `inner` one already."""
        number = list(self.clocks).index(stream)
        return (number, *inner) if number or inner else ()

    def refusal(self, message: str, code: int) -> ArgumentError:
        """Return the error for an illegal call. It spoils the capture, whose graph would lack that call."""
        if self.is_active:
            self._invalidated_by = self._invalidated_by or message.partition(";")[0]
        return ArgumentError(message, code=code)

    def conflicts_with_host(self, region: Region) -> bool:
        """Return whether this thread is capturing work that its access to the region would have to follow."""
        graph = self._graph
        if threading.current_thread() is not self.thread or not graph.uses(region.lease):
            return False
        return any(region.conflicts_with(x) for each in graph.commands for x in each.regions(graph.bindings))

    def check_outside_work(self, commands: Sequence[Command], bindings: list[Binding], stream: str) -> None:
        """Refuse work that this capture's thread queues outside it, if that reads a captured result."""
        if threading.current_thread() is not self.thread:
            return
        for use, name in uses_of(commands, bindings, only_reads=True):
            with self._connection.lock:  # another thread may be adding to the capture
                writer = next(self._writes.conflicts(use), None)
            if writer:
                problem = (
                    f"{name} on {stream} reads a tensor that {writer} writes, "
                    "which is only captured and has not run"
                )
                self._invalidated_by = self._invalidated_by or problem
                raise CheckError(f"{problem}; give it the capturing stream as its stream=")
        for command in commands:
            for lease, start, stop, access, _ in command.regions(bindings):
                if access is not ParameterKind.IN and start < stop:
                    self._outside_writes[lease] = writes = self._outside_writes.get(lease) or UseIndex()
                    writes[Use(id(lease), start, stop, may_write=True, uses_all=True)] = command.name

    def refuse_outside_result(self, region: Region) -> None:
        """Refuse to capture a read of bytes that the block has written only on a stream that really runs."""
        if not (region.nbytes and (writes := self._outside_writes.get(region.lease))):
            return
        read = Use(id(region.lease), region.start, region.stop, may_write=False, uses_all=True)
        with self._connection.lock:  # another thread may be adding to the capture
            # A use of only some bytes is sure to meet just those writes that cover all of it.
            is_overwritten = any(self._writes.conflicts(read._replace(uses_all=False)))
        if not is_overwritten and (name := next(writes.conflicts(read), None)):
            raise self.refusal(
                f"captured work reads a result of {name}, which ran once and is not in the graph; "
                "give that call the capturing stream as its stream=, or make it before the capture",
                Status.CAPTURE_DEPENDENCY,
            )

    def deactivate(self) -> None:
        """End the capture, whether or not a graph comes of it. This is safe to repeat."""
        self.is_active = False
        # The new bytes that the graph writes before it reads them count as damaged, until it has run.
        # Last to first, so that the first use of a byte decides.
        for command in reversed(self._graph.commands) if self._new_outputs else ():
            regions = [x for x in command.regions(self._graph.bindings) if x.lease in self._new_outputs]
            for lease, start, stop, access, _ in regions:
                if access is ParameterKind.OUT and command.captured_at:
                    lease.mark_damaged(start, stop, OnlyCaptured(command.name, command.captured_at))
            for lease, start, stop, access, _ in regions:
                if access is not ParameterKind.OUT:
                    lease.mark_written(start, stop)
        self._new_outputs = set()

    def result(self) -> BoundExecutable:
        if self._invalidated_by:
            raise ArgumentError(
                f"the capture is invalid, since {self._invalidated_by}; capture again",
                code=Status.CAPTURE_INVALIDATED,
            )
        joined = self.clocks[self.origin]
        if any(clock[stream] > joined.get(stream, 0) for stream, clock in self.clocks.items()):
            raise ArgumentError(
                "a stream that joined the capture has work that was not joined back; "
                "end with origin.wait(that_stream.record())",
                code=Status.STREAM_UNJOINED,
            )
        filled = {lease for _, _, lease in self._graph.bindings if self._filled_once.get(lease)}
        if command := first_write_read_by_next_run(self._graph.commands, self._graph.bindings, filled):
            file, line = command.captured_at or call_site()
            raise ArgumentError(
                f"{command.name} updates a tensor that was filled only once, so each run would go on from "
                "the last; make it before the capture, or capture `tensor[...] = value` first\n"
                f"  captured at {file}:{line}",
                code=Status.NOT_CAPTURABLE,
            )
        return self._graph.finish(self._connection)
