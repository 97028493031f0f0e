"""Run a model through the methods of ONNX Runtime's `InferenceSession`."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from opdock.graph.ir.host_memory import host_memory_errors
from opdock.graph.model import Model
from opdock.onnx.loading import source_of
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
from opdock.plugin import ArgumentError, LaunchError, UnsupportedError
from opdock.runtime.device import Device


class InferenceSession:
    """A model behind ONNX Runtime's interface, so that an application runs on opdock by swapping this class.

    Threads may share it. It runs on the backend that `OPDOCK_BACKEND` chooses.

    Args:
        path_or_bytes: The path of an ONNX file, or its bytes.
        sess_options: ONNX Runtime's `SessionOptions`, or any object that has `intra_op_num_threads`.
        providers: The execution providers, which choose nothing here.
        provider_options: The options of those providers, which mean nothing here.
        device: A device to run on, in place of a new one with the options' threads.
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
        **kwargs: Any,
    ) -> None:
        options.check_session_options(sess_options)
        options.check_providers(providers)
        if not isinstance(device, Device | None):
            raise ArgumentError(f"device is {device!r}; give one from od.open()")
        with host_memory_errors("load the model"):
            stored = read(path_or_bytes)
            if not stored.path and (
                folder := options.config_entry(sess_options, options.EXTERNAL_DATA_FOLDER)
            ):
                stored = stored._replace(path=Path(folder, "model.onnx"))
            source = source_of(stored.proto, Reader(stored, {}))
            self._model = Model(source, device or options.device_for(sess_options))
        inputs = [*map(described, stored.proto.graph.input)]
        self._inputs = [each for each in inputs if each.name not in source.defaults]
        self._initializers = [each for each in inputs if each.name in source.defaults]
        self._outputs = described_outputs(stored.proto)
        self._metadata = model_metadata(stored.proto)
        self._options = sess_options

    @property
    def model(self) -> Model:
        """The model that it runs, which also has the device, and can be saved or closed."""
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
        if not output_names:
            results = self._model.run(input_feed)
            return [results[each.name] for each in self._outputs]
        results, spelling_of = (
            self._model.run(input_feed, outputs=output_names),
            self._model._interface.output_names,
        )
        return [results[spelling_of([name])[0]] for name in output_names]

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
        """Return the `sess_options` that it was given."""
        return self._options

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """Check a list of providers as the constructor does. The model stays on its device."""
        options.check_providers(providers)

    def disable_fallback(self) -> None:
        """Do nothing, since a run that fails is never tried on another backend."""

    def io_binding(self) -> NoReturn:
        """Raise `UnsupportedError`, which names what to use in its place."""
        raise UnsupportedError(
            "opdock has no I/O binding; call run, which also takes a device's tensors, "
            "or keep state on the device with session.model.session()"
        )


def _unwrapped(value: Any) -> Any:
    return value.numpy() if type(value).__name__ == "OrtValue" else value
