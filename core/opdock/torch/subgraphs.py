"""Run a subgraph on a device, with the module's weights packed once for all of its graphs."""

import weakref
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from opdock.graph.running.executor import Executor
from opdock.graph.running.progress import compile_progress
from opdock.graph.running.values import HostConstant, to_host
from opdock.operators.planner import Planner
from opdock.plugin import LaunchError
from opdock.runtime.device import Device
from opdock.runtime.loading.handles import KernelHandle
from opdock.runtime.loading.loader import Loader
from opdock.runtime.support.weak import WeakValues
from opdock.torch.importer import FxEntry, results_of
from opdock.torch.lowering.indexing import NEGATIVE_INDEX_NOTE
from opdock.torch.tensors import as_array, as_own_tensor, empty_in_torch, inverse, memory_order
from opdock.torch.weights import Watch, Weight, can_be_a_weight, weakly

MAX_WASTED_COMPILATIONS = 3
"""A tensor that has changed right after so many compilations is state, and is an input from then on."""


class Runtime:
    """What all subgraphs on one device share: the packed weights, the kernels and the arenas."""

    def __init__(self, device: Device) -> None:
        loader = Loader(KernelHandle(device), loaded={}, while_loading=lambda: compile_progress(None))
        self.executor = Executor(Planner(device, loader), new_output=empty_in_torch)
        self._weights: dict[object, Weight] = {}

    def weight_for(self, tensor: torch.Tensor) -> Weight:
        """Return the constant for a tensor as it is now."""
        key = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        if (weight := self._weights.get(key)) and weight.is_unchanged():
            return weight
        if weight:
            weight.expire()
        self._weights[key] = weight = Weight(tensor)
        weight.on_expiry[None] = weakly(self._forget, key, weight.key)
        return weight

    def _forget(self, key: object, name: str) -> None:
        self._weights.pop(key, None)
        self.executor.weights.kept.pop(name, None)


_runtimes: WeakValues[int, Runtime] = WeakValues()


def runtime_of(device: Device) -> Runtime:
    """Return a device's runtime, which lives for as long as torch keeps a graph that uses it."""
    _runtimes[id(device)] = runtime = _runtimes.get(id(device)) or Runtime(device)
    return runtime


class _WithWeights(FxEntry):
    """A subgraph for the weights of one module. torch uses one graph for all modules that are alike."""

    def __init__(self, graph: fx.Graph, weights: dict[int, Weight], args: Sequence[Any]) -> None:
        inputs = graph.find_nodes(op="placeholder")
        super().__init__(graph, {inputs[position]: each.value for position, each in weights.items()})
        self.weights = weights
        self.watch = Watch(weights, args)
        self.inputs = [
            (position, node.name, _unusual_order(node))
            for position, node in enumerate(inputs)
            if position not in weights
        ]
        self.is_reused = False


class Subgraph(torch.nn.Module):
    """Takes the place of a partition's module, and runs its graph on opdock.

    Args:
        graph: The partition.
        weight_positions: Which of its inputs are parameters, buffers or constants that it does not write to.
        runtime: Where it runs.
    """

    def __init__(self, graph: fx.Graph, weight_positions: Collection[int], runtime: Runtime) -> None:
        super().__init__()
        self._graph = graph
        self._runtime = runtime
        self._weight_positions = sorted(weight_positions)
        examples = [node.meta["val"] for node in graph.find_nodes(op="placeholder")]
        self._resizable = [x for x in self._weight_positions if has_free_symbols(examples[x])]
        self._entries: dict[tuple[object, ...], _WithWeights] = {}
        self._wasted = Counter[int]()
        self._results = [
            (isinstance(x.meta["val"], torch.Tensor), _unusual_order(x)) for x in results_of(graph)
        ]
        self._returns_tuple = isinstance(graph.output_node().args[0], tuple | list)
        weakref.finalize(self, _drop_all, runtime.executor, self._entries).atexit = False

    def forward(self, *args: Any) -> Any:
        """Return the partition's results, each in new memory."""
        entry = self._entry_for(args)
        given = {name: _as_input(args[position], order) for position, name, order in entry.inputs}
        try:
            values = self._runtime.executor.run(entry, given, entry.outputs)
        except LaunchError as error:
            if "out of range" in str(error):
                error.add_note(NEGATIVE_INDEX_NOTE)
            raise
        results = [
            _in_own_order(as_own_tensor(to_host(value)), order) if is_tensor else to_host(value).item()
            for value, (is_tensor, order) in zip(values, self._results, strict=True)
        ]
        return results if self._returns_tuple else results[0]

    def _entry_for(self, args: Sequence[Any]) -> _WithWeights:
        if (entry := self._entries.get(self._addresses_in(args))) is None:
            return self._new_entry(args)
        if entry.watch.sees_a_change(args):
            if changed := [each for each in entry.weights.values() if not each.is_unchanged()]:
                for each in changed:
                    each.expire()
                return self._new_entry(args)
            entry.watch = Watch(entry.weights, args)
        entry.is_reused = True
        return entry

    def _addresses_in(self, args: Sequence[Any]) -> tuple[object, ...]:
        """Return where a call's weights lie. torch's own guards fix all else of them but dynamic sizes."""
        addresses = [args[position].data_ptr() for position in self._weight_positions]
        return *addresses, *[(args[position].shape, args[position].stride()) for position in self._resizable]

    def _new_entry(self, args: Sequence[Any]) -> _WithWeights:
        positions = [x for x in self._weight_positions if self._wasted[x] < MAX_WASTED_COMPILATIONS]
        if positions != self._weight_positions:
            _drop_all(self._runtime.executor, self._entries)
            self._weight_positions = positions
        weights = {x: self._runtime.weight_for(args[x]) for x in positions if can_be_a_weight(args[x])}
        key = self._addresses_in(args)
        self._entries[key] = entry = _WithWeights(self._graph, weights, args)
        for position, weight in weights.items():
            weight.on_expiry[entry] = weakly(self._expire, key, position)
        return entry

    def _expire(self, key: tuple[object, ...], position: int) -> None:
        """Drop an entry, since the weight at this position has changed or is gone."""
        if entry := self._entries.pop(key, None):
            _drop(self._runtime.executor, entry)
            if not entry.is_reused:
                self._wasted[position] += 1


def _drop_all(executor: Executor, entries: dict[tuple[object, ...], _WithWeights]) -> None:
    while entries:
        _drop(executor, entries.popitem()[1])


def _drop(executor: Executor, entry: _WithWeights) -> None:
    executor.variants.by_entry.pop(entry, None)
    for weight in entry.weights.values():
        weight.on_expiry.pop(entry, None)


def _unusual_order(node: fx.Node) -> tuple[int, ...] | None:
    """Return the order of a tensor's axes in memory, or None if that is their own, or it is no tensor."""
    example = node.meta["val"]
    order = memory_order(example) if isinstance(example, torch.Tensor) else ()
    return None if order == tuple(range(len(order))) else order


def _as_input(given: Any, order: tuple[int, ...] | None) -> Any:
    if isinstance(given, torch.Tensor):
        return as_array(given.permute(order) if order else given)
    return HostConstant(np.array(given))


def _in_own_order(tensor: torch.Tensor, order: tuple[int, ...] | None) -> torch.Tensor:
    return tensor.permute(inverse(order)) if order else tensor
