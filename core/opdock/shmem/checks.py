"""Check the arguments that many SHMEM calls share."""

import enum
import operator
import reprlib
from typing import Any, NoReturn, TypeVar

import numpy as np

from opdock.shmem.errors import BadArgumentError, WrongTypeError

Array = np.ndarray[Any, Any]
Choice = TypeVar("Choice", bound=enum.Enum)


def integer(name: str, value: Any, least: int, most: int | None = None) -> int:
    """Return the value as an int, after checking that it lies from `least` to `most`, both included."""
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or number < least or (most is not None and number > most):
        bounds = f"from {least}" + ("" if most is None else f" to {most}")
        raise BadArgumentError(f"{name} is {reprlib.repr(value)}; give an integer {bounds}")
    return number


def choice(name: str, value: Any, kind: type[Choice]) -> Choice:
    try:
        return kind(value)
    except ValueError:
        names = ", ".join(f"{kind.__name__}_{member}" for member in kind.__members__)
        raise BadArgumentError(f"{name} is {reprlib.repr(value)}; choose from: {names}") from None


def count(size: Any, target_room: int, source_room: int) -> int:
    """Return how many elements to move: `size`, or by default as many as the smaller side holds."""
    if size is None:
        return min(target_room, source_room)
    if (wanted := integer("size", size, 0)) > min(target_room, source_room):
        raise BadArgumentError(
            f"size is {size}, which runs past the end: the target has room for {target_room} and the source "
            f"for {source_room}; give at most the smaller"
        )
    return wanted


def whole_count(size: Any, target_room: int, source_room: int) -> int:
    """Return how many elements to send: `size`, or by default all of a source, which must then fit."""
    if size is None and source_room > target_room:
        raise BadArgumentError(
            f"the source has {source_room} elements, but the target has room for {target_room}; "
            "give a larger target, or a size to send only the first elements"
        )
    return count(size, target_room, source_room)


def refuse_array(name: str, array: object) -> NoReturn:
    """Raise the error for an argument that is no contiguous NumPy array."""
    if not isinstance(array, np.ndarray):
        raise WrongTypeError(
            f"the {name} is of type {type(array).__name__}; "
            "give a NumPy array, such as a[i : i + 1] for one element"
        )
    raise BadArgumentError(
        f"the {name} has strides {array.strides}; give a contiguous array, to iput and iget with a stride"
    )


def local_array(name: str, array: Any, dtype: np.dtype[Any], is_written: bool = False) -> Array:
    """Check the local side of a transfer, and return a flat view of its elements in memory order."""
    if not isinstance(array, np.ndarray) or not array.flags.forc:
        refuse_array(name, array)
    if array.dtype != dtype:
        raise BadArgumentError(f"the {name} is {array.dtype} and the other side {dtype}; give both one dtype")
    if is_written and not array.flags.writeable:
        raise BadArgumentError(f"the {name} is read-only; give a writable array")
    return np.asarray(array).ravel("K")


def require_one_order(target: Array, source: Array) -> None:
    """Refuse a pair of arrays in C and in Fortran order, since elements move in memory order."""
    for one, other in ((target, source), (source, target)):
        if not one.flags.c_contiguous and not other.flags.f_contiguous:
            raise BadArgumentError(
                "one side is in C order and the other in Fortran order, as a transposed array is; "
                "copy one into the other's order"
            )
