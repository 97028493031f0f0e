"""Copies and fills that users ask for, at once or in a stream's order."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opdock.plugin import ArgumentError, ParameterKind, Status, TensorSpec
from opdock.runtime.context import Context, DeviceBase
from opdock.runtime.execution.commands import Command, refs_to
from opdock.runtime.execution.executable import Executable
from opdock.runtime.execution.transfer_commands import copy_command, fill_command
from opdock.runtime.memory import transfers
from opdock.runtime.memory.leases import Region
from opdock.runtime.memory.transfers import Array
from opdock.runtime.scheduling.tasks import Task
from opdock.runtime.scheduling.timeline import Timeline
from opdock.runtime.tensors.specs import host_array
from opdock.runtime.tensors.tensor import Tensor, owned

COPY, MEMSET = "a copy", "a memset"


def copy(device: DeviceBase, target: Any, source: Any, timeline: Timeline | None) -> None:
    """Copy into a tensor on a stream or, without one, now."""
    context = device._context
    context.check_open()
    written = owned(device, target, "the target of a copy", on_host=True)._region(ParameterKind.OUT)
    if not isinstance(source, Tensor):
        array = host_array(source)
        _require_alike(target._spec, TensorSpec(array.shape, array.dtype))
        if timeline:
            kept = array.copy()  # the caller may edit its array at once
            timeline.call(
                COPY, lambda task, region: transfers.write(context, region, kept), written, is_transfer=True
            )
        else:
            _write_now(context, written, None, lambda: transfers.write(context, written, array))
        return

    _require_alike(target._spec, source._spec)
    if timeline and source._device is not device:
        raise ArgumentError(
            "the source of a queued copy belongs to another device; copy between devices with dev.copy",
            code=Status.WRONG_CONTEXT,
        )
    theirs, read = source._device._context, source._region(ParameterKind.IN)
    theirs.check_open()
    if timeline:
        key = COPY, source._signature, target._signature, read.nbytes, read.overlaps(written)
        command = partial(copy_command, context, read, written, source.dtype, name=COPY, is_transfer=True)
        timeline.submit(_cached(context, key, command), [read.binding, written.binding])
        return
    theirs.wait_for_host_access(read)
    # Within one backend, a copy passes on whatever its source holds. It is no use of the values.
    is_internal = theirs.backend.name == context.backend.name
    if not is_internal:
        theirs.host_read(read)
    _write_now(
        context,
        written,
        read if is_internal else None,
        lambda: transfers.copy(context, written, theirs, read, source.dtype),
    )


def checked_source(device: DeviceBase, target: Array, source: Any) -> Region:
    """Return the bytes of a tensor that can be copied to this array."""
    device._context.check_open()
    _require_alike(
        TensorSpec(target.shape, target.dtype),
        owned(device, source, "the source of a copy to an array", on_host=True)._spec,
    )
    if not target.flags.writeable:
        raise ArgumentError("the target of a copy is a read-only array; give a writable one")
    region: Region = source._region(ParameterKind.IN)
    return region


def queue_read(
    context: Context, timeline: Timeline, source: Region, spec: TensorSpec, results: list[Array]
) -> Task | None:
    """Queue a copy to a new array, which is appended to `results`."""
    return timeline.call(
        COPY,
        lambda task, region: results.append(transfers.read(context, region, spec)),
        source,
        is_transfer=True,
    )


def memset(device: DeviceBase, tensor: Tensor, byte: int, timeline: Timeline | None) -> None:
    """Set every byte of a tensor on a stream or, without one, now."""
    context = device._context
    context.check_open()
    if not isinstance(byte, int | np.integer) or not 0 <= byte <= 255:
        raise ArgumentError(f"memset's value is {byte!r}; it sets every byte, so give one from 0 to 255")
    region = owned(device, tensor, "the target of a memset", on_host=True)._region(ParameterKind.OUT)
    element = np.uint8(min(byte, 1) if tensor.dtype.kind == "b" else byte)  # on a device, true is 1
    if timeline:
        fields: dict[str, Any] = {"on_host": tensor.on_host, "name": MEMSET, "is_transfer": True}
        command = partial(fill_command, context, refs_to([region])[0], element, **fields)
        key = MEMSET, tensor._signature, region.nbytes, int(element)
        timeline.submit(_cached(context, key, command), [region.binding])
    else:
        _write_now(context, region, None, lambda: transfers.fill(context, region, element))


def _cached(context: Context, key: object, command: Callable[[], Command]) -> Executable:
    """Return a transfer's executable. The host's is not kept, since the backend may yet offer its own."""
    cached: Executable | None = context.calls.get(key)
    executable = cached or Executable(context, [command()])
    if executable.is_one_batch and not cached:
        context.calls.put(key, executable)
    return executable


def _write_now(context: Context, target: Region, source: Region | None, write: Callable[[], None]) -> None:
    context.wait_for_host_access(target)
    context.host_write(target, source, write)
    target.lease.mark_written(target.start, target.stop)


def _require_alike(target: TensorSpec, source: TensorSpec) -> None:
    if target != source:
        raise ArgumentError(f"cannot copy {source} into {target}; shape and dtype must be equal")
