"""The graph IR: nodes that call opdock's own operators, and the values that flow between them.

Nothing changes once it is built. A value refers to its node and a node to its inputs, but nothing refers to
its users, so a graph is all that its outputs lead to, and it is freed as soon as they are dropped.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from opdock.graph.ir.mapped_files import MappedArray
from opdock.graph.ir.unpacking import PackedInFile
from opdock.graph.sizes.dims import SizeScope
from opdock.operators.definition import Array
from opdock.operators.operator import Operator
from opdock.plugin import TensorSpec
from opdock.runtime.tensors.specs import is_tensor_dtype


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """One call of an operator."""

    op: Operator
    inputs: tuple[Any, ...]
    """A `Value` for each input, or None for an optional one that is absent."""
    attrs: Mapping[str, Any]
    specs: tuple[TensorSpec, ...]
    """The spec of each output."""
    origin: str | None = None
    """The name of the model's node that it comes from."""
    is_protected: bool = False
    """Whether the user's own code serves it, so that it must run even on constants."""
    sources: list["Value"] = field(init=False)
    """The inputs that are present."""

    def __post_init__(self) -> None:
        self.sources = [value for value in self.inputs if value]

    def new_outputs(self) -> list["Value"]:
        """Return a new value for each output."""
        return [Value(spec, self, index) for index, spec in enumerate(self.specs)]


class Value:
    """A tensor in a graph: output number `index` of a node, or else an input, a constant or a few sizes.

    For the sake of patterns it also shows its node's `op`, `inputs`, `attrs` and `sources`.
    """

    __slots__ = (
        *("array", "attrs", "follows_from_sizes", "index", "inputs", "key"),
        *("mapped", "node", "op", "sizes", "sources", "spec"),
    )

    def __init__(self, spec: TensorSpec, node: Node | None = None, index: int = 0) -> None:
        self.spec = spec
        self.node = node
        self.index = index
        self.op: Any = node.op if node else None
        self.inputs: tuple[Any, ...] = node.inputs if node else ()
        self.attrs: Mapping[str, Any] = node.attrs if node else {}
        self.sources: list[Value] = node.sources if node else []
        self.key: str | None = None
        """Set for a constant. Constants with one key are equal, whatever the sizes of the inputs."""
        self.array: Array | None = None
        """A constant's elements, if they are in memory. One that was folded keeps its node too."""
        self.mapped: MappedArray | PackedInFile | None = None
        """Where a constant's elements lie in a file, if they have been left there."""
        self.sizes: tuple[int, ...] | None = None
        """The elements of a small tensor of integers, such as a shape, of which some are symbolic."""
        self.follows_from_sizes = False
        """Whether it is a constant, or is computed from nothing but constants and sizes."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spec.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.spec.dtype

    @property
    def rank(self) -> int:
        return len(self.spec.shape)

    @property
    def is_constant(self) -> bool:
        return self.key is not None

    @property
    def is_computed(self) -> bool:
        """Whether each run must run its node. It is then no input, no constant and no tensor of sizes."""
        return self.node is not None and self.key is None and self.sizes is None

    @property
    def is_lazy(self) -> bool:
        """Whether only its node can give its elements, as for a large constant that is not folded yet."""
        return self.node is not None and self.array is None and self.sizes is None

    @property
    def fits_a_tensor(self) -> bool:
        """Whether operators can take it. They take no sequences, no strings and none of the rarer types."""
        return is_tensor_dtype(self.spec.dtype)


class CacheInput(NamedTuple):
    """What a session says of an input that may grow in place."""

    axis: int
    """Which of the model's axes is stored first."""
    output: str
    """The name of the output that becomes its next state."""


@dataclass(eq=False)
class Graph:
    """A computation without control flow, which holds for all sizes that satisfy its scope's guards."""

    inputs: dict[str, Value]
    outputs: dict[str, Value]
    scope: SizeScope
    caches: dict[Value, CacheInput] = field(default_factory=dict)
    """The inputs that have room to grow along their first axis."""
    stored_outputs: Collection[str] = ()
    """The outputs that are such an input after it has grown, and so have its order of axes."""
    _computed: list[Value] | None = field(default=None, repr=False)

    @property
    def computed(self) -> list[Value]:
        """The values that take work in each run, each after its inputs."""
        if self._computed is None:
            self._computed = computed_in_order(self.outputs.values())
        return self._computed

    @property
    def nodes(self) -> list[Node]:
        """The nodes of the computed values, in the order in which they run."""
        return [*dict.fromkeys(value.node for value in self.computed if value.node)]

    def with_outputs(self, outputs: Iterable[Value]) -> "Graph":
        """Return a graph that gives these values in place of its outputs, or itself if they are the same."""
        named = dict(zip(self.outputs, outputs, strict=True))
        return (
            self
            if named == self.outputs
            else Graph(self.inputs, named, self.scope, self.caches, self.stored_outputs)
        )


def in_order(outputs: Iterable[Value], enter: Callable[[Value], bool] = lambda value: True) -> list[Value]:
    """Return every value that the outputs need, each after its inputs. Only entered ones add theirs."""
    ordered: dict[Value, None] = {}
    seen: set[Value] = set()
    stack = [*outputs][::-1]
    while stack:
        value = stack[-1]
        if value not in seen:
            seen.add(value)
            if value.sources and enter(value):
                stack += reversed(value.sources)
                continue
        ordered[stack.pop()] = None
    return list(ordered)


def computed_in_order(outputs: Iterable[Value]) -> list[Value]:
    """Return the values that take work in each run, each after its inputs."""
    return [value for value in in_order(outputs, lambda value: value.is_computed) if value.is_computed]


def count_uses(values: Iterable[Value], outputs: Iterable[Value]) -> Counter[Value]:
    """Return how often each value is an output, or an input of the nodes of these values."""
    nodes = dict.fromkeys(value.node for value in values)
    return Counter([*(source for node in nodes if node for source in node.sources), *outputs])


def name_after(origin: str | None, values: Iterable[Value | None]) -> None:
    """Give an origin to the nodes of these values, and to the new nodes that they are made from."""
    stack = list(values)
    while stack:
        if (value := stack.pop()) and (node := value.node) and node.origin is None:
            node.origin = origin or ""
            stack += node.sources
