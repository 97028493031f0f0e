"""Run a graph in stages, split wherever a shape depends on data. Most models are one stage."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import onnx

from opdock.onnx import inference
from opdock.onnx.fusions import FUSED_OPERATORS
from opdock.onnx.graphs import Reader
from opdock.onnx.nodes import Graph, Node
from opdock.onnx.precision import with_wide_attention
from opdock.onnx.rewriting import with_overrides_protected
from opdock.onnx.tracing import Halt, Trace
from opdock.onnx.values import Held, Value, constant, in_order
from opdock.operators.definition import Array
from opdock.operators.operator import Operator
from opdock.plugin import ArgumentError, Error

MAX_STAGES = 32
"""For each place where one starts."""
MAX_STAGE_BYTES = 2**30
"""Past either limit, the stages that were used longest ago are dropped."""


class CompiledStage(NamedTuple):
    """Computes the outputs of a graph of values from its inputs' arrays."""

    run: Callable[[Sequence[Array]], Sequence[Array]]
    nbytes: int = 0


class Runner(Protocol):
    """What computes the stages and the nodes between them: a device, or the host by formulas."""

    def compile(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> CompiledStage: ...

    def is_overridden(self, op: Operator, dtype: np.dtype[Any]) -> bool: ...

    def run_operator(
        self, node: Node, op: Operator, inputs: Sequence[Any], attrs: Mapping[str, Any]
    ) -> Sequence[Array]: ...

    def run_on_host(self, node: Node, reason: str, action: Callable[[], list[Held]]) -> list[Held]: ...


@dataclass(frozen=True)
class _Stage:
    inputs: list[str]
    compiled: CompiledStage
    computed: list[str]
    constants: dict[str, Value | None]
    aliases: dict[str, str]
    dead: list[str]
    """What is of no more use, once the node at its halt has run."""
    halt: Halt | None
    identity: object = field(default_factory=object)
    """Stands for it in the keys of the stages that follow it, without keeping its memory."""


class Stages:
    """Each stage is compiled once for the shapes, and the shape-giving values, of it and all before it."""

    def __init__(self, reader: Reader, runner: Runner) -> None:
        self._reader = reader
        self._runner = runner
        self.run_operator = runner.run_operator
        self.run_on_host = runner.run_on_host
        self._stages: OrderedDict[tuple[object, ...], _Stage] = OrderedDict()
        self._places: set[tuple[Graph, int]] = set()
        self._revisions: dict[Operator, object] = {}
        """The revision of each operator that the stages may depend on, when they were traced."""

    @property
    def is_empty(self) -> bool:
        return not self._places

    @property
    def is_split(self) -> bool:
        return len(self._places) > 1

    def clear(self) -> None:
        """Drop every stage, so that the next run traces and plans afresh. Random series go on."""
        self._stages, self._revisions = OrderedDict(), {}

    def evict_oldest(self) -> bool:
        """Drop the stage that was used longest ago, and return whether there was one. Any thread may."""
        try:
            self._stages.popitem(last=False)
        except KeyError:
            return False
        return True

    def run_graph(self, graph: Graph, given: Mapping[str, Held]) -> list[Held]:
        """Return the graph's outputs, given its inputs and what it takes from the graphs around it."""
        self._drop_stages_if_outdated()
        held: dict[str, Any] = dict(given)
        new_values, start = given, 0
        predecessor: object = graph
        while True:
            key = predecessor, *((name, _signature(each)) for name, each in new_values.items())
            stage = self._stage(key, graph, start, held)
            results = stage.compiled.run([held[name] for name in stage.inputs])
            held.update(zip(stage.computed, results, strict=True))
            held.update(stage.constants)
            held.update({name: held[source] for name, source in stage.aliases.items()})
            if stage.halt is None:
                return [_looked_up(name, held, graph) for name in graph.outputs]
            start, needed, _ = stage.halt
            if needed:
                new_values = {name: constant(held[name]) for name in needed}
            else:
                new_values = self._run_deferred(graph, stage.halt, held)
                start += 1
            held.update(new_values)
            for name in stage.dead:
                held.pop(name, None)
            predecessor = stage.identity

    def output_types(self, graph: Graph, given: Mapping[str, Held]) -> list[onnx.TypeProto]:
        """Return what can be known of the types of the graph's outputs, without running it."""
        return inference.output_types(self._reader, graph, given)

    def _drop_stages_if_outdated(self) -> None:
        """Start afresh if an operator has been given another implementation since it was traced."""
        for op, revision in self._revisions.items():
            if op._definition.revision is not revision:
                self.clear()
                return

    def _is_overridden(self, op: Operator, dtype: np.dtype[Any]) -> bool:
        """Ask the runner, and note the revision of the operator for which the answer holds."""
        self._note_revision(op)
        return self._runner.is_overridden(op, dtype)

    def _note_revision(self, op: Operator) -> None:
        self._revisions.setdefault(op, op._definition.revision)

    def _run_deferred(self, graph: Graph, halt: Halt, held: Mapping[str, Held]) -> dict[str, Held]:
        assert halt.deferred
        node = graph.nodes[halt.position]
        try:
            results = halt.deferred.run(self, [_looked_up(name, held, graph) for name in node.reads])
            if any(name and name in graph.last_uses for name in node.outputs[len(results) :]):
                raise ValueError(f"it has {len(node.outputs)} outputs, but gives {len(results)}")
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            if isinstance(error, Error) and not isinstance(error, ArgumentError):
                raise
            raise ArgumentError(f"{node} fails: {error}") from error
        return {name: result for name, result in zip(node.outputs, results, strict=False) if name}

    def _stage(self, key: tuple[object, ...], graph: Graph, start: int, held: Mapping[str, Held]) -> _Stage:
        stages = self._stages
        if (stage := stages.get(key)) is None:
            stages[key] = stage = self._traced(graph, start, held)
            self._places.add((graph, start))
            while len(stages) > 2 * len(self._places) - 1 and self._holds_too_much():
                self.evict_oldest()
        with suppress(KeyError):  # another thread may have run out of memory, and dropped it
            stages.move_to_end(key)
        return stage

    def _holds_too_much(self) -> bool:
        nbytes = sum(stage.compiled.nbytes for stage in list(self._stages.values()))
        return len(self._stages) > MAX_STAGES * len(self._places) or nbytes > MAX_STAGE_BYTES

    def _traced(self, graph: Graph, start: int, held: Mapping[str, Held]) -> _Stage:
        trace = Trace(self._reader, graph, held)
        halt = trace.run(start)
        stop = halt.position if halt else len(graph.nodes)
        live = {name: value for name, value in trace.made.items() if graph.last_uses.get(name, -1) >= stop}
        tensors = {name: value for name, value in live.items() if value}
        protected = with_overrides_protected([*tensors.values()], self._is_overridden)
        live.update(zip(tensors, with_wide_attention(protected), strict=True))
        for op in FUSED_OPERATORS:
            self._note_revision(op)
        constants = {name: value for name, value in live.items() if value is None or value.key}
        aliases = {name: trace.inputs[value] for name, value in live.items() if value in trace.inputs}
        computed = {
            name: value for name, value in live.items() if value and not value.key and name not in aliases
        }
        inputs = [
            value for value in in_order(computed.values(), lambda v: not v.key) if value in trace.inputs
        ]
        passed = graph.nodes[start : stop + bool(halt and halt.deferred)]
        touched = (name for node in passed for name in (*node.reads, *node.outputs))
        return _Stage(
            [trace.inputs[value] for value in inputs],
            self._runner.compile(inputs, [*computed.values()])
            if computed
            else CompiledStage(lambda arrays: ()),
            [*computed],
            constants,
            aliases,
            [name for name in touched if graph.last_uses.get(name, -1) < start + len(passed)] if halt else [],
            halt,
        )


def _signature(held: Held) -> object:
    """Return all that a trace can learn of a value."""
    if isinstance(held, np.ndarray):
        return held.shape, held.dtype
    return held.key if isinstance(held, Value) else held is None


def _looked_up(name: str, held: Mapping[str, Held], graph: Graph) -> Held:
    return held[name] if name in held else graph.constants.get(name)
