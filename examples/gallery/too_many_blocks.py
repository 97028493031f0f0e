"""One block for each element is more than the device has."""

import numpy as np

import opdock as od


@od.kernel
def fill(block: od.Block, y: od.Out, value: int) -> None:
    for i in block.range(y.size):
        y[i] = value


def faulty(dev: od.Device) -> od.Tensor:
    y = dev.empty(70_000, np.int64)
    dev.launch(fill, y, 1, block_dim=y.size)
    return y[:2]


def mended(dev: od.Device) -> od.Tensor:
    y = dev.empty(70_000, np.int64)
    dev.launch(fill, y, 1, block_dim=dev.info.cores)
    return y[:2]
