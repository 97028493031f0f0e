"""The state of an open device. It refers to no tensor, stream or `Device`, so those can be collected."""

import atexit
import os
import threading
import warnings
import weakref
from collections import Counter
from typing import Any, Literal

import numpy as np

from opdock.backends import Backend
from opdock.plugin import (
    ArgumentError,
    KernelCode,
    OutOfMemoryError,
    ParameterKind,
    Scheduler,
    UnsupportedError,
)
from opdock.runtime.memory import Allocation, Pool
from opdock.runtime.timeline import Timeline
from opdock.runtime.work import Region

FallbackPolicy = Literal["allow", "warn", "error"]


class Context:
    def __init__(self, backend: Backend, index: int) -> None:
        info = backend.load()
        if not isinstance(index, int) or not 0 <= index < len(info.devices):
            raise ArgumentError(
                f"index is {index!r}, but backend {backend.name!r} has {len(info.devices)} device(s); "
                "they are numbered from 0",
                code=107001,
            )
        self.backend = backend
        self.info = info.devices[index]
        self.kernel_forms = tuple(info.kernel_forms)
        opened = backend.call("opdock_open", index=index)
        self.handle = index if opened is None else opened
        self.scheduler: Scheduler | None = backend.call("opdock_scheduler", device=self.handle)
        self.fallbacks: Counter[str] = Counter()
        self.lock = threading.RLock()
        self.closed_because: str | None = None
        self._pool = Pool(backend, self.handle, self.info.memory_bytes)
        self._timelines: dict[Timeline, weakref.ref[object]] = {}
        self._functions: weakref.WeakKeyDictionary[KernelCode, dict[object, Any]] = (
            weakref.WeakKeyDictionary()
        )
        _contexts.add(self)

    def check_open(self) -> None:
        if self.closed_because:
            raise ArgumentError(
                f"the device {self.closed_because}; open a new one with od.open()", code=107002
            )

    # Memory

    def allocate(self, nbytes: int) -> Allocation:
        self.check_open()
        lease = self._pool.reuse(nbytes)
        if lease is None:
            for timeline in self._all_timelines():
                timeline.poll()
            lease = self._pool.reuse(nbytes) or self._pool.grow(nbytes)
        if lease is None and nbytes <= self.info.memory_bytes:
            self.drain()
            self._pool.trim()
            lease = self._pool.grow(nbytes)
        if lease is None:
            raise OutOfMemoryError(
                f"cannot allocate {nbytes:,} bytes on {self.backend.name}: "
                f"{self._pool.reserved_bytes:,} of its "
                f"{self.info.memory_bytes:,} bytes are in use; free some tensors, or use smaller ones"
            )
        return Allocation(lease)

    def read(self, region: Region, out: np.ndarray[Any, Any]) -> None:
        """Copy a region into a contiguous array now, whatever is queued."""
        if out.size:
            memory = region.lease.chunk.memory
            self.backend.call(
                "opdock_read", device=self.handle, memory=memory, offset=region.start, out=_bytes(out)
            )

    def write(self, region: Region, data: np.ndarray[Any, Any]) -> None:
        """Copy a contiguous array into a region now, whatever is queued."""
        if data.size:
            memory = region.lease.chunk.memory
            self.backend.call(
                "opdock_write", device=self.handle, memory=memory, offset=region.start, data=_bytes(data)
            )

    def wait_for_host_access(self, region: Region) -> None:
        """Wait for the queued work that conflicts with the access, and refuse to read damage."""
        for timeline in self._all_timelines():
            timeline.wait(timeline.last_user(region))
        failure = region.allocation.failure_in(region.start, region.stop)
        if failure and (region.access is not ParameterKind.OUT or not failure.reported):
            raise failure.report_damage()

    # Kernels

    def function(self, kernel: KernelCode, dtypes: tuple[np.dtype[Any], ...]) -> Any:
        """The function handle of a kernel for these dtypes, loaded on first use."""
        loaded = self._functions.setdefault(kernel, {})
        if dtypes not in loaded:
            if kernel.form not in self.kernel_forms:
                raise UnsupportedError(
                    f"backend {self.backend.name!r} cannot run kernel {kernel.name}, "
                    f"whose form is {kernel.form!r}; "
                    f"it takes {list(self.kernel_forms)}. Choose another backend"
                )
            function = self.backend.require(
                "opdock_load_kernel", device=self.handle, kernel=kernel, dtypes=dtypes
            )
            loaded.setdefault(dtypes, function)
        return loaded[dtypes]

    # Streams

    def new_timeline(self, owner: object) -> Timeline:
        """A timeline that lasts while its owner does, and after that while it has work or a failure."""
        with self.lock:
            self.check_open()
            for timeline, alive in list(self._timelines.items()):
                timeline.poll()
                if alive() is None and timeline.is_idle and not timeline.unreported_failure:
                    timeline.close()
                    del self._timelines[timeline]
            timeline = Timeline(self.scheduler)
            self._timelines[timeline] = weakref.ref(owner)
            return timeline

    def _all_timelines(self) -> list[Timeline]:
        return list(self._timelines)

    def drain(self) -> None:
        for timeline in self._all_timelines():
            timeline.wait(timeline.tail())

    def cancel(self) -> None:
        for timeline in self._all_timelines():
            timeline.cancel()

    def report_failures(self) -> None:
        """Raise the first unreported failure of any stream. Every stream then works again."""
        failures = [timeline.unreported_failure for timeline in self._all_timelines()]
        errors = [failure.report() for failure in failures if failure]
        for other in errors[1:]:
            errors[0].add_note(f"On another stream, {other}")
        if errors:
            raise errors[0]

    # Closing

    def close(self) -> None:
        with self.lock:
            if self.closed_because:
                return
            self.closed_because = "is closed"
        try:
            self.drain()
        finally:
            for timeline in self._all_timelines():
                timeline.close()
            self._pool.close()
            self._functions.clear()
            self.backend.call("opdock_close", device=self.handle)
            self.backend.unload()
            self.handle = self.scheduler = None
        self.report_failures()

    def close_unattended(self) -> None:
        """Close a device that its user has let go of, with nobody left to raise to."""
        try:
            self.close()
        except Exception as error:
            warnings.warn(
                f"a device was dropped with a failure unseen: {error}", RuntimeWarning, stacklevel=1
            )

    def close_when_collected(self) -> None:
        if self.closed_because:
            return
        if all(timeline.is_idle for timeline in self._all_timelines()):
            self.close_unattended()
        else:
            # The collector may be running on a stream's own thread, which must not wait for itself.
            threading.Thread(target=self.close_unattended, name="opdock-close").start()


def _bytes(array: np.ndarray[Any, Any]) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


_contexts: weakref.WeakSet[Context] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    for context in list(_contexts):
        context.close_unattended()


def _disown_all() -> None:
    for context in _contexts:
        context.lock = threading.RLock()
        context.closed_because = "belongs to the process that this one was forked from"


os.register_at_fork(after_in_child=_disown_all)
