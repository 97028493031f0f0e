"""One run of a model: its segments in turn, with what each graph break does between them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from opdock.graph.running.segments import EntryPoint, Environment
from opdock.graph.running.values import RunValue, to_host
from opdock.graph.running.variants import Variant, VariantCache
from opdock.graph.running.worker import Worker
from opdock.operators.dispatch import input_bindings
from opdock.operators.operator import Operator
from opdock.operators.planner import Planner
from opdock.plugin import LaunchError
from opdock.runtime.execution.commands import Label
from opdock.runtime.tensors.tensor import Tensor

HostAction = Callable[[], list[RunValue]]
MAX_TRIAL_SEGMENTS = 2048
"""A trial ends after so many segments, each turn of a loop being at least one."""


class Run:
    """What a graph break's action can ask for. Here the host computes everything, by the formulas."""

    def __init__(self, variants: VariantCache, state: dict[object, Any]) -> None:
        self.state = state
        """What a front end keeps from one run of its model to the next, such as its random generators."""
        self.tracing = variants.tracing
        self._variants = variants

    def execute(
        self, entry: EntryPoint, given: Mapping[str, RunValue], on_host: Collection[str] = ()
    ) -> list[RunValue]:
        """Run a program from an entry point to its end, and return its outputs in order.

        `on_host` names the outputs that the host will read. The others may stay on the device.
        """
        values: Environment = dict(given)
        on_host = frozenset(on_host)
        while True:
            variant, specialization = self._variants.find(entry, values)
            graph_break = variant.graph_break
            wanted = on_host.union(graph_break.reads_on_host) if graph_break else on_host
            values.update(self._run_program(variant, specialization, values, wanted))
            values.update(variant.constants)
            if variant.aliases:
                values.update({name: values[source] for name, source in variant.aliases.items()})
            if not graph_break:
                return [*map(values.get, entry.outputs)]
            values.update(graph_break.action(self, values))
            for name in graph_break.dead:
                values.pop(name, None)
            entry = graph_break.resume

    def call_operator(
        self, op: Operator, inputs: Sequence[RunValue], attrs: Mapping[str, Any], node: str
    ) -> Sequence[RunValue]:
        """Return the outputs of an operator whose shapes depend on the data."""
        results = op.formula(*map(to_host, inputs), **attrs)
        return results if isinstance(results, tuple) else [results]

    def fall_back(self, action: HostAction, name: str, label: Label, reason: str) -> list[RunValue]:
        """Return what an action computes on the host, for a node that has no kernel for this reason."""
        try:
            return action()
        except MemoryError:
            raise
        except Exception as error:
            raise LaunchError(f"{name} failed: {type(error).__name__}: {error}") from error

    def _run_program(
        self, variant: Variant, specialization: Any, values: Environment, on_host: frozenset[str]
    ) -> Environment:
        return variant.program.run(values) if variant.program else {}


class DeviceRun(Run):
    """A run on a worker of a device."""

    def __init__(
        self, variants: VariantCache, state: dict[object, Any], planner: Planner, worker: Worker
    ) -> None:
        super().__init__(variants, state)
        self._planner = planner
        self._worker = worker

    def call_operator(
        self, op: Operator, inputs: Sequence[RunValue], attrs: Mapping[str, Any], node: str
    ) -> Sequence[RunValue]:
        device, timeline = self._worker.device, self._worker.stream._timeline
        tensors = [x if x is None or isinstance(x, Tensor) else device.tensor(to_host(x)) for x in inputs]
        prepared = self._planner.prepare(op._definition, tensors, attrs)
        results = prepared.submit(device, input_bindings(tensors), None, timeline, node=node)
        self._worker.synchronize()
        return results if isinstance(results, tuple) else [results]

    def fall_back(self, action: HostAction, name: str, label: Label, reason: str) -> list[RunValue]:
        op_type = label.op_type or name
        self._planner.permit_fallback(
            op_type, lambda: f"no kernel serves {name}, since {reason}", label.kernel
        )
        results: list[RunValue] = []
        # Its values go beside the host call, since ext info cannot describe them all.
        self._worker.stream._timeline.call(
            name, lambda task: results.extend(action()), fallback=op_type, label=label
        )
        self._worker.synchronize()
        return results

    def _run_program(
        self, variant: Variant, specialization: Any, values: Environment, on_host: frozenset[str]
    ) -> Environment:
        self._worker.check_time()
        return self._worker.run(variant.program, specialization, values, on_host) if variant.program else {}


class EndOfTrialError(Exception):
    """A trial has run as many segments as it may."""


class TrialRun(DeviceRun):
    """A run on made-up inputs, only to learn which kernels it needs. On those, a loop may never end.

    It has a state of its own, so that it draws none of the model's random numbers.
    """

    def __init__(self, variants: VariantCache, planner: Planner, worker: Worker) -> None:
        super().__init__(variants, {}, planner, worker)
        self._segments = 0

    def _run_program(
        self, variant: Variant, specialization: Any, values: Environment, on_host: frozenset[str]
    ) -> Environment:
        self._segments += 1
        if self._segments > MAX_TRIAL_SEGMENTS:
            raise EndOfTrialError
        return super()._run_program(variant, specialization, values, on_host)
