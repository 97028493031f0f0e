"""Find the dtypes that a model's values may have, which are more than a tensor holds."""

import importlib
from typing import Any

import numpy as np


def dtype_named(name: str) -> np.dtype[Any]:
    """Return the dtype of NumPy or of ml_dtypes that has this name, or raise KeyError."""
    if name not in np.sctypeDict:
        importlib.import_module("ml_dtypes")  # it adds its own names, but is slow to import
    return np.dtype(np.sctypeDict[name])
