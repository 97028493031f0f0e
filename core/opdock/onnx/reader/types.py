"""Read the types that a model declares for its inputs and outputs."""

from dataclasses import replace

import onnx

from opdock.graph.signature import ValueType
from opdock.onnx.reader.files import numpy_dtype
from opdock.plugin import UnsupportedError

_ELEMENT_TYPES = frozenset(onnx.helper.get_all_tensor_dtypes())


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
    is_known = tensor.elem_type in _ELEMENT_TYPES
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type) if is_known else None
    return ValueType(dtype, sizes if tensor.HasField("shape") else None)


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
