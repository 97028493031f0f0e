"""A model's state, kept on its device from one step to the next."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from opdock.graph.decoders import is_encoder_cache
from opdock.graph.ir.host_memory import host_memory_errors
from opdock.graph.loaded import LoadedModel
from opdock.graph.running.values import (
    Cache,
    CacheMemory,
    PastCapacityError,
    RunValue,
    as_arrays,
    owned,
    past_capacity,
    spec_of_value,
    to_host,
)
from opdock.graph.signature import require_shape
from opdock.graph.size_ranges import SizeRanges
from opdock.graph.state import (
    Carried,
    carried_values,
    check_first_step,
    check_mask,
    initial_shape,
    likely_mistake,
)
from opdock.plugin import ArgumentError, LaunchError, OutOfMemoryError, ParameterKind, TensorSpec
from opdock.runtime.tensors.specs import is_tensor_dtype
from opdock.runtime.tensors.tensor import Tensor


class Session:
    """Runs a model step by step, and feeds some outputs of each step to the next. `Model.session` opens one.

    A step that fails or times out leaves the state as it was, and an interrupted one is whole or undone.
    Threads that share a session take turns, and the sessions of one model run at once. `copy.copy` forks one.
    """

    def __init__(self, model: LoadedModel, capacity: int | None, carry: Mapping[str, str] | None) -> None:
        is_count = isinstance(capacity, int | np.integer) and not isinstance(capacity, bool)
        if capacity is not None and not (is_count and capacity > 0):
            raise ArgumentError(f"capacity is {capacity!r}; give the most positions that the state may have")
        self._carried = self._carried_at_first = carried_values(model.interface, carry, capacity is not None)
        if capacity is None and (growing := [x.input for x in self._carried if x.growing_axis is not None]):
            raise ArgumentError(
                f"the state {growing[0]!r} grows with each step; give the most positions, as in capacity=2048"
            )
        self._model = model
        self._capacity = int(capacity or 0)
        self._input_names = {each.input for each in self._carried}
        self._carried_outputs = tuple(each.output for each in self._carried)
        others = [name for name in model.interface.outputs if name not in self._carried_outputs]
        self._usual_outputs = tuple(others or model.interface.outputs)
        self._state: dict[str, RunValue] = {}
        self._memories: dict[str, CacheMemory] = {}
        self._is_closed = False
        self._lock = threading.Lock()
        model.sessions[id(self)] = self

    @property
    def length(self) -> int:
        """How many positions its growing state has, which for a decoder is the number of tokens so far."""
        state = self._state
        return max([_length_of(state.get(x.input), x.growing_axis) for x in self._carried], default=0)

    def run(
        self, inputs: Mapping[str, Any], *, outputs: Iterable[str] | None = None, timeout: float | None = None
    ) -> dict[str, Any]:
        """Run one step.

        Args:
            inputs: What `Model.run` takes, without the carried inputs. One that is given replaces that state.
            outputs: The names of the outputs to return. By default those are all that are not carried, or if
                every output is carried, all of them.
            timeout: The most seconds that the step may take.

        Returns:
            New arrays by the name of each output.

        Raises:
            ArgumentError: If the inputs do not fit, the step would pass the capacity, or it is closed.
            TimeoutError: If the time ran out.
            LaunchError: If the step fails on the device.
        """
        model = self._model
        wanted = self._usual_outputs if outputs is None else model.interface.output_names(outputs)
        given = model.checked(inputs, self._input_names)
        with host_memory_errors("run the model"), self._lock:
            self._check_open()
            values = {**given, **{x.input: self._state_before(x, given) for x in self._carried}}
            first = self._carried[0]
            check_mask(first, _length_of(values[first.input], first.growing_axis), model.interface, given)
            names = tuple(dict.fromkeys((*wanted, *self._carried_outputs)))
            in_order = self._step(values, names, wanted, timeout)
            arrays, results = as_arrays(wanted, in_order), dict(zip(names, in_order, strict=True))
            if not self._state:
                self._check_first_step(given, values, results)
            # All are moved out of harm's way first, since keeping one may write over a cache.
            detached = [_detached(results[x.output], values[x.input], values) for x in self._carried]
            carried = [
                x if x.possible_axis is None else x.after_step(*map(spec_of_value, (values[x.input], result)))
                for x, result in zip(self._carried, detached, strict=True)
            ]
            state = {
                x.input: self._state_after(x, result, values[x.input])
                for x, result in zip(carried, detached, strict=True)
            }
            self._carried, self._state = carried, state
            return arrays

    def reset(self) -> None:
        """Forget the state, so that the next step starts afresh, at any batch size. Its memory is kept."""
        self._model.device._context.check_open()
        with self._lock:
            self._state, self._carried = {}, self._carried_at_first

    def compile(self, dims: Mapping[str, int | range | tuple[int, int]] | None = None) -> None:
        """Compile for these sizes at every length up to the capacity, so that no step waits for that.

        Args:
            dims: As for `Model.compile`, without the length of the state.

        Raises:
            ArgumentError: If a dimension has no range, a size does not fit the model, or that is closed.
        """
        self._check_open()
        axes = {x.input: x.growing_axis for x in self._carried if x.growing_axis is not None}
        ranges = SizeRanges(self._model.interface, dims or {}, axes, self._capacity)
        outputs = *self._usual_outputs, *self._carried_outputs
        appended = self._model.compile(ranges, outputs, self._as_cache(axes))
        if not axes.keys() <= appended:  # after the first step, the others are plain tensors
            self._model.compile(ranges, outputs, self._as_cache({x: axes[x] for x in axes if x in appended}))

    def close(self) -> None:
        """Let go of its memory now. The model stays open. Safe to repeat."""
        self._is_closed = True
        if os.getpid() == self._model.process_id:  # a forked child lacks the thread that may hold the lock
            with self._lock:
                self._state, self._memories = {}, {}

    def __copy__(self) -> "Session":
        """Return a session that has a copy of its state, and goes on from there by itself."""
        with host_memory_errors("copy the session"), self._lock:
            self._check_open()
            other = Session(self._model, self._capacity or None, {x.output: x.input for x in self._carried})
            other._carried = self._carried
            for each in self._carried if self._state else ():
                state = self._state[each.input]
                other._state[each.input] = other._kept(each, state, may_be_a_cache=isinstance(state, Cache))
            return other

    def __deepcopy__(self, memo: object) -> "Session":
        """Return a copy, as `copy.copy` does. It shares the model."""
        return self.__copy__()

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_open(self) -> None:
        self._model.check_open()
        if self._is_closed:
            raise ArgumentError("the session is closed; open another with model.session")

    def _state_before(self, carried: Carried, given: Mapping[str, Any]) -> RunValue:
        name = carried.input
        if name in given:
            return self._kept(carried, given[name], may_be_a_cache=True)
        if name in self._state:
            if isinstance(state := self._state[name], Cache):
                self._forget_rows_after(state)
            return state
        if name not in self._model.interface.required:
            return self._kept(carried, self._model.default_of(name), may_be_a_cache=True)
        if carried.type.containers[:1] == ("optional",):
            return None
        shape = initial_shape(carried, self._model.interface, given)
        assert carried.type.dtype is not None
        zeros = np.full(shape, "" if carried.type.dtype == object else 0, carried.type.dtype)
        return self._kept(carried, zeros, may_be_a_cache=True)

    def _step(
        self,
        values: Mapping[str, Any],
        names: tuple[str, ...],
        wanted: tuple[str, ...],
        timeout: float | None,
    ) -> list[RunValue]:
        model = self._model
        try:
            return model.run(values, names, wanted, timeout)
        except PastCapacityError:
            if not model.is_split:
                raise
        except (ArgumentError, LaunchError) as error:
            state = spec_of_value(values[self._carried[0].input])
            if state and (mistake := likely_mistake(self._carried[0], state, model.interface, values)):
                error.add_note(f"Perhaps because {mistake}.")
            raise
        # What was too long to append before a graph break may be cut to fit after it, as a sliding window is.
        copies = {name: to_host(value) for name, value in values.items() if isinstance(value, Cache)}
        return model.run({**values, **copies}, names, wanted, timeout)

    def _check_first_step(
        self, given: Mapping[str, Any], before: Mapping[str, RunValue], results: Mapping[str, RunValue]
    ) -> None:
        for each in self._carried:
            is_zeros = each.input not in given and each.input in self._model.interface.required
            if is_zeros and (zeros := spec_of_value(before[each.input])):
                check_first_step(each, zeros, spec_of_value(results[each.output]))

    def _state_after(self, carried: Carried, result: RunValue, old: RunValue) -> RunValue:
        if isinstance(result, Cache):
            return result
        if is_encoder_cache(carried.input) and (spec := spec_of_value(result)) and not spec.size:
            return old  # after its first step, a merged decoder has only a placeholder for this output
        # A merged decoder's first step ignores its empty cache, and so gives a plain tensor.
        was_empty = isinstance(old, Cache) and not old.length
        return self._kept(carried, result, may_be_a_cache=was_empty, is_own=True)

    def _kept(self, carried: Carried, value: Any, *, may_be_a_cache: bool, is_own: bool = False) -> RunValue:
        """Return a state in memory of the session's own, on the device if a tensor can hold it."""
        if not isinstance(value, Tensor) or not is_own:
            value = to_host(value)
        if not isinstance(value, np.ndarray | Tensor) or not is_tensor_dtype(value.dtype):
            return owned(value.view() if isinstance(value, np.ndarray) else value, set())  # type: ignore[no-any-return]
        require_shape(carried.input, value, carried.type)
        if (axis := carried.growing_axis) is not None:
            if value.shape[axis] > self._capacity:
                raise past_capacity(carried.input, value.shape[axis], self._capacity)
            if may_be_a_cache:
                return self._new_cache(carried, np.moveaxis(to_host(value), axis, 0), axis)
        return value if isinstance(value, Tensor) else self._model.device.tensor(value)

    def _new_cache(self, carried: Carried, rows: Any, axis: int) -> Cache:
        """Return a cache that has these rows, in the memory of an earlier one that is no longer the state."""
        name = carried.input
        spec, memory = TensorSpec((self._capacity, *rows.shape[1:]), rows.dtype), self._memories.get(name)
        is_in_use = any(
            isinstance(x, Cache) and x.memory is memory and x.length for x in self._state.values()
        )
        if not memory or is_in_use or memory.tensor._spec != spec:
            self._memories.pop(name, None)
            del memory
            try:
                room = self._model.device.empty(spec.shape, spec.dtype)
            except OutOfMemoryError as error:
                raise OutOfMemoryError(
                    f"the device has no room for {name!r} as {spec}, at the session's capacity of "
                    f"{self._capacity:,}; open one with a smaller capacity, or give a smaller batch"
                ) from error
            memory = self._memories[name] = CacheMemory(room, axis, carried.output)
        cache = Cache(memory, len(rows))
        self._forget_rows_after(cache)
        if len(rows):
            self._model.device.copy(cache.rows(), rows)
        return cache

    def _forget_rows_after(self, cache: Cache) -> None:
        """Let a cache grow again over the rows that a failed step, or an earlier use, has added."""
        memory = cache.memory
        if memory.length != cache.length:
            region = memory.tensor._region(ParameterKind.OUT)
            for timeline in self._model.device._context.timelines():
                timeline.wait(timeline.last_user(region))  # a cancelled step may still be in its last block
            region.lease.set_damage(())
            memory.length = cache.length

    def _as_cache(self, axes: Mapping[str, int]) -> Callable[[str, Any, bool], RunValue]:
        """Return a function that makes an input of `compile` look as it would in a step."""
        outputs = {each.input: each.output for each in self._carried}

        def as_cache(name: str, array: Any, is_run: bool) -> RunValue:
            if (axis := axes.get(name)) is None:
                return array  # type: ignore[no-any-return]
            rows = np.moveaxis(array, axis, 0)
            room = len(rows) + self._capacity if is_run else 0
            tensor = self._model.device.empty((room, *rows.shape[1:]), rows.dtype)
            cache = Cache(CacheMemory(tensor, axis, outputs[name], len(rows)), len(rows))
            if is_run:
                self._model.device.copy(cache.rows(), rows)
            return cache

        return as_cache


def _length_of(state: RunValue, growing_axis: int | None) -> int:
    if isinstance(state, Cache):
        return state.length
    return spec.shape[growing_axis] if growing_axis is not None and (spec := spec_of_value(state)) else 0


def _detached(result: RunValue, old: RunValue, inputs: Mapping[str, RunValue]) -> RunValue:
    """Return a state's next value, as a copy if it lies in memory that the caller or a later step writes."""
    if isinstance(result, Cache):
        return result if isinstance(old, Cache) and result.memory is old.memory else to_host(result)
    if isinstance(result, Tensor) and result is not old:
        tensors = [x.memory.tensor if isinstance(x, Cache) else x for x in inputs.values()]
        if any(isinstance(x, Tensor) and x._allocation is result._allocation for x in tensors):
            return result.numpy()
    return result
