"""Kernels that are loaded together, and the three ways to look one up."""

from collections.abc import Mapping, Sequence

import numpy as np

from opdock.kernels.host.kernel import HostKernel
from opdock.plugin import (
    ArgumentError,
    Launchable,
)
from opdock.runtime.context import DeviceBase
from opdock.runtime.launching.functions import Function, HostFunction

Kernels = Mapping[int, Launchable | HostKernel] | Sequence[Launchable | HostKernel]


class Binary:
    """Kernels that are loaded together on one device. Make one with `Device.load`."""

    def __init__(self, device: DeviceBase, kernels: Kernels) -> None:
        numbered = dict(enumerate(kernels)) if isinstance(kernels, list | tuple) else kernels
        entries = list(numbered.items()) if isinstance(numbered, Mapping) else []
        if not entries or not all(
            is_tiling_key(key) and (hasattr(k, "code") or isinstance(k, HostKernel)) for key, k in entries
        ):
            raise ArgumentError(
                f"kernels is {kernels!r}; give a list of kernels, "
                "or a dict of them by unsigned 64-bit tiling key"
            )
        self._device = device
        self._functions = {
            key: Function(device, k.code()) for key, k in entries if not isinstance(k, HostKernel)
        }
        self._host_kernels = [kernel for _, kernel in entries if isinstance(kernel, HostKernel)]
        self._host_functions: dict[str, HostFunction] = {}

    def function(self, name_or_key: str | int) -> Function:
        """Return the handle of a device kernel, given its name or its exact tiling key.

        Raises:
            ArgumentError: If no kernel has it, or several do.
        """
        found = [
            f
            for key, f in self._functions.items()
            if name_or_key == (f.name if isinstance(name_or_key, str) else key)
        ]
        if len({function._code for function in found}) != 1:
            listed = ", ".join(f"{key}: {function.name}" for key, function in self._functions.items())
            raise ArgumentError(
                f"the binary has {len(found)} functions for {name_or_key!r}; choose one of {{{listed}}}"
            )
        return found[0]

    def host_function(self, op_type: str, name: str) -> HostFunction:
        """Register the host kernel of this name for an op type, and return its one handle.

        Raises:
            ArgumentError: If there is no such kernel, or the op type has another.
        """
        found = [kernel for kernel in self._host_kernels if kernel.name == name]
        if len(found) != 1 or not isinstance(op_type, str):
            listed = [kernel.name for kernel in self._host_kernels]
            raise ArgumentError(
                f"the binary has {len(found)} host kernels named {name!r}; "
                f"give an op type's name, and one of {listed}"
            )
        function = self._host_functions.setdefault(op_type, HostFunction(self._device, op_type, found[0]))
        if function.name != name:
            raise ArgumentError(
                f"the op type {op_type!r} already has the function {function.name!r}; choose another op type"
            )
        return function


def is_tiling_key(key: object) -> bool:
    return isinstance(key, int | np.integer) and 0 <= int(key) < 2**64
