"""Treat a module's parameters and buffers as constants, for as long as nothing changes them."""

import bisect
import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from opdock.graph.ir.building import transposed, weights
from opdock.operators.definition import Array
from opdock.torch.tensors import as_array, inverse, memory_order

FULLY_WATCHED_BYTES = 2**20
"""Each call hashes a graph's smallest weights whole, up to this total. All would take as long as the call."""
SAMPLES, LEAST_SAMPLES = 2048, 16
"""The other weights share so many sampled elements, and each has at least the second number."""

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
    """One state of a dense tensor, as a constant for any number of graphs. It does not keep the tensor."""

    def __init__(self, tensor: torch.Tensor) -> None:
        order = memory_order(tensor)
        array = as_array(tensor.detach().permute(order))
        stored = weights(array, f"torch{next(_numbers)}")
        self.key = str(stored.key)
        self.value = transposed(stored, inverse(order))
        self.bits = array.view(f"u{array.itemsize}")
        """The tensor's own memory, as integers."""
        self.on_expiry: dict[object, Callable[[], object]] = {}
        """What must be called once the tensor has changed or is gone."""
        self.has_version = not tensor.is_inference()
        self.address, self.version = tensor.data_ptr(), self.has_version and tensor._version
        self._hash = xxh3_64_intdigest(self.bits.data)
        self._tensor = weakref.ref(tensor, weakly(self.expire))

    def is_current(self, tensor: torch.Tensor) -> bool:
        """Return whether the tensor that it was made from is as it was. This reads every element."""
        is_same = (tensor.data_ptr(), self.has_version and tensor._version) == (self.address, self.version)
        return is_same and xxh3_64_intdigest(self.bits.data) == self._hash

    def expire(self) -> None:
        """Have all that was built on it dropped."""
        for drop in self.on_expiry.copy().values():
            drop()
        self.on_expiry.clear()


class Watch:
    """Tells before each call whether a graph's weights have changed, in far less time than the call takes.

    torch counts the changes that are made in place, as `load_state_dict` and optimisers make them. It does
    not count those through `.data` or NumPy, so elements are hashed too: all of the small weights, and a
    sample of each large one.
    """

    def __init__(self, by_position: Mapping[int, Weight]) -> None:
        self._states = [(at, x.address, x.has_version, x.version) for at, x in by_position.items()]
        arrays = sorted((each.bits for each in by_position.values()), key=lambda array: array.nbytes)
        count = bisect.bisect([*itertools.accumulate(each.nbytes for each in arrays)], FULLY_WATCHED_BYTES)
        samples = max(SAMPLES // max(len(arrays) - count, 1), LEAST_SAMPLES)
        self._whole = [each.data for each in arrays[:count]]
        self._sampled = [(each.reshape(-1), _sample_places(each.shape, samples)) for each in arrays[count:]]
        self._hashes = self._hashes_now()

    def sees_a_change(self, args: Sequence[Any]) -> bool:
        """Return whether the tensors at its positions among a call's arguments may have changed."""
        for position, address, has_version, version in self._states:
            tensor = args[position]
            if tensor.data_ptr() != address or (has_version and tensor._version != version):
                return True
        return self._hashes_now() != self._hashes

    def _hashes_now(self) -> list[int]:
        samples = [elements[places].data for elements, places in self._sampled]
        return [*map(xxh3_64_intdigest, self._whole), *map(xxh3_64_intdigest, samples)]


def _sample_places(shape: tuple[int, ...], count: int) -> Array:
    """Return flat indices along a diagonal, which meets every row and column if there are enough of them."""
    along_each_axis = [np.linspace(0, size - 1, min(count, max(shape))).round().astype(int) for size in shape]
    return np.asarray(np.ravel_multi_index(along_each_axis, shape))
