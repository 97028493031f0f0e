"""The devices that torch's work runs on, unless the user gives one."""

import os
import threading

import torch

from opdock import backends
from opdock.plugin import host_thread_count
from opdock.runtime import device as devices
from opdock.runtime.context import FallbackPolicy
from opdock.runtime.support.interrupts import shielded

_opened: dict[tuple[object, ...], devices.Device] = {}
_opening = threading.Lock()


def device(fallback: FallbackPolicy = "warn") -> devices.Device:
    """Return the device that `torch.compile` and custom operators use, for its `fallbacks` or its `profile`.

    It is of the backend that `OPDOCK_BACKEND` chooses now. Unless `OPDOCK_THREADS` is set, it has no more
    threads than `torch.get_num_threads()`.

    Args:
        fallback: The policy, as `options={"fallback": ...}` gives it. Each policy has a device of its own.

    Raises:
        ArgumentError: If the policy is unknown.
        BackendError: If the backend is unknown or broken.
    """
    backend, variable = backends.chosen_name(), os.environ.get("OPDOCK_THREADS", "").strip()
    threads = torch.get_num_threads()
    key = os.getpid(), backend, variable, threads, repr(fallback)
    with _opening:
        if key not in _opened or _opened[key]._context.closed_because:
            is_fewer = not variable and threads < host_thread_count()
            is_wanted = is_fewer and shielded(backends.can_set_threads, backend)
            _opened[key] = devices.open(backend, fallback=fallback, threads=threads if is_wanted else None)
        return _opened[key]
