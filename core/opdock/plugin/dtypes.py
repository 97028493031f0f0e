"""The dtypes of tensors. NumPy has bfloat16 only through ml_dtypes, which is slow to import."""

import importlib
from typing import Any

import numpy as np
import numpy.typing as npt

DTYPES = (
    *("float32", "float16", "bfloat16", "float64"),
    *("int32", "int8", "int16", "int64", "uint32", "uint8", "uint16", "uint64", "bool"),
)
"""What a tensor may hold, by name."""


def dtype_of(like: npt.DTypeLike) -> np.dtype[Any]:
    """As `np.dtype`, which knows the name "bfloat16" only once ml_dtypes is imported."""
    if isinstance(like, str) and like == "bfloat16":
        importlib.import_module("ml_dtypes")
    return np.dtype(like)


def kind_of(dtype: np.dtype[Any]) -> str:
    """As `dtype.kind`, but "f" for bfloat16 too."""
    return "f" if dtype.kind == "V" and dtype.name == "bfloat16" else dtype.kind


def dtype_name(like: npt.DTypeLike) -> str:
    """It imports nothing."""
    return like if isinstance(like, str) and like in DTYPES else np.dtype(like).name
