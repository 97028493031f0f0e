"""Load an ONNX model."""

from collections.abc import Mapping

import onnx

from opdock.graph.ir.host_memory import host_memory_errors
from opdock.graph.model import Model
from opdock.graph.running.executor import DEFAULT_CACHE_BYTES
from opdock.graph.source import Source
from opdock.kernels.binaries.files import FilePath
from opdock.onnx.definitions import OnnxDefinitions
from opdock.onnx.reader.files import ModelSource, read
from opdock.onnx.reader.graphs import Reader
from opdock.onnx.reader.head_sizes import head_size_of, with_head_size
from opdock.onnx.reader.types import declared_type, input_type
from opdock.operators.operator import Operator
from opdock.opset.sources import source_of_graph
from opdock.plugin import ArgumentError
from opdock.runtime import device as devices


def load(
    model: ModelSource,
    device: devices.Device | None = None,
    *,
    operators: Mapping[str, Operator] | None = None,
    kernels: FilePath | None = None,
    progress: bool | None = None,
    cache_bytes: int = DEFAULT_CACHE_BYTES,
) -> Model:
    """Read and check an ONNX model.

    Args:
        model: The path of a model's file, the bytes of one, or a `ModelProto`.
        device: Where it will run. By default `od.open()` gives one.
        operators: Your operators, by the op type of the nodes that they serve, as in "com.example.Shift".
        kernels: The path of a kernel store, whose binaries are used in place of compiling.
        progress: Whether to name each kernel on standard error as it is compiled. By default that is done
            only on a terminal.
        cache_bytes: How much the model may keep between runs, beside its weights and what its last run used.

    Returns:
        The model, which is compiled when it first runs.

    Raises:
        ArgumentError: If an argument is wrong.
        ModelError: If the file cannot be read, or is not a valid model.
        UnsupportedError: If nothing serves one of its op types.
    """
    devices.require_device_or_none(device)
    with host_memory_errors("load the model"):
        stored = read(model)
        source = source_of(stored.proto, Reader(stored, checked_operators(operators)))
        return Model(source, device or devices.open(), kernels, progress, cache_bytes)


def checked_operators(operators: Mapping[str, Operator] | None) -> Mapping[str, Operator]:
    """Return the `operators` argument as a mapping, or raise `ArgumentError`."""
    operators = {} if operators is None else operators
    if not isinstance(operators, Mapping) or not all(
        isinstance(key, str) and isinstance(op, Operator) for key, op in operators.items()
    ):
        raise ArgumentError(
            f"operators is {operators!r}; give a dict of od.operator's results, by 'domain.OpType'"
        )
    return operators


def source_of(proto: onnx.ModelProto, reader: Reader) -> Source:
    """Return a model that has been read, as the compiler takes it. That keeps nothing of the message."""
    inputs = {item.name: input_type(item.name, item.type) for item in proto.graph.input}
    outputs = {item.name: declared_type(item.type) for item in proto.graph.output}
    head_size = head_size_of(proto.graph, reader.main)
    types = with_head_size(inputs, head_size), with_head_size(outputs, head_size)
    source = source_of_graph(reader.main, OnnxDefinitions(reader), *types, metadata_of(proto))
    return source._replace(mistaken_inputs={onnx.TensorProto: "convert it with onnx.numpy_helper.to_array"})


def metadata_of(proto: onnx.ModelProto) -> dict[str, str]:
    """Return the texts that a model's author has stored in it, by key."""
    return {text_of(entry.key): text_of(entry.value) for entry in proto.metadata_props}


def text_of(field: str | bytes) -> str:
    """Return a string field, for which protobuf gives bytes if it is not UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="replace")
