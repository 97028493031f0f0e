"""One open device of a backend, as the lower layers of the runtime see it."""

import itertools
import threading
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from opdock.backends import Backend, closed_device
from opdock.plugin import ArgumentError, BackendError, Observer, Status, Toolchain, UnsupportedError
from opdock.runtime.driver.schedulers import CheckedScheduler
from opdock.runtime.support.interrupts import this_thread

_session_ids = itertools.count(1)


class Connection:
    """Opens a device, and holds what its backend has given for it."""

    def __init__(self, backend: Backend, index: int, threads: int | None = None) -> None:
        info = backend.load()
        if not isinstance(index, int) or not 0 <= index < len(info.devices):
            raise ArgumentError(
                f"index is {index!r}, but backend {backend.name!r} has {len(info.devices)} device(s); "
                "they are numbered from 0",
                code=Status.INVALID_DEVICE_INDEX,
            )
        if threads and not backend.has("opdock_set_threads"):
            raise UnsupportedError(
                f"threads is {threads}, but backend {backend.name!r} cannot choose its threads; leave it out"
            )
        self.backend = backend
        self.index = index
        self.info = replace(info.devices[index], cores=threads) if threads else info.devices[index]
        self.session_id = next(_session_ids)
        opened = backend.call("opdock_open", index=index)
        self.handle = index if opened is None else opened
        with ExitStack() as on_failure:
            on_failure.callback(self.call, "opdock_close")
            if threads:
                self.call("opdock_set_threads", threads=threads)
            scheduler = self.call("opdock_scheduler")
            self.scheduler = None if scheduler is None else CheckedScheduler(backend, scheduler)
            self.observer: Observer | None = self.call("opdock_observer")
            if self.observer and self.scheduler:
                raise BackendError(
                    f"backend {backend.name!r} has both opdock_observer and opdock_scheduler; leave one out"
                )
            self.toolchain: Toolchain | None = self.call("opdock_toolchain")
            on_failure.pop_all()
        self.lock = threading.RLock()
        self.closed_because: str | None = None
        self.fallbacks: Counter[str] = Counter()
        self.dumper: Any = None
        """The `Dumper`, while a block of `Device.dump` is open."""
        self.profiler: Any = None
        """The `Profiler`, while a block of `Device.profile` is open."""

    def call(self, hook: str, **arguments: object) -> Any:
        """Call one of the backend's hooks for this device."""
        return self.backend.call(hook, device=self.handle, **arguments)

    def check_open(self) -> None:
        """Refuse a closed device, or a call from a stream's own thread. Users' calls start here."""
        if self.closed_because:
            raise closed_device(self.closed_because)
        if this_thread.serves_a_stream:
            raise ArgumentError(
                "a callback, host kernel or formula used a device, and could end up waiting for itself; "
                "make that call from the thread that queued it",
                code=Status.WRONG_CONTEXT,
            )
