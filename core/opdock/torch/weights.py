"""Treat a module's parameters and buffers as constants, for as long as nothing changes them."""

import bisect
import ctypes
import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from xxhash import xxh3_64_intdigest

from opdock.graph.ir.building import inverse_permutation, transposed, weights
from opdock.operators.definition import Array
from opdock.torch.tensors import is_dense, memory_order, numpy_dtype

FULLY_WATCHED_BYTES = 2**20
"""Each call hashes a graph's smallest weights whole, up to this total. All would take as long as the call."""
SAMPLES, LEAST_SAMPLES = 2048, 16
"""The other weights share so many sampled elements, and each has at least the second number."""

_numbers = itertools.count()
_optimiser_steps = 0


@register_optimizer_step_post_hook  # type: ignore[untyped-decorator]
def _count_optimiser_step(*arguments: object) -> None:
    """Note that weights may have changed, since a fused optimiser does not count its writes."""
    global _optimiser_steps
    _optimiser_steps += 1


def can_be_a_weight(tensor: torch.Tensor) -> bool:
    """Return whether a tensor's elements fill a stretch of memory, so that an array can watch them."""
    return bool(is_dense(tensor) and tensor.numel() and not tensor.is_neg())


def weakly(method: Callable[..., None], *arguments: object) -> Callable[[], None]:
    """Return a callback that calls a method with these arguments, unless its object is gone by then."""
    reference = weakref.WeakMethod(method)

    def call() -> None:
        if alive := reference():
            alive(*arguments)

    return call


class Weight:
    """The elements at one address, as a constant for any number of graphs.

    It does not keep that memory, so that a module is freed as usual, and expires when torch frees it. The
    memory may therefore be read only during a call that has a tensor at this address among its arguments.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        order = memory_order(tensor)
        memory = (ctypes.c_byte * tensor.nbytes).from_address(tensor.data_ptr())
        array = np.frombuffer(memory, numpy_dtype(tensor.dtype)).reshape([tensor.shape[x] for x in order])
        stored = weights(array, f"torch{next(_numbers)}")
        self.key = str(stored.key)
        self.value = transposed(stored, inverse_permutation(order))
        self.bits = array.view(f"u{array.itemsize}")
        """The tensor's own memory, as integers."""
        self.on_expiry: dict[object, Callable[[], None]] = {}
        """What must be called once the elements have changed or are gone."""
        self._hash = xxh3_64_intdigest(self.bits.data)
        # The storage is watched and not the tensor, since torch refuses to swap a tensor that is.
        self._finaliser = weakref.finalize(tensor.untyped_storage(), weakly(self.expire))
        self._finaliser.atexit = False

    def is_unchanged(self) -> bool:
        """Return whether the memory still has the same elements. This reads every one."""
        return xxh3_64_intdigest(self.bits.data) == self._hash

    def expire(self) -> None:
        """Have all that was built on it dropped."""
        self._finaliser.detach()
        for drop in self.on_expiry.copy().values():
            drop()
        self.on_expiry.clear()


class ChangeDetector:
    """Tells before each call whether a graph's weights may have changed, in a small part of the call's time.

    torch counts the changes that are made in place, as `load_state_dict` makes them. It does not count those
    through `.data` or NumPy, so elements are hashed too: all of the small weights, and some of the others.

    Args:
        by_position: The weights, by their positions among a call's arguments.
        args: The arguments of a call at which they are known to be unchanged.
    """

    def __init__(self, by_position: Mapping[int, Weight], args: Sequence[Any]) -> None:
        self._positions = [*by_position]
        arrays = sorted((each.bits for each in by_position.values()), key=lambda array: array.nbytes)
        count = bisect.bisect([*itertools.accumulate(each.nbytes for each in arrays)], FULLY_WATCHED_BYTES)
        samples = max(SAMPLES // max(len(arrays) - count, 1), LEAST_SAMPLES)
        self._whole = [each.data for each in arrays[:count]]
        self._sampled = [(each.reshape(-1), _sample_places(each.shape, samples)) for each in arrays[count:]]
        self._signs = self._signs_now(args)

    def sees_a_change(self, args: Sequence[Any]) -> bool:
        """Return whether there is a sign of a change in a call's tensors, which lie at the same addresses."""
        return self._signs_now(args) != self._signs

    def _signs_now(self, args: Sequence[Any]) -> list[int]:
        tensors = map(args.__getitem__, self._positions)
        return [
            _optimiser_steps,
            *[0 if tensor.is_inference() else tensor._version for tensor in tensors],
            *map(xxh3_64_intdigest, self._whole),
            *[xxh3_64_intdigest(elements[places].data) for elements, places in self._sampled],
        ]


def _sample_places(shape: tuple[int, ...], count: int) -> Array:
    """Return scattered flat indices, which meet every row and column if there are enough of them."""
    random, count = np.random.default_rng(0), min(count, max(shape))
    coordinates = [random.permutation(np.linspace(0, size - 1, count).round().astype(int)) for size in shape]
    return np.append(np.ravel_multi_index(coordinates, shape), (0, -1))
