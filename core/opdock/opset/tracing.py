"""Turn a graph's nodes into our operators, up to one that needs data to go on."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from opdock.graph.ir.building import call, is_narrow, widen
from opdock.graph.ir.nodes import Value, name_after
from opdock.graph.running.values import SEQUENCE
from opdock.kernels import ShapeKind
from opdock.opset.fallback.host import find_fallback, on_host
from opdock.opset.lowering import (
    casts,
    control,
    einsum,
    elementwise,
    functions,
    images,
    normalisation,
    precision,
    products,
    quantised,
    recurrent,
    reductions,
    sequences,
    shapes,
    signals,
    transformers,
    transposed_convolutions,
    windows,
)
from opdock.opset.lowering.contrib.table import lowered_contrib_node
from opdock.opset.lowering.small_dtypes import is_small_dtype
from opdock.opset.nodes import (
    Deferred,
    Definitions,
    Graph,
    Lowered,
    Node,
    ValuesNeededError,
    deferred_operator,
    numbers,
    type_of,
)
from opdock.plugin import LaunchError, TensorSpec, UnsupportedError
from opdock.plugin.errors import ModelError

RULES = (
    casts.RULES
    | images.RULES
    | einsum.RULES
    | elementwise.RULES
    | functions.RULES
    | normalisation.RULES
    | products.RULES
    | reductions.RULES
    | shapes.RULES
    | signals.RULES
    | transformers.RULES
    | transposed_convolutions.RULES
    | recurrent.RULES
    | windows.RULES
    | quantised.RULES
)
_FOR_ANY_VALUE = {**casts.FOR_ANY_VALUE, **shapes.FOR_ANY_VALUE, **sequences.RULES, **control.RULES}
_TAKE_SMALL_DTYPES = {*casts.RULES, *shapes.FOR_SMALL_DTYPES, "DequantizeLinear", "QuantizeLinear"}
"""The rules of these op types take float8, int4 and the like. Any other node of those runs on the host."""
_WRONG_FUNCTION_BODIES = {"Bernoulli"}  # its body gives 1 with the probability that is meant for 0
NODE_ERRORS = ValueError, LookupError, ArithmeticError, TypeError, AttributeError, LaunchError
"""A rule raises one of these for a node that does not fit its inputs."""


class Stop(NamedTuple):
    """The node at which a trace had to end."""

    position: int
    needed: tuple[str, ...] = ()
    """The values whose elements the node must know, before it can be traced."""
    deferred: Deferred | None = None
    """Or else how it runs, if it cannot be traced at all."""


class Trace:
    """Lowers the nodes of one graph in order. `given` makes the value of a name from outside the graph."""

    def __init__(self, definitions: Definitions, graph: Graph, given: Callable[[str], Value | None]) -> None:
        self.made: dict[str, Value | None] = {}
        self.node: Node | None = None
        """The node that it is at."""
        self._definitions = definitions
        self._graph = graph
        self._given = given
        self._read: dict[str, Value | None] = {"": None}
        self._inputs = {*graph.inputs}

    def value(self, name: str) -> Value | None:
        """Return what a name stands for."""
        if name in self.made:
            return self.made[name]
        if name not in self._read:
            is_constant = name in self._graph.constants and name not in self._inputs
            self._read[name] = self._graph.constants[name] if is_constant else self._given(name)
        return self._read[name]

    def run(self, start: int, is_outermost: bool = True) -> Stop | None:
        """Lower the nodes from `start` on, and return where it had to stop, if anywhere."""
        for position in range(start, len(self._graph.nodes)):
            self.node = node = self._graph.nodes[position]
            values = [self.value(name) for name in node.reads]
            try:
                lowered = self.lowered(node, values)
            except ValuesNeededError as needed:
                names = (
                    name for name, value in zip(node.reads, values, strict=True) if value in needed.values
                )
                return Stop(position, tuple(dict.fromkeys(names)))
            if isinstance(lowered, Deferred):
                return Stop(position, deferred=lowered)
            results = [lowered] if isinstance(lowered, Value) else lowered
            if len(results) < len(node.outputs) and self._lacks_outputs(node, results):
                raise ModelError(
                    f"{node} has {len(node.outputs)} outputs, but gives {len(results)}; mend the model"
                )
            self.made.update(pair for pair in zip(node.outputs, results, strict=False) if pair[0])
            if is_outermost:
                name_after(node.name, results)
        return None

    def _lacks_outputs(self, node: Node, results: Sequence[object]) -> bool:
        return any(name and name in self._graph.last_uses for name in node.outputs[len(results) :])

    def lowered(self, node: Node, values: list[Value | None]) -> Lowered:
        """Lower a node by the user's operator, its function, our rule, ONNX's function or a fallback."""
        if op := node.operator:
            op = op._on_copies or op  # weights, inputs and values that other nodes read must not change
            if op._definition.shape_kind == ShapeKind.INPUT_SHAPES:
                return call(op, *values, **node.attrs)
            return deferred_operator(node, op, **node.attrs)
        if node.body:
            return self._called(node, node.body, values)
        if node.is_contrib:
            return lowered_contrib_node(node, values)
        if (
            not node.domain
            and node.op_type == "If"
            and (condition := values[0])
            and condition.follows_from_sizes
        ):
            return self._called(node, control.branch(node, numbers(condition)), values)
        if not node.domain and (rule := _FOR_ANY_VALUE.get(node.op_type)):
            return rule(node, *values[: len(node.inputs)])
        reason = "opdock has no operator for it"
        if foreign := [value for value in values if value and not _suits_rule(node, value)]:
            kind = "a sequence" if foreign[0].spec is SEQUENCE else foreign[0].dtype
            reason = f"no tensor holds its input of {kind}"
            if find_fallback(node):
                return on_host(node, reason)
        elif not node.domain and (rule := RULES.get(node.op_type)):
            try:
                lowered = rule(node, *values)
                if isinstance(lowered, Deferred) or not self._lacks_outputs(
                    node, [lowered] if isinstance(lowered, Value) else lowered
                ):
                    return lowered
                reason = "its later outputs are used"
            except UnsupportedError as error:
                reason = str(error)
        return self._by_standard_body(node, values) or on_host(node, reason)

    def _by_standard_body(self, node: Node, values: list[Value | None]) -> Lowered | None:
        """Lower a node by the function that ONNX defines it with, if there is a right one."""
        if node.qualified_type in _WRONG_FUNCTION_BODIES:
            return None
        inputs, captured = values[: len(node.inputs)], values[len(node.inputs) :]
        has_narrow_input = any(x and is_narrow(x) for x in inputs)
        if has_narrow_input and node.op_type in precision.WIDE_FUNCTION_BODIES:
            wide = self._by_standard_body(node, [*(x and widen(x) for x in inputs), *captured])
            if isinstance(wide, list):  # a deferred body would be handed the narrow inputs
                return precision.narrow_outputs(node, inputs, wide)
        body_for = partial(self._definitions.body_to_trace, node)
        body = body_for(tuple(type_of(x.spec if x else None) for x in inputs))
        if not body and node.standard_schema.function == "by types":
            # Some bodies need a size, such as the number of channels. Asking for all fixes them by guards.
            body = body_for(tuple(type_of(_with_plain_sizes(x.spec) if x else None) for x in inputs))
            if body:
                self._definitions.tied_to_sizes.add(node)
        return self._called(node, body, values) if body else None

    def _called(self, node: Node, graph: Graph, values: Sequence[Value | None]) -> Lowered:
        """Lower a graph of the node in line, if that needs no data, and else defer it."""
        inner = Trace(self._definitions, graph, control.arguments(node, graph, values).__getitem__)
        if inner.run(0, is_outermost=False) is None:
            return [inner.value(name) for name in graph.outputs]
        return Deferred(
            lambda executor, given: executor.run_graph(graph, control.arguments(node, graph, given)), slice(0)
        )


def has_rule(node: Node) -> bool:
    """Return whether one of ONNX's own nodes has a lowering rule, which may yet refuse some of its forms."""
    return not node.domain and (node.op_type in RULES or node.op_type in _FOR_ANY_VALUE)


def _suits_rule(node: Node, value: Value) -> bool:
    """Return whether the node's lowering rule, if it has one, can take an input of this dtype."""
    return value.fits_a_tensor or (node.qualified_type in _TAKE_SMALL_DTYPES and is_small_dtype(value.dtype))


def _with_plain_sizes(spec: TensorSpec) -> TensorSpec:
    return spec._replace(shape=tuple(map(int, spec.shape))) if spec.ndim else spec
