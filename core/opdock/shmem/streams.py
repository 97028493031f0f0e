"""Symmetric arrays as tensors, and transfers in a stream's order."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opdock.plugin import ArgumentError, ParameterKind, Status, TensorSpec, UnsupportedError
from opdock.runtime.device import Device
from opdock.runtime.memory import transfers
from opdock.runtime.memory.leases import Region
from opdock.runtime.streams.stream import Stream
from opdock.runtime.tensors.specs import checked_dtype
from opdock.runtime.tensors.tensor import Tensor, owned, tensor_on
from opdock.shmem import checks
from opdock.shmem.checks import Array
from opdock.shmem.constants import CMP, SIGNAL
from opdock.shmem.errors import BadArgumentError
from opdock.shmem.job import Job, current
from opdock.shmem.rma import checked_signal, signal_offset
from opdock.shmem.sdma.channels import checked_device
from opdock.shmem.teams import route
from opdock.shmem.transports.base import Signal
from opdock.shmem.waits import One


def tensor(array: Array, device: Device | None = None) -> Tensor:
    """Return a tensor on a symmetric array's own memory, by default for `shmem.device()`, until `free`."""
    job = current.job
    device = job.device if device is None else checked_device(device)
    wrapped = _wrapped(job, "array", array, device)
    if not array.flags.c_contiguous or checked_dtype(array.dtype) != array.dtype or not array.flags.aligned:
        raise BadArgumentError("a tensor is aligned, in C order and in native byte order; give such an array")
    if wrapped.on_host:
        raise UnsupportedError(
            f"the kernels of backend {device.backend!r} cannot use the host's memory; "
            "copy the array with dev.tensor, or give a tensor as the local side of a transfer on a stream",
            code=Status.SHMEM_UNSUPPORTED,
        )
    return wrapped


def _wrapped(job: Job, name: str, array: Array, device: Device) -> Tensor:
    offset, block = job.heap.offset_of(name, array), job.heap.block_of(name, array)
    job.streaming_devices.add(device._context)
    spec = TensorSpec(array.shape, array.dtype)
    return tensor_on(device, block.allocation_on(device._context), spec, offset - block.offset)


class _Transfer:
    """A checked put or get between a remote symmetric array, and a local one or a tensor."""

    def __init__(
        self,
        remote: Array,
        local: Tensor | Array,
        pe: int,
        size: int | None,
        stream: Stream | None,
        is_get: bool,
    ) -> None:
        self.job = job = current.job
        remote_name, local_name = ("source", "target") if is_get else ("target", "source")
        self.stream = _checked_stream(job, stream, local)
        device = self.stream.device
        self.offset, (self.pe, _) = job.heap.offset_of(remote_name, remote), route(job, pe, None)
        if isinstance(local, Tensor):
            if not remote.flags.c_contiguous:
                raise BadArgumentError(
                    f"the {remote_name} is in Fortran order; give one in C order, as a tensor is"
                )
        else:
            job.heap.offset_of(f"{local_name}, if it is no tensor,", local)
            checks.require_one_order(remote, local)
            local = _wrapped(job, local_name, local, device)
        if owned(device, local, f"the {local_name}", on_host=True).dtype != remote.dtype:
            raise BadArgumentError(
                f"the {local_name} is {local.dtype} and the other side {remote.dtype}; give both one dtype"
            )
        local._require_plain()
        if is_get:
            count = checks.count(size, local.size, remote.size)
        else:
            count = checks.whole_count(size, remote.size, local.size)
        self.nbytes = count * remote.itemsize
        self.region = local._region(ParameterKind.OUT if is_get else ParameterKind.IN, self.nbytes)
        # Signals order the remote side, which the device cannot follow. It only keeps that from being freed.
        self._regions = (
            self.region,
            _wrapped(job, remote_name, remote, device)._region(ParameterKind.IN, 0),
        )

    def queue(self, name: str, action: Callable[[Region], None], *more: Region) -> None:
        self.stream._timeline.call(name, lambda task, region, *held: action(region), *self._regions, *more)


def _checked_stream(job: Job, stream: Stream | None, local: object = None) -> Stream:
    if stream is None:
        return (local.device if isinstance(local, Tensor) else job.device).default_stream
    if not isinstance(stream, Stream):
        raise ArgumentError(f"stream is {stream!r}; give one from dev.stream(), or None for the default")
    return stream


def _put(transfer: _Transfer, signal: Signal | None, *more: Region) -> None:
    job, context = transfer.job, transfer.stream._context
    pe, offset, nbytes = transfer.pe, transfer.offset, transfer.nbytes

    def put(region: Region) -> None:
        data = transfers.mapped(context, region)
        data = (
            transfers.read(context, region, TensorSpec((nbytes,), np.dtype(np.uint8)))
            if data is None
            else data
        )
        if signal:
            job.transport.put_signal(pe, offset, data, nbytes, signal)
        else:
            job.transport.put(pe, offset, data, nbytes)

    if job.late:
        job.late.overtake(0, pe, range(offset, offset + nbytes))
    transfer.queue(f"a put to PE {pe}", put, *more)


def put_on_stream(
    target: Array, source: Tensor | Array, pe: int, stream: Stream | None = None, size: int | None = None
) -> None:
    """Queue a put, which has landed when the stream goes on."""
    _put(_Transfer(target, source, pe, size, stream, is_get=False), None)


def put_signal_on_stream(
    target: Array,
    source: Tensor | Array,
    pe: int,
    signal: Array,
    value: int,
    sigop: SIGNAL,
    stream: Stream | None = None,
    size: int | None = None,
) -> None:
    """Queue a put, and then an update of `signal` on that PE with `value`."""
    transfer = _Transfer(target, source, pe, size, stream, is_get=False)
    update = checked_signal(transfer.job, signal, value, sigop)
    _put(transfer, update, _held(transfer.job, signal, transfer.stream))


def get_on_stream(
    target: Tensor | Array, source: Array, pe: int, stream: Stream | None = None, size: int | None = None
) -> None:
    """Queue a get, which has arrived when the stream goes on."""
    transfer = _Transfer(source, target, pe, size, stream, is_get=True)
    transport, context = transfer.job.transport, transfer.stream._context
    pe, offset, nbytes = transfer.pe, transfer.offset, transfer.nbytes

    def get(region: Region) -> None:
        mapped = transfers.mapped(context, region)
        data = np.empty(nbytes, np.uint8) if mapped is None else mapped
        transport.get(pe, offset, data, nbytes)
        if mapped is None:
            transfers.write(context, region, data)

    transfer.queue(f"a get from PE {pe}", get)


def signal_wait_until_on_stream(
    signal: Array, cmp: CMP | str, value: Any, stream: Stream | None = None
) -> None:
    """Hold the stream's later work until the signal meets the condition. The caller does not wait."""
    signal_offset(job := current.job, signal)
    condition, stream = One(signal, cmp, value), _checked_stream(job, stream)
    held = _held(job, signal, stream)
    stream._timeline.call(
        "waiting for a signal", lambda task, held: condition.wait(task), held, may_stall=True
    )


def _held(job: Job, signal: Array, stream: Stream) -> Region:
    """Return a region that keeps the signal from being freed. It has no bytes, since signals are atomic."""
    return _wrapped(job, "signal", signal, stream.device)._region(ParameterKind.IN, 0)
