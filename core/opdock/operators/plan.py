"""A plan: a prepared call with default tensors."""

from dataclasses import replace
from typing import Any

from opdock.kernels import KernelTask
from opdock.operators.dispatch import Outputs, PreparedCall, input_bindings, unpacked
from opdock.plugin import Binding, CoreType, ParameterKind
from opdock.runtime.device import Device
from opdock.runtime.execution.executable import BoundExecutable, Executable
from opdock.runtime.streams.stream import Stream, timeline_of
from opdock.runtime.tensors.tensor import Tensor

MOST_KEPT_WORKSPACE = 2**20
"""A plan keeps up to so many bytes of workspace, since borrowing it for each run would show in brief work.

Only runs on the plan's own tensors use it. They all write the same outputs, so they are in order already.
"""


class Plan:
    """An operator call that is checked, selected and tiled. It holds its tensors, and can run often."""

    def __init__(
        self, device: Device, prepared: PreparedCall, inputs: tuple[Tensor | None, ...], out: Outputs | None
    ) -> None:
        prepared.check_updated(inputs)
        if prepared.host:  # all runs of one plan have one kernel id
            prepared = replace(prepared, host=prepared.host.planned(device._context))
        self._device = device
        self._prepared = prepared
        self._inputs = inputs
        self._owns_outputs = self._has_unwritten_outputs = out is None
        bindings, knows_shapes = input_bindings(inputs), prepared.call.definition.knows_shapes_beforehand
        self._outputs = (
            prepared.outputs(device, bindings, out, None) if knows_shapes or out is not None else ()
        )
        self._result = unpacked(self._outputs) if knows_shapes else None
        self._executable = prepared.new_executable() if knows_shapes else None
        self._bound: BoundExecutable | None = None
        self._workspaces: list[Tensor] = []
        if self._executable and not prepared.workspace_size:
            self._bind(self._executable, bindings)

    def _bind(self, executable: Executable, bindings: list[Binding]) -> None:
        executable.check_cleans(bindings)
        self._bound = BoundExecutable(executable, bindings)

    def _keep_a_workspace(self) -> None:
        """Bind the plan's own tensors with a workspace that only it uses, if that is small."""
        if self._executable and self.workspace_size <= MOST_KEPT_WORKSPACE:
            workspace = self._device.empty(self.workspace_size, "uint8")
            written = [tensor._binding(ParameterKind.OUT) for tensor in (*self._outputs, workspace)]
            self._workspaces.append(workspace)  # threads that race here each make one
            self._bind(self._executable, [*input_bindings(self._inputs), *written])

    @property
    def workspace_size(self) -> int:
        """The bytes of scratch memory that a run needs."""
        return self._prepared.workspace_size

    @property
    def tiling_keys(self) -> tuple[int, ...]:
        """The tiling key of each launch. It is empty if a formula does the work, or there is none to do."""
        return self._prepared.tiling_keys

    @property
    def choice(self) -> dict[str, Any]:
        """The one of its implementation's `choices` that it was tiled with. It is empty if there are none."""
        implementation, number = self._prepared.implementation, self._prepared.call.choice or 0
        return dict(implementation.choices[number]) if implementation and implementation.choices else {}

    @property
    def core_type(self) -> CoreType:
        """The kind of core that does the work."""
        return self._prepared.core_type

    @property
    def tasks(self) -> tuple[KernelTask, ...]:
        """Its launches, each with its binaries."""
        return self._prepared.tasks

    def run(
        self,
        *inputs: Tensor | None,
        out: Outputs | None = None,
        workspace: Tensor | None = None,
        stream: Stream | None = None,
    ) -> Any:
        """Queue the work.

        Args:
            *inputs: Tensors in place of the planned ones, of the same shapes and dtypes. They give new
                outputs, unless this run or the plan was given `out`.
            out: The same for the outputs.
            workspace: At least `workspace_size` bytes of scratch memory. By default the plan finds them.
            stream: Where it goes, by default the device's default stream.

        Returns:
            The output tensor, a tuple of several, or None if the operator only updates its inputs.

        Raises:
            ArgumentError: If a tensor does not fit the plan, or one that is written is read-only or
                overlaps another.
            CheckError: If a tensor was freed, or the workspace is too short.
        """
        device, prepared = self._device, self._prepared
        timeline = device._default_timeline if stream is None else timeline_of(device, stream)
        is_as_planned = not inputs and out is None and workspace is None
        if is_as_planned and not self._bound:
            self._keep_a_workspace()
        if is_as_planned and (bound := self._bound):
            timeline.submit(bound.executable, bound.bindings, b"", bound)
        else:
            device._context.check_open()
            if inputs:
                specs = prepared.call.inputs
                prepared.require_specs(device, "input", inputs + (None,) * (len(specs) - len(inputs)), specs)
                if prepared.updated_bindings:
                    prepared.check_updated(inputs)
            uses_own_outputs = (
                out is None and not (inputs and self._owns_outputs) and self._result is not None
            )
            bindings, out = input_bindings(inputs or self._inputs), self._result if uses_own_outputs else out
            result = prepared.submit(device, bindings, out, timeline, workspace, self._executable)
            if not uses_own_outputs:
                return result
        if self._has_unwritten_outputs:
            prepared.note_new_outputs(timeline, input_bindings(self._outputs))
            self._has_unwritten_outputs = False
        return self._result
