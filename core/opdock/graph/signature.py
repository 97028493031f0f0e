"""What a model says of its inputs and outputs, and how given values are made to fit."""

import reprlib
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from opdock.graph.ir.host_memory import require_room
from opdock.operators.definition import Array
from opdock.plugin import ArgumentError, ParameterKind, TensorSpec
from opdock.runtime.device import Device
from opdock.runtime.memory.conversion import checked_array, number_kind
from opdock.runtime.support.call_sites import call_site
from opdock.runtime.tensors.tensor import Tensor, owned

FIRST_SIZE, OTHER_SIZE = 1, 64
"""Of the dynamic axes of a seeded input."""


@dataclass(frozen=True)
class ValueType:
    """What a model says of an input or an output. A size that is a name may be any."""

    dtype: np.dtype[Any] | None
    """`object` stands for strings. Only an output may have None, if the model does not declare a tensor."""
    shape: tuple[int | str, ...] | None
    """None stands for any rank, and "?" for a size that has no name."""
    containers: tuple[Literal["sequence", "optional"], ...] = ()
    """What the tensors lie in, from the outside in. A sequence is a list, and an empty optional is None."""

    def __repr__(self) -> str:
        sizes = "..." if self.shape is None else ", ".join(map(str, self.shape))
        element = "string" if self.dtype == object else self.dtype or "unknown"
        return "".join(f"{container} of " for container in self.containers) + f"{element}[{sizes}]"


def fitted(name: str, given: Any, wanted: ValueType, device: Device | None = None) -> Any:
    """Return an input as the model takes it. A tensor of `device` stays there, if it needs no conversion."""
    is_plain = type(given) is np.ndarray and given.dtype.kind in "fiu" and given.dtype is wanted.dtype
    if is_plain and not wanted.containers:
        require_shape(name, given, wanted)
        return given
    if wanted.containers:
        inner = replace(wanted, containers=wanted.containers[1:])
        if wanted.containers[0] == "optional":
            return None if given is None else fitted(name, given, inner, device)
        if not isinstance(given, list | tuple):
            raise ArgumentError(f"input {name!r} is of type {type(given).__name__}; give a list, as {wanted}")
        return [fitted(name, item, replace(inner, shape=None)) for item in given]
    role = f"input {name!r}"
    if given is None:
        raise ArgumentError(f"{role} is None, but is not optional; give an array of {wanted}")
    assert wanted.dtype is not None
    if device and isinstance(given, Tensor):
        tensor = owned(device, given, role, on_host=True)
        # A checker would want an event between the tensor's stream and the run's, which no user can record.
        if tensor.dtype == wanted.dtype and not tensor.on_host and not device._context.observer:
            require_shape(name, tensor, wanted)
            tensor._ready(ParameterKind.IN)  # the run has a stream of its own
            return tensor
    array = checked_array(given, role=role)
    require_shape(name, array, wanted)
    if array.dtype == wanted.dtype and array.dtype.kind != "O":
        return array
    require_room(role, array.shape, wanted.dtype)
    if wanted.dtype == object:
        # Python's strings are read again, since NumPy drops trailing NULs, and prints numbers among them.
        is_pythons = isinstance(given, list | tuple | str | bytes)
        return _strings(name, np.array(given, object) if is_pythons else array)
    # A list is read again, since making an array of it with no dtype may have rounded its integers.
    source = given if isinstance(given, list | tuple) else array
    converted = checked_array(source, wanted.dtype, role=role, exact_integers=True)
    if array.dtype.name != wanted.dtype.name and hasattr(given, "dtype"):
        message = f"input {name!r} is {array.dtype.name}, so it is converted to the model's {wanted.dtype}"
        warnings.warn_explicit(message, UserWarning, *call_site())
    return converted


def require_shape(name: str, given: Array | Tensor, wanted: ValueType) -> None:
    """Raise ArgumentError unless an input has the rank and the fixed sizes that the model declares."""
    if wanted.shape is None:
        return
    fits = len(wanted.shape) == given.ndim
    for declared, size in zip(wanted.shape, given.shape, strict=False):
        fits = fits and (declared == size or type(declared) is str)
    if not fits:
        spec = TensorSpec(given.shape, given.dtype)
        raise ArgumentError(f"input {name!r} is {spec}, but the model takes {wanted}; reshape it")


def _strings(name: str, array: Array) -> Array:
    try:
        items = [item.decode() if isinstance(item, bytes) else item for item in array.ravel().tolist()]
    except UnicodeDecodeError as error:
        raise ArgumentError(
            f"input {name!r} holds {error.object!r}, which is not UTF-8; decode it first"
        ) from None
    if others := [item for item in items if not isinstance(item, str)]:
        raise ArgumentError(
            f"input {name!r} holds {reprlib.repr(others[0])}, but the model takes strings; give only str"
        )
    return np.array(items, object).reshape(array.shape)


def seeded(
    inputs: Mapping[str, ValueType],
    sizes: Mapping[str, int],
    shapes: Mapping[str, tuple[int, ...]],
    seed: int,
) -> dict[str, Any]:
    """Draw inputs. Integers are 0 or 1, which suits tokens, masks and indices alike, and bytes are any."""
    known = {size for wanted in inputs.values() for size in wanted.shape or () if isinstance(size, str)}
    for name, size in sizes.items():
        if name not in known or not isinstance(size, int) or size < 0:
            raise ArgumentError(
                f"the dimension {name!r} is given as {reprlib.repr(size)}; "
                f"give a size from 0 for one of the model's, which are: {', '.join(sorted(known)) or 'none'}"
            )
    random, sizes, values = np.random.default_rng(seed), dict(sizes), {}
    for name, shape in shapes.items():
        for dimension, size in zip(inputs[name].shape or (), shape, strict=False):
            if isinstance(dimension, str) and dimension != "?":
                sizes.setdefault(dimension, size)
    for name, wanted in inputs.items():
        if (outline := shapes.get(name, wanted.shape)) is None:
            raise ArgumentError(
                f"the model gives no shape for input {name!r}, so none can be made; give the inputs"
            )
        shape = tuple(
            size if isinstance(size, int) else _dynamic_size(sizes, size, axis)
            for axis, size in enumerate(outline)
        )
        assert wanted.dtype is not None
        require_room(f"input {name!r}", shape, wanted.dtype)
        require_room(f"the draw for input {name!r}", shape, np.dtype(np.float32))
        array = _drawn(random, shape, wanted.dtype)
        values[name] = [array] if "sequence" in wanted.containers else array
    return values


def _dynamic_size(sizes: dict[str, int], name: str, axis: int) -> int:
    """Return the size of a dynamic axis. Axes of one name have one size."""
    default = OTHER_SIZE if axis else FIRST_SIZE
    return sizes.get(name, default) if name == "?" else sizes.setdefault(name, default)


def _drawn(random: "np.random.Generator", shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    if dtype.kind == "O":
        return np.asarray(random.choice(["red", "green", "blue"], shape), object)
    if number_kind(dtype) == "integer":
        return np.asarray(random.integers(0, 256 if dtype == np.uint8 else 2, shape, np.uint8)).astype(dtype)
    return np.asarray(random.standard_normal(shape, np.float32)).astype(dtype)
