"""Treat a module's parameters and buffers as constants, for as long as nothing changes them."""

import functools
import itertools
import math
import weakref
from collections.abc import Callable

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from opdock.graph.ir.building import transposed, weights
from opdock.operators.definition import Array
from opdock.torch.tensors import as_array, inverse, memory_order

FULLY_CHECKED_BYTES = 2**17
"""Each call hashes all of a tensor up to this size. A larger one would take as long as using it does."""

_numbers = itertools.count()


def is_dense(tensor: torch.Tensor) -> bool:
    """Return whether a tensor's elements fill its stretch of memory, so that an array can watch them."""
    return bool(tensor.permute(memory_order(tensor)).is_contiguous()) and not tensor.is_neg()


def weakly(method: Callable[..., None], *arguments: object) -> Callable[..., None]:
    """Return a callback that calls a method with these arguments, unless its object is gone by then."""
    reference = weakref.WeakMethod(method)

    def call(*_: object) -> None:
        if alive := reference():
            alive(*arguments)

    return call


class Weight:
    """One state of a dense tensor, as a constant for any number of graphs. It does not keep the tensor.

    torch counts the changes that are made in place, as `load_state_dict` and optimisers make them. It does
    not count those through `.data` or NumPy, so some elements are hashed too.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        order = memory_order(tensor)
        array = as_array(tensor.detach().permute(order))
        stored = weights(array, f"torch{next(_numbers)}")
        self.key = str(stored.key)
        self.value = transposed(stored, inverse(order))
        self.on_expiry: dict[object, Callable[[], object]] = {}
        """What must be called once the tensor has changed or is gone."""
        self._has_version = not tensor.is_inference()
        self._state = tensor.data_ptr(), self._has_version and tensor._version
        self._elements = array.reshape(-1).view(f"u{array.itemsize}")
        self._samples = _sample_places(array.shape) if array.nbytes > FULLY_CHECKED_BYTES else None
        self._hash = self._sampled_hash()
        self.has_expired = False
        self._tensor = weakref.ref(tensor, weakly(self.expire))

    def is_current(self, tensor: torch.Tensor) -> bool:
        """Return whether the tensor that it was made from still has the same elements."""
        state = tensor.data_ptr(), self._has_version and tensor._version
        return state == self._state and not self.has_expired and self._sampled_hash() == self._hash

    def expire(self) -> None:
        """Have all that was built on it dropped."""
        self.has_expired = True
        for drop in self.on_expiry.copy().values():
            drop()
        self.on_expiry.clear()

    def _sampled_hash(self) -> int:
        samples = self._samples
        return xxh3_64_intdigest((self._elements if samples is None else self._elements.take(samples)).data)


@functools.lru_cache(maxsize=256)
def _sample_places(shape: tuple[int, ...]) -> Array:
    """Return flat indices that meet every position along each axis, and the first and the last element."""
    steps = np.arange(max(shape))
    return np.append(np.ravel_multi_index([steps % size for size in shape], shape), math.prod(shape) - 1)
