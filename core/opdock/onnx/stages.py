"""Run a network in stages, split wherever a shape depends on data. Most networks are one stage."""

import hashlib
import itertools
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opdock.onnx.lower_shapes import DATA_DEPENDENT
from opdock.onnx.network import Network, Trace
from opdock.onnx.nodes import Node
from opdock.onnx.values import Value, constant
from opdock.operators.definition import Array, spec_of
from opdock.operators.operator import Operator

MAX_STAGES = 32
MAX_STAGE_BYTES = 2**30
"""Past either limit, the stages that were used longest ago are dropped."""


@dataclass(frozen=True)
class Executable:
    """Computes the outputs of a graph of values from its inputs' arrays."""

    run: Callable[[Mapping[str, Array]], Sequence[Array]]
    nbytes: int = 0


Compile = Callable[[Mapping[str, Value], Sequence[Value]], Executable]
RunOperator = Callable[[Operator, Sequence[Array], Mapping[str, Any]], Sequence[Array]]


@dataclass(frozen=True)
class _Stage:
    trace: Trace
    computed: list[str]
    executable: Executable


class Stages:
    """Each stage is compiled once for the shapes, and the shape-giving values, of it and all before it."""

    def __init__(self, network: Network, compile: Compile, run_operator: RunOperator) -> None:
        self._network = network
        self._compile = compile
        self._run_operator = run_operator
        self._stages: OrderedDict[object, _Stage] = OrderedDict()
        self._most_per_run = 1

    @property
    def is_empty(self) -> bool:
        return not self._stages

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        arrays, start, history = dict(inputs), 0, hashlib.blake2b()
        constants: dict[str, Value] = {}
        for count in itertools.count(1):
            self._most_per_run = max(self._most_per_run, count)
            history.update(repr([array.shape for array in arrays.values()]).encode())
            stage = self._stage(history.digest(), start, arrays, constants)
            trace = stage.trace
            arrays = dict(zip(stage.computed, stage.executable.run(arrays), strict=True))
            if trace.node is None:
                break
            constants = {name: value for name, value in trace.live.items() if name not in arrays}
            for name in trace.needed:
                constants[name] = constant(arrays.pop(name))
                history.update(f"{constants[name].key}".encode())
            start = trace.stop
            if not trace.needed:
                arrays |= self._run_node(trace.node, arrays)
                start += 1
        return arrays

    def _run_node(self, node: Node, arrays: Mapping[str, Array]) -> dict[str, Array]:
        results = self._run_operator(
            DATA_DEPENDENT[node.op_type], [arrays[name] for name in node.inputs], node.attrs
        )
        return {name: result for name, result in zip(node.outputs, results, strict=False) if name}

    def _stage(
        self, key: bytes, start: int, arrays: Mapping[str, Array], constants: Mapping[str, Value]
    ) -> _Stage:
        if key not in self._stages:
            inputs = {name: Value(spec_of(array)) for name, array in arrays.items()}
            trace = self._network.trace(start, {**constants, **inputs})
            # Constants stay constants for later stages, unless their arrays are wanted now.
            wanted = trace.live if trace.node is None else () if trace.needed else trace.node.inputs
            computed = [name for name, value in trace.live.items() if not value.key or name in wanted]
            self._stages[key] = _Stage(
                trace, computed, self._compile(inputs, [trace.live[name] for name in computed])
            )
            while len(self._stages) > self._most_per_run and self._holds_too_much():
                self._stages.popitem(last=False)
        self._stages.move_to_end(key)
        return self._stages[key]

    def _holds_too_much(self) -> bool:
        nbytes = sum(stage.executable.nbytes for stage in self._stages.values())
        return len(self._stages) > MAX_STAGES * self._most_per_run or nbytes > MAX_STAGE_BYTES
