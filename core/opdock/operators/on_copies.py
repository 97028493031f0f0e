"""Run an operator that updates its inputs on copies of them, which become further outputs.

A model's graph assumes that no value ever changes, and `Operator.formula` must spare its caller's arrays.
Both use this form of the operator, which has the same kernels and formulas.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opdock.operators.calls import Call
from opdock.operators.definition import Array, Definition
from opdock.operators.dispatch import PreparedCall
from opdock.plugin import OpImplMode, ParameterKind, TensorSpec
from opdock.runtime.execution.commands import BufferRef, Label
from opdock.runtime.execution.executable import AtomicClean, Executable
from opdock.runtime.execution.transfer_commands import device_copy_command
from opdock.runtime.tensors.specs import checked_shape


class OnCopies(Definition):
    """An operator that changes no input. It gives another's outputs, and then the inputs that one updates."""

    def __init__(self, original: Definition) -> None:
        self.original = original
        self.updates = ()

    def __getattr__(self, name: str) -> Any:
        """Take all else from the original, so that kernels which it is given later serve this too."""
        return getattr(self.original, name)

    def infer(
        self,
        inputs: Sequence[TensorSpec | None],
        attrs: Mapping[str, Any],
        read: Callable[[], Sequence[Array | None]],
        check_shape: Callable[[tuple[int, ...]], tuple[int, ...]] = checked_shape,
    ) -> tuple[TensorSpec, ...]:
        return *self.original.infer(inputs, attrs, read, check_shape), *self.original.updated(inputs).values()

    def compute(
        self,
        inputs: Sequence[Array | None],
        attrs: Mapping[str, Any],
        outputs: Sequence[TensorSpec],
        mode: OpImplMode = OpImplMode.DEFAULT,
    ) -> list[Array]:
        copies = {position: array.copy() for position, array in self.original.updated(inputs).items()}
        # broadcast_to gives a read-only view, as the formula would get on a device.
        read_only = [None if array is None else np.broadcast_to(array, array.shape) for array in inputs]
        given = [copies.get(position, array) for position, array in enumerate(read_only)]
        results = self.original.compute(given, attrs, outputs[: len(outputs) - len(copies)], mode)
        return [*results, *copies.values()]


def original_call(call: Call) -> Call:
    """Return the call that an `OnCopies` operator makes on its copies, or any other call as it is."""
    if not isinstance(call.definition, OnCopies):
        return call
    original = call.definition.original
    output_count = len(call.outputs) - len(original.updated(call.inputs))
    return call._replace(definition=original, outputs=call.outputs[:output_count])


def after_copies(call: Call, original: PreparedCall) -> PreparedCall:
    """Return the call of an `OnCopies` operator, given its `original_call` prepared.

    It copies each updated input to its output, and then runs the original's commands on that.
    """
    context, op_type, count = original.context, call.definition.op_type, len(original.specs)
    # The copies are bound after the original's outputs, and so before its workspace.
    numbers = [*range(count), count + len(original.updated_bindings)]
    commands = []
    for target, source in enumerate(original.updated_bindings, count):
        numbers[source], spec = target, original.specs[source]
        read = BufferRef(source, 0, spec.nbytes, ParameterKind.IN, spec.dtype.itemsize)
        written = read._replace(binding=target, access=ParameterKind.OUT)
        name, label = f"the copy that {op_type} updates", Label(op_type, "copy")
        commands.append(device_copy_command(context, read, written, name=name, label=label))

    def moved(ref: BufferRef) -> BufferRef:
        return ref._replace(binding=numbers[ref.binding])

    executable, places = original.new_executable(), [(number, 0) for number in numbers]
    commands += [command.relocated(places, b"") for command in executable.commands]
    cleans = [
        AtomicClean(x.launch_name, moved(x.filled), (*map(moved, x.others),)) for x in executable.cleans
    ]
    return replace(original, call=call, executable=Executable(context, commands, cleans), host=None)
