"""Strategies for sizes, shapes, dtypes, arrays and tensors. All shrink towards the small and plain."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
from hypothesis import strategies as st

from opdock.operators.definition import Array
from opdock.plugin import DTYPES, ArgumentError, dtype_of, kind_of
from opdock.runtime.device import Device
from opdock.runtime.tensors.specs import MAX_RANK, checked_dtype, checked_shape
from opdock.runtime.tensors.tensor import Tensor

Shape = tuple[int, ...]
ShapeLike = int | Sequence[int] | st.SearchStrategy[Shape]
DtypeLike = npt.DTypeLike | st.SearchStrategy[Any]
SPECIAL_FLOATS = 0.0, -0.0, 1.0, -1.0, 2.0, 0.5, 100.0, -100.0, math.inf, -math.inf, math.nan
MOST_SPECIAL = 4
INTEGER_SPREAD = 100


def sizes(min_size: int = 0, max_size: int = 300) -> st.SearchStrategy[int]:
    """Mostly within 1 of a power of two or of three times one, where vectors and tiles end."""
    _require_range("size", min_size, max_size)
    return _sizes(min_size, max_size)


@functools.lru_cache(maxsize=4096)  # building and validating a strategy costs more than a draw from it
def _sizes(min_size: int, max_size: int) -> st.SearchStrategy[int]:
    corners = [factor << bits for bits in range(max_size.bit_length() + 1) for factor in (1, 3)]
    near = {corner + step for corner in corners for step in (-1, 0, 1)} | {min_size, max_size}
    edges = st.sampled_from(sorted(size for size in near if min_size <= size <= max_size))
    plain = st.integers(min_size, max_size)
    # With the plain integers first, a failure shrinks to the very smallest size.
    return st.integers(0, 3).flatmap(lambda pick: edges if pick else plain)


def shapes(
    min_rank: int = 0, max_rank: int = 4, *, min_size: int = 0, max_elements: int = 2000
) -> st.SearchStrategy[Shape]:
    """Any axis may be the long one. With `min_size` 0, a few are empty."""
    _require_range("rank", min_rank, max_rank)
    _require_range("size", min_size, max_elements)
    least = max(min_size, 1)
    if max_rank > MAX_RANK or least**min_rank > max_elements:
        raise ArgumentError(
            f"no shape of rank {min_rank} to {max_rank} has sizes from {least} and at most {max_elements} "
            f"elements; allow more elements, and at most {MAX_RANK} axes"
        )
    ranks = tuple(n for n in range(min_rank, max_rank + 1) if least**n <= max_elements)
    return _shapes_of_ranks(ranks, min_size, max_elements)


@functools.lru_cache(maxsize=4096)
def _shapes_of_ranks(ranks: tuple[int, ...], min_size: int, max_elements: int) -> st.SearchStrategy[Shape]:
    return _shapes(st.sampled_from(ranks), min_size, max_elements)


# The composites are at module level, since Hypothesis parses a function's source each time it makes one.
@st.composite
def _shapes(draw: st.DrawFn, ranks: st.SearchStrategy[int], min_size: int, max_elements: int) -> Shape:
    least = max(min_size, 1)
    extents: list[int] = []
    for later in reversed(range(draw(ranks))):
        extents.append(draw(_sizes(least, max_elements // (math.prod(extents) * least**later))))
    if extents and not min_size and draw(st.integers(0, 15)) == 15:
        extents[0] = 0
    return tuple(draw(st.permutations(extents[::-1])))


def dtypes(kinds: str = "fiub") -> st.SearchStrategy[np.dtype[Any]]:
    """Those that a tensor can hold, of these NumPy kinds: floats, signed and unsigned integers, bool."""
    if not isinstance(kinds, str) or not kinds or set(kinds) - set("fiub"):
        raise ArgumentError(f"kinds is {kinds!r}; give letters from 'fiub', or use st.sampled_from on dtypes")
    return st.sampled_from([dtype for dtype in map(dtype_of, DTYPES) if kind_of(dtype) in kinds])


def arrays(
    shape: ShapeLike | None = None, dtype: DtypeLike = np.float32, *, special: bool = False
) -> st.SearchStrategy[Array]:
    """Seeded values of ordinary size. With `special`, a few are NaN, infinite, 0 or at the limits."""
    shape = shapes() if shape is None else shape
    each_shape = shape if isinstance(shape, st.SearchStrategy) else st.just(checked_shape(shape))
    each_dtype = dtype if isinstance(dtype, st.SearchStrategy) else st.just(checked_dtype(dtype))
    return _arrays(each_shape, each_dtype, special)


@st.composite
def _arrays(
    draw: st.DrawFn, each_shape: st.SearchStrategy[Shape], each_dtype: st.SearchStrategy[Any], special: bool
) -> Array:
    shape, dtype = checked_shape(draw(each_shape)), checked_dtype(draw(each_dtype))
    values = _values(shape, dtype, draw(st.integers(0, 2**16)))
    if special and values.size:
        for place, value in draw(_special_values(values.size, dtype)):
            values.flat[place] = value
    return values


@functools.lru_cache(maxsize=4096)
def _special_values(size: int, dtype: np.dtype[Any]) -> st.SearchStrategy[list[tuple[int, float]]]:
    """Return a strategy for a few flat indices, each with the special value to put there."""
    places = st.sampled_from([0, size - 1]) | st.integers(0, size - 1)
    return st.lists(st.tuples(places, st.sampled_from(_extremes(dtype))), max_size=MOST_SPECIAL)


def tensors(
    device: Device, shape: ShapeLike | None = None, dtype: DtypeLike = np.float32, *, special: bool = False
) -> st.SearchStrategy[Tensor]:
    """As `arrays`, on a device."""
    if not isinstance(device, Device):
        raise ArgumentError(f"device is {device!r}; give one from od.open(), and then the shape")
    return arrays(shape, dtype, special=special).map(device.tensor)


def _values(shape: Shape, dtype: np.dtype[Any], seed: int) -> Array:
    if not seed:  # which failures shrink to, and which is easy to follow by hand
        return (np.arange(math.prod(shape)) % INTEGER_SPREAD + 1).astype(dtype).reshape(shape)
    random = np.random.default_rng(seed)
    if kind_of(dtype) == "f":
        return np.array(random.standard_normal(shape) * 2, dtype)
    low, high = {"i": (-INTEGER_SPREAD, INTEGER_SPREAD), "u": (0, INTEGER_SPREAD), "b": (0, 1)}[dtype.kind]
    return np.array(random.integers(low, high, shape, endpoint=True), dtype)


def _extremes(dtype: np.dtype[Any]) -> Sequence[float]:
    if kind_of(dtype) == "f":
        return SPECIAL_FLOATS
    return (0, 1) if dtype.kind == "b" else (0, 1, np.iinfo(dtype).min, np.iinfo(dtype).max)


def _require_range(what: str, least: int, most: int) -> None:
    if not (isinstance(least, int) and isinstance(most, int) and 0 <= least <= most):
        raise ArgumentError(
            f"the {what} is to be from {least!r} to {most!r}; give integers from 0, the smaller first"
        )
