"""Load a model that `Model.save` or `opdock build` has written."""

from pathlib import Path

from opdock.graph.file.container import ModelFile
from opdock.graph.file.kernels import StoredKernels
from opdock.graph.file.tensors import StoredTensors, stored_weights
from opdock.graph.file.value_types import stored_type
from opdock.graph.ir.host_memory import host_memory_errors
from opdock.graph.model import Model
from opdock.graph.running.executor import DEFAULT_CACHE_BYTES
from opdock.graph.source import Prebuilt, Source
from opdock.kernels.binaries.files import FilePath, checked_path
from opdock.opset.nodes import Definitions
from opdock.opset.saved.reading import GraphReader
from opdock.opset.sources import source_of_graph
from opdock.plugin import ArgumentError
from opdock.runtime import device as devices
from opdock.runtime.support.collector import without_collections


def load_model(
    path: FilePath,
    device: devices.Device | None = None,
    *,
    progress: bool | None = None,
    cache_bytes: int = DEFAULT_CACHE_BYTES,
) -> Model:
    """Open a model file. Its kernels are machine code, so open only files that you would run as programs.

    On the kind of device that saved it, the model uses the file's kernels, and its packed weights where
    they lie. On any other, it packs and compiles again as it first runs.

    Args:
        path: The file that `Model.save` or `opdock build` wrote.
        device: Where it will run. By default `od.open()` gives one.
        progress: Whether to name each kernel on standard error as it is compiled. By default that is done
            only on a terminal.
        cache_bytes: How much the model may keep between runs, beside its weights and what its last run used.

    Returns:
        The model.

    Raises:
        ArgumentError: If an argument is wrong.
        ModelError: If the file cannot be read, is cut short or damaged, or has a later format version.
        UnsupportedError: If it needs an operator of yours that has not been imported.
    """
    devices.require_device_or_none(device)
    if isinstance(path, bytes | bytearray | memoryview):
        raise ArgumentError(
            f"path is {len(path):,} bytes, but a model file is mapped; give its path as a str"
        )

    def load() -> Model:
        source = read_source(checked_path(path, "path"))
        return Model(source, device or devices.open(), None, progress, cache_bytes)

    with host_memory_errors("load the model"):
        return without_collections(load)


def read_source(path: Path) -> Source:
    """Read and check a whole model file, or raise `ModelError`. None of its code is loaded."""
    file = ModelFile(path)
    with file.reading() as manifest:
        reader = GraphReader(manifest, StoredTensors(file, manifest["tensors"]), _onnx_definitions)
        inputs, outputs = (
            {name: stored_type(each) for name, each in manifest[side].items()}
            for side in ("inputs", "outputs")
        )
        main = reader.main
        is_typed = len(main.input_types) == len(main.inputs) and all(
            x.dtype is not None for x in inputs.values()
        )
        if {*inputs} != {*main.inputs} or {*outputs} != {*main.outputs} or not is_typed:
            raise ValueError("the inputs and outputs are not those of the main graph")
        metadata = {key: str(text) for key, text in manifest["metadata"].items()}
        prebuilt = Prebuilt(
            file,
            stored_weights(file, manifest["forms"], manifest["exactInBfloat16"]),
            StoredKernels(file, manifest["kernels"]) if manifest["kernels"] else None,
        )
        return source_of_graph(main, reader.definitions, inputs, outputs, metadata)._replace(
            prebuilt=prebuilt
        )


def _onnx_definitions() -> Definitions:
    from opdock.onnx.definitions import definitions_without_a_model  # slow to import, and rarely needed

    return definitions_without_a_model()
