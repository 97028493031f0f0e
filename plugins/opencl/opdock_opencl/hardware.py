"""Find the OpenCL devices, and describe each with its limits."""

import os
from typing import NamedTuple

import pyopencl as cl

from opdock import plugin

GPU_WORK_ITEMS, LANES_PER_WORK_ITEM = 32, 4
RESERVED_LOCAL_BYTES = 3072
"""The emitted code takes up to 2 KiB for itself, and a driver may take a little too."""
MAX_LOCAL_BYTES = 2**20
NEEDED_EXTENSIONS = "cl_khr_fp64", "cl_khr_int64_base_atomics"
"""The scalars of the kernel language have 64 bits."""

_GET_A_DRIVER = (
    "install your GPU's OpenCL driver, or PoCL to run on the CPU: "
    "`apt install pocl-opencl-icd`, or `conda install -c conda-forge pocl`"
)


_first_user = os.getpid()
"""The process that has imported this, and so may have started a driver."""


class Hardware(NamedTuple):
    """An OpenCL device, and how kernels are mapped to it."""

    device: cl.Device
    info: plugin.DeviceInfo
    work_items: int
    """How many share the lanes and the parallel loops of a block."""


def find_hardware() -> list[Hardware]:
    """Return the devices that can run kernels, with the GPUs first.

    Raises:
        BackendError: If there is none. The message says how to get one.
    """
    if os.getpid() != _first_user:  # a driver's threads do not survive a fork, so its calls would hang
        raise plugin.BackendError(
            "this process was forked from one that has used OpenCL; "
            'start it with multiprocessing.get_context("spawn"), or fork before opening the device'
        )
    try:
        devices = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    except cl.LogicError:  # which is how the loader says that it has no driver
        devices = []
    if not devices:
        raise plugin.BackendError(f"there is no OpenCL device; {_GET_A_DRIVER}")
    usable = [each for each in devices if {*NEEDED_EXTENSIONS} <= {*each.extensions.split()}]
    if not usable:
        raise plugin.BackendError(
            f"no OpenCL device has {' and '.join(NEEDED_EXTENSIONS)}, which kernels need, "
            f"among {', '.join(each.name.strip() for each in devices)}; {_GET_A_DRIVER}"
        )
    usable.sort(key=lambda device: not device.type & cl.device_type.GPU)
    return [*map(_described, usable[: plugin.MAX_DEVICES])]


def _described(device: cl.Device) -> Hardware:
    work_items = _work_items(device)
    if work_items > 1:
        width = LANES_PER_WORK_ITEM * work_items
    else:
        width = min(max(device.native_vector_width_float, 4), 16)
    spare_bytes = device.local_mem_size - RESERVED_LOCAL_BYTES
    info = plugin.DeviceInfo(
        name=device.name.strip(),
        memory_bytes=device.global_mem_size,
        cores=device.max_compute_units,
        vector_width=width,
        local_memory_bytes=min(spare_bytes, MAX_LOCAL_BYTES) // plugin.ALIGNMENT * plugin.ALIGNMENT,
        cache_bytes=device.global_mem_cache_size or plugin.DeviceInfo.cache_bytes,
    )
    return Hardware(device, info, work_items)


def _work_items(device: cl.Device) -> int:
    choices = [2**bits for bits in range(7) if 2**bits <= device.max_work_group_size]
    value = os.environ.get("OPDOCK_OPENCL_WORK_ITEMS", "").strip()
    if not value:  # a CPU runs a lone work-item's lanes in its vector registers, and pays dearly for barriers
        return min(GPU_WORK_ITEMS, choices[-1]) if device.type & cl.device_type.GPU else 1
    if value not in map(str, choices):
        raise plugin.ArgumentError(
            f"OPDOCK_OPENCL_WORK_ITEMS is {value!r}; choose from {choices}, or unset it"
        )
    return int(value)
