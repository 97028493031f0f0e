"""The backend contract.

The core checks every argument before it calls a hook, so a backend only does the work. Any thread
may call a hook, several at once. A hook fails by raising an `od.Error`; any other exception is
reported as a `BackendError` that names the backend and the hook. An implementation may leave out
the arguments that it does not need.
"""

from typing import Any

import numpy as np
import pluggy

from opdock.plugin.devices import BackendInfo
from opdock.plugin.launches import KernelCode
from opdock.plugin.observers import Observer
from opdock.plugin.operators import OpRegistry
from opdock.plugin.primitives import Primitives
from opdock.plugin.queues import Scheduler
from opdock.plugin.sdma import Engine
from opdock.plugin.toolchains import Toolchain

hookimpl = pluggy.HookimplMarker("opdock")
_hookspec = pluggy.HookspecMarker("opdock")(firstresult=True)

REQUIRED_HOOKS = ("opdock_describe", "opdock_alloc", "opdock_write", "opdock_read")


# The backend and its devices


@_hookspec
def opdock_describe() -> BackendInfo:
    """Required. Describe the backend without starting it, or raise if it cannot work here."""
    raise NotImplementedError


@_hookspec
def opdock_open(index: int) -> Any:
    """Start device `index`. The result is the `device` of the other hooks; by default, the index.

    Each `od.open` calls this once, so one device may be open several times.
    """


@_hookspec
def opdock_set_threads(device: Any, threads: int) -> None:
    """Share each launch's blocks among this many threads, as `od.open(threads=...)` has asked.

    It follows `opdock_open` at once, and the core puts the number in `DeviceInfo.cores`. Without this hook,
    the core refuses the request.
    """


@_hookspec
def opdock_close(device: Any) -> None:
    """Stop the device. Its queues are closed, its memory is freed, and no hook follows."""


# Memory


@_hookspec
def opdock_alloc(device: Any, nbytes: int) -> Any:
    """Required. Reserve uninitialised memory, aligned to 64 bytes, and return any object for it.

    `nbytes` is above 0. Raise `MemoryError` if there is no room: the core then frees what it can
    and asks once more.
    """


@_hookspec
def opdock_free(device: Any, memory: Any) -> None:
    """Release memory that no queued work uses. By default the object is just dropped."""


@_hookspec
def opdock_write(device: Any, memory: Any, offset: int, data: memoryview) -> None:
    """Required. Copy the bytes of `data` into memory before returning. Wait for no queue."""


@_hookspec
def opdock_read(device: Any, memory: Any, offset: int, out: memoryview) -> None:
    """Required. Fill the bytes of `out` from memory before returning. Wait for no queue."""


@_hookspec
def opdock_map(device: Any, memory: Any) -> memoryview | None:
    """Return the memory's bytes if the host can address them, so that exports need no copy.

    The view must stay valid for as long as it is referenced, even after `opdock_close`.
    """


@_hookspec
def opdock_wrap(device: Any, data: memoryview) -> Any:
    """Return a memory object for these bytes of the host's, if kernels can use them in place.

    `Device.from_dlpack`, SHMEM's symmetric arrays and a model's large weights come through here. Never copy
    the bytes: between launches the host may read and write them, with no call of a hook. They are of any
    length, are aligned to only 16 bytes, and may be read-only pages, so write only where the core asks. The
    object must serve wherever one from `opdock_alloc` does. It is just dropped, with no `opdock_free`, and
    the bytes stay the host's. Return None if the device cannot use them.
    """


# Launch


@_hookspec
def opdock_load_kernel(device: Any, kernel: KernelCode, dtypes: tuple[np.dtype[Any], ...]) -> Any:
    """Return a function handle for the kernel, given the dtype of each of its parameters.

    A backend that lists any kernel form needs this or `opdock_toolchain`. Without a scheduler the
    handle is a callable that takes a `Launch` and a function `is_cancelled`, runs the blocks until
    that returns True, and raises if one fails; the core calls it on a stream's thread. With a
    scheduler it may be any object. The core drops it once nothing uses it.
    """


@_hookspec
def opdock_toolchain(device: Any) -> Toolchain | None:
    """Return the device's compiler and loader, which then serve in place of `opdock_load_kernel`.

    With one, its kernels can be shipped in operator packages and kernel stores.
    """


@_hookspec
def opdock_scheduler(device: Any) -> Scheduler | None:
    """Return the device's own queues. Without them, the core lends each stream a thread."""


@_hookspec
def opdock_observer(device: Any) -> Observer | None:
    """Return what checks the device's users. Not for a device with a scheduler."""


# Op-type registration


@_hookspec
def opdock_register_ops(device: Any, registry: OpRegistry) -> None:
    """Add the device's operator implementations. Called once, before its first operator."""


# The SDMA query, and SHMEM


@_hookspec
def opdock_sdma_open(device: Any) -> Engine | None:
    """Make 48 copy channels. A backend has this hook and the query's two, or none of them."""


@_hookspec
def opdock_sdma_query_size(device: Any, engine: Engine, request: np.ndarray[Any, Any]) -> tuple[int, Any]:
    """Phase 1: return the bytes of scratch memory that phase 2 needs, and any object as its executor.

    `request` is two uint64s: the address of an `sdma.RESOURCE_INFO`, and that of the channels' workspace.
    """
    raise NotImplementedError


@_hookspec
def opdock_sdma_query(device: Any, executor: Any, memory: Any, offset: int) -> None:
    """Phase 2, in a stream's order: fill the header and the channel table. `memory` is the scratch."""


@_hookspec
def opdock_shmem_primitives(device: Any) -> Primitives | None:
    """Return native atomics, barrier, copy and reduce. Without them the core locks, and uses NumPy.

    With them, its engine must also run descriptors with `sdma.ADD_OPCODE`.
    """
