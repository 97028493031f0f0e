"""Local memory does not start at zero."""

import numpy as np

import opdock as od


@od.kernel
def faulty_kernel(block: od.Block, x: od.In, y: od.Out) -> None:
    counts = block.local(2, np.int64)
    for i in range(x.size):
        counts[x[i] % 2] += 1
    y[0], y[1] = counts[0], counts[1]


@od.kernel
def mended_kernel(block: od.Block, x: od.In, y: od.Out) -> None:
    counts = block.local(2, np.int64)
    counts[0] = counts[1] = 0
    for i in range(x.size):
        counts[x[i] % 2] += 1
    y[0], y[1] = counts[0], counts[1]


def run(dev: od.Device, kernel: od.Kernel) -> od.Tensor:
    x, y = dev.tensor(np.arange(5), np.int64), dev.empty(2, np.int64)
    dev.launch(kernel, x, y, block_dim=1)
    return y


def faulty(dev: od.Device) -> od.Tensor:
    return run(dev, faulty_kernel)


def mended(dev: od.Device) -> od.Tensor:
    return run(dev, mended_kernel)
