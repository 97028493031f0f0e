"""Tensors whose shapes depend on data that is not computed yet."""

import itertools
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from opdock.plugin import LaunchError, ParameterKind, TensorSpec
from opdock.runtime.execution.commands import Step
from opdock.runtime.execution.host_launches import Outcome
from opdock.runtime.memory import transfers
from opdock.runtime.scheduling.tasks import Task
from opdock.runtime.streams.events import Event
from opdock.runtime.tensors.tensor import Tensor

if TYPE_CHECKING:
    from opdock.runtime.device import Device


class PromisedTensor(Tensor):
    """The first use waits for its operator. From then on it is an ordinary tensor of the true shape."""

    __slots__ = ("_bound", "_done", "_lock", "_outcome", "_position")

    def __init__(
        self, device: "Device", done: Event, outcome: Outcome, position: int, bound: Tensor | None
    ) -> None:
        self._device = device
        self._done = done
        self._outcome = outcome
        self._position = position
        self._bound = bound
        self._lock = threading.Lock()

    def __getattr__(self, name: str) -> Any:
        """Python calls this for a slot that is still empty."""
        if name not in ("_allocation", "_offset", "_spec"):
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        self._done.synchronize()
        with self._lock:
            if (array := self._outcome.arrays[self._position]) is not None:
                self._bound = self._device.tensor(array)
                self._outcome.arrays[self._position] = None
            assert self._bound is not None
            self._allocation, self._offset = self._bound._allocation, self._bound._offset
            self._spec = self._outcome.specs[self._position]
        return object.__getattribute__(self, name)

    def __repr__(self) -> str:
        is_known = self._device._context.closed_because is None and self._done.query() and self._outcome.specs
        return super().__repr__() if is_known else f"<Tensor of unknown shape on {self._device.backend}>"


def reading_shapes(op_type: str, workspace: Tensor, bounds: Sequence[TensorSpec], outcome: Outcome) -> Step:
    """Follows the kernels of a bounded operator, which leave the true sizes at the start of the workspace."""
    stored = TensorSpec((sum(bound.ndim for bound in bounds),), np.dtype(np.int64))
    context, region = workspace.device._context, workspace._region(ParameterKind.IN, 0, stored.nbytes)

    def read(task: Task) -> None:
        sizes = iter(transfers.read(context, region, stored).tolist())
        for bound in bounds:
            shape = tuple(itertools.islice(sizes, bound.ndim))
            if not all(0 <= size <= most for size, most in zip(shape, bound.shape, strict=True)):
                raise LaunchError(
                    f"its kernels gave the shape {list(shape)}; keep within {list(bound.shape)}"
                )
            outcome.specs.append(bound._replace(shape=shape))
            outcome.arrays.append(None)

    return Step(f"reading the shapes of {op_type}", read, (region,))
