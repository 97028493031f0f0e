"""Weights of 4 or 2 bits, which stay packed until they are needed."""

import math
from typing import Any, NamedTuple

from opdock.graph.ir.mapped_files import MappedArray
from opdock.graph.ir.own_operators import graph_operator
from opdock.graph.ir.unpacking import PackedInFile
from opdock.operators.definition import Array
from opdock.ops.nbits import bit_fields
from opdock.plugin import TensorSpec


class PackedArray(NamedTuple):
    """The elements of a tensor in C order, several to a byte, with the first in the lowest bits."""

    data: Array | MappedArray | PackedInFile
    """The bytes, as a vector of uint8."""
    bits: int
    """How many bits each element has."""
    spec: TensorSpec

    @property
    def attributes(self) -> dict[str, Any]:
        """The attributes with which `unpack` gives the elements."""
        return {"bits": self.bits, "shape": self.spec.shape, "dtype": self.spec.dtype}


WeightData = Array | MappedArray | PackedInFile | PackedArray
"""The elements of one of a model's constants, in whichever form its reader has left them."""


def unpacked(data: Array, *, bits: int, shape: tuple[int, ...], dtype: Any) -> Array:
    """Return the elements of a `PackedArray`, each in a byte of its own, which is how NumPy holds them."""
    elements: Array = bit_fields(data, bits)[: math.prod(shape)].view(dtype)
    return elements.reshape(shape)


unpack = graph_operator("UnpackWeights", shape=lambda data, bits, shape, dtype: TensorSpec(shape, dtype))(
    unpacked
)
"""This operator is only ever applied to a constant, and so only the host computes it."""
