"""ONNX's element types, as NumPy's dtypes."""

from typing import Any

import numpy as np

from opdock.graph.ir.dtypes import dtype_named
from opdock.plugin.errors import ModelError
from opdock.runtime.memory.conversion import number_kind

REDO = "export or download the model again"
FLOAT, INT32 = 1, 6
DTYPE_NAMES = dict(
    enumerate(
        (
            *("float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "object", "bool", "float16"),
            *("float64", "uint32", "uint64", "complex64", "complex128", "bfloat16", "float8_e4m3fn"),
            *("float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "uint4", "int4", "float4_e2m1fn"),
            *("float8_e8m0fnu", "uint2", "int2", "float6_e2m3fn", "float6_e3m2fn"),
        ),
        start=FLOAT,
    )
)
"""The name of the dtype of each element type, by the number that ONNX gives it."""


def numpy_dtype(what: str, code: int) -> np.dtype[Any]:
    """Return the dtype of one of ONNX's element types, or raise ModelError that names `what` has it."""
    if code not in DTYPE_NAMES:
        raise ModelError(f"{what} has the element type {code}, which ONNX does not define; {REDO}")
    return dtype_named(DTYPE_NAMES[code])


def limits_of(dtype: np.dtype[Any]) -> Any:
    """Return the `finfo` or `iinfo` of a dtype of real numbers, which may be one of ml_dtypes."""
    library: Any = np
    if dtype.type.__module__ != "numpy":
        import ml_dtypes  # slow to import, and most models do without it

        library = ml_dtypes
    return library.iinfo(dtype) if number_kind(dtype) == "integer" else library.finfo(dtype)


def bit_width(dtype: np.dtype[Any]) -> int:
    """Return how many bits an element has. NumPy holds one of under 8 bits in a whole byte."""
    return int(limits_of(dtype).bits) if dtype.kind == "V" else 8 * dtype.itemsize
