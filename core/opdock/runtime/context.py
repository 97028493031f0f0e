"""The state of an open device. It refers to no tensor, stream or `Device`, so those can be collected."""

import itertools
import threading
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Literal

from opdock.backends import Backend, closed_device
from opdock.plugin import (
    ArgumentError,
    BackendError,
    KernelCode,
    Launch,
    Observer,
    OutOfMemoryError,
    ParameterKind,
    Status,
    Turn,
)
from opdock.runtime.execution.commands import Region, Step, Work
from opdock.runtime.loading.binary_store import BinaryStore
from opdock.runtime.loading.resolver import BinaryResolver
from opdock.runtime.memory.pool import Allocation, Lease, Pool, host_lease
from opdock.runtime.scheduling.deadlocks import wait_on_host
from opdock.runtime.scheduling.hazards import HazardCheck
from opdock.runtime.scheduling.schedulers import CheckedScheduler
from opdock.runtime.scheduling.tasks import Task
from opdock.runtime.scheduling.timeline import Timeline
from opdock.runtime.support.call_sites import call_site
from opdock.runtime.support.failures import OnlyCaptured
from opdock.runtime.support.interrupts import shielded, this_thread

if TYPE_CHECKING:
    from opdock.runtime.loading.handles import KernelHandle
    from opdock.runtime.loading.loader import LoadedKernel
    from opdock.runtime.tracing.dump import Dumper
    from opdock.runtime.tracing.profiler import Profiler

FallbackPolicy = Literal["allow", "warn", "error"]
STALL_SECONDS = 1.0
_session_ids = itertools.count(1)


class Context:
    def __init__(self, backend: Backend, index: int) -> None:
        info = backend.load()
        if not isinstance(index, int) or not 0 <= index < len(info.devices):
            raise ArgumentError(
                f"index is {index!r}, but backend {backend.name!r} has {len(info.devices)} device(s); "
                "they are numbered from 0",
                code=Status.INVALID_DEVICE_INDEX,
            )
        self.backend = backend
        self.index = index
        self.info = info.devices[index]
        self.session_id = next(_session_ids)
        opened = backend.call("opdock_open", index=index)
        self.handle = index if opened is None else opened
        with ExitStack() as on_failure:
            on_failure.callback(backend.call, "opdock_close", device=self.handle)
            scheduler = backend.call("opdock_scheduler", device=self.handle)
            self.scheduler = None if scheduler is None else CheckedScheduler(backend, scheduler)
            self.observer: Observer | None = backend.call("opdock_observer", device=self.handle)
            if self.observer and self.scheduler:
                raise BackendError(
                    f"backend {backend.name!r} has both opdock_observer and opdock_scheduler; leave one out"
                )
            self.binaries = BinaryStore(backend, self.handle, has_scheduler=bool(self.scheduler))
            on_failure.pop_all()
        self.pool = Pool(backend, self.handle, self.info.memory_bytes)
        self.supply = BinaryResolver(
            backend, self.binaries.toolchain, info.kernel_forms, self.info.vector_width
        )
        self.launched: dict[
            int, tuple[weakref.ref[KernelCode], dict[object, tuple[KernelHandle, LoadedKernel]]]
        ] = {}
        """By the id of each kernel that was launched by itself, and then by the dtypes of its arguments."""
        self.registry: Any = None
        """The device's implementations of operators, which a higher layer makes when it first needs them."""
        self.plans: OrderedDict[object, Any] = OrderedDict()
        self.repeats: dict[object, tuple[Work, Callable[[], bool] | None, list[weakref.ref[Any]]]] = {}
        """Each call's work, a check that its user code is unchanged, and references that drop the entry."""
        self.fallbacks: Counter[str] = Counter()
        self.hazards = HazardCheck(has_observer=bool(self.observer))
        self.dumper: Dumper | None = None
        self.profiler: Profiler | None = None
        self.lock = threading.RLock()
        self.closed_because: str | None = None
        self.releasing = threading.RLock()
        """The lock that a thread holds while it gives the device back to the backend."""
        self._is_released = False
        self._stream_numbers = itertools.count()
        self._retired_turns: list[Turn] = []  # of streams that are gone, until the host waits for the device
        self._timelines: dict[Timeline, weakref.ref[object]] = {}

    def check_open(self) -> None:
        """Every call of a user's starts here."""
        if self.closed_because:
            raise closed_device(self.closed_because)
        self.refuse_stream_thread()

    @staticmethod
    def refuse_stream_thread() -> None:
        if this_thread.serves_a_stream:
            raise ArgumentError(
                "a callback, host kernel or formula used a device, and could end up waiting for itself; "
                "make that call from the thread that queued it",
                code=Status.WRONG_CONTEXT,
            )

    # Memory

    def allocate(self, nbytes: int) -> Allocation:
        self.check_open()
        return self.adopt(self._lease(nbytes), nbytes)

    def allocate_on_host(self, nbytes: int) -> Allocation:
        return self.adopt(host_lease(nbytes), nbytes)

    def adopt(self, lease: Lease, nbytes: int) -> Allocation:
        if self.observer:
            lease.record = self.observer.allocated(nbytes, call_site())
        return Allocation(lease)

    def _lease(self, nbytes: int) -> Lease:
        pool = self.pool
        lease = pool.reuse(nbytes)
        if lease is None:
            self.poll()
            lease = pool.reuse(nbytes) or pool.grow(nbytes)
        if lease is None:
            pool.trim()
            lease = pool.grow(nbytes)
        if lease is None and nbytes <= pool.limit:
            self.drain_unless_stalled()
            pool.trim()
            lease = pool.grow(nbytes)
        if lease is None:
            raise OutOfMemoryError(
                f"cannot allocate {nbytes:,} bytes on {self.backend.name}: {pool.stats().allocated:,} of the "
                f"{pool.limit:,} that it may use are taken; free some tensors, or use smaller ones"
            )
        return lease

    def wait_for_host_access(self, region: Region) -> None:
        """Wait for the queued work that conflicts with the access, and refuse to read damage."""
        for capture in self.hazards.captures:
            capture.refuse_host_access(region)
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

    # Work

    def work(self, steps: Iterable[Step]) -> Work:
        return Work(steps, self._prepare)

    def _prepare(self, launches: list[Launch]) -> Any:
        assert self.scheduler
        return self.scheduler.prepare(launches)

    # Streams

    def new_timeline(self, owner: object, *, is_private: bool = False) -> Timeline:
        """A timeline that lasts while its owner does, and after that while it has work or a failure."""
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
            observed = self.observer.stream(name) if self.observer else None
            timeline = Timeline(name, self.scheduler, observed, self.hazards, is_private=is_private)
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

    def timelines(self) -> list[Timeline]:
        return list(self._timelines)

    def poll(self) -> None:
        for timeline in self.timelines():
            timeline.poll()
        self.binaries.unload_dropped()

    def forget_calls(self) -> None:
        with self.lock:
            self.repeats.clear()
            self.plans.clear()
            self.launched.clear()

    def tails(self) -> list[Task]:
        return [task for timeline in self.timelines() if (task := timeline.tail())]

    def drain(self, timeout: float | None = None) -> bool:
        """Whether all the work queued so far ended in time. Ctrl-C cancels it."""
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

    def drain_unless_stalled(self) -> None:
        """Wait for all queued work, but only briefly if some of it may be waiting for the caller."""
        may_stall = any(timeline.has_queued(lambda step: step.may_stall) for timeline in self.timelines())
        self.drain(STALL_SECONDS if may_stall else None)

    def synchronize(self, timeout: float | None = None) -> bool:
        """As `drain`, for a wait that the user has asked for. Only such a wait orders work."""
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

    def dismiss_seen_failures(self) -> None:
        """Drop each failure that a wait has raised already, on another stream that it reached."""
        for timeline in self.timelines():
            if (failure := timeline.unreported_failure) and not failure.is_unseen:
                failure.reported = True

    def report_failures(self, awaited: Iterable[Task] = ()) -> None:
        """Raise the first failure of the awaited tasks, or that nobody has seen. All streams then work.

        A private stream's failure is left to the model's run that it belongs to.
        """
        failures = [task.failure for task in awaited if not task.timeline.is_private]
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
                steps.callback(self.backend.call, "opdock_close", device=self.handle)
                steps.callback(self.binaries.close)
                steps.callback(self.forget_calls)
                steps.callback(self.pool.close)
                steps.callback(self.backend.begin_closing)
                steps.callback(self.host_waited, *(timeline.last_turn for timeline in self.timelines()))
                for timeline in self.timelines():
                    steps.callback(timeline.close)


def _refuse_damage(region: Region) -> None:
    failure = region.allocation.failure_in(region.start, region.stop)
    if isinstance(failure, OnlyCaptured) and region.access is ParameterKind.INOUT:
        # An export may be made before the graph runs, and the host may write through it unseen.
        region.allocation.mark_written(region.start, region.stop)
    elif failure and (region.access is not ParameterKind.OUT or not failure.reported):
        raise failure.report_damage()
