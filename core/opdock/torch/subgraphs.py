"""Run a subgraph on a device, with the module's weights packed once for all of its graphs."""

import threading
import weakref
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from opdock.graph.ir.building import inverse_permutation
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
from opdock.torch.tensors import as_array, as_own_tensor, empty_in_torch, memory_order
from opdock.torch.weights import ChangeDetector, Weight, can_be_a_weight, weakly

MAX_QUICK_CHANGES, QUICK_CHANGE_CALLS = 3, 8
"""A tensor that has changed so often, each time within so many calls, is state, and becomes an input."""
MAX_MODULES = 1024
"""A subgraph keeps the compiled form for so many modules' weights, and drops the oldest for another."""


class SharedExecutor:
    """What all subgraphs on one device share: the packed weights, the kernels and the arenas."""

    def __init__(self, device: Device) -> None:
        loader = Loader(KernelHandle(device), loaded={}, while_loading=lambda: compile_progress(None))
        self.executor = Executor(Planner(device, loader), new_output=empty_in_torch)
        self.lock = threading.RLock()
        """Threads hold this to find out which weights have changed, and to make new ones."""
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


_shared_executors: WeakValues[int, SharedExecutor] = WeakValues()


def shared_executor_of(device: Device) -> SharedExecutor:
    """Return the executor of a device, which lives for as long as torch keeps a graph that uses it."""
    _shared_executors[id(device)] = shared = _shared_executors.get(id(device)) or SharedExecutor(device)
    return shared


class _WithWeights(FxEntry):
    """A subgraph for the weights of one module. torch uses one graph for all modules that are alike."""

    def __init__(self, graph: fx.Graph, weights: dict[int, Weight], args: Sequence[Any]) -> None:
        inputs = graph.find_nodes(op="placeholder")
        super().__init__(graph, {inputs[position]: each.value for position, each in weights.items()})
        self.weights = weights
        self.detector = ChangeDetector(weights, args)
        self.inputs = [
            (position, node.name, _unusual_order(node))
            for position, node in enumerate(inputs)
            if position not in weights
        ]


class Subgraph(torch.nn.Module):
    """Takes the place of a partition's module, and runs its graph on opdock.

    Args:
        graph: The partition.
        weight_positions: Which of its inputs are parameters, buffers or constants that it does not write to.
        shared: Where it runs.
    """

    def __init__(self, graph: fx.Graph, weight_positions: Collection[int], shared: SharedExecutor) -> None:
        super().__init__()
        self._graph = graph
        self._shared = shared
        self._weight_positions = sorted(weight_positions)
        examples = [node.meta["val"] for node in graph.find_nodes(op="placeholder")]
        self._resizable = [x for x in self._weight_positions if has_free_symbols(examples[x])]
        self._entries: dict[tuple[object, ...], _WithWeights] = {}
        self._quick_changes = Counter[int]()
        self._last_weights: dict[int, tuple[int, str]] = {}
        """The address and the key of each weight of the newest entry, by position."""
        self._calls_since_compiling = 0
        self._results = [
            (isinstance(x.meta["val"], torch.Tensor), _unusual_order(x)) for x in results_of(graph)
        ]
        self._returns_tuple = isinstance(graph.output_node().args[0], tuple | list)
        weakref.finalize(self, _drop_all, shared.executor, self._entries).atexit = False

    def forward(self, *args: Any) -> Any:
        """Return the partition's results, each in new memory."""
        entry = self._entry_for(args)
        given = {name: _as_input(args[position], order) for position, name, order in entry.inputs}
        try:
            values = self._shared.executor.run(entry, given, entry.outputs)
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
        self._calls_since_compiling += 1
        entry = self._entries.get(self._addresses_in(args))
        if entry and not entry.detector.sees_a_change(args):
            return entry
        with self._shared.lock:
            if (entry := self._entries.get(self._addresses_in(args))) is None:
                return self._new_entry(args)
            if changed := [each for each in entry.weights.values() if not each.is_unchanged()]:
                for each in changed:
                    each.expire()
                return self._new_entry(args)
            entry.detector = ChangeDetector(entry.weights, args)
            return entry

    def _addresses_in(self, args: Sequence[Any]) -> tuple[object, ...]:
        """Return where a call's weights lie. torch's own guards fix all else of them but dynamic sizes."""
        addresses = [args[position].data_ptr() for position in self._weight_positions]
        return *addresses, *[(args[position].shape, args[position].stride()) for position in self._resizable]

    def _new_entry(self, args: Sequence[Any]) -> _WithWeights:
        weights = {
            x: self._shared.weight_for(args[x]) for x in self._weight_positions if can_be_a_weight(args[x])
        }
        if state := self._positions_of_state(weights, args):
            _drop_all(self._shared.executor, self._entries)
            self._weight_positions = [x for x in self._weight_positions if x not in state]
            weights = {position: each for position, each in weights.items() if position not in state}
        if len(self._entries) >= MAX_MODULES:
            self._drop_entry(next(iter(self._entries.copy())))
        key = self._addresses_in(args)
        self._entries[key] = entry = _WithWeights(self._graph, weights, args)
        for weight in weights.values():
            weight.on_expiry[entry] = weakly(self._drop_entry, key)
        return entry

    def _positions_of_state(self, weights: dict[int, Weight], args: Sequence[Any]) -> set[int]:
        """Count the weights that differ from the last entry's, and return those that do so too often."""
        old, self._last_weights = (
            self._last_weights,
            {x: (args[x].data_ptr(), weights[x].key) for x in weights},
        )
        calls, self._calls_since_compiling = self._calls_since_compiling, 0
        changed = [x for x, now in self._last_weights.items() if old.get(x, now) != now]
        parameters = [x for x in weights if isinstance(args[x], torch.nn.Parameter)]
        is_another_module = parameters and all(
            x in changed and old[x][0] != args[x].data_ptr() for x in parameters
        )
        if calls <= QUICK_CHANGE_CALLS and not is_another_module:
            self._quick_changes.update(changed)
        return {x for x in weights if self._quick_changes[x] >= MAX_QUICK_CHANGES}

    def _drop_entry(self, key: tuple[object, ...]) -> None:
        if entry := self._entries.pop(key, None):
            _drop(self._shared.executor, entry)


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
    # Once detached, it counts as no view.
    return tensor.permute(inverse_permutation(order)).detach() if order else tensor
