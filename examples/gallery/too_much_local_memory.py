"""A buffer is taken anew on every turn of a loop."""

import numpy as np

import opdock as od


@od.kernel
def faulty_kernel(block: od.Block, x: od.In, y: od.Out) -> None:
    for i in block.range(x.size):
        scratch = block.local(40_000, np.float32)
        scratch[0] = x[i]
        y[i] = scratch[0]


@od.kernel
def mended_kernel(block: od.Block, x: od.In, y: od.Out) -> None:
    scratch = block.local(40_000, np.float32)
    for i in block.range(x.size):
        scratch[0] = x[i]
        y[i] = scratch[0]


def run(dev: od.Device, kernel: od.Kernel) -> od.Tensor:
    x, y = dev.tensor(np.arange(7), np.float32), dev.empty(7, np.float32)
    dev.launch(kernel, x, y, block_dim=1)
    return y


def faulty(dev: od.Device) -> od.Tensor:
    return run(dev, faulty_kernel)


def mended(dev: od.Device) -> od.Tensor:
    return run(dev, mended_kernel)
