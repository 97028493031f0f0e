"""Define the kernel that fills an accumulating output before a launch, which is called an atomic clean."""

import math
from typing import Any

import numpy as np

from opdock.kernels.kernel import kernel
from opdock.kernels.language.blocks import Block, Out
from opdock.plugin import ArgumentError, FunctionSource, KernelCode, kind_of


@kernel
def memset(block: Block, y: Out, pattern: int) -> None:
    for i in block.range(y.size):
        y[i] = pattern


def memset_source(dtype: np.dtype[Any]) -> FunctionSource:
    """Return the kernel that fills a buffer. It writes integers, so one serves all dtypes of a size."""
    return FunctionSource(memset.code(), (_integer_like(dtype), np.dtype(np.int64)))


def fill_pattern(code: KernelCode, name: str, dtype: np.dtype[Any]) -> np.integer[Any]:
    """Return the bits of the value that the kernel's buffer `name` starts from."""
    value = code.atomic_clean[name]
    if kind_of(dtype) == "f":
        fits = abs(value) <= float(np.finfo(dtype).max) or abs(value) == math.inf
    else:
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        fits = low <= value <= high and value == int(value)
    if not fits:
        raise ArgumentError(
            f"kernel {code.name} cleans {name} to {value!r}, which {dtype} cannot hold; "
            "give it another dtype, or change its atomic_clean"
        )
    pattern: np.integer[Any] = np.array([value], dtype).view(_integer_like(dtype))[0]
    return pattern


def _integer_like(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(f"i{dtype.itemsize}")
