"""ONNX nodes and graphs, which contain each other, and what a rule may make of a node."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from opdock.graph.ir.building import elements_of
from opdock.graph.ir.nodes import Value
from opdock.graph.running.runs import Run
from opdock.graph.running.values import SEQUENCE, RunValue
from opdock.graph.signature import ValueType
from opdock.graph.sizes.dims import Dim
from opdock.operators.definition import Array
from opdock.operators.operator import Operator
from opdock.opset.element_types import REDO
from opdock.plugin import TensorSpec, UnsupportedError, kind_of
from opdock.plugin.errors import ModelError

MAX_DEPTH = 32
MAX_NODES = 1_000_000
"""With every call of a function counted in full."""
UNKNOWN = ValueType(None, None)
"""The type of a value of which nothing is known, or that is absent."""


class ValuesNeededError(Exception):
    """A node cannot be traced until these of its inputs have been computed."""

    def __init__(self, values: list[Value]) -> None:
        self.values = values


def require_known(*values: Value | None) -> None:
    """Ask for a graph break, unless these values follow from constants and sizes alone."""
    if unknown := [value for value in values if value and not value.follows_from_sizes]:
        raise ValuesNeededError(unknown)


def numbers(value: Value) -> list[Any]:
    """Return the elements of an input that decides a shape or an axis. Integers may be symbolic."""
    require_known(value)
    return elements_of(value)


class Schema(NamedTuple):
    """What the rules need to know of one version of an op type that ONNX defines."""

    version: int
    """The opset that introduced this version."""
    float_defaults: Mapping[str, float]
    """The defaults of its float attributes. They are float32, so that 0.01 is not an operator's 0.01."""
    input_kinds: Sequence[str]
    output_kinds: Sequence[str]
    """The name of each one's type constraint, such as "T". Those of one name have one dtype."""
    function: Literal["none", "fixed", "by types"]
    """Whether ONNX defines it as a function of other nodes, and whether that depends on its inputs' types."""


@dataclass(eq=False)
class Node:
    """One node of a graph, with its attributes as Python's values."""

    op_type: str
    domain: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attrs: dict[str, Any]
    opsets: Mapping[str, int]
    serialised: bytes
    """Its message, if it was read from one, for what only the `onnx` package can do with it."""
    graphs: tuple["Graph", ...]
    body: "Graph | None"
    """If it calls a function of the model's."""
    operator: Operator | None
    """If one of the user's serves it."""
    is_contrib: bool = False
    """Whether it is one that ONNX Runtime defines, so that ONNX has no schema for it."""
    schema: Schema | None = None

    def __str__(self) -> str:
        return f"node {self.name!r} ({self.op_type})"

    @property
    def opset(self) -> int:
        return self.opsets.get(self.domain, 0)

    @property
    def version(self) -> int:
        """The opset that introduced the version of its op type that its model uses."""
        return self.standard_schema.version

    @property
    def standard_schema(self) -> Schema:
        """The schema of a node that is known to be one of ONNX's own."""
        assert self.schema
        return self.schema

    @property
    def qualified_type(self) -> str:
        """Its op type, after its domain unless that is ONNX's own, as in "ai.onnx.ml.Scaler"."""
        return f"{self.domain}.{self.op_type}" if self.domain else self.op_type

    @property
    def reads(self) -> tuple[str, ...]:
        """Its inputs, and then what its graphs take from around it."""
        if not self.graphs:
            return self.inputs
        return (*self.inputs, *(name for graph in self.graphs for name in graph.captures))

    def integers(self, name: str, given: Value | None) -> list[int] | None:
        """Return a list that is an attribute in older opsets, and an input in newer ones."""
        if given is None:
            return self.attrs.get(name)
        if kind_of(given.dtype) == "f":
            raise ValueError(f"its {name} is {given.dtype}, but must be integers")
        return [int(number) if isinstance(number, bool) else number for number in numbers(given)]

    def integer(self, name: str, given: Value | None, default: int | None = None) -> int:
        """Return one integer that is an input, or else an attribute, or else the default."""
        found: list[Any] = (
            [self.attrs.get(name, default)] if given is None else self.integers(name, given) or []
        )
        if len(found) != 1:
            raise ValueError(f"its {name} is {found}; give one integer")
        number: int = found[0]
        return number

    def sizes(self, name: str, given: Value) -> list[int]:
        """Return an input that lists sizes or counts, none of which may be negative."""
        found = self.integers(name, given) or []
        if any(size < 0 for size in found):
            raise ValueError(f"its {name} is {found}; give integers from 0")
        return found

    def choice(self, name: str, choices: Collection[str]) -> str:
        """Return a string attribute, which must be one of `choices`. An absent or empty one is the first."""
        chosen: str = self.attrs.get(name) or next(iter(choices))
        if chosen not in choices:
            raise ValueError(f"its {name} is {chosen!r}; give one of {', '.join(choices)}")
        return chosen

    def require(self, name: str, supported: object) -> None:
        """Leave the node to other means, unless an attribute is at its default."""
        if self.attrs.get(name, supported) != supported:
            raise UnsupportedError(f"its {name} is {self.attrs[name]!r}")


@dataclass(eq=False)
class Graph:
    """Some nodes in the order in which they run: a model, a function or the body of a node."""

    inputs: list[str]
    outputs: list[str]
    input_types: list[ValueType]
    output_types: list[ValueType]
    """The declared types. A function has none."""
    constants: dict[str, Value]
    nodes: list[Node]
    captures: tuple[str, ...]
    """The names that it takes from the graphs around it."""

    def __post_init__(self) -> None:
        self.last_uses = {name: position for position, node in enumerate(self.nodes) for name in node.reads}
        self.last_uses |= dict.fromkeys(self.outputs, len(self.nodes))
        inner = [graph for node in self.nodes for graph in node.graphs]
        self.size: int = len(self.nodes) + sum(graph.size for graph in inner)
        self.depth: int = 1 + max((graph.depth for graph in inner), default=0)
        require_limits(self.size, self.depth)

    def nodes_needed_for(self, names: Collection[str]) -> list[Node]:
        """Return the nodes that some values depend on, in order."""
        needed, nodes = {*names}, []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(filter(None, node.outputs)):
                needed.update(node.reads)
                nodes.append(node)
        return nodes[::-1]

    def random_nodes(self) -> Iterator[Node]:
        """Yield the nodes that may draw random numbers, with those of the graphs within it."""
        for node in self.nodes:
            may_train = node.op_type == "Dropout" and not all(map(self._is_absent_or_false, node.inputs[2:]))
            if may_train or node.op_type.startswith(("Random", "Bernoulli", "Multinomial")):
                yield node
            for graph in node.graphs:
                yield from graph.random_nodes()

    def _is_absent_or_false(self, name: str) -> bool:
        fixed = None if name in self.inputs else self.constants.get(name)
        return not name or (fixed is not None and fixed.array is not None and not fixed.array.any())


def require_limits(size: int, depth: int) -> None:
    """Raise ModelError if a model has too many nodes, or graphs that are nested too deeply."""
    if depth > MAX_DEPTH:
        raise ModelError(
            f"a function calls itself, or graphs are nested more than {MAX_DEPTH} deep; flatten them"
        )
    if size > MAX_NODES:
        raise ModelError(f"the model expands to more than {MAX_NODES:,} nodes, which is the most; split it")


class Definitions(ABC):
    """What ONNX says of a model's nodes beyond their schemas. A saved model brings its own answers."""

    def __init__(self) -> None:
        self.used_bodies: dict[Node, dict[tuple[ValueType, ...], Graph]] = {}
        """The function bodies that traces have used, by node and by the types of its inputs."""
        self.tied_to_sizes: set[Node] = set()
        """The nodes that have a body only once the dynamic sizes of their inputs are fixed."""

    def stored_bodies(self, node: Node) -> Mapping[tuple[ValueType, ...], Graph]:
        """Return all the bodies that a model file has for a node, by the types that they are for."""
        return {}

    def body_to_trace(self, node: Node, types: tuple[ValueType, ...]) -> Graph | None:
        """Return the `function_body`, and remember it for the next trace and for saving the model."""
        if body := self.used_bodies.get(node, {}).get(types):
            return body
        if node.schema and node.schema.function != "none" and (body := self.function_body(node, types)):
            self.used_bodies.setdefault(node, {})[types] = body
        return body

    @abstractmethod
    def function_body(self, node: Node, types: Sequence[ValueType]) -> Graph | None:
        """Return the function by which ONNX defines a node with inputs of these types, if there is one."""

    @abstractmethod
    def inferred_types(
        self, node: Node, types: Mapping[str, ValueType], data: Mapping[str, Array]
    ) -> list[ValueType]:
        """Return what ONNX infers of a node's outputs, from its inputs' types and the elements of some."""

    @abstractmethod
    def reference_results(self, node: Node, inputs: Sequence[Any]) -> tuple[Any, ...]:
        """Return what `onnx.reference` gives for each output of a node, or None if that has no name."""


class Executor(Protocol):
    """What a deferred node can ask for."""

    @property
    def definitions(self) -> Definitions:
        """What ONNX says of the model's nodes."""

    @property
    def run(self) -> Run:
        """The run of the model that it is part of."""

    def run_graph(
        self, graph: Graph, given: Mapping[str, RunValue], on_host: Collection[str] = ()
    ) -> list[RunValue]:
        """Return a graph's outputs. Those that `on_host` does not name may stay on the device."""

    def output_types(self, graph: Graph, given: Mapping[str, RunValue]) -> list[ValueType]:
        """Return what can be known of the types of a graph's outputs, without running it."""


class Deferred(NamedTuple):
    """A node that runs at a graph break, on the values that `Node.reads` names."""

    run: Callable[[Executor, Sequence[RunValue]], Sequence[RunValue]]
    on_host: slice = slice(None)
    """Which of those values it reads on the host."""


def deferred_operator(node: Node, op: Operator, **attrs: Any) -> Deferred:
    """Defer a call on the node's inputs, of an operator whose shapes depend on the data."""
    return Deferred(
        lambda executor, values: executor.run.call_operator(op, values, attrs, node.name), slice(0)
    )


Lowered = Value | Sequence[Value | None] | Deferred
Rule = Callable[..., Lowered]
"""Takes the node and a value for each input. UnsupportedError says why our operators cannot serve it."""


def malformed(node: Node, problem: str) -> ModelError:
    """Return the error for a node whose weights or attributes do not fit each other."""
    return ModelError(f"{node} is malformed: {problem}; {REDO}")


def floating(x: Value) -> Value:
    """Return a float input, and leave an integer one, which only ONNX allows, to other means."""
    if kind_of(x.dtype) != "f":
        raise UnsupportedError(f"its input is {x.dtype}")
    return x


def type_of(spec: TensorSpec | None) -> ValueType:
    """Return a tensor's type, without its symbolic sizes, or `UNKNOWN` for a sequence or an absent value."""
    if spec is None or spec is SEQUENCE:
        return UNKNOWN
    return ValueType(spec.dtype, tuple("?" if type(size) is Dim else size for size in spec.shape))  # type: ignore[comparison-overlap]


def sizes_of(kind: ValueType) -> list[int | None] | None:
    """Return a tensor type's shape, with None for each unknown size, or None if its rank is unknown."""
    if kind.shape is None or kind.containers:
        return None
    return [size if isinstance(size, int) else None for size in kind.shape]


def element_type_of(kind: ValueType) -> np.dtype[Any] | None:
    """Return the dtype of a tensor's type, or None if that is unknown or the type is no tensor's."""
    return None if kind.containers else kind.dtype
