"""The last vector is only partly inside the buffer."""

import numpy as np

import opdock as od


@od.kernel
def faulty_kernel(block: od.Block, x: od.In, y: od.Out) -> None:
    for i in block.range(x.size, block.width):
        y.store(i, x.load(i) * 2.0)


@od.kernel
def mended_kernel(block: od.Block, x: od.In, y: od.Out) -> None:
    for i in block.range(x.size, block.width):
        y.store(i, x.load(i, x.size - i) * 2.0, x.size - i)


def run(dev: od.Device, kernel: od.Kernel) -> od.Tensor:
    x, y = dev.tensor(np.arange(3), np.float32), dev.empty(3, np.float32)
    dev.launch(kernel, x, y, block_dim=2)
    return y


def faulty(dev: od.Device) -> od.Tensor:
    return run(dev, faulty_kernel)


def mended(dev: od.Device) -> od.Tensor:
    return run(dev, mended_kernel)
