"""A stage of a model, as one executable on a device."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opdock.onnx import arena, wire
from opdock.onnx.fallback.host import fallback_name
from opdock.onnx.fusions import fused
from opdock.onnx.layouts import channels_last
from opdock.onnx.nodes import Node
from opdock.onnx.precision import with_wide_sums_of_squares
from opdock.onnx.progress import compile_progress
from opdock.onnx.stages import CompiledStage
from opdock.onnx.values import Held, Value, computed_in_order, evaluate, view
from opdock.operators.definition import Array
from opdock.operators.dispatch import input_bindings
from opdock.operators.operator import Operator, converted
from opdock.operators.planner import Planner
from opdock.plugin import ALIGNMENT, ND, Binding, Format, LaunchError, OpImplMode, ParameterKind
from opdock.runtime.execution.commands import Label
from opdock.runtime.execution.executable import Executable, ExecutableBuilder
from opdock.runtime.memory import transfers
from opdock.runtime.memory.leases import Allocation, Chunk
from opdock.runtime.streams.stream import Stream
from opdock.runtime.support.weak import WeakValues
from opdock.runtime.tensors.tensor import Tensor, tensor_on


class Weights:
    """A model's constants on its device. Programs for different shapes share them."""

    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._device = planner.device
        self._tensors: WeakValues[tuple[str | None, Format], Tensor] = WeakValues()

    def plain(self, value: Value) -> Tensor:
        if (tensor := self._tensors.get((value.key, ND))) is None:
            tensor = self._tensors[value.key, ND] = self._uploaded(value)
        return tensor

    def _uploaded(self, value: Value) -> Tensor:
        in_place = self._in_place(value)
        return self._copied(value) if in_place is None else in_place

    def _in_place(self, value: Value) -> Tensor | None:
        """A large initializer is not copied, if the device can use the host's memory."""
        context, array = self._device._context, value.array
        if context.observer or array is None or not value.is_weights or array.nbytes < wire.LARGE:
            return None
        if array.ctypes.data % ALIGNMENT or not array.flags.carray:
            return None
        data = array.reshape(-1).view(np.uint8).data
        if (memory := context.call("opdock_wrap", data=data)) is None:
            return None
        lease = context.pool.borrow(Chunk(memory, array.nbytes))
        return None if lease is None else tensor_on(self._device, Allocation(lease), value.spec)

    def _copied(self, value: Value) -> Tensor:
        tensor = self._device.empty(
            value.spec.shape, value.spec.dtype
        )  # first, so that one too large is refused quickly
        self._device.copy(tensor, evaluate([value])[0])
        return tensor

    def as_input(self, user: Value, position: int) -> Tensor:
        """A constant input in the format that its user's kernels read fastest."""
        assert user.op
        value, definition = user.inputs[position], user.op._definition
        if position >= len(definition.input_names):
            return self.plain(value)
        name = definition.input_names[position]
        format = self._planner.registry.preferred_format(definition, name, value.spec.dtype, user.attrs)
        if (tensor := self._tensors.get((value.key, format))) is None:
            tensor = self._tensors[value.key, format] = converted(self._planner, self.plain(value), format)
        return tensor


class Program:
    def __init__(
        self,
        stream: Stream,
        planner: Planner,
        weights: Weights,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
    ) -> None:
        device = stream.device
        computed = computed_in_order(outputs)
        ordered = [*inputs, *computed]
        offsets, size = arena.place(ordered, outputs)
        memory = device.empty(size, np.uint8)
        tensors = {value: memory._view(offsets[arena.owner_of(value)], value.spec) for value in ordered}

        def operands_of(value: Value) -> list[Tensor | None]:
            return [
                x and (weights.as_input(value, i) if x.key else tensors[x])
                for i, x in enumerate(value.inputs)
            ]

        nodes = [
            (value, value.op, operands_of(value)) for value in computed if value.op and value.op is not view
        ]
        # Holding these keeps the weights shared with other programs, and the calls known to the planner.
        self._calls = [
            (planner.prepare(op._definition, given, value.attrs), given) for value, op, given in nodes
        ]
        workspace = device.empty(max((call.workspace_size for call, _ in self._calls), default=0), np.uint8)
        builder = ExecutableBuilder()
        for (value, _, _), (call, given) in zip(nodes, self._calls, strict=True):
            bindings = input_bindings(given)
            call.outputs(device, bindings, tensors[value], None)
            bindings.append(workspace._binding(ParameterKind.OUT))
            _append(builder, call.new_executable(), bindings, value.origin)
        self._bound = builder.finish(device._context)

        self.nbytes = memory.nbytes + workspace.nbytes
        self._stream = stream
        self._inputs = [tensors[value] for value in inputs]
        self._outputs = [tensors[value] for value in outputs]
        self._scratch = memory._lease(), workspace._lease()
        self._views = _host_views(memory, [*self._inputs, *self._outputs])

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        # Only this stream uses the arena, and a run writes all that it reads there. So whatever an
        # earlier run has left is of no concern, once that run has stopped.
        self._stream._timeline.discard_leftovers()
        for lease in self._scratch:
            if lease.damage:
                lease.set_damage(())
        if self._views and not self._stream._context.profiler:
            for target, array in zip(self._views, arrays, strict=False):
                target[...] = array
            self._replay()
            return [source.copy() for source in self._views[len(arrays) :]]
        for tensor, array in zip(self._inputs, arrays, strict=True):
            self._stream.device.copy(tensor, array)
        self._replay()
        return [tensor.numpy() for tensor in self._outputs]

    def _replay(self) -> None:
        self._stream._timeline.submit(self._bound.executable, self._bound.bindings, b"", self._bound)
        self._stream.synchronize()


def _append(
    builder: ExecutableBuilder, executable: Executable, bindings: list[Binding], node: str | None
) -> None:
    """Add a node's commands to a program's, under the name that a profile will show."""
    executable.check_cleans(bindings)
    places = builder.places_of(bindings)
    builder.commands += [x.relocated(places, b"", label=x.label_in(node)) for x in executable.commands]


def _host_views(memory: Tensor, tensors: Sequence[Tensor]) -> list[Array]:
    """None at all, if the host cannot address the memory or must report its accesses."""
    context = memory.device._context
    mapped = None if context.observer else transfers.mapped(context, memory._region(ParameterKind.INOUT))
    return [] if mapped is None else [np.ndarray(x.shape, x.dtype, mapped, x._offset) for x in tensors]


class DeviceRunner:
    """Runs a model's stages on a stream of its own."""

    def __init__(self, planner: Planner, progress: bool | None) -> None:
        self._planner = planner
        self._stream = Stream(planner.device, is_private=True)
        self._weights = Weights(planner)
        self._progress = progress

    def is_overridden(self, op: Operator, dtype: np.dtype[Any]) -> bool:
        """Return whether the user's own code serves the operator, so that it is neither fused nor folded."""
        has_own_formula = bool(op._definition.formula_mode(self._planner.device.impl_mode))
        return has_own_formula or self._planner.registry.is_overridden(op._definition, dtype)

    def compile(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> CompiledStage:
        with compile_progress(self._progress):
            program = Program(
                self._stream,
                self._planner,
                self._weights,
                inputs,
                channels_last(fused(outputs, self.is_overridden)),
            )
        return CompiledStage(program.run, program.nbytes)

    def run_operator(
        self, node: Node, op: Operator, inputs: Sequence[Any], attrs: Mapping[str, Any]
    ) -> list[Array]:
        self._stream._timeline.discard_leftovers()
        tensors = [None if array is None else self._stream.device.tensor(array) for array in inputs]
        prepared = self._planner.prepare(op._definition, tensors, attrs)
        device, timeline = self._stream.device, self._stream._timeline
        results = prepared.submit(device, input_bindings(tensors), None, timeline, node=node.name)
        return [tensor.numpy() for tensor in (results if isinstance(results, tuple) else [results])]

    def run_on_host(self, node: Node, reason: str, action: Callable[[], list[Held]]) -> list[Held]:
        """Run a node as a host call. Its values go beside it, since ext info cannot describe them all."""
        self._planner.permit_fallback(
            node.op_type, lambda: f"no kernel serves {node}, since {reason}", fallback_name(node)
        )
        results: list[Held] = []
        label = Label(node.op_type, fallback_name(node), node=node.name)
        self._stream._timeline.discard_leftovers()
        self._stream._timeline.call(
            str(node), lambda task: results.extend(action()), fallback=node.op_type, label=label
        )
        self._stream.synchronize()
        return results


class FormulaRunner:
    """Runs every operator by its formula, with nothing fused."""

    def __init__(self, mode: OpImplMode) -> None:
        self._mode = mode

    def is_overridden(self, op: Operator, dtype: np.dtype[Any]) -> bool:
        """Return whether the mode has a formula of its own for the operator."""
        return bool(op._definition.formula_mode(self._mode))

    def compile(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> CompiledStage:
        widened = with_wide_sums_of_squares([*outputs])
        return CompiledStage(
            lambda arrays: evaluate(widened, dict(zip(inputs, arrays, strict=True)), self._mode)
        )

    def run_operator(
        self, node: Node, op: Operator, inputs: Sequence[Any], attrs: Mapping[str, Any]
    ) -> Sequence[Array]:
        results = op.formula(*inputs, **attrs)
        return results if isinstance(results, tuple) else [results]

    def run_on_host(self, node: Node, reason: str, action: Callable[[], list[Held]]) -> list[Held]:
        try:
            return action()
        except MemoryError:
            raise
        except Exception as error:
            raise LaunchError(f"{node} failed: {type(error).__name__}: {error}") from error
