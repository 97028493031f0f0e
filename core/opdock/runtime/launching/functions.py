"""Function handles: the low-level launch, with arguments packed by hand."""

import itertools
import struct
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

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
from opdock.runtime.execution import kernel_launches as launch
from opdock.runtime.execution.commands import Label, Region, Step
from opdock.runtime.execution.host_launches import HostLaunch, snapshot
from opdock.runtime.execution.kernel_launches import WORD, Arguments, PackedLaunch, Slot
from opdock.runtime.loading.loader import for_launch
from opdock.runtime.memory import transfers
from opdock.runtime.scheduling.tasks import Task
from opdock.runtime.streams.stream import Stream
from opdock.runtime.support.text import type_name
from opdock.runtime.tensors.tensor import Tensor, checked_dtype

if TYPE_CHECKING:
    from opdock.runtime.device import Device

MAX_ARGUMENT_BYTES = 2**24


class Function:
    """A device kernel's handle."""

    def __init__(self, device: "Device", code: KernelCode) -> None:
        self.name = code.name
        self._device = device
        self._code = code

    @property
    def layout(self) -> struct.Struct:
        """Packs the arguments: a word for a scalar, and for a buffer a slot and its number of elements."""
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
        """Queue the function. Bytes are copied now; a tensor of arguments is read when the kernel runs.

        Each slot is filled from `tensors`, by its byte position, or from one of `placeholders`.
        """
        device, code = self._device, self._code
        context, target = device._context, device._stream(stream)
        context.check_open()
        config = launch.checked_config(config)
        given, inline = self._checked_sources(args, {} if tensors is None else tensors, placeholders)
        packed = self._packed(given, inline, launch.checked_block_dim(context.info, code, block_dim))
        by_slot = {slot: given[slot.offset] for slot in packed.arguments.slots}
        regions = tuple(tensor._region(slot.access) for slot, tensor in by_slot.items())
        capacities = {slot: tensor.nbytes // tensor.dtype.itemsize for slot, tensor in given.items()}
        check = partial(_checked_arguments, code.name, capacities, inline)
        if isinstance(args, Tensor):
            steps = [
                *packed.fills(context, regions, config),
                *self._late_steps(packed, args, check, regions, config),
            ]
        else:
            filled = packed._replace(arguments=packed.arguments._replace(data=check(bytes(args))))
            steps = filled.steps(context, regions, config)
        target._queue(*launch.dumped(context, code, steps, by_slot, config))

    def _checked_sources(
        self, args: object, tensors: Mapping[int, Tensor], placeholders: Sequence[Placeholder]
    ) -> tuple[dict[int, Tensor], tuple[Placeholder, ...]]:
        """What fills the slots, if that is each of them once."""
        if not isinstance(tensors, Mapping) or not isinstance(placeholders, list | tuple):
            raise self._refusal("takes tensors as a dict by slot, and placeholders as a list; give them so")
        self._check_size(args)
        given = {
            slot: self._device._own(tensor, f"the tensor for slot {slot}") for slot, tensor in tensors.items()
        }
        inline = self._checked_placeholders(placeholders, isinstance(args, Tensor))
        pointed = [placeholder.slot for placeholder in inline]
        if Counter([*given, *pointed]) != Counter(self.slots.values()):
            raise self._refusal(
                f"got tensors for slots {list(given)} and placeholders for {pointed}; "
                f"fill each of {self.slots} once"
            )
        return given, inline

    def _packed(
        self, given: Mapping[int, Tensor], inline: tuple[Placeholder, ...], block_dim: int
    ) -> PackedLaunch:
        """The launch without its arguments."""
        by_slot = {slot: tensor.dtype for slot, tensor in given.items()} | {
            slot: np.dtype(dtype) for slot, _, dtype in inline
        }
        dtypes: list[np.dtype[Any]] = [
            launch.INT64 if kind is ParameterKind.INT else launch.FLOAT64 for _, kind in self._code.parameters
        ]
        for slot in self._slots():
            dtypes[slot.position] = by_slot[slot.offset]
        slots = tuple(slot for slot in self._slots() if slot.offset in given)
        arguments = Arguments(b"", tuple(dtypes), slots, inline)
        return PackedLaunch(
            f"kernel {self.name}",
            Label(None, self.name),
            for_launch(self._device, self._code, arguments.dtypes),
            block_dim,
            arguments,
        )

    def _late_steps(
        self,
        packed: PackedLaunch,
        args: Tensor,
        check: Callable[[bytes], bytes],
        regions: tuple[Region, ...],
        config: LaunchConfig,
    ) -> list[Step]:
        context, spec = self._device._context, TensorSpec((self.layout.size,), np.dtype(np.uint8))
        source = self._device._own(args, "args")._region(ParameterKind.IN, 0, spec.nbytes)
        unfinished = packed.launch(context, packed.kernel.body, packed.block_dim, regions, config)

        def read_and_run(task: Task) -> None:
            arguments = check(transfers.read(context, source, spec).tobytes())
            task.timeline.late_launcher.run(task, unfinished._replace(arguments=arguments))

        name, binary = f"kernel {self.name}", packed.kernel.body.binary
        label = packed.label._replace(block_dim=packed.block_dim, config=config)
        launching = Step(
            name, read_and_run, (*regions, source), binary=binary, kind=StepKind.LAUNCH, label=label
        )
        return (
            [Step(f"reading the arguments of {name}", lambda task: None, (source,)), launching]
            if context.observer
            else [launching]
        )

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
    """The arguments in whole words, if no buffer's count reaches beyond its memory."""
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

    def __init__(self, device: "Device", op_type: str, kernel: HostKernel) -> None:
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
        """Queue the function. What it returns is written to `out`, and must have those shapes."""
        device, outputs = self._device, tuple(out) if isinstance(out, list | tuple) else (out,)
        device._context.check_open()
        tensors = [
            device._own(tensor, f"an argument of host kernel {self.name}") for tensor in (*inputs, *outputs)
        ]
        for tensor in tensors:
            tensor._require_plain()
        specs = tuple(tensor._spec for tensor in tensors)
        host = HostLaunch(
            self._op_type,
            self._kernel,
            specs[: len(inputs)],
            specs[len(inputs) :],
            snapshot(self._op_type, attrs),
        )
        steps = host.steps(device._context, inputs, tensors[len(inputs) :], launch.checked_config(config))
        device._stream(stream)._queue(*steps)
