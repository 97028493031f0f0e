"""Turn users' data into arrays of a given dtype, without changing a value unnoticed."""

import importlib
import itertools
import math
import numbers
import sys
from array import ArrayType
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from opdock.plugin import ArgumentError, OutOfMemoryError, dtype_of
from opdock.runtime.memory import dlpack

Array = np.ndarray[Any, Any]

_CHUNK_ELEMENTS = 2**16
"""How many elements are checked at a time, which bounds the memory that a check takes."""
_EXACT_IN_FLOAT64 = 2**53
_MAX_NESTING = 64
"""NumPy's limit on the number of axes."""
_FLAT_SEQUENCES = str, bytes, bytearray, memoryview, range, ArrayType
"""The sequences whose items are all of one plain type, and so need no search."""


def checked_array(
    data: Any, dtype: npt.DTypeLike | None = None, *, role: str = "the data", exact_integers: bool = False
) -> Array:
    """Return the data as an array of a dtype, if no value changes by more than a float's rounding.

    Args:
        data: An array, a number, nested lists, or a DLPack object on the host.
        dtype: A dtype of numbers, which may be one of ml_dtypes. None keeps the data's own, of any kind.
        role: What messages call the data, such as "input 'x'".
        exact_integers: Whether to refuse an integer that a float dtype would round.

    Returns:
        An array in which every true is the byte 1. It may share the data's memory, and keeps its order.

    Raises:
        ArgumentError: If the data is no array of numbers, has masked elements, or holds a value that the
            dtype does not: one out of range, or a fraction, a NaN or a complex number where it has none.
        OutOfMemoryError: If the host has no room for the result.
    """
    target = None if dtype is None else dtype_of(dtype)
    try:
        array = with_canonical_bools(_as_array(data, target, role))
        if target is None or array.dtype == target:
            return array
        if array.dtype.hasobject:
            return _cast_objects(array, target, role, exact_integers)
        return _cast_numbers(array, target, role, exact_integers)
    except MemoryError as error:
        raise OutOfMemoryError(f"the host has no room for {role} ({error}); use smaller data") from error


def with_canonical_bools(array: Array) -> Array:
    """Return the array, or a copy in which every true is the byte 1.

    NumPy takes any byte but 0 for true, and Pillow's 1-bit images have 255. Kernels compute with the byte.
    """
    if array.dtype.kind != "b" or array.view(np.uint8).max(initial=0) <= 1:
        return array
    return array.view(np.uint8).astype(np.bool_)


def number_kind(dtype: np.dtype[Any]) -> str | None:
    """Return "integer" (bool too), "float" or "complex", or None for a dtype that holds no numbers."""
    if _is_numpy_dtype(dtype):
        return {"b": "integer", "i": "integer", "u": "integer", "f": "float", "c": "complex"}.get(dtype.kind)
    # The kind of most of ml_dtypes' types is "V", so only their names tell.
    words = {"int": "integer", "float": "float", "complex": "complex"}
    return next((kind for word, kind in words.items() if word in dtype.name), None)


def _is_numpy_dtype(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__module__ == "numpy"


# Reading the data


def _as_array(data: Any, target: np.dtype[Any] | None, role: str) -> Array:
    """Return the data in a dtype that holds all of its values, which may be `object`."""
    if type(data) is np.ndarray:
        return data
    if _has_masked_elements(data):
        raise ArgumentError(f"{role} has masked elements, and a mask is not kept; use its filled(value)")
    try:
        # A tensor of ours copies itself, where DLPack would share its memory.
        is_foreign = hasattr(data, "__dlpack__") and not isinstance(data, np.ndarray | CopiesItself)
        array = dlpack.view_of(data) if is_foreign else np.asarray(data)
    except (BufferError, OverflowError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(
            f"{role} is no array, since this {type(data).__name__} cannot be read as one ({error}); "
            "give an array, nested lists of equal lengths, or a DLPack object on the host"
        ) from error
    if array.dtype != np.float64 or not _holds_objects(type(data)):
        return array
    # NumPy rounds the integers of a list to float64 if it also has a float, or if no one dtype holds them.
    may_be_rounded = np.abs(array) >= _EXACT_IN_FLOAT64
    if not may_be_rounded.any():
        return array
    items = np.asarray(data, object)
    if set(map(type, items[may_be_rounded])) == {float}:  # such as the -inf of a mask
        return array
    if target is not None:
        return items
    if all(isinstance(item, numbers.Integral) for item in items.flat):
        return _cast_objects(items, np.dtype(np.uint64), role, exact_integers=True)
    return array


class CopiesItself:
    """The base of a class whose `__array__` is to be used in place of its `__dlpack__`."""

    __slots__ = ()


def _holds_objects(kind: type) -> bool:
    """Return whether this is a type of sequence, such as a list, whose items may be of any types."""
    return issubclass(kind, Sequence) and not issubclass(kind, _FLAT_SEQUENCES)


def _has_masked_elements(data: object) -> bool:
    """Return whether the data, or an array anywhere in its nested lists, has an element masked."""
    if "numpy.ma" not in sys.modules:  # it is slow to import, and without it there is no masked array
        return False
    level = [data]
    for _ in range(_MAX_NESTING + 1):
        types = set(map(type, level))
        masked = {each for each in types if issubclass(each, np.ma.MaskedArray)}
        if masked and any(_is_masked(item) for item in level if type(item) in masked):
            return True
        nested = set(filter(_holds_objects, types))
        if not nested:
            break
        # By id, so that a list which occurs often, or within itself, is searched once on each level.
        lists: dict[int, Any] = {id(item): item for item in level if type(item) in nested}
        level = list(itertools.chain.from_iterable(lists.values()))
    return False


def _is_masked(array: Any) -> bool:
    # The mask of a structured array has a bool for each field, so it is read as bytes.
    return bool(np.ascontiguousarray(np.ma.getmask(array)).view(np.uint8).any())


# Casting


def _cast_numbers(array: Array, target: np.dtype[Any], role: str, exact_integers: bool) -> Array:
    """Convert an array of numbers, and raise `ArgumentError` for the first that the dtype does not hold."""
    source_kind, target_kind = number_kind(array.dtype), number_kind(target)
    if not source_kind or not target_kind or (source_kind == "complex" and target_kind != "complex"):
        raise _wrong_kind_error(array.dtype, target, role)
    must_be_exact = exact_integers and source_kind == "integer" and target_kind != "integer"
    # ml_dtypes calls some casts safe that are not, and NumPy calls that from int64 to float64 safe.
    is_safe = _is_numpy_dtype(array.dtype) and _is_numpy_dtype(target) and np.can_cast(array.dtype, target)
    if is_safe and not must_be_exact:
        return array.astype(target)
    result = np.empty_like(array, target)
    flags: Any = ["buffered", "external_loop", "zerosize_ok"]
    access: Any = [["readonly"], ["writeonly"]]
    checked = 0
    with (
        np.errstate(all="ignore"),
        np.nditer([array, result], flags, op_flags=access, order="C", buffersize=_CHUNK_ELEMENTS) as pieces,
    ):
        for piece, converted in pieces:
            # ml_dtypes has no casts between some of its types, but has them from NumPy's own.
            values = piece if _is_numpy_dtype(piece.dtype) else _widened(piece)
            converted[...] = values
            fits = _is_preserved(values, converted, must_be_exact)
            if not fits.all():
                raise _does_not_fit_error(array, checked + int(np.argmin(fits)), target, role)
            checked += piece.size
    return result


def _widened(array: Array) -> Array:
    """Return the same values in a dtype of NumPy's own, in which comparisons with limits are exact."""
    if number_kind(array.dtype) == "integer":
        return array.astype(np.uint64 if array.dtype.kind == "u" else np.int64)
    if array.dtype.char in "gG":  # long doubles are wider already
        return array
    return array.astype(np.complex128 if number_kind(array.dtype) == "complex" else np.float64)


def _is_preserved(values: Array, converted: Array, must_be_exact: bool) -> Any:
    """Return for each value whether its conversion has the same value, or a float's rounding of it."""
    if number_kind(converted.dtype) == "integer":
        return _fits_integer(values, converted.dtype)
    result = converted if _is_numpy_dtype(converted.dtype) else _widened(converted)
    fits = _keeps_finiteness(values.real, result.real)
    if values.dtype.kind == "c":
        fits &= _keeps_finiteness(values.imag, result.imag)
    if converted.dtype.itemsize == 1:  # some of these floats saturate in place of overflowing
        largest = float(_ml_dtypes().finfo(converted.dtype).max)
        fits &= ~np.isfinite(values) | (np.abs(values.astype(np.float64)) <= largest)
    if must_be_exact:
        fits &= _fits_integer(result.real, values.dtype) & (result.real.astype(values.dtype) == values)
    return fits


def _keeps_finiteness(values: Array, result: Array) -> Any:
    """Return for each value whether it stays finite, or stays the same infinity, or stays NaN."""
    is_same = (result == values) | (np.isnan(result) & np.isnan(values))
    return np.where(np.isfinite(values), np.isfinite(result), is_same)


def _fits_integer(values: Array, dtype: np.dtype[Any]) -> Any:
    """Return for each value whether the integer dtype holds it.

    Casting there and back would not tell, since a cast out of range saturates on some processors.
    """
    least, greatest = _limits(dtype)
    wide = _widened(values)
    if wide.dtype.kind != "f":
        return (wide >= least) & (wide <= greatest)
    # One more than the greatest is a power of two, which a float holds exactly.
    return (wide >= float(least)) & (wide < float(greatest + 1)) & (np.trunc(wide) == wide)


def _limits(dtype: np.dtype[Any]) -> tuple[int, int]:
    if dtype.kind == "b":
        return 0, 1
    info = np.iinfo(dtype) if _is_numpy_dtype(dtype) else _ml_dtypes().iinfo(dtype)
    return info.min, info.max


def _ml_dtypes() -> Any:
    """Return the module ml_dtypes. Most programs use none of its dtypes, so it is imported only here."""
    return importlib.import_module("ml_dtypes")


def _cast_objects(items: Array, target: np.dtype[Any], role: str, exact_integers: bool) -> Array:
    """Convert Python's own numbers, such as fractions and integers of any size, one at a time."""
    kind = number_kind(target)
    widest = {"integer": object, "complex": np.complex128}.get(kind or "", np.float64)
    wide: Array = np.empty(items.shape, widest)
    for position, item in enumerate(items.flat):
        if (number := _plain_number(item, target, exact_integers)) is None:
            raise _does_not_fit_error(items, position, target, role)
        wide.flat[position] = number
    if kind == "integer":
        return wide.astype(np.uint64 if target.kind == "u" else np.int64).astype(target)
    return _cast_numbers(wide, target, role, exact_integers)


def _plain_number(item: Any, target: np.dtype[Any], exact_integers: bool) -> complex | None:
    """Return the item as an int, float or complex to suit the dtype, or None if that would change it."""
    if isinstance(item, np.generic | np.ndarray) and item.ndim == 0:
        item = item.item()
    kind = number_kind(target)
    if not isinstance(item, numbers.Number):
        return None
    value: Any = item
    try:
        if kind == "integer":
            least, greatest = _limits(target)
            return int(value) if least <= value <= greatest and int(value) == value else None
        number = complex(value) if kind == "complex" else float(value)
    except (ArithmeticError, TypeError, ValueError):
        return None
    if math.isinf(number.real) and number.real != value.real:  # a Decimal overflows without an error
        return None
    if exact_integers and isinstance(value, int):
        with np.errstate(all="ignore"):
            return number if np.array(number).astype(target).item() == value else None
    return number


def _wrong_kind_error(source: np.dtype[Any], target: np.dtype[Any], role: str) -> ArgumentError:
    if number_kind(source) == "complex":
        problem, step = "an imaginary part would be lost", "take its .real or its abs() first"
    else:
        problem, step = (
            "text, dates and durations are not read as numbers",
            "convert it first with NumPy's astype",
        )
    return ArgumentError(
        f"{role} has dtype {source}, where {target} is wanted, and {problem}; to give such numbers, {step}"
    )


def _does_not_fit_error(array: Array, position: int, target: np.dtype[Any], role: str) -> ArgumentError:
    index = np.unravel_index(position, array.shape)
    value = array[index]
    if isinstance(value, int) and value.bit_length() > 1024:  # Python refuses to print a very long one
        shown = f"an integer of {value.bit_length():,} bits"
    else:
        shown = repr(value) if array.dtype.hasobject else str(value)
    found = f"holds {shown} at {[*map(int, index)]}" if array.ndim else f"is {shown}"
    return ArgumentError(
        f"{role} {found}, which does not fit {target}; change it, or use another dtype. "
        "To wrap, truncate or round on purpose, convert it first with NumPy's astype"
    )
