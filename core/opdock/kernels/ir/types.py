"""Define the types of the IR's values."""

import enum
from typing import Any

import numpy as np

from opdock.plugin import dtype_of


class Type(enum.Enum):
    """The type of a value. Tuples, ranges and functions have none, since lowering takes them apart."""

    BOOL = "bool"
    INT = "int"
    """An int64."""
    FLOAT = "float"
    """A float64."""
    MASK = "mask"
    VECTOR = "vector"
    """A float32 in each lane."""
    INT_VECTOR = "int_vector"
    """An int32 in each lane."""
    REGISTERS = "registers"
    """A flat table of vectors."""
    INT_REGISTERS = "int_registers"

    # A buffer is an address and a number of elements.
    FLOAT16_BUFFER = "buffer[float16]"
    BFLOAT16_BUFFER = "buffer[bfloat16]"
    FLOAT32_BUFFER = "buffer[float32]"
    FLOAT64_BUFFER = "buffer[float64]"
    BOOL_BUFFER = "buffer[bool]"
    INT8_BUFFER = "buffer[int8]"
    INT16_BUFFER = "buffer[int16]"
    INT32_BUFFER = "buffer[int32]"
    INT64_BUFFER = "buffer[int64]"
    UINT8_BUFFER = "buffer[uint8]"
    UINT16_BUFFER = "buffer[uint16]"
    UINT32_BUFFER = "buffer[uint32]"
    UINT64_BUFFER = "buffer[uint64]"
    OPEN_BUFFER = "buffer[?]"
    """One whose dtype was left open. It takes every access, and its elements load as integers."""

    __hash__ = object.__hash__  # an enum's own runs Python

    def __init__(self, spelling: str) -> None:
        self.is_buffer = spelling.startswith("buffer")
        self.is_scalar = spelling in ("bool", "int", "float")
        self.has_lanes = spelling in ("mask", "vector", "int_vector")

    @staticmethod
    def buffer_of(dtype: np.dtype[Any] | None) -> "Type":
        """Return the type of a buffer with this dtype, or with an open one."""
        return Type(f"buffer[{'?' if dtype is None else dtype.name}]")

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of a buffer's elements, unless that is open."""
        return dtype_of(self.value.removeprefix("buffer[").removesuffix("]"))

    @property
    def element(self) -> "Type":
        """The type of what is loaded from a buffer, a table of registers or a lane."""
        return _ELEMENTS[self]


FLOAT_BUFFERS = Type.FLOAT16_BUFFER, Type.BFLOAT16_BUFFER, Type.FLOAT32_BUFFER, Type.FLOAT64_BUFFER
BUFFERS = tuple(each for each in Type if each.is_buffer)
_ELEMENTS = {
    **{each: Type.FLOAT if each in FLOAT_BUFFERS else Type.INT for each in BUFFERS},
    Type.VECTOR: Type.FLOAT,
    Type.INT_VECTOR: Type.INT,
    Type.REGISTERS: Type.VECTOR,
    Type.INT_REGISTERS: Type.INT_VECTOR,
}

# The buffers that each kind of access takes.
VECTOR_BUFFERS = {
    Type.VECTOR: (*FLOAT_BUFFERS[:3], Type.OPEN_BUFFER),
    Type.INT_VECTOR: tuple(each for each in BUFFERS if each not in FLOAT_BUFFERS),
}
BYTE_BUFFERS = Type.INT8_BUFFER, Type.UINT8_BUFFER, Type.OPEN_BUFFER
ATOMIC_BUFFERS = tuple(each for each in BUFFERS if each.value.endswith(("32]", "64]", "?]")))
