"""The second phase of an operator call."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opdock.kernels import KernelTask, ShapeKind
from opdock.operators.recipes import Recipe
from opdock.plugin import (
    ALIGNMENT,
    ArgumentError,
    CheckError,
    CoreType,
    LaunchConfig,
    ParameterKind,
    Status,
    TensorSpec,
)
from opdock.runtime.device import Device
from opdock.runtime.execution.commands import Step, Work
from opdock.runtime.execution.host_launches import Outcome
from opdock.runtime.streams.events import Event
from opdock.runtime.streams.stream import Stream
from opdock.runtime.tensors.dynamic_shapes import PromisedTensor, reading_shapes
from opdock.runtime.tensors.tensor import Tensor

Outputs = Tensor | Sequence[Tensor]


class Plan:
    """An operator call that is checked, selected and tiled. It holds its tensors, and can run often."""

    def __init__(
        self,
        device: Device,
        recipe: Recipe,
        inputs: tuple[Tensor | None, ...],
        out: Outputs | None,
        config: LaunchConfig,
        node: str | None = None,
    ) -> None:
        self._device = device
        self._node = node
        # Copying a host launch gives it a kernel id of its own.
        self._recipe = replace(recipe, host=replace(recipe.host)) if recipe.host else recipe
        self._inputs = inputs
        self._config = config
        self._outputs: tuple[Tensor, ...] = ()
        self._work: Work | None = None
        self._owns_outputs = self._has_unwritten_outputs = out is None
        if config.block_offset or config.total_blocks:
            raise self._refusal(
                "got a block_offset or total_blocks; its tiling chooses the blocks, so leave those out"
            )
        if out is not None:
            self._outputs = self._checked_outputs(out)
        elif recipe.call.definition.knows_shapes_beforehand:
            self._outputs = tuple(map(device._allocate, recipe.call.outputs))
        self._check_overlap(inputs, self._outputs)
        if self._outputs and not recipe.workspace_size:
            self._work, self._result = self._bind(inputs, self._outputs, None), _unpacked(self._outputs)
            # A launch that runs on the caller's thread is not timed, so a shortened limit needs the queue.
            has_short_timeout = 0 < config.timeout < LaunchConfig.timeout
            self._work.is_brief = recipe.is_brief and len(self._work.steps) == 1 and not has_short_timeout

    @property
    def workspace_size(self) -> int:
        """The bytes of scratch memory that a run needs."""
        return self._recipe.workspace_size

    @property
    def tiling_keys(self) -> tuple[int, ...]:
        """The tiling key of each launch. Empty if a formula does the work, or there is none to do."""
        return self._recipe.tiling_keys

    @property
    def core_type(self) -> CoreType:
        return self._recipe.core_type

    @property
    def tasks(self) -> tuple[KernelTask, ...]:
        """Its launches, each with its binaries."""
        return self._recipe.tasks

    def run(
        self,
        *inputs: Tensor | None,
        out: Outputs | None = None,
        workspace: Tensor | None = None,
        stream: Stream | None = None,
    ) -> Any:
        """Queue the work, and return the output tensor, or a tuple of them.

        `inputs` and `out` replace the planned tensors for this run, and must have their shapes and
        dtypes. New inputs give new outputs, unless this run or the plan was given `out`. Without a
        `workspace`, the run takes one from the device's pool.
        """
        if self._work and not inputs and out is None and workspace is None:
            self._device._resubmit(self._work, stream)
            if self._has_unwritten_outputs:
                self._note_first_write(self._outputs, stream)
            return self._result
        target = self._device._stream(stream)
        self._device._context.check_open()
        needs_new_outputs = bool(inputs) and out is None and self._owns_outputs
        inputs = self._checked_inputs(inputs) if inputs else self._inputs
        if out is not None:
            outputs = self._checked_outputs(out)
        elif needs_new_outputs:
            outputs = tuple(self._device._allocate(planned._spec) for planned in self._outputs)
        else:
            outputs = self._outputs
        self._check_overlap(inputs, outputs)
        if not outputs:
            return _unpacked(self._promise(inputs, target))
        target._submit(self._bind(inputs, outputs, self._workspace(workspace, (*inputs, *outputs))))
        if needs_new_outputs or (out is None and self._has_unwritten_outputs):
            self._note_first_write(outputs, stream)
        return _unpacked(outputs)

    def _note_first_write(self, outputs: tuple[Tensor, ...], stream: Stream | None) -> None:
        """Tell the stream's capture, if it has one, that these outputs hold nothing until its graph runs."""
        if stream is not None and (capture := stream._capture):
            capture.add_new_outputs(outputs)
        if outputs is self._outputs:
            self._has_unwritten_outputs = False

    def _bind(
        self, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor], workspace: Tensor | None
    ) -> Work:
        context = self._device._context
        return context.work(
            self._named(self._recipe.steps(context, inputs, outputs, workspace, self._config))
        )

    def _named(self, steps: list[Step]) -> list[Step]:
        if not self._node:
            return steps
        return [step._replace(label=step.label and step.label._replace(node=self._node)) for step in steps]

    def _promise(self, inputs: Sequence[Tensor | None], stream: Stream) -> tuple[Tensor, ...]:
        """Queue an operator whose shapes are known only afterwards. Each run has outputs of its own."""
        device, recipe, outcome = self._device, self._recipe, Outcome()
        definition, specs, context = recipe.call.definition, recipe.call.outputs, device._context
        stream._require_running(
            f"run {definition.op_type}, whose shapes depend on the data,", Status.NOT_CAPTURABLE
        )
        bounds = [device._allocate(spec) for spec in specs if definition.shape_kind == ShapeKind.BOUNDED]
        if recipe.host:
            steps = recipe.host.steps(context, inputs, bounds, self._config, outcome)
        else:
            workspace = device.empty(self.workspace_size, np.uint8)
            steps = recipe.steps(context, inputs, bounds, workspace, self._config)
            steps.append(reading_shapes(definition.op_type, workspace, specs, outcome))
        done = Event(device, stream._queue(*self._named(steps)))
        return tuple(
            PromisedTensor(device, done, outcome, i, bounds[i] if bounds else None) for i in range(len(specs))
        )

    def _checked_inputs(self, inputs: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
        absent = (None,) * (len(self._inputs) - len(inputs))
        return self._matched("input", inputs + absent, self._recipe.call.inputs)

    def _checked_outputs(self, out: Outputs) -> tuple[Tensor, ...]:
        if not self._recipe.call.definition.knows_shapes_beforehand:
            raise self._refusal(
                "got out=, but its shapes are known only after it runs; use the tensors that it returns"
            )
        return self._matched(
            "output", tuple(out) if isinstance(out, list | tuple) else (out,), self._recipe.call.outputs
        )

    def _matched(
        self, role: str, tensors: tuple[Any, ...], specs: tuple[TensorSpec | None, ...]
    ) -> tuple[Any, ...]:
        given = tuple(
            None if t is None else self._device._own(t, f"{role} {i}")._spec for i, t in enumerate(tensors)
        )
        if given != specs:
            got, wanted = (", ".join(map(str, each)) for each in (given, specs))
            raise self._refusal(f"got {got} as its {role}s; give {wanted}, or plan again")
        return tensors

    def _check_overlap(self, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor]) -> None:
        earlier = [(tensor, tensor._region(ParameterKind.IN)) for tensor in inputs if tensor is not None]
        for output in outputs:
            written = output._region(ParameterKind.OUT)
            for other, region in earlier:
                is_same_input = region.access is ParameterKind.IN and (other._offset, other._spec) == (
                    output._offset,
                    output._spec,
                )
                if region.overlaps(written) and not (is_same_input and self._recipe.call.definition.in_place):
                    raise self._refusal(
                        "has an output that overlaps another of its tensors; give out= memory of its own"
                    )
            earlier.append((output, written))

    def _workspace(self, workspace: Tensor | None, tensors: Sequence[Tensor | None]) -> Tensor | None:
        if workspace is None:
            return self._device.empty(self.workspace_size, np.uint8) if self.workspace_size else None
        region = self._device._own(workspace, "workspace")._region(ParameterKind.OUT)
        if workspace.nbytes < self.workspace_size:
            raise CheckError(
                f"the workspace has {workspace.nbytes} bytes, "
                f"but {self._recipe.call.definition.op_type} needs "
                f"{self.workspace_size}; allocate plan.workspace_size bytes, or leave workspace= out",
                code=Status.INVALID_OPERATOR_CALL,
            )
        if region.start % ALIGNMENT:
            raise self._refusal(
                f"got a workspace at byte {region.start}; it must start at a multiple of {ALIGNMENT}"
            )
        if any(region.overlaps(tensor._region(ParameterKind.IN)) for tensor in tensors if tensor is not None):
            raise self._refusal("got a workspace that overlaps one of its tensors; give it memory of its own")
        return workspace

    def _refusal(self, problem: str) -> ArgumentError:
        return ArgumentError(f"{self._recipe.call} {problem}", code=Status.INVALID_OPERATOR_CALL)


def _unpacked(outputs: tuple[Tensor, ...]) -> Any:
    return outputs[0] if len(outputs) == 1 else outputs
