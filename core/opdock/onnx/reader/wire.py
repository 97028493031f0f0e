"""Parse a model's file, but leave its large weights in it, or read them straight into arrays.

Protobuf would hold each of them three times: in the file's bytes, in the message and in the array.
"""

import io
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from opdock.graph.ir.mapped_files import MappedArray, MappedFile
from opdock.graph.ir.packed_weights import PackedArray, WeightData
from opdock.operators.definition import Array
from opdock.plugin import HostMemory, TensorSpec
from opdock.runtime.memory.conversion import with_canonical_bools

LARGE = 2**16
LARGE_PACKED = 2**12
"""A tensor of 4 or 2 bits that takes fewer bytes than this is unpacked at once."""
MAPPED_FILE_BYTES = 2**24
_VARINT, _SIZED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}
_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER
_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER
_PACKED_BITS: dict[int, int] = {
    **dict.fromkeys((onnx.TensorProto.INT4, onnx.TensorProto.UINT4, onnx.TensorProto.FLOAT4E2M1), 4),
    **dict.fromkeys((onnx.TensorProto.INT2, onnx.TensorProto.UINT2), 2),
}
"""The width of each element type of which a file holds a whole number to a byte."""


class _Span(NamedTuple):
    start: int
    stop: int


def mapped_if_large(file: BinaryIO, path: Path) -> MappedFile | None:
    """Return an open file as one that weights may stay in, unless it is small enough to be read whole."""
    return MappedFile(file.fileno(), path) if os.fstat(file.fileno()).st_size >= MAPPED_FILE_BYTES else None


def parse(file: BinaryIO, mapped: MappedFile | None) -> tuple[onnx.ModelProto, dict[str, WeightData]]:
    """Return the model, and the data of those initializers that it is left without."""
    model, weights = onnx.ModelProto(), {}
    if not file.seekable():
        file = io.BytesIO(file.read(onnx.checker.MAXIMUM_PROTOBUF))
    for graph in _merged_but_for(_GRAPH, file, _Span(0, file.seek(0, io.SEEK_END)), model):
        for initializer in _merged_but_for(_INITIALIZER, file, graph, model.graph):
            tensor = model.graph.initializer.add()
            for data in [*_merged_but_for(_RAW_DATA, file, initializer, tensor)][-1:]:
                if (array := read_array(file, tensor, *data, mapped)) is None:
                    tensor.raw_data = _read(file, data)
                else:
                    weights[tensor.name] = array
    return model, weights


def read_array(
    file: BinaryIO, tensor: onnx.TensorProto, start: int, stop: int, mapped: MappedFile | None
) -> WeightData | None:
    """Return a tensor's data, or None unless those bytes are its elements, one after another.

    A large tensor of a `mapped` file stays there. An array is aligned as device memory is.
    """
    if tensor.data_type not in onnx.helper.get_all_tensor_dtypes() or min(tensor.dims, default=0) < 1:
        return None
    if packed_size(tensor) == stop - start:
        return packed(
            tensor, _read_elements(file, start, TensorSpec((stop - start,), np.dtype("u1")), mapped)
        )
    spec = _spec_of(tensor)
    if spec.dtype.hasobject or not np.little_endian or spec.nbytes != stop - start:
        return None
    return _read_elements(file, start, spec, mapped)


def packed_size(tensor: onnx.TensorProto) -> int | None:
    """Return the bytes that a large tensor of 4 or 2 bits takes, which stays packed, and None for another."""
    size = (math.prod(tensor.dims) * _PACKED_BITS.get(tensor.data_type, 0) + 7) // 8
    return size if size >= LARGE_PACKED else None


def packed(tensor: onnx.TensorProto, data: Array | MappedArray) -> PackedArray:
    """Return the elements of a tensor that has a `packed_size`, from that many bytes."""
    return PackedArray(data, _PACKED_BITS[tensor.data_type], _spec_of(tensor))


def _spec_of(tensor: onnx.TensorProto) -> TensorSpec:
    return TensorSpec(tuple(tensor.dims), onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type))


def _read_elements(
    file: BinaryIO, start: int, spec: TensorSpec, mapped: MappedFile | None
) -> Array | MappedArray:
    if mapped and spec.nbytes >= LARGE and spec.dtype != np.bool_:
        return MappedArray(mapped, start, spec)
    memory = HostMemory().opdock_alloc(spec.nbytes)
    file.seek(start)
    if file.readinto(memory) < len(memory):  # type: ignore[attr-defined]
        raise DecodeError("the file shrank")
    return with_canonical_bools(memory.view(spec.dtype).reshape(spec.shape))


def _merged_but_for(
    number: int, file: BinaryIO, whole: _Span, message: onnx.ModelProto | onnx.GraphProto | onnx.TensorProto
) -> Iterator[_Span]:
    """Merge a message's fields into it, in order, but give the contents of the large ones of this number."""
    pending = at = whole.start
    while whole.stop - at > LARGE:
        file.seek(at)
        field, kind = divmod(_varint(file), 8)
        size = _varint(file) if kind in (_VARINT, _SIZED) else _FIXED_SIZES.get(kind, whole.stop)
        content = _Span(file.tell(), file.tell() + size * (kind != _VARINT))
        if not field or content.stop > whole.stop:
            raise DecodeError("a field is malformed")
        if (field, kind) == (number, _SIZED) and size >= LARGE:
            message.MergeFromString(_read(file, _Span(pending, at)))
            yield content
            pending = content.stop
        at = content.stop
    message.MergeFromString(_read(file, _Span(pending, whole.stop)))


def _read(file: BinaryIO, span: _Span) -> bytes:
    file.seek(span.start)
    return file.read(span.stop - span.start)


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        for byte in file.read(1):
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
    raise DecodeError("a number does not end")
