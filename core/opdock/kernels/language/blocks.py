"""Declare what a kernel is given: its block and its buffers. Each backend supplies the behaviour."""

import builtins
from typing import Any, NoReturn, Protocol

import numpy.typing as npt

from opdock.kernels.language.vectors import Mask, Vector


class In(Protocol):
    """A flat buffer that the kernel only reads. Indices run from 0 to `size - 1`."""

    @property
    def size(self) -> int:
        """The number of elements in the buffer."""

    def __getitem__(self, index: int, /) -> Any:
        """Read one element: a float from a float buffer, and otherwise an int."""

    def load(self, index: int, count: int = ..., fill: float = 0.0, /) -> Vector:
        """Load consecutive elements into a vector.

        Args:
            index: The first element.
            count: How many elements to read. By default every lane is read.
            fill: The value of the lanes from `count` on.

        Returns:
            The vector.
        """

    def load_strided(self, index: int, stride: int, count: int, /) -> Vector:
        """Load evenly spaced elements into a vector.

        Args:
            index: The first element.
            stride: The distance between two of them, in elements.
            count: How many elements to read.

        Returns:
            The vector, with zeros in the lanes from `count` on.
        """

    def prefetch(self, index: int, /) -> None:
        """Hint that an element will be read before long.

        Args:
            index: The element. It may lie outside the buffer.
        """


class InOut(In, Protocol):
    """A flat buffer that the kernel reads and writes."""

    def __setitem__(self, index: int, value: float, /) -> None:
        """Store one element: a float is rounded, an int wraps around."""

    def store(self, index: int, value: Vector, count: int = ..., /) -> None:
        """Store a vector in consecutive elements.

        Args:
            index: The first element.
            value: The vector.
            count: How many of its first lanes to store. By default all are stored.
        """

    def stream(self, index: int, value: Vector, /) -> None:
        """Store a whole vector, with a hint that it will not be read soon and may bypass the caches.

        Args:
            index: The first element.
            value: The vector.
        """

    def atomic_add(self, index: int, value: float, /) -> Any:
        """Add to an element in one step that no other block can split.

        Args:
            index: The element.
            value: The number to add.

        Returns:
            The element's old value.
        """


class Out(InOut, Protocol):
    """A flat buffer whose old contents the kernel does not need."""


class Registers(Protocol):
    """A small table of vectors, indexed `[row, column]`, that a compiler keeps in registers."""

    def __getitem__(self, index: tuple[int, int], /) -> Vector: ...

    def __setitem__(self, index: tuple[int, int], value: Vector, /) -> None: ...


class Block(Protocol):
    """One of the `block_dim` instances of a kernel. Blocks run in any order, or at once."""

    @property
    def index(self) -> int:
        """The number of this block, from 0."""

    @property
    def count(self) -> int:
        """The number of blocks in the launch."""

    @property
    def width(self) -> int:
        """The number of lanes in a vector."""

    @property
    def local_bytes(self) -> int:
        """The total size of the block's local memory, in bytes."""

    def range(self, size: int, step: int = 1, /) -> builtins.range:
        """Divide `range(0, size, step)` among the blocks, in contiguous and nearly equal shares.

        Args:
            size: The end of the whole range.
            step: The distance between two indices.

        Returns:
            This block's share.
        """

    def local(self, size: int, dtype: npt.DTypeLike, /) -> InOut:
        """Allocate scratch memory, which is held until the block ends.

        Args:
            size: The number of elements.
            dtype: Their dtype.

        Returns:
            An uninitialised buffer.
        """

    def splat(self, value: float, /) -> Vector:
        """Broadcast a scalar to a vector.

        Args:
            value: The scalar.

        Returns:
            A vector with `value` in every lane.
        """

    def mask(self, count: int, /) -> Mask:
        """Make a mask that selects the first lanes of a vector.

        Args:
            count: How many lanes to select.

        Returns:
            A mask that is true in the first `count` lanes.
        """

    def fail(self, message: str, /, *values: int) -> NoReturn:
        """Fail the launch.

        Args:
            message: A constant text, in which each `{}` shows one of the values.
            *values: Up to 4 integers.
        """

    def registers(self, rows: int, columns: int, /) -> Registers:
        """Make a table of vectors that a compiler keeps in registers.

        Args:
            rows: The number of rows, which must be a constant.
            columns: The number of columns, which must be a constant.

        Returns:
            The table, with zeros in every vector.
        """
