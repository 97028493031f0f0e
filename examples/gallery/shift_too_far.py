"""A shift by 64 gives 0 in Python, and the value itself on most processors."""

import numpy as np

import opdock as od


@od.kernel
def faulty_kernel(block: od.Block, x: od.In, y: od.Out) -> None:
    for i in block.range(x.size):
        y[i] = 5 >> x[i] * 32


@od.kernel
def mended_kernel(block: od.Block, x: od.In, y: od.Out) -> None:
    for i in block.range(x.size):
        y[i] = 5 >> min(x[i] * 32, 63)


def run(dev: od.Device, kernel: od.Kernel) -> od.Tensor:
    x, y = dev.tensor(np.arange(3), np.int64), dev.empty(3, np.int64)
    dev.launch(kernel, x, y, block_dim=1)
    return y


def faulty(dev: od.Device) -> od.Tensor:
    return run(dev, faulty_kernel)


def mended(dev: od.Device) -> od.Tensor:
    return run(dev, mended_kernel)
