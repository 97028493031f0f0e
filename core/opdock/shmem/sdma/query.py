"""The SDMA query: a two-phase operator that fills the channel table, and its loader."""

import threading
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opdock.plugin import ArgumentError, BackendError, ParameterKind, Status
from opdock.runtime.device import Device
from opdock.runtime.memory.leases import Region
from opdock.runtime.scheduling.tasks import Task
from opdock.runtime.streams.stream import Stream, timeline_of
from opdock.runtime.tensors.tensor import Tensor, owned
from opdock.shmem.sdma.channels import SdmaChannels, checked_device, lacks_hooks

_ENTRY_POINTS = "opdock_sdma_query_size", "opdock_sdma_query"


@dataclass(frozen=True)
class SdmaPlan:
    """The result of the query's first phase."""

    workspace_size: int
    """The size of the query's own scratch memory, which is not the channels' workspace."""
    _channels: SdmaChannels = field(repr=False)
    _executor: Any = field(repr=False)


class SdmaLibrary:
    """The query's two entry points in a device's backend. Nothing is looked up until `load`."""

    def __init__(self, device: Device) -> None:
        self._device = checked_device(device)
        self._lock = threading.Lock()
        self._is_loaded = False

    @property
    def is_loaded(self) -> bool:
        return self._is_loaded

    def load(self) -> None:
        """Publish both entry points, or neither and raise with status -9. Safe to repeat."""
        with self._lock:
            backend = checked_device(self._device)._context.backend
            if missing := [hook for hook in _ENTRY_POINTS if not backend.has(hook)]:
                raise lacks_hooks(self._device, " and ".join(missing))
            self._is_loaded = True

    def unload(self) -> None:
        """Withdraw both, once calls in flight have returned. A query that is queued still runs."""
        with self._lock:
            self._is_loaded = False

    def plan(self, channels: SdmaChannels) -> SdmaPlan:
        """Do phase 1, and return the plan that fills the table of these channels."""
        with self._lock:
            self._require_loaded()
            self._require_own(channels, "channels")
            context = self._device._context
            result = context.backend.call(
                "opdock_sdma_query_size",
                device=context.handle,
                engine=channels._engine,
                request=channels._request,
            )
            match result:
                case (int(size), executor) if size >= 0:
                    return SdmaPlan(size, channels, executor)
            raise context.backend.nonsense("opdock_sdma_query_size", result, "a size and an executor")

    def run(self, plan: SdmaPlan, stream: Stream | None = None, workspace: Tensor | None = None) -> None:
        """Do phase 2, which queues filling the table. By default the scratch memory is allocated."""
        with self._lock:
            self._require_loaded()
            self._require_own(plan._channels if isinstance(plan, SdmaPlan) else plan, "plan")
            device, context = self._device, self._device._context
            scratch = device.empty(plan.workspace_size, np.uint8) if workspace is None else workspace
            if owned(device, scratch, "the workspace").nbytes < plan.workspace_size:
                raise ArgumentError(
                    f"the workspace has {scratch.nbytes} bytes; give the plan's {plan.workspace_size}",
                    code=Status.SHMEM_INVALID_PARAMETER,
                )
            region = scratch._region(ParameterKind.OUT)

            def query(task: Task, region: Region) -> None:
                plan._channels._require_open()
                context.backend.call(
                    "opdock_sdma_query",
                    device=context.handle,
                    executor=plan._executor,
                    memory=region.lease.chunk.memory,
                    offset=region.start,
                )

            timeline_of(device, stream).call("the SDMA query", query, region)

    def _require_loaded(self) -> None:
        if not self._is_loaded:
            raise BackendError("the SDMA query is not loaded; call load() first", code=Status.SDMA_UNLOADED)
        checked_device(self._device)

    def _require_own(self, channels: object, role: str) -> None:
        if not isinstance(channels, SdmaChannels) or channels._device is not self._device:
            raise ArgumentError(
                f"give the {role} of this library's device", code=Status.SHMEM_INVALID_PARAMETER
            )
        channels._require_open()


def ready_channels(device: Device, timeout: float | None) -> SdmaChannels:
    """Return channels that are set up, on a stream of their own. A step that fails undoes the others."""
    library = SdmaLibrary(device)
    library.load()
    channels = SdmaChannels(device, timeout)
    try:
        stream = device.stream()
        library.run(library.plan(channels), stream)
        stream.synchronize()
    except BaseException:
        channels.close()
        raise
    finally:
        library.unload()
    return channels
