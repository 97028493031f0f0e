"""Run a host kernel as a command of a stream. Shapes go to it, and come back, in its ext info."""

import copy
import itertools
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from opdock.kernels.host.ext_info import (
    DTYPE_CODES,
    MAX_RANK,
    ExtInfo,
    RecordType,
    ShapeAndType,
    ShapeKind,
    new_kernel_id,
)
from opdock.kernels.host.kernel import HostKernel, HostTask
from opdock.plugin import (
    ArgumentError,
    LaunchConfig,
    LaunchError,
    ParameterKind,
    Status,
    StepKind,
    TensorSpec,
    TimeoutError,
    dtype_of,
)
from opdock.plugin.errors import is_interrupt
from opdock.runtime.driver.connection import Connection
from opdock.runtime.execution.commands import BufferRef, Command, HostCall, Label
from opdock.runtime.memory import transfers
from opdock.runtime.memory.leases import Region
from opdock.runtime.memory.transfers import Array
from opdock.runtime.scheduling.tasks import Task
from opdock.runtime.tracing import dump

HOST_ONLY = 0x20
_DTYPE_OF_CODE = {code: dtype for dtype, code in DTYPE_CODES.items()}
_event_ids = itertools.count(1)


@dataclass
class Outcome:
    """What a run leaves for outputs whose shapes depend on the data."""

    specs: list[TensorSpec] = field(default_factory=list)
    arrays: list[Array | None] = field(default_factory=list)
    """The results that have no device memory yet."""


@dataclass(frozen=True)
class HostLaunch:
    """A host kernel's launch that lacks only its tensors. For a bounded kind, `outputs` are the bounds."""

    op_type: str
    kernel: HostKernel
    inputs: tuple[TensorSpec | None, ...]
    outputs: tuple[TensorSpec, ...]
    attrs: Mapping[str, Any]
    shape_kind: ShapeKind = ShapeKind.INPUT_SHAPES
    is_fallback: bool = False
    ext_info: bytes = b""
    """Once it is planned, what each run's ext info starts from. It has the kernel id."""
    workspace_size: int = 0
    updates: tuple[int, ...] = ()
    """The positions of the inputs that the kernel may change, and that are written back after it."""

    def planned(self, connection: Connection) -> "HostLaunch":
        """Return the launch with a kernel id of its own, and with its workspace's size."""
        return replace(self, ext_info=self._blob(connection), workspace_size=self._workspace_size())

    def commands(
        self, connection: Connection, config: LaunchConfig, outcome: Outcome | None = None
    ) -> list[Command]:
        """Return its commands. They bind the inputs that are present, then the outputs.

        Outputs whose shapes are computed have no binding, and go to `outcome`.
        """
        inputs = [spec for spec in self.inputs if spec]
        outputs = () if self.shape_kind == ShapeKind.COMPUTED else self.outputs
        planned = self if self.ext_info else self.planned(connection)
        blob, workspace_size = planned.ext_info, planned.workspace_size
        positions = [position for position, spec in enumerate(self.inputs) if spec]

        def run(task: Task, *regions: Region) -> None:
            info = ExtInfo.parse(
                blob, inputs=len(inputs), outputs=len(self.outputs), shape_kind=self.shape_kind
            )
            arrays = self._read(connection, info, regions)
            results = self._call(task, info, arrays, workspace_size, config)
            if not task.is_over():
                self._deliver(connection, info, results, regions[len(inputs) :], outcome)
                for region, position in zip(regions, positions, strict=False):
                    if position in self.updates and (updated := arrays[position]) is not None:
                        transfers.write(connection, region, updated)

        def results(targets: Sequence[Region]) -> dump.Arrays:
            assert outcome
            return {
                f"output_{i}": (
                    transfers.read(connection, targets[i], spec) if array is None else array,
                    spec,
                )
                for i, (spec, array) in enumerate(zip(outcome.specs, outcome.arrays, strict=True))
            }

        is_formula = self.kernel.name == self.op_type
        accesses = [ParameterKind.INOUT if at in self.updates else ParameterKind.IN for at in positions]
        accesses += [ParameterKind.OUT] * len(outputs)
        call = HostCall(
            name=f"operator {self.op_type}" + ("" if is_formula else f" (host kernel {self.kernel.name})"),
            action=run,
            buffers=tuple(
                BufferRef(i, 0, x.nbytes, accesses[i], x.dtype.itemsize)
                for i, x in enumerate((*inputs, *outputs))
            ),
            fallback=self.op_type if self.is_fallback else None,
            may_stall=self.kernel.blocking,
            kind=StepKind.OTHER if self.is_fallback else StepKind.USER_CODE,
            label=Label(self.op_type, "formula" if is_formula else self.kernel.name),
        )
        if not config.dump:
            return [call]
        before, after = dump.numbered(self.inputs, outputs)
        after = dump.with_updated(before, after, self.updates)
        return dump.with_dump(connection, self.op_type, [call], before, after, results if outcome else None)

    def _blob(self, connection: Connection) -> bytes:
        extra = [RecordType.ASYNCWAIT] * self.kernel.blocking + [
            RecordType.SESSION_INFO,
            RecordType.WORKSPACE_INFO,
        ]
        inputs, outputs = (
            [_described(spec) for spec in specs if spec] for specs in (self.inputs, self.outputs)
        )
        info = ExtInfo.build(self.op_type, inputs, outputs, self.shape_kind, topic=HOST_ONLY, extra=extra)
        info.update_static(self.shape_kind == ShapeKind.INPUT_SHAPES)
        info.update_session(connection.session_id, new_kernel_id())
        return bytes(info)

    def _workspace_size(self) -> int:
        wanted = self.kernel.workspace
        try:
            size = wanted(*self.inputs, **self.attrs) if callable(wanted) else wanted
        except Exception as error:
            if is_interrupt(error):
                raise
            raise ArgumentError(
                f"the workspace function of host kernel {self.kernel.name} raised {type(error).__name__}: "
                f"{error}; "
                "it must take the inputs' specs and the attributes"
            ) from error
        if not isinstance(size, int | np.integer) or size < 0:
            raise ArgumentError(
                f"the workspace of host kernel {self.kernel.name} is {size!r}; give a number of bytes"
            )
        return int(size)

    def _read(self, connection: Connection, info: ExtInfo, sources: Sequence[Region]) -> list[Array | None]:
        regions = iter(enumerate(sources))
        arrays: list[Array | None] = []
        for position, spec in enumerate(self.inputs):
            if spec is None:
                arrays.append(None)
                continue
            index, region = next(regions)
            array = transfers.read(connection, region, _spec_in(info.input(index), spec))
            array.flags.writeable = position in self.updates
            arrays.append(array)
        return arrays

    def _call(
        self,
        task: Task,
        info: ExtInfo,
        arrays: Sequence[Array | None],
        workspace_size: int,
        config: LaunchConfig,
    ) -> Any:
        workspace = np.empty(workspace_size, np.uint8)
        info.update_workspace(workspace.nbytes, workspace.ctypes.data)
        if self.kernel.blocking:
            info.update_event_id(next(_event_ids) % 2**32)
        event = None if info.event_id is None else threading.Event()
        start, timeout = time.monotonic(), config.timeout
        results = self.kernel.function(HostTask(info, workspace, event), *arrays, **self.attrs)
        if event:
            task.wait_for(event.wait, start + timeout - time.monotonic() if timeout else None)
        if timeout and time.monotonic() - start >= timeout:
            raise TimeoutError(str(config.overrun()), code=Status.HOST_KERNEL_TIMEOUT)
        return results

    def _deliver(
        self,
        connection: Connection,
        info: ExtInfo,
        results: Any,
        targets: Sequence[Region],
        outcome: Outcome | None,
    ) -> None:
        arrays = self._converted(results)
        for index, (array, planned) in enumerate(zip(arrays, self.outputs, strict=True)):
            self._check_shape(index, array.shape, planned.shape)
            reported = info.output(index).dims
            if self.shape_kind == ShapeKind.BOUNDED and reported not in (
                _described(planned).dims,
                array.shape,
            ):
                self._check_shape(index, reported, planned.shape)
                raise _wrong(
                    f"it reported {list(reported)} for output {index}, but returned {list(array.shape)}; "
                    "make them agree"
                )
            if outcome:
                info.update_output(index, array.shape)
        for region, array in zip(targets, arrays, strict=False):
            transfers.write(connection, region, array)
        if outcome:
            outcome.specs = [_spec_in(info.output(index), None) for index in range(len(arrays))]
            outcome.arrays = [None if targets else np.array(array) for array in arrays]

    def _converted(self, results: Any) -> list[Array]:
        items = results if isinstance(results, tuple) else [] if results is None else [results]
        if len(items) != len(self.outputs):
            raise _wrong(f"it returned {len(items)} array(s); return {len(self.outputs)}, several as a tuple")
        arrays = [np.asarray(item) for item in items]
        for array, spec in zip(arrays, self.outputs, strict=True):
            if array.size and not np.can_cast(array.dtype, spec.dtype, "same_kind"):
                raise _wrong(
                    f"it returned {array.dtype} for an output of {spec.dtype}; convert it with astype"
                )
        return [
            array.astype(spec.dtype, copy=False) for array, spec in zip(arrays, self.outputs, strict=True)
        ]

    def _check_shape(self, index: int, shape: tuple[int, ...], planned: tuple[int, ...]) -> None:
        if self.shape_kind == ShapeKind.BOUNDED:
            if len(shape) != len(planned) or any(
                size > bound for size, bound in zip(shape, planned, strict=True)
            ):
                raise _wrong(
                    f"output {index} has shape {list(shape)}, beyond its bound of {list(planned)}; "
                    "make the shape rule's bound hold for all data"
                )
        elif self.shape_kind != ShapeKind.COMPUTED and shape != planned:
            raise _wrong(
                f"output {index} has shape {list(shape)}, but {list(planned)} was planned; "
                "plan again, or mend the kernel"
            )


def snapshot(op_type: str, attrs: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a copy of attributes, which outlive the call and must not show the caller's later edits."""
    try:
        return copy.deepcopy(attrs)
    except TypeError as error:
        raise ArgumentError(
            f"the attributes of {op_type} cannot be copied ({error}); "
            "give plain values, and pass tensors as inputs"
        ) from error


def _described(spec: TensorSpec) -> ShapeAndType:
    """Describe a tensor for ext info. That holds 8 axes, so a tensor with more is described as flat."""
    return ShapeAndType(spec.shape if spec.ndim <= MAX_RANK else (spec.size,), DTYPE_CODES[spec.dtype.name])


def _spec_in(record: ShapeAndType, planned: TensorSpec | None) -> TensorSpec:
    shape = planned.shape if planned and planned.ndim > MAX_RANK else record.dims
    return TensorSpec(shape, dtype_of(_DTYPE_OF_CODE[record.dtype_code]))


def _wrong(problem: str) -> LaunchError:
    return LaunchError(problem, code=Status.HOST_KERNEL_FAILED)
