"""Turn a graph's nodes into our operators, for given shapes, up to one that needs data to go on."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opdock.kernels import ShapeKind
from opdock.onnx import (
    control,
    lower_images,
    lower_math,
    lower_normalisation,
    lower_products,
    lower_reductions,
    lower_sequences,
    lower_shapes,
    lower_signals,
    lower_transformers,
    lower_windows,
    precision,
    quantised,
)
from opdock.onnx.fallback.host import find_fallback, on_host
from opdock.onnx.graphs import Reader
from opdock.onnx.nodes import (
    Deferred,
    Graph,
    Lowered,
    Node,
    ValuesNeededError,
    deferred_operator,
    numbers,
    type_of,
)
from opdock.onnx.values import LIST, Held, Value, apply, name_after, output_count, standing_for
from opdock.plugin import ArgumentError, LaunchError, UnsupportedError
from opdock.plugin.errors import ModelError

RULES = (
    lower_images.RULES
    | lower_math.RULES
    | lower_normalisation.RULES
    | lower_products.RULES
    | lower_reductions.RULES
    | lower_shapes.RULES
    | lower_signals.RULES
    | lower_transformers.RULES
    | lower_windows.RULES
    | quantised.RULES
)
_FOR_ANY_VALUE = {**lower_shapes.FOR_ANY_VALUE, **lower_sequences.RULES, **control.RULES}
_WRONG_FUNCTION_BODIES = {"Bernoulli"}  # its body gives 1 with the probability that is meant for 0
NODE_ERRORS = ValueError, LookupError, ArithmeticError, TypeError, AttributeError, LaunchError
"""A rule raises one of these for a node that does not fit its inputs."""


class Halt(NamedTuple):
    position: int
    needed: tuple[str, ...] = ()
    """The values that the node there must know."""
    deferred: Deferred | None = None


class Trace:
    """All arithmetic on shapes and constants is done as it goes."""

    def __init__(self, reader: Reader, graph: Graph, given: Mapping[str, Held]) -> None:
        self.inputs: dict[Value, str] = {}
        """Those that stand for what is given."""
        self.made: dict[str, Value | None] = {}
        self._reader = reader
        self._graph = graph
        self._given = given
        self._read: dict[str, Value | None] = {"": None}

    def value(self, name: str) -> Value | None:
        if name in self.made:
            return self.made[name]
        if name not in self._read:
            held = self._given[name] if name in self._given else self._graph.constants[name]
            self._read[name] = value = standing_for(held)
            if value and value is not held:
                self.inputs[value] = name
        return self._read[name]

    def run(self, start: int, is_outermost: bool = True) -> Halt | None:
        for position in range(start, len(self._graph.nodes)):
            node = self._graph.nodes[position]
            values = [self.value(name) for name in node.reads]
            try:
                lowered = self.lowered(node, values)
            except ValuesNeededError as needed:
                names = (
                    name for name, value in zip(node.reads, values, strict=True) if value in needed.values
                )
                return Halt(position, tuple(dict.fromkeys(names)))
            except NODE_ERRORS as error:
                if not is_outermost:
                    raise
                shown = ", ".join(f"{name!r} as {value.spec}" for value, name in [*self.inputs.items()][:8])
                raise ArgumentError(f"with {shown or 'no inputs'}, {node} fails: {error}") from error
            if isinstance(lowered, Deferred):
                return Halt(position, deferred=lowered)
            results = [lowered] if isinstance(lowered, Value) else lowered
            if self._lacks_outputs(node, results):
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
            if (
                op._definition.shape_kind == ShapeKind.INPUT_SHAPES
                and output_count(op, values, node.attrs) == 1
            ):
                return apply(op, *values, **node.attrs)
            return deferred_operator(node, op, len(node.inputs), **node.attrs)
        if node.body:
            return self._called(node, node.body, values)
        if not node.domain and node.op_type == "If" and (condition := values[0]) and condition.key:
            return self._called(node, control.branch(node, numbers(condition)), values)
        if not node.domain and (rule := _FOR_ANY_VALUE.get(node.op_type)):
            return rule(node, *values[: len(node.inputs)])
        reason = "opdock has no operator for it"
        if foreign := [value for value in values if value and not value.fits_a_tensor]:
            kind = "a sequence" if foreign[0].spec is LIST else foreign[0].spec.dtype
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
        has_narrow_input = any(x and precision.is_narrow(x) for x in inputs)
        if has_narrow_input and node.op_type in precision.WIDE_FUNCTION_BODIES:
            wide = self._by_standard_body(node, [*(x and precision.widen(x) for x in inputs), *captured])
            if isinstance(wide, list):  # a deferred body would be handed the narrow inputs
                return precision.narrow_outputs(node, inputs, wide)
        body = self._reader.standard_body(node, [type_of(x.spec if x else None) for x in inputs])
        return self._called(node, body, values) if body else None

    def _called(self, node: Node, graph: Graph, values: Sequence[Value | None]) -> Lowered:
        """In line, if that needs no data."""
        inner = Trace(self._reader, graph, control.arguments(node, graph, values))
        if inner.run(0, is_outermost=False) is None:
            return [inner.value(name) for name in graph.outputs]
        return Deferred(
            lambda executor, held: executor.run_graph(graph, control.arguments(node, graph, held))
        )
