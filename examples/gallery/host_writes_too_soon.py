"""The host refills a staging buffer that a queued copy may not have read yet."""

import numpy as np

import opdock as od


def run(dev: od.Device, waits: bool) -> od.Tensor:
    staging, y = dev.tensor([1, 2], on_host=True), dev.tensor([0, 0])
    shared = np.from_dlpack(staging)
    dev.default_stream.copy(y, staging)
    if waits:
        dev.synchronize()
    shared[:] = 9
    return y


def faulty(dev: od.Device) -> od.Tensor:
    return run(dev, waits=False)


def mended(dev: od.Device) -> od.Tensor:
    return run(dev, waits=True)
