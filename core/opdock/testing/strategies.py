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
from opdock.testing.bounds import Bounds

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
    shape: ShapeLike | None = None,
    dtype: DtypeLike = np.float32,
    *,
    special: bool = False,
    min_value: float | None = None,
    max_value: float | None = None,
) -> st.SearchStrategy[Array]:
    """Return a strategy for arrays of seeded values, which are of ordinary size unless bounds say otherwise.

    Args:
        shape: A shape or a strategy for one, by default `shapes()`.
        dtype: A dtype or a strategy for one.
        special: Whether a few values are NaN, infinite, 0, or at the dtype's limits or the bounds.
            With a bound, none is NaN or outside it.
        min_value: The least value that may be drawn. It holds exactly, after rounding to the dtype.
        max_value: The greatest one. With both bounds, the values are spread evenly between them.

    Returns:
        The strategy.

    Raises:
        ArgumentError: If an argument is wrong, or the dtype has no finite value within the bounds. For a
            dtype that is drawn, the draw raises that.
    """
    shape = shapes() if shape is None else shape
    each_shape = shape if isinstance(shape, st.SearchStrategy) else st.just(checked_shape(shape))
    each_dtype = dtype if isinstance(dtype, st.SearchStrategy) else st.just(checked_dtype(dtype))
    bounds = Bounds.checked(min_value, max_value)
    if bounds and not isinstance(dtype, st.SearchStrategy):
        bounds.within(checked_dtype(dtype))  # this refuses impossible bounds before any draw
    return _arrays(each_shape, each_dtype, special, bounds)


@st.composite
def _arrays(
    draw: st.DrawFn,
    each_shape: st.SearchStrategy[Shape],
    each_dtype: st.SearchStrategy[Any],
    special: bool,
    bounds: Bounds | None,
) -> Array:
    shape, dtype = checked_shape(draw(each_shape)), checked_dtype(draw(each_dtype))
    seed = draw(st.integers(0, 2**16))
    values = _bounded_values(shape, dtype, seed, bounds) if bounds else _values(shape, dtype, seed)
    if special and values.size:
        for place, value in draw(_special_values(values.size, dtype, bounds)):
            values.flat[place] = value
    return values


@functools.lru_cache(maxsize=4096)
def _special_values(
    size: int, dtype: np.dtype[Any], bounds: Bounds | None
) -> st.SearchStrategy[list[tuple[int, float]]]:
    """Return a strategy for a few flat indices, each with the special value to put there."""
    places = st.sampled_from([0, size - 1]) | st.integers(0, size - 1)
    extremes = _bounded_extremes(dtype, bounds) if bounds else _extremes(dtype)
    return st.lists(st.tuples(places, st.sampled_from(extremes)), max_size=MOST_SPECIAL)


def tensors(
    device: Device,
    shape: ShapeLike | None = None,
    dtype: DtypeLike = np.float32,
    *,
    special: bool = False,
    min_value: float | None = None,
    max_value: float | None = None,
) -> st.SearchStrategy[Tensor]:
    """Return a strategy for tensors on a device. It takes the other arguments, and raises, as `arrays`."""
    if not isinstance(device, Device):
        raise ArgumentError(f"device is {device!r}; give one from od.open(), and then the shape")
    return arrays(shape, dtype, special=special, min_value=min_value, max_value=max_value).map(device.tensor)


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


def _bounded_values(shape: Shape, dtype: np.dtype[Any], seed: int, bounds: Bounds) -> Array:
    draw = _bounded_floats if kind_of(dtype) == "f" else _bounded_integers
    return draw(math.prod(shape), dtype, seed, bounds).astype(dtype).reshape(shape)


def _bounded_floats(size: int, dtype: np.dtype[Any], seed: int, bounds: Bounds) -> Array:
    """Return float64 values between two that the dtype holds, so that rounding cannot leave the bounds."""
    low, high = bounds.within(dtype)
    has_low, has_high = bounds.low > -math.inf, bounds.high < math.inf
    values = _values((size,), np.dtype(np.float64), seed)
    with np.errstate(over="ignore"):
        if has_low and has_high:
            share = np.random.default_rng(seed).random(size) if seed else (values - 1) / INTEGER_SPREAD
            values = low * (1 - share) + high * share  # high - low might overflow
        elif has_low or has_high:
            # A value beyond the bound goes inside it, by a step that a large bound does not round away.
            bound, inwards = (low, 1) if has_low else (high, -1)
            moved = bound + inwards * np.abs(values) * max(1.0, abs(bound) / 8)
            values = np.where((low <= values) & (values <= high), values, moved)
    return np.clip(values, low, high)


def _bounded_integers(size: int, dtype: np.dtype[Any], seed: int, bounds: Bounds) -> Array:
    low, high = map(int, bounds.within(dtype))
    if bounds.low == -math.inf:
        low = max(low, min(high, 0) - INTEGER_SPREAD)
    if bounds.high == math.inf:
        high = min(high, max(low, 0) + INTEGER_SPREAD)
    wide: Any = np.uint64 if dtype.kind == "u" else np.int64
    if not seed:  # these count up from as near to 1 as the bounds allow
        count = min(high - low + 1, INTEGER_SPREAD)
        first = min(max(low, 1), high - count + 1)
        return np.array(np.arange(size, dtype=wide) % wide(count) + wide(first))
    return np.random.default_rng(seed).integers(low, high, size, wide, endpoint=True)


def _bounded_extremes(dtype: np.dtype[Any], bounds: Bounds) -> Sequence[float]:
    """Return the dtype's special values that lie within the bounds, and its nearest value to each bound."""
    inside = [value for value in _extremes(dtype) if bounds.low <= value <= bounds.high]
    if bounds.low == 0:  # -0.0 equals the bound, but acts as a negative number in a division
        inside = [value for value in inside if math.copysign(1, value) > 0]
    edges = zip(bounds.within(dtype), bounds, strict=True)
    return [*inside, *(edge for edge, bound in edges if abs(bound) < math.inf)]


def _require_range(what: str, least: int, most: int) -> None:
    if not (isinstance(least, int) and isinstance(most, int) and 0 <= least <= most):
        raise ArgumentError(
            f"the {what} is to be from {least!r} to {most!r}; give integers from 0, the smaller first"
        )
