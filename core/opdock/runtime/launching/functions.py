"""Function handles: the low-level launch, with arguments packed by hand."""

import itertools
import struct
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from opdock.kernels.host.kernel import HostKernel
from opdock.plugin import (
    ArgumentError,
    KernelCode,
    LaunchConfig,
    ParameterKind,
    Placeholder,
    StepKind,
    TensorSpec,
)
from opdock.runtime.context import DeviceBase
from opdock.runtime.execution.commands import Command, HostCall, KernelLaunch, refs_to
from opdock.runtime.execution.executable import Executable
from opdock.runtime.launching.arguments import (
    FLOAT64,
    INT64,
    WORD,
    Arguments,
    Slot,
    checked_block_dim,
    checked_config,
)
from opdock.runtime.launching.host_launches import HostLaunch, snapshot
from opdock.runtime.launching.kernel_launches import executable_of
from opdock.runtime.memory import transfers
from opdock.runtime.memory.leases import Region
from opdock.runtime.scheduling.tasks import Task
from opdock.runtime.streams.stream import Stream, timeline_of
from opdock.runtime.support.text import type_name
from opdock.runtime.tensors.specs import checked_dtype
from opdock.runtime.tensors.tensor import Tensor, owned

MAX_ARGUMENT_BYTES = 2**24


class Function:
    """A device kernel's handle."""

    def __init__(self, device: DeviceBase, code: KernelCode) -> None:
        self.name = code.name
        self._device = device
        self._code = code

    @property
    def layout(self) -> struct.Struct:
        """The layout of the arguments: a word for a scalar, and for a buffer a slot and its count."""
        return self._code.layout

    @property
    def slots(self) -> dict[str, int]:
        """The byte at which each buffer parameter's slot lies."""
        return {self._code.parameters[slot.position].name: slot.offset for slot in self._slots()}

    def launch(
        self,
        args: bytes | bytearray | Tensor,
        *,
        block_dim: int,
        tensors: Mapping[int, Tensor] | None = None,
        placeholders: Sequence[Placeholder] = (),
        stream: Stream | None = None,
        config: LaunchConfig | None = None,
    ) -> None:
        """Queue the function.

        Args:
            args: The packed arguments. Bytes are copied now, and a tensor is read when the kernel runs.
            block_dim: The number of blocks.
            tensors: The tensor for a slot, by the slot's byte position.
            placeholders: The other slots, each of which points at data inside `args`.
            stream: Where it goes, by default the device's default stream.
            config: The launch's options.

        Raises:
            ArgumentError: If a slot is not filled exactly once, or a count reaches beyond its memory.
        """
        device, code = self._device, self._code
        context, timeline = device._context, timeline_of(device, stream)
        context.check_open()
        config = checked_config(config)
        given, inline = self._checked_sources(args, {} if tensors is None else tensors, placeholders)
        block_dim = checked_block_dim(context.info, code, block_dim)
        capacities = {slot: tensor.nbytes // tensor.dtype.itemsize for slot, tensor in given.items()}
        check = partial(_checked_arguments, code.name, capacities, inline)

        slots = tuple(slot for slot in self._slots() if slot.offset in given)
        data = b"" if isinstance(args, Tensor) else check(bytes(args))
        arguments = Arguments(data, self._dtypes(given, inline), slots, self.layout.size, inline)
        regions = [given[slot.offset]._region(slot.access) for slot in slots]
        specs = [given[slot.offset]._spec for slot in slots]
        executable = executable_of(device, code, arguments, specs, block_dim, config)
        if isinstance(args, Tensor):
            regions.append(owned(device, args, "args")._region(ParameterKind.IN, self.layout.size))
            executable = self._indirect(executable, regions, check)
        bindings = [region.binding for region in regions]
        executable.check_cleans(bindings)
        timeline.submit(executable, bindings)

    def _checked_sources(
        self, args: object, tensors: Mapping[int, Tensor], placeholders: Sequence[Placeholder]
    ) -> tuple[dict[int, Tensor], tuple[Placeholder, ...]]:
        """Return the tensors and the placeholders, if together they fill each slot once."""
        if not isinstance(tensors, Mapping) or not isinstance(placeholders, list | tuple):
            raise self._refusal("takes tensors as a dict by slot, and placeholders as a list; give them so")
        self._check_size(args)
        given = {
            slot: owned(self._device, tensor, f"the tensor for slot {slot}")
            for slot, tensor in tensors.items()
        }
        inline = self._checked_placeholders(placeholders, isinstance(args, Tensor))
        pointed = [placeholder.slot for placeholder in inline]
        if Counter([*given, *pointed]) != Counter(self.slots.values()):
            raise self._refusal(
                f"got tensors for slots {list(given)} and placeholders for {pointed}; "
                f"fill each of {self.slots} once"
            )
        return given, inline

    def _dtypes(
        self, given: Mapping[int, Tensor], inline: Sequence[Placeholder]
    ) -> tuple[np.dtype[Any], ...]:
        by_slot = {slot: tensor.dtype for slot, tensor in given.items()}
        by_slot |= {slot: np.dtype(dtype) for slot, _, dtype in inline}
        dtypes: list[np.dtype[Any]] = [
            FLOAT64 if kind is ParameterKind.FLOAT else INT64 for _, kind in self._code.parameters
        ]
        for slot in self._slots():
            dtypes[slot.position] = by_slot[slot.offset]
        return tuple(dtypes)

    def _indirect(
        self, direct: Executable, regions: list[Region], check: Callable[[bytes], bytes]
    ) -> Executable:
        """Return the launch with its arguments read from the last of the regions, when its turn comes."""
        context, refs = self._device._context, refs_to(regions)
        launch = [command for command in direct.commands if isinstance(command, KernelLaunch)][-1]

        def read_and_launch(task: Task, *regions: Region) -> None:
            data = transfers.read(context, regions[-1], TensorSpec((regions[-1].nbytes,), np.dtype(np.uint8)))
            bound = launch.unbound().bound([region.binding for region in regions], b"")
            task.timeline.launch_now(task, bound._replace(arguments=check(data.tobytes())))

        indirect: list[Command] = [
            HostCall(
                name=launch.name,
                action=read_and_launch,
                buffers=refs,
                kind=StepKind.LAUNCH,
                label=launch.label,
                stands_for=launch,
            )
        ]
        if context.observer:  # it follows a launch's use of the kernel's own buffers only
            indirect.insert(
                0,
                HostCall(
                    name=f"reading the arguments of {launch.name}", action=lambda *_: None, buffers=refs[-1:]
                ),
            )
        commands = [new for old in direct.commands for new in (indirect if old is launch else [old])]
        return Executable(context, commands, direct.cleans)

    def _slots(self) -> list[Slot]:
        kinds = [kind for _, kind in self._code.parameters]
        offsets = itertools.accumulate((WORD * (1 + kind.is_buffer) for kind in kinds), initial=0)
        return [
            Slot(i, offset, kind)
            for i, (kind, offset) in enumerate(zip(kinds, offsets, strict=False))
            if kind.is_buffer
        ]

    def _checked_placeholders(
        self, placeholders: Sequence[Placeholder], are_args_on_device: bool
    ) -> tuple[Placeholder, ...]:
        if placeholders and are_args_on_device:
            raise self._refusal(
                "got placeholders with arguments in device memory; give the arguments as bytes"
            )
        readable = [slot.offset for slot in self._slots() if slot.access is ParameterKind.IN]
        for item in placeholders:
            if (
                not isinstance(item, Placeholder)
                or not all(isinstance(n, int) for n in item[:2])
                or item.slot not in readable
            ):
                raise self._refusal(
                    f"got {item!r}; give an od.Placeholder for the slot of an od.In, one of {readable}"
                )
        return tuple(item._replace(dtype=checked_dtype(item.dtype)) for item in placeholders)

    def _check_size(self, args: object) -> None:
        if not isinstance(args, bytes | bytearray | Tensor):
            raise self._refusal(
                f"got args of type {type_name(args)}; give bytes from its layout, or a tensor of them"
            )
        nbytes = args.nbytes if isinstance(args, Tensor) else len(args)
        if not self.layout.size <= nbytes <= MAX_ARGUMENT_BYTES:
            raise self._refusal(
                f"got {nbytes} bytes of arguments; give from {self.layout.size} to {MAX_ARGUMENT_BYTES}"
            )

    def _refusal(self, problem: str) -> ArgumentError:
        return ArgumentError(f"kernel {self.name} {problem}")


def _checked_arguments(
    name: str, capacities: Mapping[int, int], placeholders: Sequence[Placeholder], arguments: bytes
) -> bytes:
    """Return the arguments in whole words, if no buffer's count reaches beyond its memory."""
    room = dict(capacities)
    for slot, offset, dtype in placeholders:
        itemsize = np.dtype(dtype).itemsize
        if offset % itemsize or not 0 <= offset <= len(arguments):
            raise ArgumentError(
                f"the placeholder for slot {slot} of kernel {name} points at byte {offset}; "
                f"give a multiple of {itemsize} within the {len(arguments)} bytes of arguments"
            )
        room[slot] = (len(arguments) - offset) // itemsize
    for slot, capacity in room.items():
        (count,) = struct.unpack_from("<q", arguments, slot + WORD)
        if not 0 <= count <= capacity:
            raise ArgumentError(
                f"the buffer in slot {slot} of kernel {name} has a count of {count}; "
                f"give one from 0 to {capacity}"
            )
    return arguments + bytes(-len(arguments) % WORD)


class HostFunction:
    """A host kernel's handle."""

    def __init__(self, device: DeviceBase, op_type: str, kernel: HostKernel) -> None:
        self.name = kernel.name
        self._device = device
        self._op_type = op_type
        self._kernel = kernel

    def launch(
        self,
        *inputs: Tensor,
        out: Tensor | Sequence[Tensor] = (),
        stream: Stream | None = None,
        config: LaunchConfig | None = None,
        **attrs: Any,
    ) -> None:
        """Queue the function.

        Args:
            *inputs: The tensors that it is given as arrays.
            out: The tensors that its results are written to, which must have their shapes.
            stream: Where it goes, by default the device's default stream.
            config: The launch's options.
            **attrs: Its attributes, which are copied now.

        Raises:
            ArgumentError: If a tensor is not the device's, or an attribute cannot be copied.
        """
        device, outputs = self._device, tuple(out) if isinstance(out, list | tuple) else (out,)
        device._context.check_open()
        for tensor in (*inputs, *outputs):
            owned(device, tensor, f"an argument of host kernel {self.name}")._require_plain()
        specs = (tuple(tensor._spec for tensor in tensors) for tensors in (inputs, outputs))
        host = HostLaunch(
            self._op_type, self._kernel, next(specs), next(specs), snapshot(self._op_type, attrs)
        )
        regions = [x._region(ParameterKind.IN) for x in inputs] + [
            y._region(ParameterKind.OUT) for y in outputs
        ]
        executable = Executable(device._context, host.commands(device._context, checked_config(config)))
        timeline_of(device, stream).submit(executable, [region.binding for region in regions])
