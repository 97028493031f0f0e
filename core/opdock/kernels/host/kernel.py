"""Define host kernels, which are Python functions on NumPy arrays that run in a stream's order."""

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
    """The first argument of a host kernel, which describes the current run."""

    info: ExtInfo
    """The ext info of this run. It has the shapes, and records the workspace and the event too."""
    workspace: np.ndarray[Any, Any]
    """Uninitialised scratch bytes, as many as the kernel asked for."""
    event: threading.Event | None
    """A blocking kernel's event. Once any thread sets it, the stream takes the results and goes on."""


@dataclass(frozen=True, eq=False)
class HostKernel:
    """A Python function that runs in a stream's order. Make one with `@od.host_kernel`."""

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
    """Mark a function as a host kernel.

    Args:
        function: It is called as `function(task, *input_arrays, **attributes)`, and returns an array or a
            tuple of them.
        workspace: The bytes of scratch memory that it needs, or a function that computes them from the
            inputs' specs and the attributes.
        blocking: Whether the stream waits for `task.event` after the function returns.

    Returns:
        The `HostKernel`, or a decorator that makes one if only options are given.

    Raises:
        ArgumentError: If `function` is not callable.
    """

    def mark(function: HostFunction) -> HostKernel:
        if not callable(function):
            raise ArgumentError(
                f"@od.host_kernel got {function!r}; put it on a function, and give options by keyword"
            )
        return HostKernel(getattr(function, "__name__", "host_kernel"), function, workspace, blocking)

    return mark if function is None else mark(function)
