"""A kernel uses its input as scratch."""

import numpy as np

import opdock as od


@od.kernel
def faulty_kernel(block: od.Block, x: od.In, y: od.Out) -> None:
    for i in block.range(x.size):
        x[i] = x[i] + 1  # type: ignore[index]
        y[i] = x[i] * x[i]


@od.kernel
def mended_kernel(block: od.Block, x: od.In, y: od.Out) -> None:
    for i in block.range(x.size):
        shifted = x[i] + 1
        y[i] = shifted * shifted


def run(dev: od.Device, kernel: od.Kernel) -> od.Tensor:
    x, y = dev.tensor(np.arange(4), np.float32), dev.empty(4, np.float32)
    dev.launch(kernel, x, y, block_dim=2)
    return y


def faulty(dev: od.Device) -> od.Tensor:
    return run(dev, faulty_kernel)


def mended(dev: od.Device) -> od.Tensor:
    return run(dev, mended_kernel)
