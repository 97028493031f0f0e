"""Let a device use an array where it lies, for as long as one run or one model needs it."""

import math

from opdock.operators.definition import Array, spec_of
from opdock.runtime.device import Device
from opdock.runtime.memory.leases import Allocation, Chunk
from opdock.runtime.tensors.interchange import WRAP_ALIGNMENT
from opdock.runtime.tensors.tensor import Tensor, tensor_on

BYTES_PER_SHARED_ARRAY = 2**15
"""Sharing one array takes about as long as copying this many bytes."""
BYTES_PER_BOUND_STEP = 2**15
"""A run that shares any array binds each step anew, which takes about as long as copying this many bytes."""
ALWAYS_SHARED_BYTES = 2**21
"""An array of this size is shared however long the program is, since a copy would also cost memory."""


def least_shared_bytes(device: Device, steps: int, arrays: int) -> float:
    """Return the size in bytes from which sharing an array with a device is quicker than copying it.

    Args:
        device: The device that runs the program.
        steps: How many steps the program has.
        arrays: How many inputs and outputs it has. Binding its steps anew is paid once for all of them.
    """
    context = device._context
    if context.observer or not context.backend.has("opdock_wrap"):  # a checker must see each copy
        return math.inf
    return min(BYTES_PER_SHARED_ARRAY + BYTES_PER_BOUND_STEP * steps // max(arrays, 1), ALWAYS_SHARED_BYTES)


def shared_with_device(device: Device, array: Array) -> Tensor | None:
    """Return a tensor on a non-empty array's own memory, or None if the device cannot use that as it is."""
    context = device._context
    if context.observer or not array.flags.c_contiguous or array.ctypes.data % WRAP_ALIGNMENT:
        return None
    if (memory := context.call("opdock_wrap", data=array.reshape(-1).view("u1").data)) is None:
        return None
    lease = context.pool.borrow(Chunk(memory, array.nbytes))
    if lease is None:
        return None
    lease.keeps_alive = array
    return tensor_on(device, Allocation(lease), spec_of(array))
