"""Ready-made parts for a backend whose device is the host itself."""

import math
import os
from functools import partial
from typing import Any

import numpy as np

from opdock.plugin import cgroups
from opdock.plugin.errors import ArgumentError
from opdock.plugin.hookspecs import hookimpl
from opdock.plugin.operators import ALIGNMENT
from opdock.plugin.sdma import Rings

MAX_THREADS = 1024
_CHECKS = "nan", "leaks", "bounds"
_PAGE = 4096
"""Large buffers start on one. From the heap, an output would often lie just after its input within a page;
the processor then takes loads for reads of the latest stores, and a kernel runs at half its speed."""


class HostMemory:
    """The memory hooks on the host's own memory. Derive a backend from it."""

    @staticmethod
    def memory_bytes() -> int:
        """Return the bytes that this process may use: the machine's memory, or its container's limit."""
        physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        return int(min(physical, cgroups.memory_limit(cgroups.CGROUPS)))

    @hookimpl
    def opdock_alloc(self, nbytes: int) -> np.ndarray[Any, Any]:
        alignment = _PAGE if nbytes >= 16 * _PAGE else ALIGNMENT
        spacious = np.empty(nbytes + alignment, np.uint8)
        start = -spacious.ctypes.data % alignment
        return spacious[start : start + nbytes]

    @hookimpl
    def opdock_write(self, memory: np.ndarray[Any, Any], offset: int, data: memoryview) -> None:
        memory[offset : offset + len(data)] = data  # NumPy, unlike a memoryview, releases the GIL

    @hookimpl
    def opdock_read(self, memory: np.ndarray[Any, Any], offset: int, out: memoryview) -> None:
        np.asarray(out)[:] = memory[offset : offset + len(out)]

    @hookimpl
    def opdock_map(self, memory: np.ndarray[Any, Any]) -> memoryview:
        return memory.data

    @hookimpl
    def opdock_wrap(self, data: memoryview) -> np.ndarray[Any, Any]:
        return np.frombuffer(data, np.uint8)


class HostSdma:
    """The SDMA query, for a backend whose `opdock_sdma_open` gives an engine derived from `sdma.Rings`."""

    @hookimpl
    def opdock_sdma_query_size(self, engine: Rings, request: np.ndarray[Any, Any]) -> tuple[int, Any]:
        return 0, partial(engine.fill_table, request)

    @hookimpl
    def opdock_sdma_query(self, executor: Any) -> None:
        executor()


def processes_on_host() -> int:
    """How many processes `opdock spawn` or MPICH started to share this one's cores."""
    value = os.environ.get("OPDOCK_SPAWNED_PES") or os.environ.get("MPI_LOCALNRANKS", "")
    return max(int(value), 1) if value.isdecimal() else 1


def host_thread_count() -> int:
    """Return `OPDOCK_THREADS`, or else this process's share of what its affinity and CPU quota allow.

    Raises:
        ArgumentError: If the variable is no number in range.
    """
    value = os.environ.get("OPDOCK_THREADS", "").strip()
    if not value:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return max(
            math.ceil(min(cores, cgroups.cpu_quota(cgroups.CGROUPS), MAX_THREADS)) // processes_on_host(), 1
        )
    if not value.isdecimal() or not 1 <= int(value) <= MAX_THREADS:
        raise ArgumentError(
            f"OPDOCK_THREADS is {value!r}; set it to a number from 1 to {MAX_THREADS}, or unset it"
        )
    return int(value)


def requested_vector_width() -> int | None:
    """The width that `OPDOCK_VECTOR_WIDTH` asks for, for a backend that can run any."""
    value = os.environ.get("OPDOCK_VECTOR_WIDTH", "").strip()
    if value not in ("", "4", "8", "16"):
        raise ArgumentError(f"OPDOCK_VECTOR_WIDTH is {value!r}; set it to 4, 8 or 16, or unset it")
    return int(value) if value else None


def requested_checks() -> list[str]:
    """Return the checks that `OPDOCK_CHECK` lists. Each backend makes those that it has.

    Raises:
        ArgumentError: If it lists a check that no backend has.
    """
    names = [name.strip() for name in os.environ.get("OPDOCK_CHECK", "").lower().split(",") if name.strip()]
    if unknown := [name for name in names if name not in _CHECKS]:
        raise ArgumentError(
            f"OPDOCK_CHECK has {unknown[0]!r}; choose from {', '.join(_CHECKS)}, with commas between"
        )
    return names
