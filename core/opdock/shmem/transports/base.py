"""How bytes get to another PE. Arguments have been checked, and PEs are numbered as in the whole job."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from opdock.plugin import AtomicOp
from opdock.shmem.checks import Array


class Signal(NamedTuple):
    offset: int
    op: AtomicOp
    value: int


class Barrier(NamedTuple):
    arrive: Callable[[int, int], int]
    """As `Primitives.barrier`, from `count` on."""
    release: Callable[[], None] = lambda: None


class Delivery(Protocol):
    """What a program's own transfers go through. A lane is the number of a context."""

    def put(self, pe: int, offset: int, source: Array, nbytes: int, lane: int = 0) -> None: ...

    def get(self, pe: int, offset: int, target: Array, nbytes: int) -> None: ...

    def put_strided(self, pe: int, offset: int, stride: int, source: Array, lane: int = 0) -> None:
        """The stride counts bytes, and the local side has one axis."""

    def get_strided(self, pe: int, offset: int, stride: int, target: Array) -> None: ...

    def put_signal(
        self, pe: int, offset: int, source: Array, nbytes: int, signal: Signal, lane: int = 0
    ) -> None: ...

    def start_put(
        self, pe: int, offset: int, source: Array, nbytes: int, signal: Signal | None, lane: int
    ) -> None: ...

    def start_get(self, pe: int, offset: int, target: Array, nbytes: int, lane: int) -> None: ...

    def atomic(
        self, pe: int, offset: int, op: int, nbytes: int, value: int, expected: int = 0, lane: int = 0
    ) -> int: ...

    def fence(self, lane: int) -> None: ...

    def quiet(self, lane: int) -> None: ...

    @property
    def lanes_in_use(self) -> list[int]: ...

    @property
    def is_busy(self) -> bool:
        """Whether something will land by itself."""


class Transport(Delivery, Protocol):
    """Its blocking transfers have landed when they return."""

    me: int
    n_pes: int
    segment: Array

    @property
    def mapped(self) -> Sequence[int]:
        """The PEs whose segments this one can address."""

    @property
    def address(self) -> Callable[[Array], int]: ...

    def prepare_channels(self) -> None:
        """Set up what non-blocking transfers need, unless that is done."""

    def segment_of(self, pe: int) -> Array: ...

    def refresh(self) -> None:
        """Make what has landed here visible to plain reads."""

    def barrier(self, members: Sequence[int], slot: int) -> Barrier:
        """All members call it."""

    def reduce(
        self,
        op: str,
        dtype: np.dtype[np.generic],
        members: Sequence[int],
        target: int,
        source: int,
        count: int,
    ) -> bool:
        """As `Primitives.reduce`, with offsets."""

    def close(self) -> None: ...


def fetched(
    transport: Delivery, pe: int, offset: int, dtype: np.dtype[np.generic] | str, count: int = 1
) -> Array:
    array = np.empty(count, dtype)
    transport.get(pe, offset, array, array.nbytes)
    return array


def bytes_of(array: Array, nbytes: int) -> Array:
    return np.asarray(array).ravel("K").view(np.uint8)[:nbytes]
