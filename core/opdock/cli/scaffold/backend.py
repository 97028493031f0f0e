"""The my_backend backend. Its memory is the host's, and its kernels are NumPy functions.

Replace these parts with your device's, one at a time, and run `opdock conform` after each.
"""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from opdock import plugin

FORM = "numpy"  # the name of this backend's kernel language
IN, OUT = plugin.ParameterKind.IN, plugin.ParameterKind.OUT
Array = np.ndarray[Any, Any]


# A kernel, and the tiling that turns an operator's call into launches of it.


def add(index: int, count: int, a: Array, a_shape: Array, b: Array, b_shape: Array, y: Array) -> None:
    left, right = np.broadcast_arrays(a.reshape(a_shape), b.reshape(b_shape))
    share = slice(y.size * index // count, y.size * (index + 1) // count)
    y[share] = left.flat[share] + right.flat[share]


def tile_add(call: plugin.OpCall) -> list[plugin.Tiling]:
    (a, b), (y,) = call.inputs, call.outputs
    return [plugin.Tiling(block_dim=4, args=(a, a.shape, b, b.shape, y))]


PARAMETERS = [("a", IN), ("a_shape", IN), ("b", IN), ("b_shape", IN), ("y", OUT)]
ADD = plugin.KernelCode(FORM, "add", tuple(map(plugin.Parameter._make, PARAMETERS)), add)
IMPLEMENTATIONS = [
    plugin.Implementation(op_type="Add", dtypes=["float32"], kernels={0: ADD}, tiling=tile_add)
]


# The hooks. Each may leave out the arguments that it does not need.


@plugin.hookimpl
def opdock_describe() -> plugin.BackendInfo:
    device = plugin.DeviceInfo(name="my_backend", memory_bytes=2**32)
    return plugin.BackendInfo(api_version=1, devices=[device], kernel_forms=[FORM], summary="my own backend")


@plugin.hookimpl
def opdock_alloc(nbytes: int) -> bytearray:
    return bytearray(nbytes)


@plugin.hookimpl
def opdock_write(memory: bytearray, offset: int, data: memoryview) -> None:
    memory[offset : offset + len(data)] = data


@plugin.hookimpl
def opdock_read(memory: bytearray, offset: int, out: memoryview) -> None:
    out[:] = memoryview(memory)[offset : offset + len(out)]


@plugin.hookimpl
def opdock_load_kernel(kernel: plugin.KernelCode, dtypes: tuple[np.dtype[Any], ...]) -> Callable[..., None]:
    signature, body = kernel.signature(dtypes), kernel.body

    def run(launch: plugin.Launch, is_cancelled: Callable[[], bool]) -> None:
        config, start = launch.config, time.monotonic()
        values = [
            np.frombuffer(value.memory, value.dtype, value.size, value.offset)
            if isinstance(value, plugin.Buffer)
            else value
            for value in signature.unpack(launch)
        ]
        for index in range(config.block_offset, config.block_offset + launch.block_dim):
            if is_cancelled():
                return
            with np.errstate(all="ignore"):
                body(index, config.total_blocks, *values)
            if 0 < config.timeout < time.monotonic() - start:
                raise config.overrun()

    return run


@plugin.hookimpl
def opdock_register_ops(registry: plugin.OpRegistry) -> None:
    for implementation in IMPLEMENTATIONS:
        registry.add(implementation)
