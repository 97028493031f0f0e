"""ONNX nodes and graphs, which contain each other, and what a rule may make of a node."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import onnx

from opdock.graph.ir.building import elements_of
from opdock.graph.ir.nodes import Value
from opdock.graph.running.runs import Run
from opdock.graph.running.values import SEQUENCE, RunValue
from opdock.graph.sizes.dims import Dim
from opdock.onnx.reader.files import REDO
from opdock.operators.operator import Operator
from opdock.plugin import TensorSpec, UnsupportedError, kind_of
from opdock.plugin.errors import ModelError

MAX_DEPTH = 32
MAX_NODES = 1_000_000
"""With every call of a function counted in full."""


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


@dataclass(frozen=True, eq=False)
class Node:
    op_type: str
    domain: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attrs: dict[str, Any]
    opsets: Mapping[str, int]
    serialised: bytes
    graphs: tuple["Graph", ...]
    body: "Graph | None"
    """If it calls a function of the model's."""
    operator: Operator | None
    """If one of the user's serves it."""
    is_contrib: bool = False
    """Whether it is one that ONNX Runtime defines, so that ONNX has no schema for it."""

    def __str__(self) -> str:
        return f"node {self.name!r} ({self.op_type})"

    @property
    def opset(self) -> int:
        return self.opsets.get(self.domain, 0)

    @property
    def version(self) -> int:
        """The opset that introduced the version of its op type that its model uses."""
        return onnx.defs.get_schema(self.op_type, self.opset, self.domain).since_version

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

    def proto(self) -> onnx.NodeProto:
        """Return it as a new message."""
        proto = onnx.NodeProto.FromString(self.serialised)
        proto.domain = self.domain
        return proto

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
    inputs: list[str]
    outputs: list[str]
    input_types: list[bytes]
    output_types: list[bytes]
    """Serialised, since any part of a message keeps all of the model's bytes alive."""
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


class Executor(Protocol):
    """What a deferred node can ask for."""

    @property
    def run(self) -> Run:
        """The run of the model that it is part of."""

    def run_graph(
        self, graph: Graph, given: Mapping[str, RunValue], on_host: Collection[str] = ()
    ) -> list[RunValue]:
        """Return a graph's outputs. Those that `on_host` does not name may stay on the device."""

    def output_types(self, graph: Graph, given: Mapping[str, RunValue]) -> list[onnx.TypeProto]:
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


def type_of(spec: TensorSpec | None) -> onnx.TypeProto:
    """Return a tensor's ONNX type, or an empty type for a sequence or an absent value."""
    if spec is None or spec is SEQUENCE:
        return onnx.TypeProto()
    sizes = [None if type(size) is Dim else size for size in spec.shape]  # type: ignore[comparison-overlap]
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(spec.dtype), sizes)


def sizes_of(kind: onnx.TypeProto) -> list[int | None] | None:
    """Return the shape of an ONNX type, with None for each unknown size, or None if its rank is unknown."""
    if not kind.tensor_type.HasField("shape"):
        return None
    sizes = kind.tensor_type.shape.dim
    return [size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else None for size in sizes]
