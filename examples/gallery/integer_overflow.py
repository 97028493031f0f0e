"""A hash overflows, and a compiler may assume that it does not."""

import numpy as np

import opdock as od
from opdock import lang


@od.kernel
def faulty_kernel(block: od.Block, x: od.In, y: od.Out) -> None:
    state = 1
    for i in range(x.size):
        state = state * 1000003 + x[i]
    y[0] = state % 1000


@od.kernel
def mended_kernel(block: od.Block, x: od.In, y: od.Out) -> None:
    state = 1
    for i in range(x.size):
        state = lang.wrapping_add(lang.wrapping_mul(state, 1000003), x[i])
    y[0] = state % 1000


def run(dev: od.Device, kernel: od.Kernel) -> od.Tensor:
    x, y = dev.tensor(np.arange(5), np.int64), dev.empty(1, np.int64)
    dev.launch(kernel, x, y, block_dim=1)
    return y


def faulty(dev: od.Device) -> od.Tensor:
    return run(dev, faulty_kernel)


def mended(dev: od.Device) -> od.Tensor:
    return run(dev, mended_kernel)
