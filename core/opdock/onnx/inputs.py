"""What a model says of its inputs, and how given values are made to fit."""

import reprlib
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import onnx

from opdock.onnx.reading import numpy_dtype, require_room
from opdock.operators.definition import Array, spec_of
from opdock.plugin import ArgumentError, UnsupportedError
from opdock.runtime.memory.conversion import checked_array, number_kind
from opdock.runtime.support.call_sites import call_site

FIRST_SIZE, OTHER_SIZE = 1, 64
"""Of the dynamic axes of a seeded input."""


@dataclass(frozen=True)
class ModelInput:
    """What a model says of an input. A size that is a name may be any; a shape of None has any rank."""

    dtype: np.dtype[Any]
    """`object` stands for strings."""
    shape: tuple[int | str, ...] | None
    containers: tuple[Literal["sequence", "optional"], ...] = ()
    """What the tensors lie in, from the outside in. A sequence is a list, and an empty optional is None."""

    def __str__(self) -> str:
        sizes = "..." if self.shape is None else ", ".join(map(str, self.shape))
        element = "string" if self.dtype == object else self.dtype
        return "".join(f"{container} of " for container in self.containers) + f"{element}[{sizes}]"


def declared(name: str, kind: onnx.TypeProto) -> ModelInput:
    for container in ("sequence", "optional"):
        if kind.HasField(field := f"{container}_type"):
            inner = declared(name, getattr(kind, field).elem_type)
            return replace(inner, containers=(container, *inner.containers))
    if not kind.HasField("tensor_type"):
        raise UnsupportedError(
            f"input {name!r} is no tensor, sequence or optional; export the model with those"
        )
    tensor = kind.tensor_type
    sizes = tuple(
        size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else str(size.dim_param) or "?"
        for size in tensor.shape.dim
    )
    return ModelInput(
        numpy_dtype(f"input {name!r}", tensor.elem_type), sizes if tensor.HasField("shape") else None
    )


def fitted(name: str, given: Any, wanted: ModelInput) -> Any:
    """The value as the model takes it."""
    if wanted.containers:
        inner = replace(wanted, containers=wanted.containers[1:])
        if wanted.containers[0] == "optional":
            return None if given is None else fitted(name, given, inner)
        if not isinstance(given, list | tuple):
            raise ArgumentError(f"input {name!r} is of type {type(given).__name__}; give a list, as {wanted}")
        return [fitted(name, item, replace(inner, shape=None)) for item in given]
    role = f"input {name!r}"
    if given is None:
        raise ArgumentError(f"{role} is None, but is not optional; give an array of {wanted}")
    if isinstance(given, onnx.TensorProto):
        raise ArgumentError(
            f"{role} is a TensorProto, but the model takes arrays; convert it with onnx.numpy_helper.to_array"
        )
    array = checked_array(given, role=role)
    shape = array.shape if wanted.shape is None else wanted.shape
    if len(shape) != array.ndim or any(
        n != size for n, size in zip(shape, array.shape, strict=True) if type(n) is int
    ):
        raise ArgumentError(f"input {name!r} is {spec_of(array)}, but the model takes {wanted}; reshape it")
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
    inputs: Mapping[str, ModelInput],
    sizes: Mapping[str, int],
    shapes: Mapping[str, tuple[int, ...]],
    seed: int,
) -> dict[str, Any]:
    """Integers are 0 or 1, which suits tokens, masks and indices alike; bytes take all their values."""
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
        require_room(f"input {name!r}", shape, wanted.dtype)
        require_room(f"the draw for input {name!r}", shape, np.dtype(np.float32))
        array = _drawn(random, shape, wanted.dtype)
        values[name] = [array] if "sequence" in wanted.containers else array
    return values


def _dynamic_size(sizes: dict[str, int], name: str, axis: int) -> int:
    """Axes of one name have one size."""
    default = OTHER_SIZE if axis else FIRST_SIZE
    return sizes.get(name, default) if name == "?" else sizes.setdefault(name, default)


def _drawn(random: np.random.Generator, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    if dtype.kind == "O":
        return np.asarray(random.choice(["red", "green", "blue"], shape), object)
    if number_kind(dtype) == "integer":
        return np.asarray(random.integers(0, 256 if dtype == np.uint8 else 2, shape, np.uint8)).astype(dtype)
    return np.asarray(random.standard_normal(shape, np.float32)).astype(dtype)
