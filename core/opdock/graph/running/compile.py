"""Run the passes over a traced graph, and make its program for a device."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from opdock.graph.ir.evaluation import evaluate
from opdock.graph.ir.nodes import Graph, Value
from opdock.graph.ir.printing import graph_text, verify
from opdock.graph.passes import FORMULA_PASSES, PASSES, Pass
from opdock.graph.passes.target import Target
from opdock.graph.programs.program import Program
from opdock.graph.programs.weights import StoredWeights, Weights
from opdock.graph.running.values import RunValue, to_host
from opdock.graph.sizes.table import Sizes, SizeTable
from opdock.library.elementwise.chains import Step
from opdock.operators.operator import Operator
from opdock.operators.planner import Planner, preference_of
from opdock.operators.selection import preferred_modes
from opdock.plugin import OpImplMode
from opdock.runtime.device import Device

Dump = Callable[[str], None]


def optimized(graph: Graph, passes: Iterable[Pass], target: Target, dump: Dump | None = None) -> Graph:
    """Return the graph after these passes. With `dump`, each result is checked and shown."""
    if dump:
        dump(f"== as traced\n{graph_text(graph)}\n")
    for each in passes:
        before, graph = graph, each(graph, target)
        if dump:
            verify(before, graph)
            name = getattr(each, "__name__", each)
            dump(
                f"== after {name}: no change\n"
                if graph is before
                else f"== after {name}\n{graph_text(graph)}\n"
            )
    return graph


def prefers_speed(device: Device) -> bool:
    """Return whether a device's mode would give up some accuracy for speed."""
    modes = preferred_modes(preference_of(device, None, None).mode)
    return modes.index(OpImplMode.HIGH_PERFORMANCE) < modes.index(OpImplMode.HIGH_PRECISION)


class DeviceCompiler:
    """Compiles one model's graphs for a device, and is the `Target` of their passes."""

    passes = PASSES

    def __init__(self, planner: Planner, stored: StoredWeights) -> None:
        self.planner = planner
        self._registry = planner.registry
        self.weights = Weights(planner, stored)
        self._revisions: dict[Operator, object] = {}
        """The revision of each operator that a pass has asked about, at that time."""

    def program(self, graph: Graph, table: SizeTable) -> Program:
        """Return the program of a graph that has been through the passes. This packs its weights."""
        return Program(graph, table, self.planner, self.weights, self)

    def is_current(self) -> bool:
        """Return whether no operator, kernel, tiling or shape rule that its programs rely on has changed."""
        for op, revision in self._revisions.copy().items():
            if op._definition.revision is not revision:
                return False
        return self.planner.is_current()

    def forget(self) -> None:
        """Let `is_current` speak only of the programs that are made from now on."""
        self._revisions, self.weights.kept = {}, {}
        self.planner.forget()

    @property
    def prefers_channels_last(self) -> bool:
        return self._registry.prefers_channels_last

    @property
    def prefers_speed(self) -> bool:
        return prefers_speed(self.planner.device)

    def is_overridden(self, op: Operator, dtype: np.dtype[Any]) -> bool:
        self._revisions.setdefault(op, op._definition.revision)
        has_own_formula = bool(op._definition.formula_mode(self.planner.device.impl_mode))
        return has_own_formula or self._registry.is_overridden(op._definition, dtype)

    def has_kernel(self, op: Operator, dtype: np.dtype[Any], attrs: Mapping[str, Any]) -> bool:
        self._revisions.setdefault(op, op._definition.revision)
        return self._registry.has_kernel(op._definition, dtype, attrs)

    def is_served_by_library(self, op: Operator, dtype: np.dtype[Any], attrs: Mapping[str, Any]) -> bool:
        return self._registry.is_served_by_library(
            op._definition, dtype, attrs, self.planner.device.impl_mode
        )

    def takes_chain(self, op: Operator, attrs: Mapping[str, Any], steps: Sequence[Step]) -> bool:
        return self._registry.takes_chain(op._definition, attrs, steps)

    def is_exact_in_bfloat16(self, constant: Value) -> bool:
        return self.weights.is_exact_in_bfloat16(constant)


class FormulaProgram:
    """A graph of fixed sizes that the host computes by its operators' formulas."""

    nbytes = 0
    tensors = ()

    def __init__(self, graph: Graph, mode: OpImplMode) -> None:
        self._graph = graph
        self._mode = mode

    def specialize(self, sizes: Sizes) -> "FormulaProgram":
        return self

    def run(self, values: Mapping[str, RunValue]) -> dict[str, RunValue]:
        """Return the outputs for these inputs."""
        given = {value: to_host(values[name]) for name, value in self._graph.inputs.items()}
        results = evaluate([*self._graph.outputs.values()], given, self._mode)
        return dict(zip(self._graph.outputs, results, strict=True))


class FormulaCompiler:
    """Leaves a graph to its operators' formulas, with nothing fused. It is the `Target` of its few passes."""

    passes = FORMULA_PASSES
    prefers_channels_last = prefers_speed = False

    def __init__(self, mode: OpImplMode) -> None:
        self._mode = mode

    def program(self, graph: Graph, table: SizeTable) -> FormulaProgram:
        return FormulaProgram(graph, self._mode)

    def is_overridden(self, op: Operator, dtype: np.dtype[Any]) -> bool:
        return bool(op._definition.formula_mode(self._mode))

    def has_kernel(self, op: Operator, dtype: np.dtype[Any], attrs: Mapping[str, Any]) -> bool:
        return True

    def is_served_by_library(self, op: Operator, dtype: np.dtype[Any], attrs: Mapping[str, Any]) -> bool:
        return False

    def takes_chain(self, op: Operator, attrs: Mapping[str, Any], steps: Sequence[Step]) -> bool:
        return False

    def is_exact_in_bfloat16(self, constant: Value) -> bool:
        return False
