"""The one road from a kernel and its arguments to a step that a stream can run."""

import operator
import struct
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from numbers import Real
from typing import Any, NamedTuple, Protocol

import numpy as np

from opdock.plugin import (
    ArgumentError,
    BufferArgument,
    CheckError,
    DeviceInfo,
    KernelCode,
    Launch,
    LaunchConfig,
    Parameter,
    ParameterKind,
    Placeholder,
    Status,
    StepKind,
)
from opdock.runtime.context import Context
from opdock.runtime.execution.commands import Label, Region, Step
from opdock.runtime.loading.loader import Entry, Fill, LoadedKernel
from opdock.runtime.memory import transfers
from opdock.runtime.support.text import type_name
from opdock.runtime.tensors.tensor import Tensor
from opdock.runtime.tracing import dump

INT64, FLOAT64 = np.dtype(np.int64), np.dtype(np.float64)
WORD = 8
FILL_ELEMENTS_PER_BLOCK = 2**15
_DEFAULT_CONFIG = LaunchConfig()


class Buffer(Protocol):
    """A tensor, or an operand that stands for one."""

    @property
    def dtype(self) -> np.dtype[Any]: ...

    @property
    def nbytes(self) -> int: ...


class Slot(NamedTuple):
    """Argument number `position` is a buffer, whose address belongs at byte `offset`."""

    position: int
    offset: int
    access: ParameterKind


class Arguments(NamedTuple):
    """A launch's arguments, checked and packed, with every slot unfilled."""

    data: bytes
    dtypes: tuple[np.dtype[Any], ...]
    slots: tuple[Slot, ...]
    placeholders: tuple[Placeholder, ...] = ()


class PackedLaunch(NamedTuple):
    """A launch that is checked, loaded and packed, and lacks only its memory: a region for each slot."""

    name: str
    label: Label
    kernel: LoadedKernel
    block_dim: int
    arguments: Arguments
    tail_block_dim: int = 1
    tail_label: Label | None = None

    def steps(self, context: Context, regions: tuple[Region, ...], config: LaunchConfig) -> list[Step]:
        body, tail, _ = self.kernel
        steps = [
            *self.fills(context, regions, config),
            self._step(context, body, self.label, self.block_dim, regions, config),
        ]
        if tail:
            steps.append(
                self._step(context, tail, self.tail_label or self.label, self.tail_block_dim, regions, config)
            )
        return steps

    def fills(self, context: Context, regions: tuple[Region, ...], config: LaunchConfig) -> list[Step]:
        """The atomic clean. A grid that is split over several launches has it before the first."""
        if not self.kernel.fills or config.block_offset:
            return []
        by_position = {
            slot.position: region for slot, region in zip(self.arguments.slots, regions, strict=True)
        }
        steps = []
        for fill in self.kernel.fills:
            filled = by_position[fill.position]
            if any(
                filled.overlaps(other) for position, other in by_position.items() if position != fill.position
            ):
                raise ArgumentError(
                    f"{self.name} cleans a buffer that overlaps another of its arguments; "
                    "give that buffer memory of its own"
                )
            label = Label(self.label.op_type, "atomic clean")
            steps += _fill_steps(context, f"the atomic clean of {self.name}", label, fill, filled)
        return steps

    def launch(
        self,
        context: Context,
        entry: Entry,
        block_dim: int,
        regions: tuple[Region, ...],
        config: LaunchConfig,
    ) -> Launch:
        """What the backend is given."""
        data, _, slots, placeholders = self.arguments
        buffers = tuple(
            BufferArgument(
                slot.offset, region.lease.chunk.memory, region.start, region.stop - region.start, slot.access
            )
            for slot, region in zip(slots, regions, strict=True)
        )
        filled = _filled_in(config, block_dim, context.info.local_memory_bytes)
        return Launch(entry.function, block_dim, data, buffers, placeholders, filled)

    def _step(
        self,
        context: Context,
        entry: Entry,
        label: Label,
        block_dim: int,
        regions: tuple[Region, ...],
        config: LaunchConfig,
    ) -> Step:
        launch = self.launch(context, entry, block_dim, regions, config)
        action = launch if context.scheduler else lambda task: launch.function(launch, task.is_over)
        label = label._replace(block_dim=block_dim, config=config)
        return Step(self.name, action, regions, binary=entry.binary, kind=StepKind.LAUNCH, label=label)


def _fill_steps(context: Context, name: str, label: Label, fill: Fill, region: Region) -> list[Step]:
    count = (region.stop - region.start) // fill.pattern.itemsize
    if fill.memset is None:
        return [
            Step(name, lambda task: transfers.fill(context, region, fill.pattern), (region,), label=label)
        ]
    data = struct.pack("<Qqq", 0, count, fill.pattern)
    arguments = Arguments(data, (fill.pattern.dtype, INT64), (Slot(0, 0, ParameterKind.OUT),))
    blocks = max(min(count // FILL_ELEMENTS_PER_BLOCK, context.info.cores), 1)
    return PackedLaunch(name, label, LoadedKernel(fill.memset), blocks, arguments).steps(
        context, (region,), _DEFAULT_CONFIG
    )


def checked_config(config: LaunchConfig | None) -> LaunchConfig:
    if not isinstance(config, LaunchConfig | None):
        raise ArgumentError(f"config is {config!r}; give an od.LaunchConfig")
    return config or _DEFAULT_CONFIG


@lru_cache(maxsize=1024)
def _filled_in(config: LaunchConfig, block_dim: int, local_memory_bytes: int) -> LaunchConfig:
    end = config.block_offset + block_dim
    if config.local_memory_size > local_memory_bytes:
        raise ArgumentError(
            f"local_memory_size is {config.local_memory_size}, "
            f"but a block has at most {local_memory_bytes} bytes; ask for less"
        )
    if 0 < config.total_blocks < end:
        raise ArgumentError(
            f"total_blocks is {config.total_blocks}, but the launch's blocks reach {end}; give at least that"
        )
    local = config.local_memory_size or local_memory_bytes
    return replace(config, local_memory_size=local, total_blocks=config.total_blocks or end)


def dumped(
    context: Context,
    kernel: KernelCode,
    steps: list[Step],
    tensors: Mapping[Slot, Tensor],
    config: LaunchConfig,
) -> list[Step]:
    """A kernel's steps, with those of its dump if it is marked for one."""
    if not config.dump:
        return steps
    inputs, outputs = (
        {
            kernel.parameters[slot.position].name: tensor
            for slot, tensor in tensors.items()
            if slot.access is not other
        }
        for other in (ParameterKind.OUT, ParameterKind.IN)
    )
    return dump.around(context, kernel.name, steps, inputs, outputs)


def pack(kernel: KernelCode, args: Sequence[Any], buffer_type: type[Buffer]) -> Arguments:
    if len(args) != len(kernel.parameters):
        names = ", ".join(name for name, _ in kernel.parameters)
        raise ArgumentError(
            f"kernel {kernel.name} got {len(args)} arguments; it takes {len(kernel.parameters)}: {names}"
        )
    layout = kernel.layout
    words: list[float] = []
    dtypes: list[np.dtype[Any]] = []
    slots: list[Slot] = []
    placeholders: list[Placeholder] = []
    inline_data = b""
    for position, (parameter, value) in enumerate(zip(kernel.parameters, args, strict=True)):
        kind = parameter.kind
        if kind.is_buffer and isinstance(value, buffer_type):
            slots.append(Slot(position, len(words) * WORD, kind))
            words += 0, value.nbytes // value.dtype.itemsize
            dtypes.append(value.dtype)
        elif kind is ParameterKind.IN and isinstance(value, tuple):
            placeholders.append(Placeholder(len(words) * WORD, layout.size + len(inline_data)))
            inline_data += struct.pack(
                f"<{len(value)}q", *(_integer(kernel, parameter, item) for item in value)
            )
            words += 0, len(value)
            dtypes.append(INT64)
        elif kind is ParameterKind.INT:
            words.append(_integer(kernel, parameter, value))
            dtypes.append(INT64)
        elif kind is ParameterKind.FLOAT and isinstance(value, Real):
            words.append(
                float(value if isinstance(value, float | np.floating) else _integer(kernel, parameter, value))
            )
            dtypes.append(FLOAT64)
        else:
            raise _mismatch(kernel, parameter, value)
    return Arguments(layout.pack(*words) + inline_data, tuple(dtypes), tuple(slots), tuple(placeholders))


def checked_block_dim(device: DeviceInfo, kernel: KernelCode, block_dim: Any) -> int:
    limit = device.max_block_dim
    if not isinstance(block_dim, int | np.integer) or block_dim < 1:
        raise ArgumentError(
            f"block_dim of kernel {kernel.name} is {block_dim!r}; give an integer from 1 to {limit}"
        )
    if block_dim > limit:
        raise CheckError(
            f"block_dim of kernel {kernel.name} is {block_dim}, but the device runs at most {limit} blocks; "
            "let each block loop over more of the work",
            code=Status.INVALID_ARGUMENT,
        )
    return int(block_dim)


def _integer(kernel: KernelCode, parameter: Parameter, value: Any) -> int:
    if not isinstance(value, int | np.integer) or not -(2**63) <= value < 2**63:
        raise _mismatch(kernel, parameter, value)
    return operator.index(value)


def _mismatch(kernel: KernelCode, parameter: Parameter, value: object) -> ArgumentError:
    wanted = {ParameterKind.INT: "an integer that fits 64 bits", ParameterKind.FLOAT: "a number"}
    shown = repr(value) if isinstance(value, Real) else f"of type {type_name(value)}"
    return ArgumentError(
        f"argument {parameter.name} of kernel {kernel.name} is {shown}; its kind is {parameter.kind.value}, "
        f"so give {wanted.get(parameter.kind, 'an od.Tensor, such as dev.tensor(array)')}"
    )
