"""A ratio is 0 / 0 in one lane, and the NaN would spread from here."""

import numpy as np

import opdock as od
from opdock import lang

ENVIRONMENT = {"OPDOCK_CHECK": "nan"}


@od.kernel
def faulty_kernel(block: od.Block, x: od.In, y: od.Out) -> None:
    sums = x.load(0, x.size)
    y.store(0, sums / sums, y.size)


@od.kernel
def mended_kernel(block: od.Block, x: od.In, y: od.Out) -> None:
    sums = x.load(0, x.size)
    y.store(0, sums / lang.maximum(sums, 1.0), y.size)


def run(dev: od.Device, kernel: od.Kernel) -> od.Tensor:
    x, y = dev.tensor(np.arange(3), np.float32), dev.empty(3, np.float32)
    dev.launch(kernel, x, y, block_dim=1)
    return y


def faulty(dev: od.Device) -> od.Tensor:
    return run(dev, faulty_kernel)


def mended(dev: od.Device) -> od.Tensor:
    return run(dev, mended_kernel)
