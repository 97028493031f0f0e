"""A loaded model, as its users see it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from opdock.graph.decoders import implied_values
from opdock.graph.ir.host_memory import host_memory_errors
from opdock.graph.loaded import LoadedModel
from opdock.graph.running.executor import DEFAULT_CACHE_BYTES
from opdock.graph.running.values import as_arrays
from opdock.graph.session import Session
from opdock.graph.signature import ValueType, seeded
from opdock.graph.size_ranges import SizeRanges
from opdock.graph.source import Source
from opdock.kernels.binaries.files import FilePath, checked_path
from opdock.plugin import ArgumentError
from opdock.runtime.device import Device
from opdock.runtime.loading.binary_store import Registration
from opdock.runtime.tensors.specs import checked_shape


class Model:
    """Runs at any input shapes that it allows. `opdock.onnx.load` or `od.load_model` makes one.

    Threads may share it, and then run at once, on one copy of its weights.
    """

    def __init__(
        self,
        source: Source,
        device: Device,
        kernels: FilePath | None = None,
        progress: bool | None = None,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
    ) -> None:
        if not isinstance(cache_bytes, int) or isinstance(cache_bytes, bool) or cache_bytes < 0:
            raise ArgumentError(f"cache_bytes is {cache_bytes!r}; give an integer from 0, such as 2**30")
        store = None if kernels is None else checked_path(kernels, "kernels")
        self._loaded = LoadedModel(source, device, store, progress, cache_bytes)
        self._interface = self._loaded.interface
        self._all_outputs = tuple(source.outputs)
        self._output_set = frozenset(source.outputs)
        self._metadata = dict(source.metadata)

    @property
    def device(self) -> Device:
        """The device that it runs on."""
        return self._loaded.device

    @property
    def inputs(self) -> dict[str, ValueType]:
        """The dtype and shape of each input that has no default, by name."""
        return dict(self._interface.required)

    @property
    def outputs(self) -> dict[str, ValueType]:
        """The dtype and shape that it declares for each output, by name and in order."""
        return dict(self._interface.outputs)

    @property
    def output_names(self) -> list[str]:
        """The names of its outputs, in order."""
        return list(self._all_outputs)

    @property
    def metadata(self) -> dict[str, str]:
        """The texts that its author has stored in it, by key."""
        return dict(self._metadata)

    @property
    def binaries(self) -> list[Registration]:
        """The binaries that its runs so far have needed, and that it holds."""
        return self._loaded.handle.binaries

    def run(
        self, inputs: Mapping[str, Any], *, outputs: Iterable[str] | None = None, timeout: float | None = None
    ) -> dict[str, Any]:
        """Run the model on its device. The first run compiles it, and so may one at sizes of a new kind.

        Args:
            inputs: An array or a tensor, or a list of arrays for a sequence, by the name of each input.
            outputs: The names of the outputs to return, by default all. Nothing else is computed.
            timeout: The most seconds that the run may take. A compilation is finished first.

        Returns:
            New arrays by the name of each output, in order.

        Raises:
            ArgumentError: If the inputs do not fit, a name is unknown, or the model or its device is closed.
            TimeoutError: If the time ran out. The run is cancelled.
            LaunchError: If this run fails on the device. No other run or wait raises that failure.
        """
        try:
            loaded = self._loaded
            names = self._all_outputs if outputs is None else self._interface.output_names(outputs)
            on_host = self._output_set if outputs is None else names
            return as_arrays(names, loaded.run(loaded.checked(inputs), names, on_host, timeout))
        except MemoryError:
            # The context is entered only now, so that a run which succeeds does not pay for it.
            with host_memory_errors("run the model"):
                raise

    def session(self, capacity: int | None = None, *, carry: Mapping[str, str] | None = None) -> Session:
        """Open a session, which keeps state on the device from one run to the next.

        Args:
            capacity: The most positions that a growing state, such as a decoder's cache, may have.
            carry: The input that each of these outputs is fed to. By default each output `present.*` goes to
                the input `past_key_values.*`.

        Returns:
            A session whose state starts empty if it grows, and else as zeros.

        Raises:
            ArgumentError: If there is nothing to carry, a name is unknown, or a state grows with no capacity.
        """
        self._loaded.check_open()
        return Session(self._loaded, capacity, carry)

    def compile(self, dims: Mapping[str, int | range | tuple[int, int]] | None = None) -> None:
        """Compile ahead, so that no run at these sizes waits for a compiler.

        Args:
            dims: By the name of each dynamic dimension, a size, a range, or the least and the greatest size.

        Raises:
            ArgumentError: If a dimension has no range, a size does not fit the model, its graphs
                are too many to keep, or it is closed.
        """
        with host_memory_errors("compile the model"):
            self._loaded.compile(SizeRanges(self._interface, dims or {}), self._all_outputs)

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
            return as_arrays(self._all_outputs, self._loaded.run_formulas(self._loaded.checked(inputs)))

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
        interface = self._interface
        chosen = {interface.input_name(name): checked_shape(shape) for name, shape in (shapes or {}).items()}
        wanted = interface.required | {name: interface.inputs[name] for name in chosen}
        with host_memory_errors("draw the inputs"):
            values = seeded(wanted, dims or {}, chosen, seed)
            drawn = {name: x.shape for name, x in values.items() if isinstance(x, np.ndarray)}
            for name, value in implied_values(interface, drawn).items():
                # A decoder's mask keeps its drawn length only if the caller asked for that length itself.
                size = (wanted[name].shape or ())[-1:]
                is_shared = sum(any(x in size for x in each.shape or ()) for each in wanted.values()) > 1
                is_stated = name in chosen or (not is_shared and any(x in (dims or {}) for x in size))
                values[name] = np.full_like(values[name] if is_stated else value, value.all())
            return values

    def save(self, path: FilePath) -> None:
        """Write the model to one file, with its graph, its packed weights and its kernels, for `load_model`.

        The kernels for all sizes are compiled now, so the model need not have run.

        Args:
            path: The file to write, usually named *.opdock. It is replaced whole or not at all, and models
                that were loaded from the old one go on running.

        Raises:
            ArgumentError: If the file cannot be written or is of another kind, or the model is closed.
            UnsupportedError: If a node prevents it. The message names that node.
        """
        from opdock.graph.saving import save_model  # slow to import

        with host_memory_errors("save the model"):
            save_model(self._loaded, checked_path(path, "path"))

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
        from opdock.runtime.loading.kernel_stores import save_store, target_of  # slow to import

        executor, store = self._loaded.check_open().executor, self.device._context.binaries
        if not executor.variants.has_traced:
            raise ArgumentError(
                "the model has not run, so its kernels are unknown; run it at each shape first"
            )
        target = checked_path(path, "path")
        target_of(store)  # refuses a backend that has no binaries, before any work
        save_store(store, target, self._loaded.binaries_for_any_size())

    def close(self) -> None:
        """Let go of its sessions, weights, memory and binaries now. The device stays open. Safe to repeat.

        Runs that have begun on other threads end first.
        """
        for _, session in self._loaded.sessions.items():
            session.close()
        self._loaded.close()

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
