"""The files in ONNX's own formats that a command reads. Only they need onnx, which is slow to import."""

from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from opdock.onnx.reader.files import array_of, external_locations, read


def read_protobuf(path: Path, containers: tuple[str, ...]) -> dict[str, Any]:
    """Return the value in a .pb file by its name, or raise ValueError if it is of another kind.

    The bytes do not say what they are, so the input's `containers` do.
    """
    kind: Any = {"sequence": onnx.SequenceProto, "optional": onnx.OptionalProto}.get(
        next(iter(containers), ""), onnx.TensorProto
    )
    try:
        message = kind.FromString(content := path.read_bytes())
    except DecodeError as error:
        raise ValueError(error) from error
    message.DiscardUnknownFields()
    if not content or message.ByteSize() < len(content):
        raise ValueError(f"it is no {kind.__name__}, which the input takes")
    if kind is onnx.TensorProto:
        return {str(message.name): array_of(message, path)}
    return {
        "": numpy_helper.to_list(message) if kind is onnx.SequenceProto else numpy_helper.to_optional(message)
    }


def external_files_of_input(path: Path) -> list[Path]:
    """Return the files in which the tensor of a .pb file keeps its data."""
    try:
        tensor = onnx.TensorProto.FromString(path.read_bytes())
    except (OSError, DecodeError):  # it is a sequence, or else reading it as an input will say what is wrong
        return []
    return [path.parent / location for location in external_locations(tensor)]


def external_files_of_model(path: Path) -> list[Path]:
    """Return the files in which an ONNX model keeps its weights."""
    return [path.parent / location for location in external_locations(read(path).proto)]
