"""Declare what a transport does. Arguments have been checked, and PEs are numbered as in the whole job."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from opdock.plugin import AtomicOp
from opdock.shmem.checks import Array


class Signal(NamedTuple):
    """The update of a signal, which follows a put's data."""

    offset: int
    op: AtomicOp
    value: int


class Barrier(NamedTuple):
    """One team's barrier on this PE."""

    arrive: Callable[[int, int], int]
    """Given the barrier's count and the call's fingerprint, it acts as `Primitives.barrier` does."""
    release: Callable[[], None] = lambda: None


class Delivery(Protocol):
    """The route of a program's own transfers: a transport, or a `LateDelivery` in front of one.

    An offset counts bytes in a PE's segment, and `ctx_id` is the number of a context.
    """

    def put(self, pe: int, offset: int, source: Array, nbytes: int, ctx_id: int = 0) -> None: ...

    def get(self, pe: int, offset: int, target: Array, nbytes: int) -> None: ...

    def put_strided(self, pe: int, offset: int, stride: int, source: Array, ctx_id: int = 0) -> None:
        """Put a flat array's elements `stride` bytes apart."""

    def get_strided(self, pe: int, offset: int, stride: int, target: Array) -> None: ...

    def put_signal(
        self, pe: int, offset: int, source: Array, nbytes: int, signal: Signal, ctx_id: int = 0
    ) -> None: ...

    def start_put(
        self, pe: int, offset: int, source: Array, nbytes: int, signal: Signal | None, ctx_id: int
    ) -> None: ...

    def start_get(self, pe: int, offset: int, target: Array, nbytes: int, ctx_id: int) -> None: ...

    def atomic(
        self, pe: int, offset: int, op: int, nbytes: int, value: int, expected: int = 0, ctx_id: int = 0
    ) -> int: ...

    def fence(self, ctx_id: int) -> None: ...

    def quiet(self, ctx_id: int) -> None: ...

    @property
    def active_ctx_ids(self) -> list[int]: ...

    @property
    def is_busy(self) -> bool:
        """Whether a transfer is under way that will land with no further call."""


class Transport(Delivery, Protocol):
    """A connection to the other PEs, whose blocking transfers have landed when they return."""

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
        """Set up the barrier of a team in this slot. All members call this."""

    def reduce(
        self,
        op: str,
        dtype: np.dtype[np.generic],
        members: Sequence[int],
        target: int,
        source: int,
        count: int,
    ) -> bool:
        """Reduce as `Primitives.reduce` does, from offsets. Return False to leave it to the caller."""

    def close(self) -> None: ...


def fetch_array(
    transport: Delivery, pe: int, offset: int, dtype: np.dtype[np.generic] | str, count: int = 1
) -> Array:
    """Get elements from a PE's segment into a new array."""
    array = np.empty(count, dtype)
    transport.get(pe, offset, array, array.nbytes)
    return array


def bytes_of(array: Array, nbytes: int) -> Array:
    return np.asarray(array).ravel("K").view(np.uint8)[:nbytes]
