"""Share memory between torch's tensors and NumPy's arrays through DLPack, whatever the order of the axes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import optimization_hint

from opdock.operators.definition import Array
from opdock.plugin import DTYPES, UnsupportedError, dtype_of

_DTYPE_NAMES = {getattr(torch, name): name for name in DTYPES}


def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    """Return one of torch's dtypes as NumPy's, or raise `UnsupportedError` if no tensor of ours holds it."""
    if dtype not in _DTYPE_NAMES:
        raise UnsupportedError(f"opdock has no tensors of {dtype}")
    return dtype_of(_DTYPE_NAMES[dtype])


def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    """Return the dtype of one of our tensors as torch's."""
    return getattr(torch, dtype.name)


def as_array(tensor: torch.Tensor) -> Array:
    """Return an array on a contiguous tensor's own memory, or on a contiguous copy of another tensor."""
    tensor = tensor.detach().resolve_neg().contiguous()
    if tensor.dtype is torch.bfloat16:  # NumPy's DLPack has no such type
        return np.from_dlpack(tensor.view(torch.int16)).view(dtype_of("bfloat16"))
    return np.from_dlpack(tensor)


def as_tensor(array: Array) -> torch.Tensor:
    """Return a tensor on a writable array's own memory."""
    if array.dtype.kind == "V":
        return torch.from_dlpack(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_dlpack(array)


def example_size(size: int | torch.SymInt) -> int:
    """Return the value that a size had in the call that torch traced, without tying the graph to it."""
    return int(optimization_hint(size))


def memory_order(example: torch.Tensor) -> tuple[int, ...]:
    """Return a tensor's axes from the outermost in memory to the innermost.

    An axis of one element has the stride of the axis around it, and so comes after that.
    """
    sizes, strides = ([*map(example_size, each)] for each in (example.shape, example.stride()))
    return tuple(sorted(range(example.ndim), key=lambda axis: (-strides[axis], sizes[axis] == 1)))


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    """Return the permutation that undoes another."""
    return tuple(map(order.index, range(len(order))))
