"""A worker is a stream and an arena, for one run at a time. Threads that share a model each take one."""

import math
import operator
import threading
import time
from collections.abc import Callable, Mapping, Set
from typing import Any

import numpy as np

from opdock.graph.programs.arena import aligned, bucket, plan_offsets
from opdock.graph.programs.program import Port, Program, Specialization
from opdock.graph.programs.sharing import shared_with_device
from opdock.graph.running.rebinding import Rebinder
from opdock.graph.running.values import Cache, HostConstant, RunValue, past_capacity
from opdock.operators.definition import Array
from opdock.plugin import ALIGNMENT, Binding, OutOfMemoryError, ParameterKind, TensorSpec
from opdock.plugin.errors import TimeoutError
from opdock.runtime.device import Device
from opdock.runtime.execution.chain import JoinedBatches
from opdock.runtime.execution.executable import BoundExecutable
from opdock.runtime.memory import transfers
from opdock.runtime.streams.stream import Stream
from opdock.runtime.support.weak import WeakKeys
from opdock.runtime.tensors.tensor import Tensor

NewOutput = Callable[[TensorSpec], Array]
"""Gives the host's memory that a large output is computed into."""


class _Layout:
    """A program's buffers in one worker's arena. It serves all sizes that fit its rooms."""

    def __init__(self, program: Program, rooms: list[int]) -> None:
        self.rooms = rooms
        self.offsets, self.nbytes = plan_offsets(program.events, rooms)
        self.bindings: list[Any] = []
        """The binding of each slot, once the layout has an arena."""
        self.specialization: Specialization | None = None
        """The sizes that it served last, for which the fields below hold."""
        self.inputs: list[Any] = []
        self.outputs: list[Any] = []
        """Each port's place in the arena, as an array if the host can address it, or None if it is large."""
        self.has_mapped_outputs = False
        """Whether every output has such an array."""
        self.is_oversized = False
        """Whether these sizes would fit a much smaller arena."""
        self.bound: BoundExecutable | None = None
        self.rebinder: Rebinder | None = None
        """It serves the runs that bring memory of their own, whatever their sizes."""


class Worker:
    """Runs programs on a stream of its own. All of them take turns in one arena, which only grows."""

    def __init__(self, device: Device, new_output: NewOutput) -> None:
        self.device = device
        self._new_output = new_output
        self.stream = Stream(device, is_private=True)
        self.lock = threading.Lock()
        """The run that has the worker holds this, so that closing the model can wait for it."""
        self.timeout: float | None = None
        self.is_oversized = False
        """Whether its last run would have fitted a much smaller arena."""
        self._deadline = math.inf
        self._has_borrowed = False
        self._arena: Tensor | None = None
        self._mapped: Array | None = None
        self._layouts: WeakKeys[Program, _Layout] = WeakKeys()

    @property
    def nbytes(self) -> int:
        """The size of its arena."""
        return 0 if (arena := self._arena) is None else arena._spec.shape[0]

    def begin(self, timeout: float | None) -> None:
        """Start a run that may take so many seconds."""
        self.timeout, self._deadline = timeout, time.monotonic() + (timeout or math.inf)
        self.is_oversized = True

    def finish(self) -> bool:
        """End a run however it went, and return whether the worker can take another at once.

        It cannot while cancelled work is still in its last block, which may take any time.
        """
        timeline = self.stream._timeline
        if not timeline.is_idle:
            timeline.cancel()
            return False
        timeline.forget_failure()
        if self._has_borrowed:
            self.device._context.pool.collect()  # which would otherwise keep the caller's arrays
            self._has_borrowed = False
        # A run writes all that it reads of the arena, so an earlier failure there is of no concern.
        if self._arena is not None and (lease := self._arena._lease()).damage:
            lease.set_damage(())
        return True

    def release(self) -> None:
        """Give its memory back."""
        self._layouts.clear()
        self._arena = self._mapped = None

    def check_time(self) -> None:
        """Raise TimeoutError if the run's time is up, and cancel its work."""
        if self.timeout and time.monotonic() >= self._deadline:
            self.stream._timeline.cancel()
            raise TimeoutError(
                f"the model did not finish within its timeout of {self.timeout} s, and the run was "
                "cancelled; allow longer, or give smaller inputs"
            )

    def synchronize(self) -> None:
        """Wait for the queued work, and raise its failure, or TimeoutError."""
        timeline = self.stream._timeline
        while self.timeout and not timeline.wait(timeline.tail(), max(self._deadline - time.monotonic(), 0)):
            self.check_time()
        self.stream.synchronize()

    def run(
        self, program: Program, sized: Specialization, values: Mapping[str, RunValue], on_host: Set[str]
    ) -> dict[str, RunValue]:
        """Run a program on these values, and return its outputs. Those not in `on_host` may be tensors."""
        layout = self._layout_of(program, sized)
        self.is_oversized &= layout.is_oversized
        given: list[Any] = [*map(values.__getitem__, program.input_names), *sized.feeds]
        run_bindings: dict[int, Binding] = {}
        results: dict[str, RunValue] = {}
        lengths = self._add_cache_rows(program, sized, given, run_bindings, results)
        is_profiled = self.device._context.profiler  # then copies go the long way, which records them
        for port, place, value in zip(program.inputs, layout.inputs, given, strict=True):
            if type(place) is np.ndarray is type(value) and not is_profiled:
                place[...] = value
            elif port and type(value) is Cache:
                run_bindings[port.slot] = value.memory.binding
            elif port:
                self._bind_input(port, place, value, layout, run_bindings)
        copies_all_out = layout.has_mapped_outputs and not is_profiled and program.output_set <= on_host
        targets = {} if copies_all_out else self._bind_outputs(program, sized, layout, on_host, run_bindings)

        for cache, length in lengths:
            cache.memory.length = length
        self._submit(program, sized, layout, run_bindings)
        self.synchronize()

        if copies_all_out:
            results.update(zip(program.output_names, map(np.ndarray.copy, layout.outputs), strict=True))
            return results
        for (name, port, number, is_sizes), place in zip(program.outputs, layout.outputs, strict=True):
            result: Any = targets.get(port.slot) if number is None else given[number]
            if result is None:
                is_array = type(place) is np.ndarray and not is_profiled
                result = place.copy() if is_array else self._in_arena(port, sized, layout).numpy()
            result = _as_output(result, port, port.shape_in(sized.sizes), is_given=number is not None)
            results[name] = HostConstant(result) if is_sizes else result
        return results

    def _submit(
        self, program: Program, sized: Specialization, layout: _Layout, run_bindings: dict[int, Binding]
    ) -> None:
        """Queue the program. If it uses nothing but the arena and its constants, it is bound only once."""
        timeline = self.stream._timeline
        self._has_borrowed |= bool(run_bindings)
        if run_bindings and isinstance(chain := sized.executable, JoinedBatches):
            layout.rebinder = layout.rebinder or Rebinder(program.table_slots, layout.bindings)
            bound_once = layout.rebinder.bind(chain, run_bindings)
            timeline.submit(chain, bound_once.bindings, b"", bound_once)
            return
        if run_bindings:
            by_slot = layout.bindings.copy()
            for slot, binding in run_bindings.items():
                by_slot[slot] = binding
            timeline.submit(sized.executable, [*map(by_slot.__getitem__, program.table_slots)])
            return
        if not (bound := layout.bound):
            table = [*map(layout.bindings.__getitem__, program.table_slots)]
            bound = layout.bound = BoundExecutable(sized.executable, table)
        timeline.submit(bound.executable, bound.bindings, b"", bound)

    # The arena

    def _layout_of(self, program: Program, sized: Specialization) -> _Layout:
        layout = self._layouts.get(program)
        if layout and layout.specialization is sized:
            return layout
        if not layout or not all(map(operator.le, sized.needs, layout.rooms)):
            earlier, layout = layout.rooms if layout else [0] * len(sized.needs), None
            layout = self._new_layout(program, sized, earlier)
        layout.specialization = layout.bound = None

        def place_of(port: Port | None) -> Any:
            if port is None or port.slot not in layout.offsets:
                return None
            shape = port.shape_in(sized.sizes)
            if math.prod(shape) * port.dtype.itemsize >= program.shared_bytes:
                return None
            if self._mapped is None:
                return self._in_arena(port, sized, layout)
            return np.ndarray(shape, port.dtype, self._mapped, layout.offsets[port.slot])

        layout.inputs = [*map(place_of, program.inputs)]
        layout.outputs = [place_of(x.port if x.given is None else None) for x in program.outputs]
        layout.has_mapped_outputs = all(type(place) is np.ndarray for place in layout.outputs)
        # A bucket is less than twice the size that it was made for.
        is_loose = sum(layout.rooms) > 2 * (sum(sized.needs) + ALIGNMENT * len(sized.needs))
        layout.is_oversized = is_loose or self.nbytes > 2 * layout.nbytes
        layout.specialization = sized
        return layout

    def _new_layout(self, program: Program, sized: Specialization, earlier: list[int]) -> _Layout:
        """Plan for a bucket with these sizes and all earlier ones, or if memory is short, for these."""
        rooms = [
            max(room, bucket(need) if varies else aligned(need))
            for room, need, varies in zip(earlier, sized.needs, program.varies, strict=True)
        ]
        try:
            layout = self._with_arena(_Layout(program, rooms))
        except OutOfMemoryError:
            layout = self._with_arena(_Layout(program, [*map(aligned, sized.needs)]))
        assert self._arena is not None
        base, _, lease = self._arena._binding(ParameterKind.INOUT)
        layout.bindings = program.fixed_bindings.copy()
        for slot, offset in layout.offsets.items():
            layout.bindings[slot] = base, offset, lease
        self._layouts[program] = layout
        return layout

    def _with_arena(self, layout: _Layout) -> _Layout:
        if layout.nbytes > self.nbytes:
            context, had_arena = self.device._context, self._arena is not None
            self.release()
            if had_arena:
                context.pool.trim()  # nothing else will be of the old one's size
            arena = self.device.empty(layout.nbytes, np.uint8)
            mapped = (
                None if context.observer else transfers.mapped(context, arena._region(ParameterKind.INOUT))
            )
            self._arena, self._mapped = arena, mapped
        return layout

    def _in_arena(self, port: Port, sized: Specialization | None, layout: _Layout) -> Tensor:
        assert self._arena is not None
        assert sized
        return self._arena._view(
            layout.offsets[port.slot], TensorSpec(port.shape_in(sized.sizes), port.stored_dtype)
        )

    # Memory that a run brings

    def _bind_input(
        self, port: Port, place: Any, value: Any, layout: _Layout, run_bindings: dict[int, Binding]
    ) -> None:
        if isinstance(value, Tensor):
            run_bindings[port.slot] = value._binding(ParameterKind.IN)
        elif place is not None:
            self.device.copy(self._in_arena(port, layout.specialization, layout), _as_stored(value, port))
        else:
            value = _as_stored(value, port)
            shared = shared_with_device(self.device, value)
            tensor = self.device.tensor(value) if shared is None else shared
            run_bindings[port.slot] = tensor._binding(ParameterKind.IN)

    def _bind_outputs(
        self,
        program: Program,
        sized: Specialization,
        layout: _Layout,
        on_host: Set[str],
        run_bindings: dict[int, Binding],
    ) -> dict[int, Array | Tensor]:
        """Give their own memory to outputs that are large or stay on the device, and return it by slot."""
        targets: dict[int, Array | Tensor] = {}
        for (name, port, number, _), place in zip(program.outputs, layout.outputs, strict=True):
            goes_to_host = name in on_host or port.dtype != port.stored_dtype
            if (place is not None and goes_to_host) or number is not None or port.slot in targets:
                continue
            spec, tensor = TensorSpec(port.shape_in(sized.sizes), port.dtype), None
            if goes_to_host:
                targets[port.slot] = array = self._new_output(spec)
                tensor = shared_with_device(self.device, _as_stored(array, port))
            if tensor is None:
                targets[port.slot] = tensor = self.device.empty(spec.shape, port.stored_dtype)
            run_bindings[port.slot] = tensor._binding(ParameterKind.OUT)
        return targets

    def _add_cache_rows(
        self,
        program: Program,
        sized: Specialization,
        given: list[Any],
        run_bindings: dict[int, Binding],
        results: dict[str, RunValue],
    ) -> list[tuple[Cache, int]]:
        """Bind each cache's new rows behind its old ones, and return each cache with its new length."""
        lengths = []
        for number, rows_slot, new_length, outputs in program.cache_appends:
            cache, length = given[number], sized.sizes[new_length]
            memory = cache.memory
            if length > memory.capacity:
                raise past_capacity(program.input_names[number], length, memory.capacity)
            base, _, lease = memory.binding
            run_bindings[rows_slot] = base, memory.row_bytes * cache.length, lease
            for name in outputs:
                results[name] = Cache(memory, length)
            lengths.append((cache, length))
        return lengths


def _as_stored(array: Array, port: Port) -> Array:
    """Return a port's array in the dtype that the device holds it in, without a copy."""
    return array if port.dtype == port.stored_dtype else array.view(port.stored_dtype)


def _as_output(memory: Any, port: Port, shape: tuple[int, ...], *, is_given: bool) -> Any:
    """Return an output, from the array, tensor or cache that it lies in, which may have another spec.

    An output of a dtype that no tensor holds is always an array. One that `is_given` lies in an input or a
    feed, and is always a view, so that it does not seem to own that memory.
    """
    if isinstance(memory, Cache):  # the output may include the rows that the run has added
        memory = memory.memory.tensor
    if not is_given and memory.shape == shape and memory.dtype == port.dtype:
        return memory
    if isinstance(memory, Tensor):
        memory = memory._view(0, TensorSpec(shape, port.stored_dtype))
        if port.dtype == port.stored_dtype:
            return memory
        memory = memory.numpy()
    return memory.reshape(shape).view(port.dtype)
