"""Declare what a kernel is given: its block and its buffers. Each backend supplies the behaviour."""

import builtins
from collections.abc import Iterable
from typing import Any, NoReturn, Protocol

import numpy.typing as npt

from opdock.kernels.language.vector_types import IntVector, Mask, Vector

Index = int | tuple[int, ...]
"""An element's position in C order, or else one index for each axis of the buffer."""
Lanes = int | Mask
"""The lanes that take part in an access: a number of first lanes, or those where a mask is true."""

MAX_REGISTERS = 64
"""The most rows, and the most columns, of a table of registers, unless a vector has more lanes."""
WRONG_INDEX_COUNT = "a buffer with {} axes got {} indices; give one for each axis, or a single one"
NEGATIVE_EXTENT = "block.local got an axis of {} elements; give sizes from 0 up"


class In(Protocol):
    """A buffer that the kernel only reads. A single index runs from 0 to `size - 1`, whatever its shape."""

    @property
    def size(self) -> int:
        """The number of elements in the buffer."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each of its tensor's axes."""

    @property
    def ndim(self) -> int:
        """The number of its tensor's axes."""

    def __getitem__(self, index: Index, /) -> Any:
        """Read one element: a float from a float buffer, and otherwise an int."""

    def load(self, index: Index, lanes: Lanes = ..., fill: float = 0.0, /) -> Vector:
        """Load consecutive floats into a vector.

        Args:
            index: The first element.
            lanes: A count of first lanes, or a mask, to read. By default every lane is read.
            fill: The value of the other lanes.

        Returns:
            The vector.
        """

    def load_int(self, index: Index, lanes: Lanes = ..., fill: int = 0, /) -> IntVector:
        """Load consecutive integers into an integer vector, one to a lane.

        Args:
            index: The first element.
            lanes: A count of first lanes, or a mask, to read. By default every lane is read.
            fill: The value of the other lanes.

        Returns:
            The vector. An element of 64 bits must fit int32, and a uint32 keeps its bits.
        """

    def load_quads(self, index: Index, count: int = ..., /) -> IntVector:
        """Load consecutive bytes into an integer vector, four to a lane.

        Args:
            index: The first byte.
            count: How many bytes to read, by default `4 * block.width`. The others are 0.

        Returns:
            The vector, in which the first byte of each lane is its lowest.
        """

    def splat_quad(self, index: Index, /) -> IntVector:
        """Load four consecutive bytes into every lane of an integer vector.

        Args:
            index: The first byte.

        Returns:
            The vector.
        """

    def gather(self, index: Index, offsets: IntVector, lanes: Lanes = ..., fill: float = 0.0, /) -> Vector:
        """Load floats from anywhere into a vector.

        Args:
            index: The element from which the offsets count.
            offsets: For each lane, how many elements further on its own lies.
            lanes: A count of first lanes, or a mask, to read. By default every lane is read.
            fill: The value of the other lanes.

        Returns:
            The vector.
        """

    def gather_int(self, index: Index, offsets: IntVector, lanes: Lanes = ..., fill: int = 0, /) -> IntVector:
        """Load integers from anywhere into an integer vector.

        Args:
            index: The element from which the offsets count.
            offsets: For each lane, how many elements further on its own lies.
            lanes: A count of first lanes, or a mask, to read. By default every lane is read.
            fill: The value of the other lanes.

        Returns:
            The vector.
        """

    def load_strided(self, index: Index, stride: int, count: int, /) -> Vector:
        """Load evenly spaced elements into a vector.

        Args:
            index: The first element.
            stride: The distance between two of them, in elements.
            count: How many elements to read.

        Returns:
            The vector, with zeros in the lanes from `count` on.
        """

    def prefetch(self, index: Index, /) -> None:
        """Hint that an element will be read before long.

        Args:
            index: The element. It may lie outside the buffer.
        """


class InOut(In, Protocol):
    """A buffer that the kernel reads and writes."""

    def __setitem__(self, index: Index, value: float, /) -> None:
        """Store one element: a float is rounded, an int wraps around."""

    def store(self, index: Index, value: Vector | IntVector, lanes: Lanes = ..., /) -> None:
        """Store a vector in consecutive elements.

        Args:
            index: The first element.
            value: A vector for a buffer of floats, and an integer vector for any other.
            lanes: A count of first lanes, or a mask, to store. By default all are stored.
        """

    def store_quads(self, index: Index, value: IntVector, count: int = ..., /) -> None:
        """Store the four bytes of each lane of an integer vector, the lowest first.

        Args:
            index: The first byte.
            value: The vector.
            count: How many bytes to store, by default `4 * block.width`.
        """

    def scatter(
        self, index: Index, offsets: IntVector, value: Vector | IntVector, lanes: Lanes = ..., /
    ) -> None:
        """Store each lane of a vector anywhere. Of the lanes that have one offset, the last wins.

        Args:
            index: The element from which the offsets count.
            offsets: For each lane, how many elements further on its own lies.
            value: A vector for a buffer of floats, and an integer vector for any other.
            lanes: A count of first lanes, or a mask, to store. By default all are stored.
        """

    def stream(self, index: Index, value: Vector | IntVector, /) -> None:
        """Store a whole vector, with a hint that it will not be read soon and may bypass the caches.

        Args:
            index: The first element.
            value: The vector.
        """

    def atomic_add(self, index: Index, value: float, /) -> Any:
        """Add to an element in one step that no other block can split.

        Args:
            index: The element.
            value: The number to add.

        Returns:
            The element's old value.
        """

    def atomic_max(self, index: Index, value: float, /) -> Any:
        """Raise an element to a value, in one step that no other block can split.

        Args:
            index: The element.
            value: The least that it becomes. A NaN on either side gives NaN, and 0.0 is above -0.0.

        Returns:
            The element's old value.
        """

    def atomic_min(self, index: Index, value: float, /) -> Any:
        """Lower an element to a value, in one step that no other block can split.

        Args:
            index: The element.
            value: The most that it becomes. A NaN on either side gives NaN, and -0.0 is below 0.0.

        Returns:
            The element's old value.
        """

    def atomic_exchange(self, index: Index, value: float, /) -> Any:
        """Replace an element, in one step that no other block can split.

        Args:
            index: The element.
            value: Its new value.

        Returns:
            The element's old value.
        """

    def atomic_cas(self, index: Index, expected: float, value: float, /) -> Any:
        """Compare and swap: replace an element if it is as expected, in one step that nothing can split.

        Args:
            index: The element.
            expected: The value whose bits it must have, once that is converted to the buffer's dtype.
            value: Its new value in that case.

        Returns:
            The element's old value.
        """


class Out(InOut, Protocol):
    """A buffer whose old contents the kernel does not need."""


class Registers(Protocol):
    """A small table of vectors, indexed `[row, column]`, that a compiler keeps in registers."""

    def __getitem__(self, index: tuple[int, int], /) -> Any: ...

    def __setitem__(self, index: tuple[int, int], value: Vector | IntVector, /) -> None: ...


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

    def parallel(self, indices: builtins.range, /) -> Iterable[int]:
        """Mark a loop's iterations as independent, so that a device may run them at once.

        The loop's body has no vectors, `break` or `return`, and leaves no variable to another iteration.

        Args:
            indices: The range to loop over.

        Returns:
            The same indices, for a `for` statement.
        """

    def local(self, size: int | tuple[int, ...], dtype: npt.DTypeLike, /) -> InOut:
        """Allocate scratch memory, which is held until the block ends.

        Args:
            size: The number of elements, or a shape.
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

    def splat_int(self, value: int, /) -> IntVector:
        """Broadcast an integer to an integer vector.

        Args:
            value: The integer.

        Returns:
            A vector with the low 32 bits of `value` in every lane.
        """

    def lane_numbers(self) -> IntVector:
        """Number the lanes.

        Returns:
            The integer vector of 0, 1, 2 and so on.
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

    def registers(self, rows: int, columns: int, dtype: npt.DTypeLike = ..., /) -> Registers:
        """Make a table of vectors that a compiler keeps in registers.

        Args:
            rows: The number of rows, which must be a constant.
            columns: The number of columns, which must be a constant.
            dtype: `np.int32` for integer vectors. By default it is `np.float32`.

        Returns:
            The table, with zeros in every vector.
        """


BUFFER_ATTRIBUTES = tuple(name for name in dir(Out) if not name.startswith("_"))
BLOCK_ATTRIBUTES = tuple(name for name in dir(Block) if not name.startswith("_"))
