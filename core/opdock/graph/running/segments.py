"""How a front end hands its program to the compiler: as segments, with a graph break between each two.

A segment is a stretch without control flow, in which every shape follows from the sizes of its inputs. Most
models are one segment. The front end traces it into a graph, from stand-ins for the values that it reads.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from opdock.graph.ir.building import constant, from_sizes, transposed
from opdock.graph.ir.nodes import CacheInput, Value
from opdock.graph.ir.printing import quoted
from opdock.graph.ir.shape_arithmetic import MAX_ELEMENTS
from opdock.graph.passes.caches import from_stored_order
from opdock.graph.running.values import SEQUENCE, Cache, HostConstant, RunValue
from opdock.graph.sizes.dims import SizeScope
from opdock.operators.definition import spec_of
from opdock.plugin import TensorSpec
from opdock.runtime.tensors.tensor import Tensor

_TENSORS = np.ndarray, Tensor
Environment = dict[str, RunValue]
Description = tuple[object, tuple[int, ...]]
"""All that a trace can learn of a value: its kind, and the numbers that may become symbols."""


class EntryPoint(Protocol):
    """A place in a front end's program at which a segment starts. Equal ones share their compiled graphs."""

    @property
    def outputs(self) -> Sequence[str]:
        """The names of the results of the program that it lies in."""

    def trace(self, inputs: "SegmentInputs") -> "Segment":
        """Build the segment's graph, and raise `ArgumentError` if the inputs do not fit it."""


class GraphBreak(NamedTuple):
    """What happens between two segments."""

    action: Callable[[Any, Environment], Mapping[str, RunValue]]
    """It takes the `Run` and the values so far, and returns new ones."""
    reads_on_host: Collection[str]
    """The values that the action needs on the host. All others stay on the device."""
    dead: Collection[str]
    """The values that are of no use after the action."""
    resume: EntryPoint


class Segment(NamedTuple):
    """The values that a segment leaves for later, by name, and the break that ends it, if any."""

    outputs: dict[str, Value | None]
    graph_break: GraphBreak | None = None


def describe(values: Iterable[Any]) -> tuple[Description, ...]:
    """Return what a trace could learn of each of these values."""
    descriptions: list[Description] = []
    growing: set[object] = set()
    for value in values:
        if isinstance(value, _TENSORS):
            descriptions.append((value.dtype, value.shape))
        elif isinstance(value, Cache):
            memory = value.memory
            has_room = value.length == memory.length and memory not in growing
            growing.add(memory)
            descriptions.append(
                (memory.kind if has_room else (memory.kind,), (value.length, *memory.row_shape))
            )
        elif isinstance(value, Value):
            descriptions.append(((Value, value.key), ()))
        elif isinstance(value, HostConstant) and _may_be_sizes(array := value.array):
            descriptions.append(((HostConstant, spec_of(array)), tuple(array.ravel().tolist())))
        elif isinstance(value, HostConstant):
            descriptions.append(((Value, constant(value.array).key), ()))
        else:
            descriptions.append((None if value is None else Sequence, ()))
    return tuple(descriptions)


def _may_be_sizes(array: Any) -> bool:
    return bool(array.dtype.kind in "iu" and array.size <= MAX_ELEMENTS)


class SegmentInputs:
    """Makes the stand-ins for the values that a trace reads, and notes which those are."""

    def __init__(self, values: Mapping[str, RunValue], *, has_fixed_sizes: bool) -> None:
        self.scope = SizeScope()
        self.read: list[str] = []
        """The names that were asked for, in the order of the scope's parameters."""
        self.graph_inputs: dict[str, Value] = {}
        self.caches: dict[Value, CacheInput] = {}
        self.names: dict[Value, str] = {}
        """The name of each stand-in that is no constant."""
        self._values = values
        self._has_fixed_sizes = has_fixed_sizes
        self._growing: set[object] = set()
        self._named: dict[object, int] = {}
        """The first size that has each of the model's names for dimensions."""

    def stand_in(self, name: str, declared: Sequence[int | str] | None = None) -> Value | None:
        """Return a value for one of the run's names. Ask only once for each.

        Args:
            name: The name of the run's value.
            declared: The size of each axis if the model fixes it, and else a name for its symbol.
        """
        self.read.append(name)
        given = self._values[name]
        if given is None or isinstance(given, Value):
            return given
        if isinstance(given, HostConstant):
            if not _may_be_sizes(array := given.array):
                return constant(array)
            return from_sizes(self._sizes(name, array.ravel().tolist(), None), array.shape, array.dtype)
        if isinstance(given, Cache):
            value = self._cache(name, given, declared)
        elif isinstance(given, np.ndarray | Tensor):
            value = Value(TensorSpec(self._sizes(name, given.shape, declared), given.dtype))
            self.graph_inputs[name] = value
        else:
            value = Value(SEQUENCE)
        self.names[value] = name
        return value

    def _cache(self, name: str, cache: Cache, declared: Sequence[int | str] | None) -> Value:
        memory, axis = cache.memory, cache.memory.axis
        as_stored = declared and (declared[axis], *declared[:axis], *declared[axis + 1 :])
        stored = Value(TensorSpec(self._sizes(name, cache.stored_shape, as_stored), memory.tensor.dtype))
        self.graph_inputs[name] = stored
        if cache.length == memory.length and memory not in self._growing:
            self.caches[stored] = CacheInput(axis, memory.output)
        self._growing.add(memory)
        return transposed(stored, from_stored_order(stored.rank, axis))

    def _sizes(
        self, name: str, hints: Sequence[int], declared: Sequence[int | str] | None
    ) -> tuple[int, ...]:
        if declared is None or len(declared) != len(hints):
            declared = ["?"] * len(hints)
        sizes = []
        for axis, (hint, label) in enumerate(zip(hints, declared, strict=True)):
            is_fixed = self._has_fixed_sizes or isinstance(label, int)
            is_first = isinstance(label, str) and label != "?" and label not in self._named
            shown = quoted(str(label)) if is_first else f"{quoted(name)}[{axis}]"
            size = self.scope.add_parameter(hint, shown, is_fixed=is_fixed)
            if is_first:
                self._named[label] = size
            elif label in self._named and size == self._named[label]:  # a guard, since models may lie
                size = self._named[label]
            sizes.append(size)
        return tuple(sizes)
