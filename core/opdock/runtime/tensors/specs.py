"""The shapes and dtypes that a tensor can have."""

import math
import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import numpy.typing as npt

from opdock.plugin import DTYPES, ArgumentError, dtype_of
from opdock.runtime.memory import transfers
from opdock.runtime.memory.conversion import checked_array

MAX_RANK = 32


def checked_dtype(dtype: npt.DTypeLike) -> np.dtype[Any]:
    try:
        native = _native(dtype_of(dtype))
    except (TypeError, ValueError, SyntaxError):
        native = None
    if isinstance(dtype, int):
        raise ArgumentError(f"dtype is {dtype}; give a dtype, and give a shape as one tuple, such as (2, 3)")
    if native is None:
        raise ArgumentError(f"a tensor cannot hold dtype {dtype}; convert it to one of: {', '.join(DTYPES)}")
    return native


def is_tensor_dtype(dtype: np.dtype[Any]) -> bool:
    return _native(dtype) is not None


@lru_cache
def _native(dtype: np.dtype[Any]) -> np.dtype[Any] | None:
    return np.dtype(dtype.name) if dtype.name in DTYPES else None


def checked_shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    extents = as_integers(shape)
    if len(extents) > MAX_RANK or min(extents, default=0) < 0:
        raise ArgumentError(f"shape is {shape!r}; give at most {MAX_RANK} sizes, none of them negative")
    if math.prod(extent or 1 for extent in extents) >= 2**60 and 0 in extents:
        raise ArgumentError(
            f"shape is {shape!r}; even in an empty tensor the other sizes must multiply to under 2**60"
        )
    return extents


def as_integers(shape: Any) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
    except TypeError:
        raise ArgumentError(f"shape is {shape!r}; give an integer or a sequence of integers") from None


def host_array(data: Any, dtype: npt.DTypeLike | None = None) -> np.ndarray[Any, Any]:
    """Return users' data as a contiguous array that a tensor can hold, by the rules of `checked_array`."""
    array = checked_array(data, None if dtype is None else checked_dtype(dtype))
    checked_shape(array.shape)
    try:
        return np.asarray(array, dtype=checked_dtype(array.dtype), order="C")
    except MemoryError as error:
        raise transfers.host_is_full(array.nbytes) from error


def resolved_shape(shape: tuple[int, ...], wanted: Sequence[int]) -> tuple[int, ...]:
    """Return `wanted` with its -1 filled in, if it has as many elements as `shape`. Sizes may be symbols."""
    size, known = math.prod(shape), math.prod(extent for extent in wanted if extent != -1)
    can_infer = list(wanted).count(-1) == 1 and known > 0
    resolved = tuple(size // known if extent == -1 and can_infer else extent for extent in wanted)
    # Unlike `any`, `min` would compare the symbols with each other, and make a guard of their order.
    if any(extent < 0 for extent in resolved) or math.prod(resolved) != size:
        raise ArgumentError(
            f"cannot reshape {list(shape)} to {list(wanted)}; "
            f"the sizes must multiply to {size}, with at most one -1"
        )
    return resolved
