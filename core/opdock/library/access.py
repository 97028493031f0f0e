"""Load and store vectors at any element, even on a device that wants them aligned.

A row may have any length and a tensor may be a view, so no kernel here can promise an alignment. Each takes
the functions of an `Access` as constants, which makes them cost nothing on a device that needs none.
"""

from collections.abc import Callable
from typing import NamedTuple

from opdock.kernels import Block, In, Out, lang
from opdock.plugin import DeviceInfo, Operand

MAX_USEFUL_CACHE = 2**26
"""A larger cache is shared by so many cores that no program gets more of it."""

AnyVector = lang.Vector | lang.IntVector


class Access(NamedTuple):
    """The kernel functions that move consecutive elements to and from a vector."""

    load: Callable[[In, int, int], lang.Vector]
    """`load(x, at, count)` is like `x.load(at, count)`."""
    store: Callable[[Block, Out, int, AnyVector, int], None]
    """`store(block, y, at, values, count)` is like `y.store(at, values, count)`."""
    store_whole: Callable[[Block, Out, int, lang.Vector, int], None]
    """`store_whole(block, y, at, values, streams)` stores all lanes, past the caches if it `streams`."""
    load_int: Callable[[Block, In, int, int], lang.IntVector]
    """`load_int(block, x, at, count)` is like `x.load_int(at, count)`."""


def _load(x: In, at: int, count: int) -> lang.Vector:
    return x.load(at, count)


def _load_int(block: Block, x: In, at: int, count: int) -> lang.IntVector:
    return x.load_int(at, count)


def _store(block: Block, y: Out, at: int, values: AnyVector, count: int) -> None:
    y.store(at, values, count)


def _store_whole(block: Block, y: Out, at: int, values: lang.Vector, streams: int) -> None:
    if streams:
        y.stream(at, values)
    else:
        y.store(at, values)


def _gather(x: In, at: int, count: int) -> lang.Vector:
    return x.load_strided(at, 1, count)


def _gather_int(block: Block, x: In, at: int, count: int) -> lang.IntVector:
    return x.gather_int(at, block.lane_numbers(), count)


def _scatter(block: Block, y: Out, at: int, values: AnyVector, count: int) -> None:
    y.scatter(at, block.lane_numbers(), values, count)


def _scatter_whole(block: Block, y: Out, at: int, values: lang.Vector, streams: int) -> None:
    y.scatter(at, block.lane_numbers(), values)


DIRECT = Access(_load, _store, _store_whole, _load_int)
"""For a device that loads and stores a vector at any address."""
LANE_BY_LANE = Access(_gather, _scatter, _scatter_whole, _gather_int)
"""For any other. Gathers and scatters need no alignment."""


def access_for(device: DeviceInfo) -> Access:
    """Return the way in which a device can move vectors at any element."""
    return DIRECT if device.vector_alignment == 1 else LANE_BY_LANE


def should_stream(device: DeviceInfo, y: Operand) -> bool:
    """Return whether an output would be pushed out of the cache, by the inputs and itself, before its use."""
    return y.nbytes >= min(device.cache_bytes, MAX_USEFUL_CACHE) // 2
