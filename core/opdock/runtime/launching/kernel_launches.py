"""The one road from a loaded kernel and its packed arguments to the commands of an executable."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from opdock.kernels import HostKernel
from opdock.plugin import (
    ArgumentError,
    FunctionSource,
    KernelCode,
    Launchable,
    LaunchConfig,
    ParameterKind,
    ScheduleMode,
    TensorSpec,
)
from opdock.runtime.context import DeviceBase
from opdock.runtime.driver.connection import Connection
from opdock.runtime.execution.cache import CacheEntry
from opdock.runtime.execution.commands import BufferRef, Command, KernelLaunch, Label
from opdock.runtime.execution.executable import AtomicClean, Executable
from opdock.runtime.execution.transfer_commands import fill_command
from opdock.runtime.launching.arguments import (
    DEFAULT_CONFIG,
    INT64,
    WORD,
    Arguments,
    Slot,
    by_position,
    checked_block_dim,
    checked_config,
    pack,
)
from opdock.runtime.loading.handles import KernelHandle
from opdock.runtime.loading.loader import Clean, Entry, LoadedKernel, Loader, Request
from opdock.runtime.scheduling.timeline import Timeline
from opdock.runtime.tensors.tensor import Tensor, owned
from opdock.runtime.tracing.dump import with_dump

CLEANED_ELEMENTS_PER_BLOCK = 2**15


class LaunchList:
    """Collects the commands of some launches that share a config, with their atomic cleans."""

    def __init__(
        self, connection: Connection, config: LaunchConfig, *, has_steady_time: bool = False
    ) -> None:
        self.commands: list[Command] = []
        self.cleans: list[AtomicClean] = []
        self._connection = connection
        self._config = config
        self._has_steady_time = has_steady_time

    def add_cleans(
        self,
        name: str,
        op_type: str | None,
        kernel: LoadedKernel,
        arguments: Arguments,
        buffers: Sequence[BufferRef],
    ) -> None:
        """Add a kernel's atomic cleans. A grid that is split over several launches has them in the first."""
        by_position = {slot.position: ref for slot, ref in zip(arguments.slots, buffers, strict=True)}
        for clean in () if self._config.block_offset else kernel.cleans:
            filled = by_position[clean.position]
            others = tuple(ref for position, ref in by_position.items() if position != clean.position)
            self.cleans.append(AtomicClean(name, filled, others))
            self._add_clean(f"the atomic clean of {name}", Label(op_type, "atomic clean"), clean, filled)

    def add(
        self,
        name: str,
        label: Label,
        entry: Entry,
        block_dim: int,
        arguments: Arguments,
        buffers: Sequence[BufferRef],
        scalar_positions: tuple[int, ...] = (),
        config: LaunchConfig | None = None,
    ) -> None:
        """Add a launch, with a buffer for each slot of its arguments."""
        config = config or self._config
        launch = KernelLaunch(
            name=name,
            label=label,
            function=entry.function,
            binary=entry.binary,
            block_dim=block_dim,
            arguments=arguments.data,
            parameter_bytes=arguments.parameter_bytes,
            placeholders=arguments.placeholders,
            scalar_positions=scalar_positions,
            slots=tuple([slot.offset for slot in arguments.slots]),
            buffers=tuple(buffers),
            config=config,
            filled_config=_filled_in(config, block_dim, self._connection.info.local_memory_bytes),
            # A batch launch waits for the cores, however long other streams keep them.
            has_steady_time=self._has_steady_time and config.schedule_mode == ScheduleMode.NORMAL,
        )
        self.commands.append(launch)

    def _add_clean(self, name: str, label: Label, clean: Clean, filled: BufferRef) -> None:
        if clean.memset is None:
            self.commands.append(
                fill_command(self._connection, filled, clean.pattern, name=name, label=label)
            )
            return
        count = filled.nbytes // clean.pattern.itemsize
        data = struct.pack("<Qqq", 0, count, clean.pattern)
        arguments = Arguments(data, (clean.pattern.dtype, INT64), (Slot(0, 0, ParameterKind.OUT),), len(data))
        blocks = max(min(count // CLEANED_ELEMENTS_PER_BLOCK, self._connection.info.cores), 1)
        self.add(name, label, clean.memset, blocks, arguments, [filled], config=DEFAULT_CONFIG)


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


# Kernels that are launched by themselves


class _HeldKernel(CacheEntry):
    """A kernel for one set of dtypes, which stays loaded for as long as its user keeps it."""

    def __init__(self, device: DeviceBase, source: FunctionSource) -> None:
        super().__init__()
        self.handle = KernelHandle(device)
        ((_, self.loaded),) = Loader(self.handle).load(source.kernel.name, [Request({0: source}, 0)])


def executable_of(
    device: DeviceBase,
    code: KernelCode,
    arguments: Arguments,
    specs: Sequence[TensorSpec],
    block_dim: int,
    config: LaunchConfig,
    scalar_positions: tuple[int, ...] = (),
) -> Executable:
    """Return the launch of one kernel, with a binding for each slot. `specs` are those of its tensors."""
    context, name = device._context, f"kernel {code.name}"
    held = context.calls.get(arguments.dtypes, code)
    held = held or context.calls.put(
        arguments.dtypes, _HeldKernel(device, FunctionSource(code, arguments.dtypes)), code
    )
    slots = list(enumerate(zip(arguments.slots, specs, strict=True)))
    buffers = [BufferRef(i, 0, spec.nbytes, slot.access, spec.dtype.itemsize) for i, (slot, spec) in slots]
    launches = LaunchList(context, config)
    launches.add_cleans(name, None, held.loaded, arguments, buffers)
    launches.add(
        name, Label(None, code.name), held.loaded.body, block_dim, arguments, buffers, scalar_positions
    )
    commands = launches.commands
    if config.dump:
        inputs, outputs = (
            {
                code.parameters[slot.position].name: (i, spec)
                for i, (slot, spec) in slots
                if slot.access is not other
            }
            for other in (ParameterKind.OUT, ParameterKind.IN)
        )
        commands = with_dump(context, code.name, commands, inputs, outputs)
    return Executable(context, commands, launches.cleans)


def code_of(kernel: Launchable) -> KernelCode:
    """Return the code of what a user has given as a kernel with blocks."""
    if isinstance(kernel, HostKernel):
        raise ArgumentError(
            f"{kernel!r} has no blocks; give it to an operator's implement_on_host, "
            f"or launch dev.load([kernel]).host_function(op_type, {kernel.name!r})"
        )
    if not hasattr(kernel, "code"):
        raise ArgumentError(f"{kernel!r} is not a kernel; put @od.kernel on its definition")
    return kernel.code()


def kernel_listing(
    device: DeviceBase, kernel: Launchable, args: Sequence[Any], keywords: Mapping[str, Any], stage: str
) -> str:
    """Return the text of a kernel at a stage of its compilation, for these arguments' dtypes."""
    code = code_of(kernel)
    dtypes = pack(code, by_position(code, args, keywords), Tensor).dtypes
    return device._context.binaries.resolver.listing(FunctionSource(code, dtypes), stage)


def launch_kernel(
    device: DeviceBase,
    timeline: Timeline,
    kernel: Launchable,
    args: Sequence[Any],
    keywords: Mapping[str, Any],
    block_dim: int,
    config: LaunchConfig | None,
) -> None:
    """Do what `Device.launch` says. The kernel's numbers are run-time scalars, and so may vary freely."""
    context, config = device._context, checked_config(config)
    code = code_of(kernel)
    block_dim = checked_block_dim(context.info, code, block_dim)
    args = by_position(code, args, keywords) if keywords else args
    arguments = pack(code, args, Tensor)
    tensors = [
        owned(device, args[at], f"argument {code.parameters[at].name}") for at, _, _ in arguments.slots
    ]
    bindings = [tensor._binding(slot.access) for slot, tensor in zip(arguments.slots, tensors, strict=True)]

    scalars, tiling_data = (
        arguments.data[: arguments.parameter_bytes],
        arguments.data[arguments.parameter_bytes :],
    )
    key = block_dim, config, tiling_data, arguments.placeholders, *(tensor._signature for tensor in tensors)
    # Asking for the kernel too keeps it in the cache, and so loaded, for as long as its launches are.
    if not (context.calls.get(arguments.dtypes, code) and (executable := context.calls.get(key, code))):
        specs = [tensor._spec for tensor in tensors]
        executable = executable_of(device, code, arguments, specs, block_dim, config, _scalar_positions(code))
        executable.nbytes += len(tiling_data)  # the key has a copy
        context.calls.put(key, executable, code)
    executable.check_cleans(bindings)
    timeline.submit(executable, bindings, scalars)


def _scalar_positions(code: KernelCode) -> tuple[int, ...]:
    is_scalar = [
        flag for _, kind in code.parameters for flag in ((False, False) if kind.is_buffer else (True,))
    ]
    return tuple(WORD * word for word, flag in enumerate(is_scalar) if flag)
