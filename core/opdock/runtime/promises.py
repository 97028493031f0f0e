"""Tensors whose shapes depend on data that is not computed yet."""

import threading
from typing import TYPE_CHECKING, Any

from opdock.runtime.events import Event
from opdock.runtime.host_launch import Outcome
from opdock.runtime.tensor import Tensor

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
