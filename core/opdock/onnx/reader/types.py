"""Convert between ONNX's messages for types and our own `ValueType`."""

from dataclasses import replace

import onnx

from opdock.graph.signature import ValueType
from opdock.opset.element_types import DTYPE_NAMES, numpy_dtype
from opdock.plugin import UnsupportedError


def declared_type(kind: onnx.TypeProto) -> ValueType:
    """Return what a type says. It has no dtype if that is left out or unknown, or if it is no tensor's."""
    for container in ("sequence", "optional"):
        if kind.HasField(field := f"{container}_type"):
            inner = declared_type(getattr(kind, field).elem_type)
            return replace(inner, containers=(container, *inner.containers))
    tensor = kind.tensor_type
    sizes = tuple(
        size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else str(size.dim_param) or "?"
        for size in tensor.shape.dim
    )
    dtype = numpy_dtype("it", tensor.elem_type) if tensor.elem_type in DTYPE_NAMES else None
    return ValueType(dtype, sizes if tensor.HasField("shape") else None)


def type_proto(kind: ValueType) -> onnx.TypeProto:
    """Return a type as ONNX's message, which is empty if the dtype is unknown."""
    if kind.dtype is None:
        return onnx.TypeProto()
    sizes = None if kind.shape is None else [None if size == "?" else size for size in kind.shape]
    message = onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(kind.dtype), sizes)
    for container in reversed(kind.containers):
        message = getattr(onnx.helper, f"make_{container}_type_proto")(message)
    return message


def input_type(name: str, kind: onnx.TypeProto) -> ValueType:
    """Return an input's type, or raise `UnsupportedError` or `ModelError` if no array can be given for it."""
    declared = declared_type(kind)
    for container in declared.containers:
        kind = getattr(kind, f"{container}_type").elem_type
    if not kind.HasField("tensor_type"):
        raise UnsupportedError(
            f"input {name!r} is no tensor, sequence or optional; export the model with those"
        )
    return replace(declared, dtype=numpy_dtype(f"input {name!r}", kind.tensor_type.elem_type))
