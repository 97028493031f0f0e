"""What a kernel is given: its block and its buffers. Each backend supplies the behaviour."""

import builtins
from typing import Any, NoReturn, Protocol

import numpy.typing as npt

from opdock.kernels.language.vectors import Mask, Vector


class In(Protocol):
    """A flat buffer that the kernel only reads. Indices run from 0 to `size - 1`."""

    @property
    def size(self) -> int:
        """The number of elements."""

    def __getitem__(self, index: int, /) -> Any:
        """One element: a float from a float buffer, else an int."""

    def load(self, index: int, count: int = ..., fill: float = 0.0, /) -> Vector:
        """A vector from `index` on. With a `count`, only that many are read, and the rest is `fill`."""

    def load_strided(self, index: int, stride: int, count: int, /) -> Vector:
        """A vector of `count` elements that lie `stride` apart, with zeros after them."""

    def prefetch(self, index: int, /) -> None:
        """A hint that this element will be read before long. Any index is allowed."""


class InOut(In, Protocol):
    """A flat buffer that the kernel reads and writes."""

    def __setitem__(self, index: int, value: float, /) -> None:
        """Store one element: a float is rounded, an int wraps around."""

    def store(self, index: int, value: Vector, count: int = ..., /) -> None:
        """Store a vector from `index` on, or only its first `count` lanes."""

    def stream(self, index: int, value: Vector, /) -> None:
        """Store a whole vector, with a hint that it will not be read soon and may bypass the caches."""

    def atomic_add(self, index: int, value: float, /) -> Any:
        """Add to an element in one step that no other block can split, and return its old value."""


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
        """Which block this is, from 0."""

    @property
    def count(self) -> int:
        """How many blocks there are."""

    @property
    def width(self) -> int:
        """The number of lanes in a vector."""

    @property
    def local_bytes(self) -> int:
        """How much local memory the block has in all."""

    def range(self, size: int, step: int = 1, /) -> builtins.range:
        """This block's share of `range(0, size, step)`. Shares are contiguous and nearly equal."""

    def local(self, size: int, dtype: npt.DTypeLike, /) -> InOut:
        """Uninitialised scratch memory, held until the block ends."""

    def splat(self, value: float, /) -> Vector:
        """A vector with `value` in every lane."""

    def mask(self, count: int, /) -> Mask:
        """A mask that holds in the first `count` lanes."""

    def fail(self, message: str, /, *values: int) -> NoReturn:
        """Fail the launch. Each `{}` in the constant message shows one of up to 4 integers."""

    def registers(self, rows: int, columns: int, /) -> Registers:
        """A table of zero vectors. Both sizes must be constants."""
