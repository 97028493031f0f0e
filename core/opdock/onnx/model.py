"""A loaded model."""

import os
import threading
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx

from opdock.kernels.files import FilePath, checked_path
from opdock.onnx.network import ModelInput, Network, read
from opdock.onnx.program import DeviceRunner
from opdock.onnx.stages import Executable, Stages
from opdock.onnx.values import Value, evaluate
from opdock.operators.definition import Array, spec_of
from opdock.operators.operator import Operator
from opdock.operators.planner import Planner
from opdock.plugin import ArgumentError, KernelCode, OpImplMode
from opdock.runtime import device as devices
from opdock.runtime.binary_store import Registration
from opdock.runtime.handles import KernelHandle
from opdock.runtime.loading import Loader
from opdock.runtime.sites import warn_of_fallback
from opdock.runtime.tensor import host_array


def load(
    model: str | os.PathLike[str] | onnx.ModelProto,
    device: devices.Device | None = None,
    *,
    kernels: FilePath | None = None,
    progress: bool | None = None,
) -> "Model":
    """Read and check a model. Without a device, `od.open()` gives one.

    `kernels` names a kernel store, whose binaries are used in place of compiling. `progress` prints each
    kernel to standard error as it is compiled; by default, only on a terminal.
    """
    if not isinstance(device, devices.Device | None):
        raise ArgumentError(f"device is {device!r}; give one from od.open()")
    return Model(Network(read(model)), device or devices.open(), kernels, progress)


class Model:
    """Runs at any input shapes that the model allows. Safe to share between threads, which take turns."""

    def __init__(
        self, network: Network, device: devices.Device, kernels: FilePath | None, progress: bool | None
    ) -> None:
        self._network = network
        self._device = device
        self._handle = KernelHandle(device)
        loader = (
            Loader(self._handle)
            if kernels is None
            else _store_loader(device, self._handle, checked_path(kernels, "kernels"))
        )
        runner = DeviceRunner(Planner(device, loader), progress)
        self._stages: Stages | None = Stages(network, runner.compile, runner.run_operator)
        self._lock = threading.Lock()

    @property
    def device(self) -> devices.Device:
        return self._device

    @property
    def inputs(self) -> dict[str, ModelInput]:
        """The dtype and shape of each input, by name."""
        return dict(self._network.inputs)

    @property
    def output_names(self) -> list[str]:
        return list(self._network.output_names)

    @property
    def binaries(self) -> list[Registration]:
        """Those that its runs so far have needed, and that it holds."""
        return self._handle.binaries

    def run(self, inputs: Mapping[str, npt.ArrayLike]) -> dict[str, Array]:
        """Fresh arrays by name, in the graph's order. The first run at new shapes plans them."""
        arrays = self._checked(inputs)
        self._device._context.check_open()
        with self._lock:
            return self._open_stages().run(arrays)

    def run_formulas(self, inputs: Mapping[str, npt.ArrayLike]) -> dict[str, Array]:
        """What `run` should give: each node by its NumPy formula on the host, with nothing fused."""
        by_formulas = partial(_by_formulas, self._device.impl_mode)
        return Stages(self._network, by_formulas, _operator_by_formula).run(self._checked(inputs))

    def save_kernels(self, path: FilePath) -> None:
        """Write its `binaries` to one kernel store, for `load` in another process."""
        from opdock.runtime.shipping import save_store  # slow to import

        self._device._context.check_open()
        with self._lock:
            if self._open_stages().is_empty:
                raise ArgumentError(
                    "the model has not run, so its kernels are unknown; run it at each shape first"
                )
            save_store(
                self._device._context, checked_path(path, "path"), [held.binary for held in self.binaries]
            )

    def close(self) -> None:
        """Let go of its memory and its binaries now. The device stays open. Safe to repeat."""
        with self._lock:
            self._stages = None
            self._handle.clean()

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open_stages(self) -> Stages:
        if self._stages is None:
            raise ArgumentError("the model is closed; load it again")
        return self._stages

    def _checked(self, inputs: Mapping[str, npt.ArrayLike]) -> dict[str, Array]:
        declared = self._network.inputs
        if not isinstance(inputs, Mapping):
            raise self._refusal(f"the inputs are of type {type(inputs).__name__}, not a dict by name")
        for name in inputs:
            if name not in declared:
                raise self._refusal(f"the model has no input {name!r}")
        arrays = {}
        for name, wanted in declared.items():
            if name not in inputs:
                raise self._refusal(f"input {name!r} is missing")
            try:
                arrays[name] = host_array(inputs[name])
            except ArgumentError as error:
                raise self._refusal(
                    f"input {name!r} is unusable, since {str(error).partition(';')[0]}"
                ) from error
            if not wanted.fits(arrays[name]):
                raise ArgumentError(
                    f"input {name!r} is {spec_of(arrays[name])}, but the model takes {wanted}; "
                    "convert it with astype, or reshape it"
                )
        return arrays

    def _refusal(self, problem: str) -> ArgumentError:
        wanted = ", ".join(f"{name!r} as {declared}" for name, declared in self._network.inputs.items())
        return ArgumentError(f"{problem}; give {wanted or 'no inputs'}")


def _store_loader(device: devices.Device, handle: KernelHandle, path: Path) -> Loader:
    from opdock.runtime.shipping import open_store  # slow to import

    has_warned = False

    def warn_once(kernel: KernelCode) -> None:
        nonlocal has_warned
        if not has_warned:
            has_warned = True
            warn_of_fallback(
                f"{path} lacks the kernel {kernel.name}, which must be compiled; "
                "build the store again with these inputs, modes, packages and threads, "
                "and these versions of opdock and Python"
            )

    return Loader(handle, [open_store(device._context, path)], warn_once)


def _by_formulas(mode: OpImplMode, inputs: Mapping[str, Value], outputs: Sequence[Value]) -> Executable:
    def run(arrays: Mapping[str, Array]) -> list[Array]:
        return [
            np.array(result)
            for result in evaluate(outputs, {inputs[name]: arrays[name] for name in inputs}, mode)
        ]

    return Executable(run)


def _operator_by_formula(op: Operator, inputs: Sequence[Array], attrs: Mapping[str, Any]) -> Sequence[Array]:
    results = op.formula(*inputs, **attrs)
    return results if isinstance(results, tuple) else [results]
