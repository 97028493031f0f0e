"""Each block stores its own sum in the same place."""

import numpy as np

import opdock as od


@od.kernel
def faulty_kernel(block: od.Block, x: od.In, y: od.Out) -> None:
    total = 0.0
    for i in block.range(x.size):
        total += x[i]
    y[0] = total


@od.kernel(atomic_clean={"y": 0})
def mended_kernel(block: od.Block, x: od.In, y: od.Out) -> None:
    total = 0.0
    for i in block.range(x.size):
        total += x[i]
    y.atomic_add(0, total)


def run(dev: od.Device, kernel: od.Kernel) -> od.Tensor:
    x, y = dev.tensor(np.arange(5), np.float32), dev.empty(1, np.float32)
    dev.launch(kernel, x, y, block_dim=2)
    return y


def faulty(dev: od.Device) -> od.Tensor:
    return run(dev, faulty_kernel)


def mended(dev: od.Device) -> od.Tensor:
    return run(dev, mended_kernel)
