"""The OpenCL backend: it runs kernels, and the portable library, on any device with an OpenCL driver."""

from collections.abc import Sequence

from opdock import plugin

try:
    import pyopencl as cl
except ModuleNotFoundError as error:
    raise plugin.BackendError(f"it needs pyopencl ({error}); install that with pip") from error

from opdock_opencl import transfers
from opdock_opencl.commands import Command
from opdock_opencl.hardware import Hardware, find_hardware
from opdock_opencl.programs import Toolchain
from opdock_opencl.queues import Queue


class Device:
    """An open device, which is also its own scheduler."""

    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        self.context = cl.Context([hardware.device])
        self.host_queue = cl.CommandQueue(self.context)  # so that a read or write waits for no stream
        self.toolchain = Toolchain(hardware, self.context)
        self._copy = transfers.TransferFunction(self.toolchain, transfers.copy)
        self._fill = transfers.TransferFunction(self.toolchain, transfers.fill)

    def prepare(self, launches: Sequence[plugin.Launch]) -> list[Command]:
        """Return a batch, with the arguments of its launches on the device."""
        return [launch.function.command(launch) for launch in launches]

    def create_queue(self) -> Queue:
        """Return an empty queue."""
        return Queue(self.context, self.host_queue)

    def copy_function(self) -> transfers.TransferFunction:
        """Return the function handle that copies on the device."""
        return self._copy

    def fill_function(self) -> transfers.TransferFunction:
        """Return the function handle that fills on the device."""
        return self._fill


@plugin.hookimpl
def opdock_describe() -> plugin.BackendInfo:
    return plugin.BackendInfo(
        api_version=1,
        summary="compiles kernels as OpenCL C",
        devices=[each.info for each in find_hardware()],
        kernel_forms=[plugin.PYTHON_FORM],
        language_parts=[*plugin.LanguagePart],
    )


@plugin.hookimpl
def opdock_open(index: int) -> Device:
    return Device(find_hardware()[index])


@plugin.hookimpl
def opdock_alloc(device: Device, nbytes: int) -> cl.Buffer:
    if nbytes > (most := device.hardware.device.max_mem_alloc_size):
        raise plugin.UnsupportedError(
            f"{nbytes:,} bytes were asked for, but the driver allows one buffer {most:,}; use smaller tensors"
        )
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
    cl.enqueue_copy(device.host_queue, memory, data, dst_offset=offset).wait()


@plugin.hookimpl
def opdock_read(device: Device, memory: cl.Buffer, offset: int, out: memoryview) -> None:
    cl.enqueue_copy(device.host_queue, out, memory, src_offset=offset)


@plugin.hookimpl
def opdock_toolchain(device: Device) -> plugin.Toolchain:
    return device.toolchain


@plugin.hookimpl
def opdock_scheduler(device: Device) -> plugin.Scheduler:
    return device


@plugin.hookimpl
def opdock_register_ops(registry: plugin.OpRegistry) -> None:
    registry.add_library()
