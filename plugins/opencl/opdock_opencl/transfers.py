"""Copy and fill memory on the device.

These are kernels, since OpenCL's own copies and fills would still run after their queue has failed.
"""

import struct
from dataclasses import replace
from functools import cached_property

import numpy as np

from opdock import kernels, plugin
from opdock_opencl.commands import Command, KernelFunction
from opdock_opencl.programs import Toolchain

ELEMENT_BYTES = 8, 4, 1
"""A transfer moves the largest of these that divides its offsets and its length."""
BYTES_PER_BLOCK = 2**16


@kernels.kernel(flat=True)
def copy(block: kernels.Block, source: kernels.In, target: kernels.Out) -> None:
    for i in block.parallel(block.range(target.size)):
        target[i] = source[i]


@kernels.kernel(flat=True)
def fill(block: kernels.Block, target: kernels.Out, pattern: int) -> None:
    for i in block.parallel(block.range(target.size)):
        target[i] = pattern


class TransferFunction:
    """The function handle of `copy` or `fill`, which is compiled when it is first launched."""

    def __init__(self, toolchain: Toolchain, kernel: kernels.Kernel) -> None:
        self._toolchain = toolchain
        self._kernel = kernel

    def command(self, launch: plugin.Launch) -> Command:
        """Return a launch, whose buffers are counted in bytes, as a command."""
        nbytes = launch.buffers[0].nbytes
        places = nbytes, *(buffer.offset for buffer in launch.buffers)
        size = next(size for size in ELEMENT_BYTES if not any(place % size for place in places))
        arguments = struct.pack("<2q", 0, nbytes // size) * len(launch.buffers)
        if self._kernel is fill:
            arguments += launch.arguments[len(arguments) :][:1] * 8
        # A GPU needs many more blocks than the core has asked for.
        blocks = min(-(-nbytes // BYTES_PER_BLOCK), plugin.DeviceInfo.max_block_dim)
        config = replace(launch.config, block_offset=0, total_blocks=blocks)
        return self._by_size[size].command(
            launch._replace(arguments=arguments, block_dim=blocks, config=config)
        )

    @cached_property
    def _by_size(self) -> dict[int, KernelFunction]:
        code, toolchain = self._kernel.code(), self._toolchain
        sources = {
            f"{code.name}_{size}": plugin.FunctionSource(
                code, tuple(np.dtype(f"i{size if kind.is_buffer else 8}") for _, kind in code.parameters)
            )
            for size in ELEMENT_BYTES
        }
        functions = toolchain.load(toolchain.compile(sources), [*sources], toolchain.magic, "").functions
        return {size: functions[symbol].handle for size, symbol in zip(ELEMENT_BYTES, sources, strict=True)}
