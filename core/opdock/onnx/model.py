"""A loaded model."""

import os
import threading
from collections import OrderedDict
from collections.abc import Mapping

import numpy as np
import numpy.typing as npt
import onnx

from opdock.onnx.fusions import fused
from opdock.onnx.layouts import channels_last
from opdock.onnx.network import ModelInput, Network, read
from opdock.onnx.program import Program, Weights
from opdock.onnx.progress import compile_progress
from opdock.onnx.values import Value, evaluate
from opdock.operators.definition import Array, spec_of
from opdock.plugin import ArgumentError
from opdock.runtime import device as devices
from opdock.runtime.tensor import host_array

MAX_PROGRAMS = 32
MAX_PROGRAM_BYTES = 2**30
"""Past either limit, the programs of the shapes that were used longest ago are dropped."""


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
        self._progress = progress
        self._stream = device.stream()
        self._weights = Weights(device)
        self._programs: OrderedDict[object, Program] = OrderedDict()
        self._lock = threading.Lock()

    @property
    def device(self) -> devices.Device:
        return self._stream.device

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
        with self._lock:
            results = self._program(arrays).run(arrays)
        return dict(zip(self._network.output_names, results, strict=True))

    def run_formulas(self, inputs: Mapping[str, npt.ArrayLike]) -> dict[str, Array]:
        """What `run` should give: each node by its NumPy formula on the host, with nothing fused."""
        arrays = self._checked(inputs)
        values = _placeholders(arrays)
        results = evaluate(self._network.trace(values), {values[name]: arrays[name] for name in arrays})
        return {
            name: np.array(result) for name, result in zip(self._network.output_names, results, strict=True)
        }

    def _program(self, arrays: Mapping[str, Array]) -> Program:
        shapes = tuple(array.shape for array in arrays.values())
        if shapes not in self._programs:
            inputs = _placeholders(arrays)
            outputs = channels_last(fused(self._network.trace(inputs)))
            with compile_progress(self._progress):
                self._programs[shapes] = Program(self._stream, self._weights, inputs, outputs)
            while len(self._programs) > 1 and self._holds_too_much():
                self._programs.popitem(last=False)
        self._programs.move_to_end(shapes)
        return self._programs[shapes]

    def _holds_too_much(self) -> bool:
        nbytes = sum(program.nbytes for program in self._programs.values())
        return len(self._programs) > MAX_PROGRAMS or nbytes > MAX_PROGRAM_BYTES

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


def _placeholders(arrays: Mapping[str, Array]) -> dict[str, Value]:
    return {name: Value(spec_of(array)) for name, array in arrays.items()}
