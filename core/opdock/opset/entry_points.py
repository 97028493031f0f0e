"""Give the compiler an ONNX graph as segments, with a graph break wherever a node needs data or the host."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from opdock.graph.ir.nodes import Value
from opdock.graph.running.runs import Run
from opdock.graph.running.segments import Environment, GraphBreak, Segment, SegmentInputs
from opdock.graph.running.values import HostConstant, PastCapacityError, RunValue, to_host
from opdock.graph.signature import ValueType
from opdock.opset import inference
from opdock.opset.nodes import Deferred, Definitions, Graph, Node
from opdock.opset.tracing import NODE_ERRORS, Stop, Trace
from opdock.plugin import ArgumentError, Error
from opdock.plugin.errors import ModelError

MAX_INPUTS_SHOWN = 8


class GraphEntry(NamedTuple):
    """The entry point before node number `position` of a graph."""

    definitions: Definitions
    graph: Graph
    position: int = 0

    @property
    def outputs(self) -> Sequence[str]:
        return self.graph.outputs

    def trace(self, inputs: SegmentInputs) -> Segment:
        """Lower the nodes from here to the next break, and return the values that later nodes need."""
        graph = self.graph
        types = dict(zip(graph.inputs, graph.input_types, strict=False))

        def stand_in(name: str) -> Value | None:
            declared = types[name].shape if name in types else None
            return inputs.stand_in(name, declared)

        trace = Trace(self.definitions, graph, stand_in)
        try:
            stop = trace.run(self.position)
        except NODE_ERRORS as error:
            if isinstance(error, ModelError):
                raise
            shown = [f"{name!r} as {value.spec}" for value, name in inputs.names.items()][:MAX_INPUTS_SHOWN]
            raise ArgumentError(
                f"with {', '.join(shown) or 'no inputs'}, {trace.node} fails: {error}"
            ) from error
        end = stop.position if stop else len(graph.nodes)
        live = {name: value for name, value in trace.made.items() if graph.last_uses.get(name, -1) >= end}
        if stop:
            return Segment(live, self._break_at(stop))
        return Segment(live | {name: trace.value(name) for name in graph.outputs if name in graph.constants})

    def _break_at(self, stop: Stop) -> GraphBreak:
        graph, node = self.graph, self.graph.nodes[stop.position]
        resume = self._replace(position=stop.position + bool(stop.deferred))
        passed = graph.nodes[self.position : resume.position]
        touched = dict.fromkeys(name for each in passed for name in (*each.reads, *each.outputs))
        dead = [name for name in touched if graph.last_uses.get(name, -1) < resume.position]
        if not stop.deferred:
            return GraphBreak(partial(_made_known, stop.needed), stop.needed, dead, resume)
        action = partial(self._run_deferred, node, stop.deferred)
        return GraphBreak(action, node.reads[stop.deferred.on_host], dead, resume)

    def _run_deferred(self, node: Node, deferred: Deferred, run: Run, values: Environment) -> Environment:
        graph = self.graph
        reads = [values[name] if name in values else graph.constants.get(name) for name in node.reads]
        try:
            results = deferred.run(_Executor(self.definitions, run), reads)
            if any(name and name in graph.last_uses for name in node.outputs[len(results) :]):
                raise ValueError(f"it has {len(node.outputs)} outputs, but gives {len(results)}")
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            is_bad_input = isinstance(error, ArgumentError) and not isinstance(error, PastCapacityError)
            if isinstance(error, Error) and not is_bad_input:
                raise
            raise ArgumentError(f"{node} fails: {error}") from error
        return {name: result for name, result in zip(node.outputs, results, strict=False) if name}


def _made_known(names: Sequence[str], run: Run, values: Environment) -> Environment:
    return {name: HostConstant(to_host(values[name])) for name in names}


@dataclass(frozen=True)
class _Executor:
    """Serves a deferred node during one run."""

    definitions: Definitions
    run: Run

    def run_graph(
        self, graph: Graph, given: Mapping[str, RunValue], on_host: Collection[str] = ()
    ) -> list[RunValue]:
        return self.run.execute(GraphEntry(self.definitions, graph), given, on_host)

    def output_types(self, graph: Graph, given: Mapping[str, RunValue]) -> list[ValueType]:
        with self.run.tracing:
            return inference.output_types(self.definitions, graph, given)


def main_entry(
    definitions: Definitions, graph: Graph, outputs: Sequence[str], given_defaults: Collection[str]
) -> GraphEntry:
    """Return the start of a model for these outputs, where these inputs override their defaults."""
    nodes = graph.nodes if {*outputs} == {*graph.outputs} else graph.nodes_needed_for(outputs)
    types = dict(zip(graph.inputs, graph.input_types, strict=True))
    inputs = [name for name in types if name in given_defaults or name not in graph.constants]
    input_types = [types[name] for name in inputs]
    return GraphEntry(
        definitions,
        replace(
            graph, inputs=inputs, input_types=input_types, outputs=[*outputs], output_types=[], nodes=nodes
        ),
    )
