"""Tensors whose shapes depend on data that is not computed yet."""

import itertools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from opdock.plugin import LaunchError, ParameterKind, TensorSpec
from opdock.runtime.context import STALL_SECONDS, DeviceBase
from opdock.runtime.driver.connection import Connection
from opdock.runtime.execution.commands import BufferRef, HostCall
from opdock.runtime.launching.host_launches import Outcome
from opdock.runtime.memory import transfers
from opdock.runtime.memory.leases import Region
from opdock.runtime.scheduling.tasks import Task
from opdock.runtime.streams.events import Event
from opdock.runtime.support.interrupts import this_thread
from opdock.runtime.tensors.tensor import Tensor, signature_of


class PromisedTensor(Tensor):
    """A tensor whose first use waits for its operator. From then on it has its true shape."""

    __slots__ = ("_bound", "_done", "_lock", "_outcome", "_position")

    def __init__(
        self, device: DeviceBase, done: Event, outcome: Outcome, position: int, bound: Tensor | None
    ) -> None:
        self._device = device
        self._done = done
        self._outcome = outcome
        self._position = position
        self._bound = bound
        self._lock = threading.Lock()

    def __getattr__(self, name: str) -> Any:
        """Wait for the operator, and fill the slots. Python calls this for one that is still empty."""
        if name not in ("_allocation", "_offset", "_signature", "_spec"):
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        self._done.synchronize()
        with self._lock:
            if (array := self._outcome.arrays[self._position]) is not None:
                self._bound = self.device.tensor(array)
                self._outcome.arrays[self._position] = None
            assert self._bound is not None
            self._allocation, self._offset = self._bound._allocation, self._bound._offset
            self._spec = spec = self._outcome.specs[self._position]
            self._signature = signature_of(self._device._context.session_id, spec, False)
        return object.__getattribute__(self, name)

    def __repr__(self) -> str:
        """Show what the operator has left, without the first use, which may raise."""
        task, outcome = self._done._task, self._outcome
        if task and not (self._device._context.closed_because or this_thread.serves_a_stream):
            task.timeline.wait(task, STALL_SECONDS)
        if task and (task.failure or not task.is_over()):
            return self._shown("of unknown shape", "with no result" if task.failure else "not written yet")
        spec, array = outcome.specs[self._position], outcome.arrays[self._position]
        if array is not None:
            return self._shown(spec, array)
        assert self._bound is not None
        return repr(self._bound._view(0, spec))


def reading_shapes(
    connection: Connection, op_type: str, workspace: int, bounds: Sequence[TensorSpec], outcome: Outcome
) -> HostCall:
    """Return the command that follows a bounded operator's kernels, and reads the sizes that they have left.

    Those lie at the start of the workspace, whose binding has the number `workspace`.
    """
    stored = TensorSpec((sum(bound.ndim for bound in bounds),), np.dtype(np.int64))

    def read(task: Task, region: Region) -> None:
        sizes = iter(transfers.read(connection, region, stored).tolist())
        for bound in bounds:
            shape = tuple(itertools.islice(sizes, bound.ndim))
            if not all(0 <= size <= most for size, most in zip(shape, bound.shape, strict=True)):
                raise LaunchError(
                    f"its kernels gave the shape {list(shape)}; keep within {list(bound.shape)}"
                )
            outcome.specs.append(bound._replace(shape=shape))
            outcome.arrays.append(None)

    sizes_ref = BufferRef(workspace, 0, stored.nbytes, ParameterKind.IN, 1)
    return HostCall(name=f"reading the shapes of {op_type}", action=read, buffers=(sizes_ref,))
