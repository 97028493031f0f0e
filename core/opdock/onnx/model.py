"""A loaded model."""

import os
import threading
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from opdock.kernels.binaries.files import FilePath, checked_path
from opdock.onnx.graphs import Reader
from opdock.onnx.inputs import ModelInput, declared, fitted, seeded
from opdock.onnx.program import DeviceRunner, FormulaRunner
from opdock.onnx.reading import ModelSource, host_memory_errors, read
from opdock.onnx.stages import Stages
from opdock.onnx.values import plain
from opdock.operators.operator import Operator
from opdock.operators.planner import Planner
from opdock.plugin import ArgumentError, KernelCode
from opdock.runtime import device as devices
from opdock.runtime.loading.binary_store import Registration
from opdock.runtime.loading.handles import KernelHandle
from opdock.runtime.loading.loader import Loader
from opdock.runtime.support.call_sites import warn_of_fallback
from opdock.runtime.tensors.specs import checked_shape

SAVED_INPUTS = "opdock.saved_inputs"
"""A key of the metadata. With it, an input's initializer is fed to each run, and is no constant."""


def load(
    model: ModelSource,
    device: devices.Device | None = None,
    *,
    operators: Mapping[str, Operator] | None = None,
    kernels: FilePath | None = None,
    progress: bool | None = None,
) -> "Model":
    """Read and check an ONNX model.

    Args:
        model: The path of a model's file, or a `ModelProto`.
        device: Where it will run. By default `od.open()` gives one.
        operators: Your operators, by the op type of the nodes that they serve, as in "com.example.Shift".
        kernels: The path of a kernel store, whose binaries are used in place of compiling.
        progress: Whether to name each kernel on standard error as it is compiled. By default that is done
            only on a terminal.

    Returns:
        The model, which plans each set of input shapes when it first runs at them.

    Raises:
        ArgumentError: If an argument is wrong.
        ModelError: If the file cannot be read, or is not a valid model.
        UnsupportedError: If nothing serves one of its op types.
    """
    if not isinstance(device, devices.Device | None):
        raise ArgumentError(f"device is {device!r}; give one from od.open()")
    with host_memory_errors("load the model"):
        stored = read(model)
        reader = Reader(stored, checked_operators(operators))
        return Model(stored.proto, reader, device or devices.open(), kernels, progress)


def checked_operators(operators: Mapping[str, Operator] | None) -> Mapping[str, Operator]:
    operators = {} if operators is None else operators
    if not isinstance(operators, Mapping) or not all(
        isinstance(key, str) and isinstance(op, Operator) for key, op in operators.items()
    ):
        raise ArgumentError(
            f"operators is {operators!r}; give a dict of od.operator's results, by 'domain.OpType'"
        )
    return operators


class _Contents(NamedTuple):
    """All that refers to an open model's weights and plans. Closing the model drops it."""

    reader: Reader
    saved_inputs: dict[str, Any]
    planner: Planner
    stages: Stages


class Model:
    """Runs at any input shapes that the model allows. Safe to share between threads, which take turns."""

    def __init__(
        self,
        proto: onnx.ModelProto,
        reader: Reader,
        device: devices.Device,
        kernels: FilePath | None,
        progress: bool | None,
    ) -> None:
        self._output_names = tuple(reader.main.outputs)
        self._declared = {item.name: declared(item.name, item.type) for item in proto.graph.input}
        defaults = {name: value for name, value in reader.main.constants.items() if name in self._declared}
        self._required = {name: each for name, each in self._declared.items() if name not in defaults}
        has_saved_inputs = any(entry.key == SAVED_INPUTS for entry in proto.metadata_props)
        saved_inputs = {name: plain(value) for name, value in defaults.items() if has_saved_inputs}
        self._device = device
        self._handle = KernelHandle(device)
        loader = (
            Loader(self._handle)
            if kernels is None
            else _store_loader(device, self._handle, checked_path(kernels, "kernels"))
        )
        planner = Planner(device, loader)
        stages = Stages(reader, DeviceRunner(planner, progress))
        device._context.evictables[id(stages)] = stages
        self._contents: _Contents | None = _Contents(reader, saved_inputs, planner, stages)
        self._lock = threading.Lock()
        self._process_id = os.getpid()

    @property
    def device(self) -> devices.Device:
        return self._device

    @property
    def inputs(self) -> dict[str, ModelInput]:
        """The dtype and shape of each input that has no initializer, by name."""
        return dict(self._required)

    @property
    def output_names(self) -> list[str]:
        return list(self._output_names)

    @property
    def binaries(self) -> list[Registration]:
        """Those that its runs so far have needed, and that it holds."""
        return self._handle.binaries

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Run the model on its device. The first run at new shapes plans them.

        Args:
            inputs: An array, or a list of arrays for a sequence, by the name of each input.

        Returns:
            New arrays by the name of each output, in the graph's order.

        Raises:
            ArgumentError: If the inputs do not fit, or the model or its device is closed.
            LaunchError: If this run fails on the device. No other run or wait raises that failure.
        """
        try:
            given = self._checked(inputs)
            self._device._context.check_open()
            with self._lock:
                return self._run(self._current_stages(), given)
        except MemoryError:
            # The context is entered only now, so that a run which succeeds does not pay for it.
            with host_memory_errors("run the model"):
                raise

    def run_formulas(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Compute each node by its NumPy formula on the host, with nothing fused.

        Args:
            inputs: The same inputs as `run` takes.

        Returns:
            The outputs that `run` should give.

        Raises:
            ArgumentError: If the inputs do not fit, or the model is closed.
        """
        with host_memory_errors("run the model"):
            stages = Stages(self._reader, FormulaRunner(self._device.impl_mode))
            return self._run(stages, self._checked(inputs))

    def seeded_inputs(
        self,
        *,
        dims: Mapping[str, int] | None = None,
        shapes: Mapping[str, Sequence[int]] | None = None,
        seed: int = 0,
    ) -> dict[str, Any]:
        """Draw random inputs. A dynamic axis that is given no size has 1 element if it is first, else 64.

        Args:
            dims: The sizes of dynamic dimensions, by their names.
            shapes: The shapes of whole inputs, by their names.
            seed: The same seed gives the same inputs.

        Returns:
            Inputs that `run` takes.

        Raises:
            ArgumentError: If a name is not the model's, or a size or the seed is wrong.
        """
        if not isinstance(seed, int) or seed < 0:
            raise ArgumentError(f"seed is {seed!r}; give an integer from 0")
        chosen = {self._name_of(name): checked_shape(shape) for name, shape in (shapes or {}).items()}
        wanted = self._required | {name: self._declared[name] for name in chosen}
        with host_memory_errors("draw the inputs"):
            return seeded(wanted, dims or {}, chosen, seed)

    def save_kernels(self, path: FilePath) -> None:
        """Write one kernel store, for `load` in another process.

        It holds the model's `binaries`. If an input has an open size, it also holds those that the same
        operators need at other sizes, which are compiled now.

        Args:
            path: The file to write. One that exists is replaced only if it is a kernel store.

        Raises:
            ArgumentError: If the model has not run or is closed, or the file cannot be written.
            UnsupportedError: If the backend has no binaries.
        """
        # These are slow to import.
        from opdock.onnx.other_sizes import binaries_at_other_sizes
        from opdock.runtime.loading.kernel_stores import save_store, target_of

        context = self._device._context
        context.check_open()
        with self._lock:
            contents = self._open_contents()
            if contents.stages.is_empty:
                raise ArgumentError(
                    "the model has not run, so its kernels are unknown; run it at each shape first"
                )
            target, binaries = checked_path(path, "path"), [held.binary for held in self.binaries]
            target_of(context.binaries)  # refuses a backend that has no binaries, before any work
            has_open_sizes = any(
                each.containers or each.shape is None or not all(isinstance(size, int) for size in each.shape)
                for each in self._declared.values()
            )
            if has_open_sizes or contents.stages.is_split:
                binaries += binaries_at_other_sizes(contents.planner)
            save_store(context.binaries, target, binaries)

    def close(self) -> None:
        """Let go of its weights, its memory and its binaries now. The device stays open. Safe to repeat."""
        if os.getpid() != self._process_id:
            # A forked child lacks the thread that may hold the lock, and the device is not its own.
            self._contents = None
            return
        with self._lock:
            if self._contents:
                self._contents.planner.forget()
            self._contents = None
            self._handle.clean()
            if not self._device._context.closed_because:
                self._device._context.pool.trim()

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open_contents(self) -> _Contents:
        if (contents := self._contents) is None:
            raise ArgumentError("the model is closed; load it again")
        return contents

    @property
    def _reader(self) -> Reader:
        return self._open_contents().reader

    @property
    def _saved(self) -> dict[str, Any]:
        return self._open_contents().saved_inputs

    def _open_stages(self) -> Stages:
        return self._open_contents().stages

    def _current_stages(self) -> Stages:
        """Return the stages, emptied if a kernel, tiling or shape rule of the user's has changed."""
        contents = self._open_contents()
        if not contents.planner.is_current():
            contents.stages.clear()
            contents.planner.forget()  # second, so that an interrupt between the two only repeats this
        return contents.stages

    def _run(self, stages: Stages, given: dict[str, Any]) -> dict[str, Any]:
        graph = self._reader.main
        taken: set[int] = set()
        results = [*map(plain, stages.run_graph(graph, {name: _borrowed(x) for name, x in given.items()}))]
        return {name: _owned(result, taken) for name, result in zip(graph.outputs, results, strict=True)}

    def _name_of(self, name: str) -> str:
        """An accent may be one character or two, by the system that it was typed on."""
        if name in self._declared:
            return name
        for known in self._declared:
            if unicodedata.normalize("NFC", known) == unicodedata.normalize("NFC", str(name)):
                return known
        raise self._refusal(f"the model has no input {name!r}")

    def _checked(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(inputs, Mapping):
            raise self._refusal(f"the inputs are of type {type(inputs).__name__}, not a dict by name")
        given = self._saved | {self._name_of(name): value for name, value in inputs.items()}
        for name, wanted in self._required.items():
            if name not in given and wanted.containers[:1] != ("optional",):
                raise self._refusal(f"input {name!r} is missing")
        return {
            name: fitted(name, given.get(name), wanted)
            for name, wanted in self._declared.items()
            if name in given or name in self._required
        }

    def _refusal(self, problem: str) -> ArgumentError:
        wanted = ", ".join(f"{name!r} as {each}" for name, each in self._required.items())
        return ArgumentError(f"{problem}; give {wanted or 'no inputs'}")


def _store_loader(device: devices.Device, handle: KernelHandle, path: Path) -> Loader:
    from opdock.runtime.loading.kernel_stores import open_store  # slow to import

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

    return Loader(handle, [open_store(device._context.binaries, path)], warn_once)


def _borrowed(value: Any) -> Any:
    """Return an input as views, which no output is then mistaken to own."""
    if isinstance(value, np.ndarray):
        return value.view()
    return None if value is None else [*map(_borrowed, value)]


def _owned(value: Any, taken: set[int]) -> Any:
    """Return an output that shares memory with nothing. `taken` has the ids of the arrays given so far."""
    if isinstance(value, np.ndarray):
        is_new = value.flags.owndata and value.flags.c_contiguous and id(value) not in taken
        taken.add(id(value))
        return value if is_new else value.copy()
    if isinstance(value, Sequence):
        return [_owned(item, taken) for item in value]
    return value  # None, or one of ZipMap's dicts
