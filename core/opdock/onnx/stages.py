"""Run a graph in stages, split wherever a shape depends on data. Most models are one stage."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from opdock.onnx.graphs import Graph, Reader
from opdock.onnx.nodes import Node
from opdock.onnx.tracing import Halt, Trace
from opdock.onnx.values import Held, Value, constant, in_order
from opdock.operators.definition import Array
from opdock.operators.operator import Operator
from opdock.plugin import ArgumentError, Error

MAX_STAGES = 32
"""For each place where one starts."""
MAX_STAGE_BYTES = 2**30
"""Past either limit, the stages that were used longest ago are dropped."""


class Executable(NamedTuple):
    """Computes the outputs of a graph of values from its inputs' arrays."""

    run: Callable[[Sequence[Array]], Sequence[Array]]
    nbytes: int = 0


class Runner(Protocol):
    def compile(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> Executable: ...

    def run_operator(
        self, node: Node, op: Operator, inputs: Sequence[Any], attrs: Mapping[str, Any]
    ) -> Sequence[Array]: ...

    def run_on_host(self, node: Node, reason: str, action: Callable[[], list[Held]]) -> list[Held]: ...


@dataclass(frozen=True)
class _Stage:
    inputs: list[str]
    executable: Executable
    computed: list[str]
    constants: dict[str, Value | None]
    aliases: dict[str, str]
    dead: list[str]
    """What is of no more use, once the node at its halt has run."""
    halt: Halt | None


class Stages:
    """Each stage is compiled once for the shapes, and the shape-giving values, of it and all before it."""

    def __init__(self, reader: Reader, runner: Runner) -> None:
        self._reader = reader
        self._compile = runner.compile
        self.run_operator = runner.run_operator
        self.run_on_host = runner.run_on_host
        self._stages: OrderedDict[tuple[Graph, bytes], _Stage] = OrderedDict()
        self._places: set[tuple[Graph, int]] = set()
        self._nbytes = 0

    @property
    def is_empty(self) -> bool:
        return not self._stages

    @property
    def is_split(self) -> bool:
        return len(self._places) > 1

    def run_graph(self, graph: Graph, given: Mapping[str, Held]) -> list[Held]:
        held: dict[str, Any] = dict(given)
        news, start, history = given, 0, hashlib.blake2b()
        while True:
            history.update(
                repr([(name, _signature(each)) for name, each in news.items()]).encode() + b"%d" % start
            )
            stage = self._stage(graph, history.digest(), start, held)
            results = stage.executable.run([held[name] for name in stage.inputs])
            held.update(zip(stage.computed, results, strict=True))
            held.update(stage.constants)
            held.update({name: held[source] for name, source in stage.aliases.items()})
            if stage.halt is None:
                return [_looked_up(name, held, graph) for name in graph.outputs]
            start, needed, _ = stage.halt
            news = {name: constant(held[name]) for name in needed} or self._run_deferred(
                graph, stage.halt, held
            )
            start += not needed
            held.update(news)
            for name in stage.dead:
                held.pop(name, None)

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

    def _stage(self, graph: Graph, digest: bytes, start: int, held: Mapping[str, Held]) -> _Stage:
        if (key := (graph, digest)) not in self._stages:
            self._stages[key] = stage = self._traced(graph, start, held)
            self._places.add((graph, start))
            self._nbytes += stage.executable.nbytes
            while len(self._stages) > 2 * len(self._places) - 1 and self._holds_too_much():
                self._nbytes -= self._stages.popitem(last=False)[1].executable.nbytes
        self._stages.move_to_end(key)
        return self._stages[key]

    def _holds_too_much(self) -> bool:
        return len(self._stages) > MAX_STAGES * len(self._places) or self._nbytes > MAX_STAGE_BYTES

    def _traced(self, graph: Graph, start: int, held: Mapping[str, Held]) -> _Stage:
        trace = Trace(self._reader, graph, held)
        halt = trace.run(start)
        stop = halt.position if halt else len(graph.nodes)
        live = {name: value for name, value in trace.made.items() if graph.last_uses.get(name, -1) >= stop}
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
            self._compile(inputs, [*computed.values()]) if computed else Executable(lambda arrays: ()),
            [*computed],
            constants,
            aliases,
            [name for name in touched if graph.last_uses.get(name, -1) < start + len(passed)] if halt else [],
            halt,
        )


def _signature(held: Held) -> object:
    if isinstance(held, np.ndarray):
        return held.shape, held.dtype.num
    return held.key if isinstance(held, Value) else held is None


def _looked_up(name: str, held: Mapping[str, Held], graph: Graph) -> Held:
    return held[name] if name in held else graph.constants.get(name)
