"""Find the first node of a model on which two devices disagree."""

import bisect
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import onnx

from opdock.graph.agreement import (
    ROUNDED_TOLERANCE,
    error_between,
    has_only_flipped_ties,
    tolerance_for,
)
from opdock.graph.decoders import implied_values
from opdock.graph.interface import Interface
from opdock.graph.ir.host_memory import host_memory_errors
from opdock.graph.ir.nodes import Value
from opdock.graph.running.compile import prefers_speed
from opdock.graph.running.executor import Executor
from opdock.graph.running.values import RunValue, to_host
from opdock.graph.signature import seeded
from opdock.kernels.binaries.files import FilePath, checked_path, write_whole
from opdock.onnx.compare.excerpts import excerpt
from opdock.onnx.definitions import OnnxDefinitions
from opdock.onnx.loading import checked_operators, source_of
from opdock.onnx.reader.files import ModelSource, read
from opdock.onnx.reader.graphs import Reader
from opdock.operators.operator import Operator
from opdock.operators.planner import Planner
from opdock.opset.entry_points import GraphEntry
from opdock.opset.nodes import Graph
from opdock.opset.rounding import rounding_nodes
from opdock.plugin import ArgumentError, Error
from opdock.runtime.device import Device
from opdock.runtime.loading.handles import KernelHandle
from opdock.runtime.loading.loader import Loader

Values = dict[str, RunValue]


@dataclass(frozen=True)
class Difference:
    node: str
    op_type: str
    output: str
    error: float
    """The largest difference, as a share of the largest element. Infinite if the two cannot be compared."""
    tolerance: float
    failure: str | None
    """What the second device raised, if it gave no result."""
    reproducer: onnx.ModelProto = field(repr=False)
    """The node with its inputs. Where it differs only together with earlier nodes, those are in it too."""

    def __str__(self) -> str:
        where = f"node {self.node!r} ({self.op_type})"
        if self.failure:
            return f"{where} fails on the second device: {self.failure}"
        return (
            f"{where}: {self.output!r} differs by {self.error:.1e}, and the tolerance is {self.tolerance:g}"
        )

    def save(self, path: FilePath) -> None:
        """Write the reproducer, which runs with no inputs given."""
        write_whole(checked_path(path, "path"), lambda draft: onnx.save(self.reproducer, draft, "protobuf"))


@host_memory_errors("compare the model")
def compare(
    model: ModelSource,
    first: Device,
    second: Device,
    inputs: Mapping[str, Any] | None = None,
    *,
    tolerance: float | None = None,
    operators: Mapping[str, Operator] | None = None,
) -> Difference | None:
    """Run each node on both devices, from the first one's values, and then the whole model.

    Without `inputs` they are seeded. `tolerance` is for floats, and by default suits each dtype.
    """
    if not isinstance(first, Device) or not isinstance(second, Device):
        raise ArgumentError(f"the devices are {first!r} and {second!r}; give two from od.open()")
    if tolerance is not None and not (isinstance(tolerance, int | float) and 0 <= tolerance < math.inf):
        raise ArgumentError(f"tolerance is {tolerance!r}; give a number from 0, such as 1e-4")
    proto, path, _ = stored = read(model)
    reader = Reader(stored, checked_operators(operators))
    source = source_of(proto, reader)
    interface = Interface(source)
    if inputs is None:
        drawn = seeded(interface.required, {}, {}, 0)
        inputs = drawn | implied_values(interface, {name: np.shape(x) for name, x in drawn.items()})
    given = interface.checked(inputs, source.saved_inputs, None)
    search = _Search(reader, first, second, tolerance)
    found = search.node_by_node(given) or search.in_the_whole(given)
    if found is None:
        return None
    span, values, output, error, allowed, failure = found
    node = next((each for each in span.nodes if output in each.outputs), span.nodes[-1])
    reproducer = excerpt(proto, path, span, values, search.run(0, span, values))
    return Difference(node.name, node.op_type, output, error, allowed, failure, reproducer)


class _Found(NamedTuple):
    span: Graph
    values: Values
    output: str
    error: float = math.inf
    tolerance: float = 0.0
    failure: str | None = None


class _Search:
    def __init__(self, reader: Reader, first: Device, second: Device, tolerance: float | None) -> None:
        self._definitions = OnnxDefinitions(reader)
        self._graph = reader.main
        loaders = [Loader(KernelHandle(device), loaded={}) for device in (first, second)]
        planners = map(Planner, (first, second), loaders)
        self._executors = [Executor(planner, has_fixed_sizes=True) for planner in planners]
        self._tolerance = tolerance
        is_for_speed = any(prefers_speed(device) for device in (first, second))
        self._rounding = rounding_nodes(self._graph, prefers_speed=is_for_speed)

    def run(self, side: int, span: Graph, values: Values) -> Values:
        executor, entry = (
            self._executors[side],
            GraphEntry(self._definitions, replace(span, inputs=[*values], input_types=[])),
        )
        results = executor.run(entry, values, span.outputs)
        executor.start_afresh()  # no span runs twice, and each must draw the same random numbers
        # Both devices take these next, so none may stay on the first.
        return {
            name: x if isinstance(x, Value) else to_host(x)
            for name, x in zip(span.outputs, results, strict=True)
        }

    def node_by_node(self, given: Values) -> _Found | None:
        for start, stop, values, wanted in self._stretches(range(1, len(self._graph.nodes) + 1), given):
            if found := self._difference(self._span(start, stop), values, wanted):
                return found
        return None

    def in_the_whole(self, given: Values) -> _Found | None:
        """Find a difference that only several nodes show together, as they do if they are fused.

        The model is cut after each node that quantises, since later ones would spread a flipped tie.
        """
        if any(self._graph.random_nodes()):
            return None
        count = len(self._graph.nodes)
        stops = [
            stop for stop, node in enumerate(self._graph.nodes, 1) if node in self._rounding or stop == count
        ]
        for start, stop, values, wanted in self._stretches(stops, given):
            if self._difference(self._span(start, stop), values, wanted):
                return self._narrowed(start, stop, values)
        return None

    def _stretches(self, stops: Sequence[int], given: Values) -> Iterator[tuple[int, int, Values, Values]]:
        """Yield the bounds of the nodes up to each stop, with the first device's inputs and outputs."""
        known = dict(given)
        for start, stop in itertools.pairwise([0, *stops]):
            span = self._span(start, stop)
            values = {name: known[name] for node in span.nodes for name in node.reads if name in known}
            known |= (wanted := self.run(0, span, values))
            yield start, stop, values, wanted
            for name in values:
                if self._graph.last_uses[name] < stop:
                    del known[name]

    def _narrowed(self, first: int, end: int, given: Values) -> _Found | None:
        """Return the few nodes within these bounds that still show the difference of them all."""

        def between(start: int, stop: int) -> _Found | None:
            span, values = self._span(start, stop), given | self.run(0, self._span(first, start), given)
            return self._difference(span, values, self.run(0, span, values))

        stop = first + bisect.bisect_left(
            range(first, end), True, key=lambda stop: bool(between(first, stop))
        )
        starts = range(first + 1, stop)
        return between(
            first + bisect.bisect_left(starts, True, key=lambda start: not between(start, stop)), stop
        )

    def _span(self, start: int, stop: int) -> Graph:
        nodes = self._graph.nodes[start:stop]
        used = self._graph.last_uses
        outputs = [name for node in nodes for name in node.outputs if name and used.get(name, -1) >= stop]
        return replace(self._graph, inputs=[], outputs=outputs, nodes=nodes)

    def _difference(self, span: Graph, values: Values, wanted: Values) -> _Found | None:
        try:
            got = self.run(1, span, values)
        except Error as error:
            failure = str(error).partition("\n")[0]
            return _Found(span, values, next(iter(span.outputs), ""), failure=failure)
        for name in span.outputs:
            reference = to_host(wanted[name])
            result, allowed = to_host(got[name]), tolerance_for(reference, self._tolerance)
            if self._rounds_differing_floats(span, name):
                if has_only_flipped_ties(reference, result):
                    continue
                if self._tolerance is None and len(span.nodes) > 1:
                    allowed = max(allowed, tolerance_for(reference, ROUNDED_TOLERANCE))
            size = error_between(reference, result)
            if size > allowed and not any(span.random_nodes()):
                return _Found(span, values, name, size, allowed)
        return None

    def _rounds_differing_floats(self, span: Graph, name: str) -> bool:
        """Return whether an output comes of rounding floats that each device has computed for itself."""
        last = span.nodes[-1]
        return last in self._rounding and name in last.outputs and (len(span.nodes) > 1 or last.is_contrib)
