"""A loaded model."""

import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx

from opdock.onnx.network import ModelInput, Network, read
from opdock.onnx.program import DeviceRunner
from opdock.onnx.stages import Executable, Stages
from opdock.onnx.values import Value, evaluate
from opdock.operators.definition import Array, spec_of
from opdock.operators.operator import Operator
from opdock.plugin import ArgumentError
from opdock.runtime import device as devices
from opdock.runtime.tensor import host_array


def load(
    model: str | os.PathLike[str] | onnx.ModelProto,
    device: devices.Device | None = None,
    *,
    progress: bool | None = None,
) -> "Model":
    """Read and check a model. Without a device, `od.open()` gives one.

    `progress` prints each kernel to standard error as it is compiled; by default, only on a terminal.
    """
    if not isinstance(device, devices.Device | None):
        raise ArgumentError(f"device is {device!r}; give one from od.open()")
    return Model(Network(read(model)), device or devices.open(), progress)


class Model:
    """Runs at any input shapes that the model allows. Safe to share between threads, which take turns."""

    def __init__(self, network: Network, device: devices.Device, progress: bool | None) -> None:
        self._network = network
        self._device = device
        runner = DeviceRunner(device, progress)
        self._stages = Stages(network, runner.compile, runner.run_operator)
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

    def run(self, inputs: Mapping[str, npt.ArrayLike]) -> dict[str, Array]:
        """Fresh arrays by name, in the graph's order. The first run at new shapes plans them."""
        arrays = self._checked(inputs)
        self._device._context.check_open()
        with self._lock:
            return self._stages.run(arrays)

    def run_formulas(self, inputs: Mapping[str, npt.ArrayLike]) -> dict[str, Array]:
        """What `run` should give: each node by its NumPy formula on the host, with nothing fused."""
        return Stages(self._network, _by_formulas, _operator_by_formula).run(self._checked(inputs))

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


def _by_formulas(inputs: Mapping[str, Value], outputs: Sequence[Value]) -> Executable:
    def run(arrays: Mapping[str, Array]) -> list[Array]:
        return [
            np.array(result) for result in evaluate(outputs, {inputs[name]: arrays[name] for name in inputs})
        ]

    return Executable(run)


def _operator_by_formula(op: Operator, inputs: Sequence[Array], attrs: Mapping[str, Any]) -> Sequence[Array]:
    results = op.formula(*inputs, **attrs)
    return results if isinstance(results, tuple) else [results]
