"""The second phase of a call: check its tensors, give it memory, and submit its executable."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

from opdock.kernels import KernelTask, ShapeKind
from opdock.operators.calls import Call
from opdock.operators.dependencies import FollowedFunction
from opdock.plugin import (
    ALIGNMENT,
    Binding,
    CheckError,
    CoreType,
    Implementation,
    KernelCode,
    Launchable,
    LaunchConfig,
    ParameterKind,
    Status,
    TensorSpec,
)
from opdock.runtime.context import Context, DeviceBase
from opdock.runtime.execution.cache import CacheEntry
from opdock.runtime.execution.executable import Executable
from opdock.runtime.launching.dynamic_shapes import PromisedTensor, reading_shapes
from opdock.runtime.launching.host_launches import HostLaunch, Outcome
from opdock.runtime.loading.handles import KernelHandle
from opdock.runtime.scheduling.timeline import Timeline
from opdock.runtime.streams.events import Event
from opdock.runtime.streams.stream import require_running
from opdock.runtime.tensors.tensor import Tensor, owned, signature_of, tensor_on

Outputs = Tensor | Sequence[Tensor]


def input_bindings(inputs: Sequence[Tensor | None]) -> list[Binding]:
    return [tensor._binding(ParameterKind.IN) for tensor in inputs if tensor is not None]


def unpacked(outputs: Sequence[Tensor]) -> Any:
    """Return the only output, a tuple of several, or None if there is none."""
    return outputs[0] if len(outputs) == 1 else tuple(outputs) or None


@dataclass(eq=False, slots=True)
class PreparedCall(CacheEntry):
    """A call's executable, with what is needed to give it tensors. It holds none.

    Its binding table has the inputs that are present, then the outputs, and then any workspace.
    """

    context: Context
    call: Call
    config: LaunchConfig
    executable: Executable | None = None
    """None if there is nothing to do, or for a host kernel, whose commands `host` makes."""
    workspace_size: int = 0
    _: KW_ONLY
    host: HostLaunch | None = None
    tiling_keys: tuple[int, ...] = ()
    core_type: CoreType = CoreType.NO_CALC
    tasks: tuple[KernelTask, ...] = ()
    handle: KernelHandle | None = None
    """What keeps its binaries counted as referenced."""
    implementation: Implementation | None = None
    user_kernels: tuple[tuple[Launchable, KernelCode], ...] = ()
    user_functions: tuple[tuple[FollowedFunction, int], ...] = ()
    """The user's shape rule and tiling function, each with the version that gave this call."""
    specs: list[TensorSpec] = field(init=False)
    """The spec of each binding but the workspace."""
    sizes: list[int] = field(init=False)
    _input_count: int = field(init=False)
    updated_bindings: dict[int, int] = field(init=False)
    """The position of each input that it updates, by the number of that input's binding."""
    may_overwrite_any_input: bool = field(init=False)
    only_output_signature: str | None = field(init=False)
    """The signature of its output, if that one tensor is all that it needs beside its inputs."""

    def __post_init__(self) -> None:
        definition, inputs = self.call.definition, self.call.inputs
        self.specs = [spec for spec in (*self.call.inputs, *self.call.outputs) if spec]
        self.sizes = [spec.nbytes for spec in self.specs]
        self._input_count = len(self.specs) - len(self.call.outputs)
        self.updated_bindings = {at - inputs[:at].count(None): at for at in definition.updated(inputs)}
        self.may_overwrite_any_input = definition.in_place and len(set(self.specs)) == 1
        is_simple = self.executable and not (
            self.executable.cleans or self.workspace_size or self.updated_bindings
        )
        is_simple = is_simple and len(self.call.outputs) == 1 and definition.knows_shapes_beforehand
        self.only_output_signature = (
            signature_of(self.context.session_id, self.call.outputs[0], False) if is_simple else None
        )
        self.nbytes = self.executable.nbytes if self.executable else self.nbytes

    def is_current(self) -> bool:
        """Return whether the user's kernels, shape rule and tiling are still as they were for this call."""
        return all(function.version() == version for function, version in self.user_functions) and all(
            kernel.code() is code for kernel, code in self.user_kernels
        )

    def new_executable(self, outcome: Outcome | None = None) -> Executable:
        """Return the executable for one plan, or for one run that leaves its shapes in `outcome`."""
        context, executable = self.context, self.executable
        if self.host:
            return Executable(context, self.host.commands(context, self.config, outcome))
        if executable and outcome:
            read = reading_shapes(
                context, self.call.definition.op_type, len(self.specs), self.call.outputs, outcome
            )
            return Executable(context, [*executable.commands, read], executable.cleans)
        return executable or Executable(context, [])

    def submit(
        self,
        device: DeviceBase,
        bindings: list[Binding],
        out: Outputs | None,
        timeline: Timeline,
        workspace: Tensor | None = None,
        executable: Executable | None = None,
        node: str | None = None,
    ) -> Any:
        """Queue the call and return its outputs. `bindings` are those of its inputs, and are added to.

        A plan may give its user's workspace and its own executable, and a model the name of its node.
        """
        context, definition = self.context, self.call.definition
        context.check_open()
        outcome = None if definition.knows_shapes_beforehand else Outcome()
        if outcome and out is None:
            action = f"run {definition.op_type}, whose shapes depend on the data,"
            require_running(device, timeline, action, Status.NOT_CAPTURABLE)
        outputs = self.outputs(device, bindings, out, timeline)
        new = [tensor._allocation for tensor in outputs if out is None]
        if workspace is not None and not outcome:
            bindings.append(self._checked_workspace(device, workspace, bindings))
        elif self.workspace_size:
            new.append(context.allocate(self.workspace_size, timeline))
            lease: Any = new[-1].lease
            bindings.append((lease.chunk.memory, 0, lease))

        executable = executable or self.new_executable(outcome)
        executable.check_cleans(bindings)
        if node and context.profiler:
            executable = Executable(
                context, [replace(x, label=x.label_in(node)) for x in executable.commands]
            )
        task = timeline.submit(executable, bindings)
        for allocation in new if task or context.hazards.captures else ():
            context.pool.watch(allocation)
        if out is None:
            self.note_new_outputs(timeline, bindings[self._input_count : len(self.specs)])
        if not outcome:
            return unpacked(outputs)
        done = Event(device, task)
        bounds: list[Tensor | None] = [*outputs] or [None] * len(self.call.outputs)
        return unpacked([PromisedTensor(device, done, outcome, i, bound) for i, bound in enumerate(bounds)])

    def outputs(
        self, device: DeviceBase, bindings: list[Binding], out: Outputs | None, timeline: Timeline | None
    ) -> Sequence[Tensor]:
        """Return `out` checked, or else new tensors, and add them to the inputs' bindings."""
        definition, specs = self.call.definition, self.call.outputs
        outputs: Sequence[Tensor]
        if out is None:
            specs = () if definition.shape_kind == ShapeKind.COMPUTED else specs
            outputs = [tensor_on(device, self.context.allocate(x.nbytes, timeline), x) for x in specs]
        elif definition.knows_shapes_beforehand:
            outputs = tuple(out) if isinstance(out, list | tuple) else (out,)  # type: ignore[assignment]
            self.require_specs(device, "output", outputs, specs)
        else:
            raise self.call.refusal(
                "got out=, but its shapes are known only after it runs; use the tensors that it returns"
            )
        bindings += [tensor._binding(ParameterKind.OUT) for tensor in outputs]
        if out is not None:
            self.check_overlap(bindings)
        return outputs

    def require_specs(
        self, device: DeviceBase, role: str, tensors: Sequence[object], specs: Sequence[TensorSpec | None]
    ) -> None:
        given = [None if x is None else owned(device, x, f"{role} {i}")._spec for i, x in enumerate(tensors)]
        if given != [*specs]:
            got, wanted = (", ".join(map(str, each)) for each in (given, specs))
            raise self.call.refusal(f"got {got} as its {role}s; give {wanted or 'none'}, or plan again")

    def check_updated(self, inputs: Sequence[Tensor | None]) -> None:
        """Refuse an input that the call updates, if it is read-only or overlaps another input."""
        definition = self.call.definition
        for position, tensor in definition.updated(inputs).items():
            name = definition.input_names[position]
            if reason := tensor._allocation.read_only_because:
                raise self.call.refusal(f"updates its input {name}, which {reason}")
            written = tensor._region(ParameterKind.INOUT)
            others = (x for at, x in enumerate(inputs) if x is not None and at != position and x.size)
            if tensor.size and any(written.overlaps(other._region(ParameterKind.IN)) for other in others):
                raise self.call.refusal(
                    f"updates its input {name}, which overlaps another input; give a copy() of that one"
                )

    def check_overlap(self, bindings: Sequence[Binding]) -> None:
        """Refuse an output that overlaps another tensor, unless it may be, and is, that very input."""
        specs, sizes = self.specs, self.sizes
        for written in range(self._input_count, len(specs)):
            _, start, lease = bindings[written]
            for number in range(written):
                _, other_start, other = bindings[number]
                if other is not lease or not -sizes[written] < start - other_start < sizes[number]:
                    continue
                is_that_input = (
                    number < self._input_count and start == other_start and specs[number] == specs[written]
                )
                may_share = self.call.definition.in_place and number not in self.updated_bindings
                if sizes[number] and sizes[written] and not (is_that_input and may_share):
                    raise self.call.refusal(
                        "has an output that overlaps another of its tensors; give out= memory of its own"
                    )

    def note_new_outputs(self, timeline: Timeline, outputs: Sequence[Binding]) -> None:
        """Tell the stream's capture, if it has one, that these outputs hold nothing until its graph runs."""
        if capture := self.context.hazards.capture_of(timeline):
            capture.add_new_outputs(outputs)

    def _checked_workspace(
        self, device: DeviceBase, workspace: Tensor, bindings: Sequence[Binding]
    ) -> Binding:
        region = owned(device, workspace, "workspace")._region(ParameterKind.OUT)
        if workspace.nbytes < self.workspace_size:
            raise CheckError(
                f"the workspace has {workspace.nbytes} bytes, but {self.call.definition.op_type} needs "
                f"{self.workspace_size}; allocate plan.workspace_size bytes, or leave workspace= out",
                code=Status.INVALID_OPERATOR_CALL,
            )
        if region.start % ALIGNMENT:
            raise self.call.refusal(
                f"got a workspace at byte {region.start}; it must start at a multiple of {ALIGNMENT}"
            )
        for (_, start, lease), nbytes in zip(bindings, self.sizes, strict=True):
            if region.overlaps(region._replace(lease=lease, start=start, stop=start + nbytes)):
                raise self.call.refusal(
                    "got a workspace that overlaps one of its tensors; give it memory of its own"
                )
        return region.binding
