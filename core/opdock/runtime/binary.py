"""The low-level road: look a function up in a binary, and launch it with arguments packed by hand."""

import itertools
import struct
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from opdock.kernels.host import HostKernel
from opdock.plugin import (
    ArgumentError,
    KernelCode,
    Launchable,
    LaunchConfig,
    ParameterKind,
    Placeholder,
    TensorSpec,
)
from opdock.runtime import launch, transfers
from opdock.runtime.host_launch import HostLaunch, snapshot
from opdock.runtime.launch import WORD, PackedLaunch, Slot
from opdock.runtime.stream import Stream
from opdock.runtime.tasks import Task
from opdock.runtime.tensor import Tensor, checked_dtype
from opdock.runtime.work import Step

if TYPE_CHECKING:
    from opdock.runtime.device import Device

MAX_ARGUMENT_BYTES = 2**24
Kernels = Mapping[int, Launchable | HostKernel] | Sequence[Launchable | HostKernel]


class Binary:
    """Kernels that are loaded together on one device. Make one with `Device.load`."""

    def __init__(self, device: "Device", kernels: Kernels) -> None:
        entries = (
            list(kernels.items())
            if isinstance(kernels, Mapping)
            else list(enumerate(kernels))
            if isinstance(kernels, list | tuple)
            else []
        )
        if not entries or not all(
            is_tiling_key(key) and (hasattr(k, "code") or isinstance(k, HostKernel)) for key, k in entries
        ):
            raise ArgumentError(
                f"kernels is {kernels!r}; give a list of kernels, "
                "or a dict of them by unsigned 64-bit tiling key"
            )
        self._device = device
        self._functions = {
            key: Function(device, k.code()) for key, k in entries if not isinstance(k, HostKernel)
        }
        self._host_kernels = [kernel for _, kernel in entries if isinstance(kernel, HostKernel)]
        self._host_functions: dict[str, HostFunction] = {}

    def function(self, name_or_key: str | int) -> "Function":
        """A device kernel, by its name or by its exact tiling key."""
        found = [
            f
            for key, f in self._functions.items()
            if name_or_key == (f.name if isinstance(name_or_key, str) else key)
        ]
        if len({function._code for function in found}) != 1:
            listed = ", ".join(f"{key}: {function.name}" for key, function in self._functions.items())
            raise ArgumentError(
                f"the binary has {len(found)} functions for {name_or_key!r}; choose one of {{{listed}}}"
            )
        return found[0]

    def host_function(self, op_type: str, name: str) -> "HostFunction":
        """Register the host kernel of this name for an op type. Asking again gives the same function."""
        found = [kernel for kernel in self._host_kernels if kernel.name == name]
        if len(found) != 1 or not isinstance(op_type, str):
            listed = [kernel.name for kernel in self._host_kernels]
            raise ArgumentError(
                f"the binary has {len(found)} host kernels named {name!r}; "
                f"give an op type's name, and one of {listed}"
            )
        function = self._host_functions.setdefault(op_type, HostFunction(self._device, op_type, found[0]))
        if function.name != name:
            raise ArgumentError(
                f"the op type {op_type!r} already has the function {function.name!r}; choose another op type"
            )
        return function


def is_tiling_key(key: object) -> bool:
    return isinstance(key, int | np.integer) and 0 <= int(key) < 2**64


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
        if not isinstance(tensors, Mapping | None) or not isinstance(placeholders, list | tuple):
            raise self._refusal("takes tensors as a dict by slot, and placeholders as a list; give them so")
        given = {
            slot: device._own(t, f"the tensor for slot {slot}") for slot, t in dict(tensors or {}).items()
        }
        inline = self._checked_placeholders(placeholders, isinstance(args, Tensor))
        if sorted([*given, *(p.slot for p in inline)], key=repr) != sorted(self.slots.values(), key=repr):
            raise self._refusal(
                f"got tensors for slots {list(given)} and placeholders for {[p.slot for p in inline]}; "
                f"fill each of {self.slots} once"
            )
        self._check_size(args)
        sources: dict[int, Any] = given | {p.slot: p for p in inline}
        dtypes = [
            launch.INT64 if kind is ParameterKind.INT else launch.FLOAT64 for _, kind in code.parameters
        ]
        for slot in self._slots():
            dtypes[slot.position] = sources[slot.offset].dtype
        slots = tuple(slot for slot in self._slots() if slot.offset in given)
        count = launch.checked_block_dim(context, code, block_dim)
        packed = PackedLaunch(
            f"kernel {code.name}", context.function(code, tuple(dtypes)), count, b"", slots, inline
        )
        regions = tuple(given[slot.offset]._region(slot.access) for slot in slots)
        config = launch.checked_config(config)
        capacities = {slot: tensor.nbytes // tensor.dtype.itemsize for slot, tensor in given.items()}
        if isinstance(args, Tensor):
            read = device._own(args, "args")._region(ParameterKind.IN, 0, self.layout.size)
            unfinished, spec = (
                packed.launch(context, regions, config),
                TensorSpec((self.layout.size,), np.dtype(np.uint8)),
            )
            checked = partial(_checked_arguments, code.name, capacities, ())

            def read_and_run(task: Task) -> None:
                arguments = checked(transfers.read(context, read, spec).tobytes())
                task.timeline.late_launcher.run(task, unfinished._replace(arguments=arguments))

            step = Step(packed.name, read_and_run, (read, *regions))
        else:
            arguments = _checked_arguments(code.name, capacities, inline, bytes(args))
            step = packed._replace(arguments=arguments).bind(context, regions, config)
        target._queue(
            *launch.dumped(context, code, step, {slot: given[slot.offset] for slot in slots}, config)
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
                f"got args of type {type(args).__name__}; give bytes from its layout, or a tensor of them"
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
