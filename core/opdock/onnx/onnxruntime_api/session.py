"""Run a model through the methods of ONNX Runtime's `InferenceSession`."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from opdock.graph.ir.host_memory import host_memory_errors
from opdock.graph.model import Model
from opdock.onnx.loading import checked_operators, source_of
from opdock.onnx.onnxruntime_api import options
from opdock.onnx.onnxruntime_api.descriptions import (
    ModelMetadata,
    NodeArg,
    described,
    described_outputs,
    model_metadata,
)
from opdock.onnx.reader.files import ModelSource, read
from opdock.onnx.reader.graphs import Reader
from opdock.operators.operator import Operator
from opdock.plugin import LaunchError, UnsupportedError
from opdock.runtime.device import Device, require_device_or_none


class InferenceSession:
    """A model behind ONNX Runtime's interface, so that an application runs on opdock by swapping this class.

    Threads may share it. It runs on the backend that `OPDOCK_BACKEND` chooses.

    Args:
        path_or_bytes: The path of an ONNX file, or its bytes.
        sess_options: ONNX Runtime's `SessionOptions`, or any object that has `intra_op_num_threads`.
        providers: The execution providers, which choose nothing here.
        provider_options: The options of those providers, which mean nothing here.
        device: A device to run on, in place of a new one with the options' threads.
        operators: Your operators for custom nodes, as `opdock.onnx.load` takes them.
        **kwargs: ONNX Runtime's further keywords, which tune only its own optimiser.

    Raises:
        ArgumentError: If an argument is wrong.
        ModelError: If the file cannot be read, or is not a valid model.
        UnsupportedError: If an option would change the results, or nothing serves one of the op types.
    """

    def __init__(
        self,
        path_or_bytes: ModelSource,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        *,
        device: Device | None = None,
        operators: Mapping[str, Operator] | None = None,
        **kwargs: Any,
    ) -> None:
        options.check_session_options(sess_options)
        options.check_providers(providers)
        require_device_or_none(device)
        with host_memory_errors("load the model"):
            stored = read(path_or_bytes)
            if not stored.path and (
                folder := options.config_entry(sess_options, options.EXTERNAL_DATA_FOLDER)
            ):
                stored = stored._replace(path=Path(folder, "model.onnx"))
            source = source_of(stored.proto, Reader(stored, checked_operators(operators)))
            self._open_device: Callable[[], Device] = (
                (lambda: device) if device else options.device_opener(sess_options)
            )
            self._model = Model(source, self._open_device())
        inputs = [*map(described, stored.proto.graph.input)]
        self._inputs = [each for each in inputs if each.name not in source.defaults]
        self._initializers = [each for each in inputs if each.name in source.defaults]
        self._outputs = described_outputs(stored.proto)
        self._metadata = model_metadata(stored.proto)
        self._options = options.DefaultOptions() if sess_options is None else sess_options

    @property
    def model(self) -> Model:
        """The model that it runs, which also has the device, and can be saved or closed.

        A forked child gets one of its own, on a new device, since the parent's threads are not there.
        """
        if (loaded := self._model._loaded).process_id != os.getpid():
            self._model = Model(loaded.contents.source, self._open_device())
        return self._model

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """Run the model.

        Args:
            output_names: The outputs to compute. None or an empty list stands for all of them.
            input_feed: An array, a list or an `OrtValue` by the name of each input.
            run_options: ONNX Runtime's `RunOptions`. Only `terminate` counts, as the run starts.

        Returns:
            A new array for each of the names, in their order. A sequence is a list, and a map is a dict.

        Raises:
            ArgumentError: If the inputs do not fit, or a name is unknown.
            LaunchError: If the run fails on the device, or `terminate` is set.
        """
        if getattr(run_options, "terminate", False):
            raise LaunchError("run_options has terminate set, so the model did not run; clear it first")
        if isinstance(input_feed, Mapping):
            input_feed = {name: _unwrapped(value) for name, value in input_feed.items()}
        model = self.model
        results = model.run(input_feed, outputs=output_names or None)
        names = [model._interface.output_names([name])[0] for name in output_names or model.output_names]
        if len(names) == len(results):
            return [*map(results.__getitem__, names)]
        return [copy.deepcopy(results[name]) for name in names]  # a name is given twice

    def get_inputs(self) -> list[NodeArg]:
        """Return the `name`, `type` and `shape` of each input that has no default."""
        return copy.deepcopy(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        """Return the `name`, `type` and `shape` of each output."""
        return copy.deepcopy(self._outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """Return the `name`, `type` and `shape` of each input that has a default."""
        return copy.deepcopy(self._initializers)

    def get_modelmeta(self) -> ModelMetadata:
        """Return the model's names, descriptions, version and `custom_metadata_map`."""
        return copy.deepcopy(self._metadata)

    def get_providers(self) -> list[str]:
        """Return `["CPUExecutionProvider"]` on any backend, since inputs and outputs are on the host."""
        return [options.CPU_PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """Return no options for each of the `get_providers`."""
        return {options.CPU_PROVIDER: {}}

    def get_session_options(self) -> Any:
        """Return the `sess_options` that it was given, or else an object with the main defaults."""
        return self._options

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """Check a list of providers as the constructor does. The model stays on its device."""
        options.check_providers(providers)

    def disable_fallback(self) -> None:
        """Do nothing, since a run that fails is never tried on another backend."""

    enable_fallback = disable_fallback

    def end_profiling(self) -> str:
        """Return an empty name, since no profile is written."""
        return ""

    def io_binding(self, *arguments: object, **keywords: object) -> NoReturn:
        """Raise `UnsupportedError`, as the other ways to run do, which names what to use in their place."""
        raise UnsupportedError(
            "opdock has no I/O binding and no other way to run than run, which also takes an OrtValue and "
            "a device's tensors; to keep state on the device, use session.model.session()"
        )

    run_with_iobinding = run_with_ort_values = run_async = io_binding


def _unwrapped(value: Any) -> Any:
    """Return an input as ONNX Runtime reads it, which takes any object in an array as its `str`."""
    if isinstance(value, np.ndarray) and value.dtype == object:
        texts = [each if isinstance(each, str | bytes) else str(each) for each in value.flat]
        return np.array(texts, object).reshape(value.shape)
    return value.numpy() if type(value).__name__ == "OrtValue" else value
