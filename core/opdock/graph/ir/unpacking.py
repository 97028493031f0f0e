"""Recover a tensor's elements from the bytes of a private format, without the backend that packed them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from opdock.graph.ir.dtypes import dtype_named
from opdock.graph.ir.mapped_files import MappedArray
from opdock.operators.definition import Array
from opdock.plugin import TensorSpec, UnpackStep
from opdock.plugin.errors import ModelError


def _shifts(bits: int) -> Array:
    return np.arange(0, 8, bits, dtype=np.uint8)


_ACTIONS: dict[str, Any] = {
    "view": lambda x, dtype: np.ascontiguousarray(x).view(dtype_named(dtype)),
    "cast": lambda x, dtype: x.astype(dtype_named(dtype)),
    "reshape": lambda x, *shape: x.reshape(shape),
    "transpose": lambda x, *perm: x.transpose(perm),
    "slice": lambda x, axis, start, stop: x[(*[slice(None)] * axis, slice(start, stop))],
    "xor": lambda x, mask: x ^ np.uint8(mask),
    "split": lambda x, bits: (x[..., None] >> _shifts(bits)) & np.uint8(2**bits - 1),
    "join": lambda x, bits: np.bitwise_or.reduce(x << _shifts(bits), axis=-1),
}


def unpacked_by(steps: Sequence[UnpackStep], data: Array, spec: TensorSpec) -> Array:
    """Return what some steps make of a vector of bytes, or raise `ModelError` unless it has this spec."""
    try:
        for action, *arguments in steps:
            data = _ACTIONS[str(action)](data, *arguments)
        if (data.shape, data.dtype) != (spec.shape, spec.dtype):
            raise ValueError(f"they give {data.dtype}{list(data.shape)}")
    except (ValueError, TypeError, LookupError, ArithmeticError) as error:
        raise ModelError(
            f"the steps that should unpack weights of {spec} fail ({error}); save the model again"
        ) from error
    return data


class PackedInFile(NamedTuple):
    """A tensor that lies in a file in some backend's format. It is read as a `MappedArray` is."""

    data: MappedArray
    """The bytes, as a vector of uint8."""
    steps: Sequence[UnpackStep]
    spec: TensorSpec

    def read(self) -> Array:
        """Return the elements, as an array that may be read-only."""
        return unpacked_by(self.steps, self.data.read(), self.spec)

    def pieces(self) -> Iterator[tuple[int, Array]]:
        """Yield all the elements as one flat array, with its first index."""
        yield 0, self.read().reshape(-1)
