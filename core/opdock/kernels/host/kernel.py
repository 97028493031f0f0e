"""Host kernels: Python functions on NumPy arrays that run in a stream's order."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, overload

import numpy as np

from opdock.kernels.host.ext_info import ExtInfo
from opdock.plugin import ArgumentError

HostFunction = Callable[..., Any]


@dataclass(frozen=True)
class HostTask:
    """A host kernel's first argument. The ext info of this run records its workspace and event too."""

    info: ExtInfo
    workspace: np.ndarray[Any, Any]
    """Uninitialised bytes, as many as the kernel asked for."""
    event: threading.Event | None
    """For a blocking kernel: the stream goes on, and takes the results, once any thread sets this."""


@dataclass(frozen=True, eq=False)
class HostKernel:
    name: str
    function: HostFunction
    workspace: int | Callable[..., int] = 0
    blocking: bool = False

    def __repr__(self) -> str:
        return f"<host kernel {self.name}>"


@overload
def host_kernel(function: HostFunction, /) -> HostKernel: ...
@overload
def host_kernel(
    *, workspace: int | Callable[..., int] = 0, blocking: bool = False
) -> Callable[[HostFunction], HostKernel]: ...
def host_kernel(
    function: HostFunction | None = None,
    /,
    *,
    workspace: int | Callable[..., int] = 0,
    blocking: bool = False,
) -> Any:
    """Mark `function(task, *input_arrays, **attributes)`, which returns an array or a tuple of them.

    `workspace` is a number of bytes, or a function that gives it from the inputs' specs and the attributes.
    """

    def mark(function: HostFunction) -> HostKernel:
        if not callable(function):
            raise ArgumentError(
                f"@od.host_kernel got {function!r}; put it on a function, and give options by keyword"
            )
        return HostKernel(getattr(function, "__name__", "host_kernel"), function, workspace, blocking)

    return mark if function is None else mark(function)
