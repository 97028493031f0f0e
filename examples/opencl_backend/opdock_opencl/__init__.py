"""An OpenCL backend for opdock."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from opdock import plugin
from opdock_opencl.operators import IMPLEMENTATIONS
from opdock_opencl.programs import FORM, Command, Function
from opdock_opencl.queues import Queue


class Device:
    """An open device, which is also its own scheduler."""

    def __init__(self, hardware: cl.Device) -> None:
        self.hardware = hardware
        self.context = cl.Context([hardware])
        self.transfers = cl.CommandQueue(self.context)  # so that a read waits for no stream

    def prepare(self, launches: Sequence[plugin.Launch]) -> list[Command]:
        return [launch.function.bind(launch) for launch in launches]

    def create_queue(self) -> Queue:
        return Queue(self.context)


def _all_hardware() -> list[cl.Device]:
    try:
        found = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    except cl.LogicError:  # which is how the loader says that it has no driver
        found = []
    if not found:
        raise plugin.BackendError("there is no OpenCL device; install a driver, such as pocl-opencl-icd")
    return sorted(found, key=lambda device: not device.type & cl.device_type.GPU)


@plugin.hookimpl
def opdock_describe() -> plugin.BackendInfo:
    devices = [
        plugin.DeviceInfo(
            name=device.name.strip(),
            memory_bytes=device.global_mem_size,
            cores=device.max_compute_units,
            local_memory_bytes=device.local_mem_size,
        )
        for device in _all_hardware()
    ]
    return plugin.BackendInfo(api_version=1, devices=devices, kernel_forms=[FORM], summary="OpenCL C kernels")


@plugin.hookimpl
def opdock_open(index: int) -> Device:
    return Device(_all_hardware()[index])


@plugin.hookimpl
def opdock_alloc(device: Device, nbytes: int) -> cl.Buffer:
    if nbytes > device.hardware.max_mem_alloc_size:
        raise MemoryError
    try:
        return cl.Buffer(device.context, cl.mem_flags.READ_WRITE, nbytes)
    except cl.MemoryError as error:
        raise MemoryError from error


@plugin.hookimpl
def opdock_free(memory: cl.Buffer) -> None:
    memory.release()


@plugin.hookimpl
def opdock_write(device: Device, memory: cl.Buffer, offset: int, data: memoryview) -> None:
    # A blocking write returns once `data` has been taken, which may be before other queues can see it.
    cl.enqueue_copy(device.transfers, memory, data, dst_offset=offset).wait()


@plugin.hookimpl
def opdock_read(device: Device, memory: cl.Buffer, offset: int, out: memoryview) -> None:
    cl.enqueue_copy(device.transfers, out, memory, src_offset=offset)


@plugin.hookimpl
def opdock_load_kernel(
    device: Device, kernel: plugin.KernelCode, dtypes: tuple[np.dtype[Any], ...]
) -> Function:
    return Function(device.context, kernel, dtypes)


@plugin.hookimpl
def opdock_scheduler(device: Device) -> plugin.Scheduler:
    return device


@plugin.hookimpl
def opdock_register_ops(registry: plugin.OpRegistry) -> None:
    for implementation in IMPLEMENTATIONS:
        registry.add(implementation)
