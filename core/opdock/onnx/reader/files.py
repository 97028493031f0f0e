"""Read a model's file, and the tensors in it and beside it."""

import io
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import numpy_helper

from opdock.graph.file.file_kinds import mistaken_for
from opdock.graph.ir.host_memory import require_room
from opdock.graph.ir.mapped_files import MappedFile
from opdock.graph.ir.packed_weights import PackedArray, WeightData, unpacked
from opdock.onnx.reader import wire
from opdock.operators.definition import Array
from opdock.opset.element_types import REDO, bit_width, numpy_dtype
from opdock.plugin import ArgumentError
from opdock.plugin.errors import ModelError
from opdock.runtime.memory.conversion import with_canonical_bools

ModelSource = str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto
MappedFiles = dict[Path, MappedFile | None]
"""The files of a model's external data, each opened once. A small one has None."""


class Stored(NamedTuple):
    proto: onnx.ModelProto
    path: Path | None = None
    """What its external data are found from."""
    weights: Mapping[str, WeightData] = {}
    """The initializers whose data are not in `proto`."""


def read(source: ModelSource) -> Stored:
    """Return the model at a path, in some bytes or in a message, or raise `ModelError` if it is none."""
    if isinstance(source, onnx.ModelProto):
        return Stored(source)
    if isinstance(source, bytes | bytearray | memoryview):
        return _from_bytes(bytes(source))
    if not isinstance(source, str | os.PathLike) or "\0" in str(source):
        raise ArgumentError(
            f"the model is of type {type(source).__name__}; give a path, its bytes or an onnx.ModelProto"
        )
    path = Path(os.path.expanduser(source))
    try:
        with path.open("rb") as file:
            if what := mistaken_for(file.peek()):
                raise ModelError(f"{str(path)!r} is no ONNX model, but {what}")
            if (size := os.fstat(file.fileno()).st_size) > onnx.checker.MAXIMUM_PROTOBUF:
                raise ModelError(
                    f"{str(path)!r} has {size:,} bytes, and ONNX allows 2 GiB; give the .onnx file"
                )
            proto, weights = wire.parse(file, wire.mapped_if_large(file, path))
            return Stored(proto, path, weights)
    except OSError as error:
        raise ModelError(f"cannot read the model {str(path)!r}: {error.strerror}; check the path") from error
    except DecodeError as error:
        raise ModelError(f"{str(path)!r} is cut short, or is not an ONNX model; {REDO}") from error


def _from_bytes(data: bytes) -> Stored:
    if what := mistaken_for(data[:1024]):
        raise ModelError(f"the {len(data):,} bytes are no ONNX model, but {what}")
    try:
        proto, weights = wire.parse(io.BytesIO(data), None)
    except DecodeError as error:
        raise ModelError(
            f"the {len(data):,} bytes are cut short, or are not an ONNX model; {REDO}, "
            "and give a path as a str"
        ) from error
    return Stored(proto, None, weights)


def array_of(tensor: onnx.TensorProto | onnx.SparseTensorProto, model_path: Path | None) -> Array:
    """Return a tensor's elements, or raise `ModelError` if they are missing or do not fit its shape."""
    data = data_of(tensor, model_path, None)
    array = data.data if isinstance(data, PackedArray) else data
    assert isinstance(array, np.ndarray)
    return unpacked(array, **data.attributes) if isinstance(data, PackedArray) else array


def data_of(
    tensor: onnx.TensorProto | onnx.SparseTensorProto, model_path: Path | None, files: MappedFiles | None
) -> WeightData:
    """Return a tensor's elements as `array_of` does, but a large tensor of 4 or 2 bits stays packed.

    With `files`, large external data stay in their file.
    """
    name = (tensor if isinstance(tensor, onnx.TensorProto) else tensor.values).name
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError("a size is negative")
        if isinstance(tensor, onnx.SparseTensorProto):
            return _densified(tensor, model_path)
        require_room(repr(name), tuple(tensor.dims), numpy_dtype(repr(name), tensor.data_type))
        if tensor.data_type == onnx.TensorProto.STRING:
            # ONNX's helper goes through NumPy's fixed-width strings, which drop trailing NULs.
            return np.array([text.decode() for text in tensor.string_data], object).reshape(tensor.dims)
        is_external = onnx.external_data_helper.uses_external_data(tensor)
        data = _external_data(tensor, model_path, files) if is_external else _embedded_data(tensor)
        return with_canonical_bools(data) if isinstance(data, np.ndarray) else data
    except UnicodeDecodeError as error:
        raise ModelError(f"{name!r} holds {error.object[:40]!r}, which is not UTF-8 text; {REDO}") from error
    except (ValueError, IndexError, TypeError) as error:
        raise ModelError(
            f"the data of {name!r} does not fit its shape {list(tensor.dims)}; {REDO}"
        ) from error


def external_tensors(message: Message) -> Iterator[onnx.TensorProto]:
    """Yield the tensors, at any depth of an ONNX message, whose data are in another file."""
    pending: list[Any] = [message]
    while pending:
        part = pending.pop()
        if not isinstance(part, onnx.TensorProto):
            for field, value in part.ListFields():
                if field.message_type:
                    pending += [value] if isinstance(value, Message) else value
        elif onnx.external_data_helper.uses_external_data(part):
            yield part


def external_locations(message: Message) -> set[str]:
    """Return the files in which the tensors of an ONNX message keep their data, relative to its folder."""
    entries = (entry for tensor in external_tensors(message) for entry in tensor.external_data)
    return {str(entry.value) for entry in entries if entry.key == "location"}


def embed_external_data(message: Message, model_path: Path | None) -> None:
    """Change an ONNX message so that it holds the data which its tensors keep in other files."""
    for tensor in external_tensors(message):
        tensor.CopyFrom(numpy_helper.from_array(array_of(tensor, model_path), tensor.name))


def _embedded_data(tensor: onnx.TensorProto) -> Array | PackedArray:
    """Return the elements of a tensor that holds its own data."""
    if size := wire.packed_size(tensor):
        if tensor.HasField("raw_data"):
            data = np.frombuffer(tensor.raw_data, np.uint8)
        else:  # each of these integers holds one byte
            data = np.array(tensor.int32_data, np.int32).astype(np.uint8)
        if data.size == size:
            return wire.packed(tensor, data)
    return numpy_helper.to_array(tensor)


def _densified(tensor: onnx.SparseTensorProto, model_path: Path | None) -> Array:
    values, indices = array_of(tensor.values, model_path), array_of(tensor.indices, model_path)
    require_room(repr(tensor.values.name), tuple(tensor.dims), values.dtype)
    shape = tuple(tensor.dims)
    dense = np.full(shape, "", object) if values.dtype == object else np.zeros(shape, values.dtype)
    dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
    return dense


def _stored_bytes(tensor: onnx.TensorProto) -> int:
    """Return how many bytes the tensor's elements take in a file, where those of under 8 bits are packed."""
    bits = bit_width(numpy_dtype(repr(tensor.name), tensor.data_type))
    return (math.prod(tensor.dims) * bits + 7) // 8


def _external_data(
    tensor: onnx.TensorProto, model_path: Path | None, files: MappedFiles | None
) -> WeightData:
    fields = {entry.key: entry.value for entry in tensor.external_data}
    location, what = fields.get("location", ""), f"the external data of {tensor.name!r}"
    if model_path is None:
        raise ModelError(f"{what} is in another file; give the model's path, so that it is found")
    path = Path(os.path.realpath(model_path.parent / location))
    # In the Hugging Face cache every file is a link into one other folder.
    homes = Path(os.path.realpath(model_path.parent)), Path(os.path.realpath(model_path)).parent
    if os.path.isabs(location) or not any(path.is_relative_to(home) for home in homes):  # noqa: PTH117
        raise ModelError(
            f"{what} is at {location!r}, which leaves the model's folder; keep it beside the model"
        )
    if not os.path.isfile(path):
        raise ModelError(f"{what} is in {location!r}, which is missing; put that file beside the model")
    try:
        with path.open("rb") as file:
            offset, size = int(fields.get("offset", 0)), path.stat().st_size
            # The length is optional, and other tensors may follow this one in the file.
            length = int(fields.get("length", 0)) or _stored_bytes(tensor)
            if size < 1024 and (pointer := mistaken_for(file.peek())) and "LFS" in pointer:
                raise ModelError(f"{what} is in {location!r}, which is {pointer}")
            if not 0 <= offset <= offset + length <= size:
                raise ModelError(
                    f"{what} ends at byte {offset + length:,}, but {location!r} has {size:,}; {REDO}"
                )
            if files is not None and path not in files:
                files[path] = wire.mapped_if_large(file, path)
            mapped = None if files is None else files[path]
            if (array := wire.read_array(file, tensor, offset, offset + length, mapped)) is not None:
                return array
            file.seek(offset)
            packed = onnx.TensorProto(
                data_type=tensor.data_type, dims=tensor.dims, raw_data=file.read(length)
            )
            return numpy_helper.to_array(packed)
    except OSError as error:
        raise ModelError(f"cannot read {what} in {location!r}: {error.strerror}; check the file") from error
