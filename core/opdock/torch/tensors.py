"""Share memory between torch's tensors and NumPy's arrays through DLPack, whatever the order of the axes."""

from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import optimization_hint

from opdock.operators.definition import Array, spec_of
from opdock.plugin import DTYPES, TensorSpec, UnsupportedError, dtype_of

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


class _TensorMemory(np.ndarray[Any, Any]):
    """An array on the memory of a new tensor. A view of it has no tensor."""

    tensor: torch.Tensor | None = None


def empty_in_torch(spec: TensorSpec) -> Array:
    """Return an array for a result, in memory of torch's own, since torch cannot resize any other."""
    tensor = torch.empty(spec.shape, dtype=torch_dtype(spec.dtype), device="cpu")
    array = as_array(tensor).view(_TensorMemory)
    array.tensor = tensor
    return array


def as_own_tensor(array: Array) -> torch.Tensor:
    """Return an array's elements as a tensor that shares no memory with any other.

    That is a copy, except the first time for an array that `empty_in_torch` has made.
    """
    if not isinstance(array, _TensorMemory) or array.tensor is None:
        copy = empty_in_torch(spec_of(array))
        copy[...] = array
        return as_own_tensor(copy)
    tensor, array.tensor = array.tensor, None
    return tensor


def example_size(size: int | torch.SymInt) -> int:
    """Return the value that a size had in the call that torch traced, without tying the graph to it."""
    return int(optimization_hint(size))


def memory_order(example: torch.Tensor) -> tuple[int, ...]:
    """Return a tensor's axes from the outermost in memory to the innermost.

    An axis of one element has the stride of the axis around it, and so comes after that.
    """
    sizes, strides = ([*map(example_size, each)] for each in (example.shape, example.stride()))
    return tuple(sorted(range(example.ndim), key=lambda axis: (-strides[axis], sizes[axis] == 1)))


def is_dense(tensor: torch.Tensor) -> bool:
    """Return whether a tensor's elements fill a stretch of memory, in any order of its axes."""
    return bool(tensor.permute(memory_order(tensor)).is_contiguous())
