"""What the names of a model stand for while it runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opdock.graph.ir.evaluation import evaluate
from opdock.graph.ir.host_memory import require_room
from opdock.graph.ir.nodes import Value
from opdock.graph.ir.packed_weights import unpack
from opdock.operators.definition import Array
from opdock.plugin import ArgumentError, ParameterKind, TensorSpec
from opdock.runtime.tensors.tensor import Tensor

SEQUENCE = TensorSpec((), np.dtype(object))
"""The spec of a value that stands for a sequence."""


@dataclass(eq=False, slots=True)
class HostConstant:
    """A small array on the host, whose elements a trace may read, since they decide a shape or an axis."""

    array: Array


class CacheMemory:
    """Room for a session's state to grow in. Each step reads these fields of a decoder's many caches."""

    __slots__ = "axis", "binding", "capacity", "kind", "length", "output", "row_bytes", "row_shape", "tensor"

    def __init__(self, tensor: Tensor, axis: int, output: str, length: int = 0) -> None:
        self.tensor = tensor
        """The whole capacity, with the growing axis first."""
        self.axis = axis
        """Which axis that is to the model."""
        self.output = output
        """The name of the output that the session carries to it."""
        self.length = length
        """How many rows are in use. Only a `Cache` that has all of them may add more."""
        self.capacity, self.row_shape = tensor.shape[0], tensor.shape[1:]
        self.row_bytes = TensorSpec(self.row_shape, tensor.dtype).nbytes
        self.binding = tensor._binding(ParameterKind.INOUT)
        self.kind = f"{tensor.dtype.name} along {axis} from {output}"
        """All but the sizes that a trace can learn of it. Unlike a tuple, a text keeps its hash."""


@dataclass(eq=False, slots=True)
class Cache:
    """The first rows of a `CacheMemory`."""

    memory: CacheMemory
    length: int

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.length, *self.memory.row_shape

    def rows(self) -> Tensor:
        """Return its elements as they are stored, without a copy."""
        return self.memory.tensor._view(0, TensorSpec(self.stored_shape, self.memory.tensor.dtype))


RunValue = Value | Array | Tensor | HostConstant | Cache | Sequence[Any] | None
"""A constant, a tensor on the host or on the device, a sequence of arrays, or nothing."""


class PastCapacityError(ArgumentError):
    """A step would make a session's state longer than its capacity."""


def past_capacity(name: str, length: int, capacity: int) -> PastCapacityError:
    """Return the error for a step that would make a session's state too long."""
    return PastCapacityError(
        f"this step would make {name!r} {length:,} long, past the session's capacity of {capacity:,}, so the "
        "session is as it was; reset it, or open one with a larger capacity"
    )


def spec_of_value(value: RunValue) -> TensorSpec | None:
    """Return the shape and dtype that the model sees."""
    if isinstance(value, Cache):
        length, *others = value.stored_shape
        others.insert(value.memory.axis, length)
        return TensorSpec(tuple(others), value.memory.tensor.dtype)
    value = value.array if isinstance(value, HostConstant) else value
    if isinstance(value, np.ndarray | Tensor | Value):
        return TensorSpec(value.shape, value.dtype)
    return None if value is None else SEQUENCE


def to_host(value: RunValue) -> Any:
    """Return a tensor as an array, which may be read-only and shared. A sequence or None stays as it is."""
    if isinstance(value, Tensor):
        return value.numpy()
    if isinstance(value, HostConstant):
        return value.array.view()
    if isinstance(value, Cache):
        return np.moveaxis(value.rows().numpy(), 0, value.memory.axis)
    if not isinstance(value, Value):
        return value
    require_room("a constant", value.shape, value.dtype)
    stored = value.sources[0] if value.op is unpack else value
    if stored.mapped and stored.array is None:
        stored.array = stored.mapped.read().copy()  # every run will need it, and none may depend on the file
    return np.broadcast_to(evaluate([value])[0], value.shape)


def borrowed(value: Any) -> Any:
    """Return an input with views in place of its arrays, so that no output seems to own their memory."""
    if isinstance(value, np.ndarray):
        return value.view()
    return [*map(borrowed, value)] if isinstance(value, list) else value


def owned(value: Any, taken: set[int]) -> Any:
    """Return an output that shares memory with nothing. `taken` has the ids of the arrays given so far."""
    if isinstance(value, np.ndarray):
        is_new = value.flags.owndata and value.flags.c_contiguous and id(value) not in taken
        taken.add(id(value))
        return value if is_new else value.copy()
    if isinstance(value, Sequence):
        return [owned(item, taken) for item in value]
    return value  # None, or a dict of scores by class


def as_arrays(names: Sequence[str], results: Sequence[RunValue]) -> dict[str, Any]:
    """Return a run's first results by these names, on the host and each in memory of its own."""
    taken: set[int] = set()
    arrays = {}
    for name, value in zip(names, results, strict=False):
        # Most are arrays that the run has just made, and a model may have thousands.
        if (
            type(value) is np.ndarray
            and value.base is None
            and value.flags.c_contiguous
            and id(value) not in taken
        ):
            taken.add(id(value))
            arrays[name] = value
        else:
            arrays[name] = owned(to_host(value), taken)
    return arrays
