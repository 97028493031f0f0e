"""One path reads a variable that only another assigns."""

import numpy as np

import opdock as od


@od.kernel
def faulty_kernel(block: od.Block, x: od.In, y: od.Out) -> None:
    for i in block.range(x.size):
        if x[i] > 0:
            last = x[i]
        y[i] = last


@od.kernel
def mended_kernel(block: od.Block, x: od.In, y: od.Out) -> None:
    last = 0.0
    for i in block.range(x.size):
        if x[i] > 0:
            last = x[i]
        y[i] = last


def run(dev: od.Device, kernel: od.Kernel) -> od.Tensor:
    x, y = dev.tensor(np.arange(3), np.float32), dev.empty(3, np.float32)
    dev.launch(kernel, x, y, block_dim=1)
    return y


def faulty(dev: od.Device) -> od.Tensor:
    return run(dev, faulty_kernel)


def mended(dev: od.Device) -> od.Tensor:
    return run(dev, mended_kernel)
