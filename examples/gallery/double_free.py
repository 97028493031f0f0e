"""A tensor and its view are one allocation."""

import opdock as od


def faulty(dev: od.Device) -> od.Tensor:
    x = dev.tensor([1, 2])
    view, y = x.reshape(2, 1), dev.tensor(x)
    x.free()
    view.free()
    return y


def mended(dev: od.Device) -> od.Tensor:
    x = dev.tensor([1, 2])
    y = dev.tensor(x)
    x.free()
    return y
