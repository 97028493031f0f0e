"""A vector starts one element into its buffer, on a device that needs 32 bytes."""

import numpy as np

import opdock as od

ENVIRONMENT = {"OPDOCK_DEVICE_PROFILE": "ascend_vector"}


@od.kernel
def faulty_kernel(block: od.Block, x: od.In, y: od.Out) -> None:
    y.store(0, x.load(1, y.size), y.size)


@od.kernel
def mended_kernel(block: od.Block, x: od.In, y: od.Out) -> None:
    for i in range(y.size):
        y[i] = x[i + 1]


def run(dev: od.Device, kernel: od.Kernel) -> od.Tensor:
    x, y = dev.tensor(np.arange(4), np.float32), dev.empty(3, np.float32)
    dev.launch(kernel, x, y, block_dim=1)
    return y


def faulty(dev: od.Device) -> od.Tensor:
    return run(dev, faulty_kernel)


def mended(dev: od.Device) -> od.Tensor:
    return run(dev, mended_kernel)
