"""The state of an open device. It refers to no tensor, stream or `Device`, so those can be collected."""

import itertools
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, Literal, Protocol

from opdock.backends import Backend
from opdock.plugin import OutOfMemoryError, ParameterKind, Status, Turn
from opdock.runtime.driver.connection import Connection
from opdock.runtime.execution.cache import CallCache
from opdock.runtime.execution.commands import Command
from opdock.runtime.loading.binary_store import BinaryStore
from opdock.runtime.memory.leases import Allocation, Lease, Region, failure_in
from opdock.runtime.memory.pool import Pool, host_lease, size_class
from opdock.runtime.memory.shared import SharedRanges
from opdock.runtime.scheduling.deadlocks import wait_on_host
from opdock.runtime.scheduling.hazards import HazardCheck
from opdock.runtime.scheduling.tasks import Task
from opdock.runtime.scheduling.timeline import Timeline
from opdock.runtime.support.call_sites import call_site
from opdock.runtime.support.failures import OnlyCaptured, OwedFailures
from opdock.runtime.support.interrupts import shielded
from opdock.runtime.support.weak import WeakValues

FallbackPolicy = Literal["allow", "warn", "error"]
STALL_SECONDS = 1.0
"""How long an allocation waits for work that may itself be waiting for the caller."""
MAX_RUN_AHEAD, THROTTLED_BYTES = 4, 2**16
"""With this many dropped tensors of at least this size still queued, the pool waits before it grows."""


class Evictable(Protocol):
    """A holder of device memory that it can make again, as a model is of the memory of its idle runs."""

    def evict_oldest(self) -> bool:
        """Drop what was used longest ago, and return whether there was anything."""


class Context(Connection):
    """A device's memory, binaries, streams and prepared calls."""

    def __init__(self, backend: Backend, index: int, threads: int | None = None) -> None:
        super().__init__(backend, index, threads)
        self.pool = Pool(self)
        self.shared_ranges = SharedRanges()
        self.evictables: WeakValues[int, Evictable] = WeakValues()
        self.constants: dict[object, Allocation] = {}
        """The memory of the Python numbers that tensors were last combined with."""
        self.binaries = BinaryStore(self, self.poll)
        self.calls = CallCache()
        self.registry: Any = None
        """The device's implementations of operators, which a higher layer makes when it first needs them."""
        self.hazards = HazardCheck(self)
        self.releasing = threading.RLock()
        """The lock that a thread holds while it gives the device back to the backend."""
        self._is_released = False
        self._stream_numbers = itertools.count()
        self._retired_turns: list[Turn] = []  # of streams that are gone, until the host waits for the device
        self._owed_by_retired = OwedFailures()
        self._timelines: dict[Timeline, weakref.ref[object]] = {}
        self._slow_task: Task | None = None

    # Memory

    def allocate(self, nbytes: int, stream: Timeline | None = None) -> Allocation:
        """Return uninitialised device memory. Give `stream` if its next submission is the first use.

        The memory may then be that of a dropped tensor which the stream's earlier work still uses.
        """
        if self.closed_because:
            self.check_open()
        size = size_class(nbytes)
        # A graph may run on any stream, and so cannot rely on this one's order.
        lease = self.pool.reuse(size, None if self.hazards.captures else stream) or self._new_lease(nbytes)
        allocation = self.adopt(lease, nbytes) if self.observer else Allocation(lease)
        if stream is None and size >= THROTTLED_BYTES:
            self.pool.watch(allocation)
        return allocation

    def allocate_on_host(self, nbytes: int) -> Allocation:
        return self.adopt(host_lease(nbytes), nbytes)

    def adopt(self, lease: Lease, nbytes: int) -> Allocation:
        if self.observer:
            lease.record = self.observer.allocated(nbytes, call_site())
        return Allocation(lease)

    def _new_lease(self, nbytes: int) -> Lease:
        """Find room for an allocation that the pool has no memory for, by ever more drastic means."""
        self.check_open()
        pool, size = self.pool, size_class(nbytes)

        def attempt() -> Lease | None:
            pool.trim()
            return pool.grow(size)

        self.poll()
        self._throttle(size)
        lease = pool.reuse(size) or pool.grow(size) or attempt()
        if not lease and nbytes <= pool.limit:
            self.constants.clear()
            self.drain_unless_stalled()
            lease = attempt()
            for _, holder in self.evictables.items():
                while not lease and holder.evict_oldest():
                    lease = attempt()
        if not lease:
            raise OutOfMemoryError(
                f"cannot allocate {nbytes:,} bytes on {self.backend.name}: {pool.stats().allocated:,} of the "
                f"{pool.limit:,} that it may use are taken; free some tensors, or use smaller ones"
            )
        return lease

    def _throttle(self, size: int) -> None:
        """Let the device catch up if the host is far ahead, with memory that stream order cannot reuse."""
        abandoned = self.pool.abandoned(size) if size >= THROTTLED_BYTES else []
        if len(abandoned) < MAX_RUN_AHEAD or (self._slow_task and not self._slow_task.is_over()):
            return
        # A graph or an export may hold some, and no wait would bring those back.
        holders = ([*filter(None, (x.last_holder(lease) for x in self.timelines()))] for lease in abandoned)
        tasks = next(filter(None, holders), [])
        del abandoned, holders
        is_sure_to_end = not any(x.has_queued(Command.may_wait_for_the_host) for x in self.timelines())
        for task in tasks:
            is_stalled = task.timeline.has_queued(lambda command: command.may_stall)
            if is_stalled or not task.timeline.wait(task, None if is_sure_to_end else STALL_SECONDS):
                self._slow_task = task  # it may be waiting for the host, so it is not waited for again
                return

    def wait_for_host_access(self, region: Region) -> None:
        """Wait for the queued work that conflicts with the access, and refuse to read damage."""
        for capture in self.hazards.captures:
            if capture.conflicts_with_host(region):
                raise capture.refusal(
                    "the host accessed a tensor that captured work uses, and that work has not run; "
                    "end the capture and run the graph first, or capture a stream.copy",
                    Status.NOT_CAPTURABLE,
                )
        _refuse_damage(region)
        for timeline in self.timelines():
            timeline.wait(timeline.last_user(region))
        _refuse_damage(region)

    # What the observer is told of the host

    def host_waited(self, *turns: Turn | None) -> None:
        if self.observer:
            self.observer.host_waited([turn for turn in turns if turn])

    def host_read(self, source: Region) -> None:
        if self.observer:
            self.observer.host_read(source.span, call_site())

    def host_write(self, target: Region, source: Region | None, write: Callable[[], None]) -> None:
        if self.observer:
            self.observer.host_write(target.span, source.span if source else None, write)
        else:
            write()

    def report_findings(self) -> None:
        if self.observer:
            self.observer.report()

    # Streams

    def new_timeline(self, owner: object, *, is_private: bool = False) -> Timeline:
        """Return a timeline that lasts while its owner does, and then while it has work or a failure."""
        self.check_open()
        for timeline, alive in self._timelines.copy().items():
            if alive() is None:
                timeline.poll()
                if timeline.is_idle and (timeline.is_private or not timeline.unreported_failure):
                    shielded(self._retire, timeline)
        with self.lock:
            self.check_open()
            number = next(self._stream_numbers)
            name = f"stream {number}" if number else "the default stream"
            timeline = Timeline(name, self, self.hazards, is_private=is_private)
            self._timelines[timeline] = weakref.ref(owner)
            if not is_private:
                self.hazards.add_stream(timeline)
            return timeline

    def _retire(self, timeline: Timeline) -> None:
        timeline.close()
        self.hazards.remove_stream(timeline)
        with self.lock:
            if self._timelines.pop(timeline, None):
                self._retired_turns += filter(None, [timeline.last_turn])
                self._owed_by_retired.take_over(timeline.owed)

    def timelines(self) -> list[Timeline]:
        return list(self._timelines)

    def poll(self) -> None:
        for timeline in self.timelines():
            timeline.poll()
        self.binaries.unload_dropped()

    def tails(self) -> list[Task]:
        return [task for timeline in self.timelines() if (task := timeline.tail())]

    def drain(self, timeout: float | None = None) -> bool:
        """Wait, and return whether all the work queued so far ended in time. Ctrl-C cancels it."""
        tasks = self.tails()

        def have_ended(seconds: float) -> bool:
            while tasks and tasks[-1].timeline.wait_briefly(tasks[-1], seconds):
                tasks.pop()
            return not tasks

        try:
            return wait_on_host(tasks, timeout, have_ended)
        except BaseException:
            self.cancel()
            raise

    def may_be_stalled(self) -> bool:
        """Return whether some queued work may be waiting for something that the user has yet to do."""
        return any(timeline.has_queued(lambda x: x.may_stall) for timeline in self.timelines())

    def drain_unless_stalled(self) -> None:
        """Wait for all queued work, but only briefly if some of it may be waiting for the caller."""
        self.drain(STALL_SECONDS if self.may_be_stalled() else None)

    def synchronize(self, timeout: float | None = None) -> bool:
        """Wait as `drain` does, because the user has asked for it. Only such a wait orders work."""
        with self.lock:
            self.host_waited(*self._retired_turns)
            self._retired_turns = []
            turns = [timeline.last_turn for timeline in self.timelines()]
        has_ended = self.drain(timeout)
        if has_ended:
            self.host_waited(*turns)
        return has_ended

    def cancel(self) -> None:
        for timeline in self.timelines():
            timeline.cancel()

    def report_failures(self, awaited: Iterable[Task] = (), *, are_owed_too: bool = False) -> None:
        """Raise the first failure of the awaited tasks, or that nobody has seen. All streams then work.

        With `are_owed_too`, that includes a failure of this thread's work that only others have seen.
        A private stream's failure is left to the model's run that it belongs to.
        """
        debts = [self._owed_by_retired, *(timeline.owed for timeline in self.timelines())]
        failures = [owed.to_this_thread() for owed in debts if are_owed_too]
        failures += [task.failure for task in awaited if not task.timeline.is_private]
        failures += [timeline.unreported_failure for timeline in self.timelines() if not timeline.is_private]
        errors = [failure.report() for failure in dict.fromkeys(failures) if failure]
        for other in errors[1:]:
            errors[0].add_note(f"On another stream, {other}")
        if errors:
            raise errors[0]
        self.report_findings()

    # Closing

    def refuse_new_calls(self) -> None:
        """Begin to close the device."""
        with self.lock:
            self.closed_because = self.closed_because or "is closed"

    def release(self) -> None:
        """Wait for all work, and give everything back to the backend. A second call waits for the first."""
        self.refuse_new_calls()
        with self.releasing:
            if self._is_released:
                return
            self.drain()
            self._is_released = True
            with ExitStack() as steps:  # last to first, and one that fails does not stop the rest
                steps.callback(self.backend.unload)
                steps.callback(self.call, "opdock_close")
                steps.callback(self.binaries.close)
                steps.callback(self.calls.entries.clear)
                steps.callback(self.constants.clear)
                steps.callback(self.pool.close)
                steps.callback(self.backend.begin_closing)
                steps.callback(self.host_waited, *(timeline.last_turn for timeline in self.timelines()))
                for timeline in self.timelines():
                    steps.callback(timeline.close)


class DeviceBase:
    """What tensors and streams know of their `Device`, which lies above them."""

    _context: Context
    _default_timeline: Timeline


def _refuse_damage(region: Region) -> None:
    failure = failure_in(region.lease.damage, region.start, region.stop)
    if isinstance(failure, OnlyCaptured) and region.access is ParameterKind.INOUT:
        # An export may be made before the graph runs, and the host may write through it unseen.
        region.lease.mark_written(region.start, region.stop)
    elif failure and (region.access is not ParameterKind.OUT or not failure.reported):
        raise failure.report_damage()
