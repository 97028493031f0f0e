"""Let a device use an array where it lies, for as long as one run or one model needs it."""

from opdock.operators.definition import Array, spec_of
from opdock.runtime.device import Device
from opdock.runtime.memory.leases import Allocation, Chunk
from opdock.runtime.tensors.interchange import WRAP_ALIGNMENT
from opdock.runtime.tensors.tensor import Tensor, tensor_on


def may_share(device: Device) -> bool:
    """Return whether the backend may use the host's memory, and has no checker that must see each copy."""
    return device._context.backend.has("opdock_wrap") and not device._context.observer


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
