"""A second stream reads a result without waiting for it."""

import opdock as od


@od.kernel
def fill(block: od.Block, y: od.Out, value: int) -> None:
    for i in block.range(y.size):
        y[i] = value


@od.kernel
def copy(block: od.Block, x: od.In, y: od.Out) -> None:
    for i in block.range(y.size):
        y[i] = x[i]


def faulty(dev: od.Device) -> od.Tensor:
    x, y, side = dev.tensor([0, 0]), dev.tensor([0, 0]), dev.stream()
    dev.launch(fill, x, 7)
    dev.launch(copy, x, y, stream=side)
    return y


def mended(dev: od.Device) -> od.Tensor:
    x, y, side = dev.tensor([0, 0]), dev.tensor([0, 0]), dev.stream()
    dev.launch(fill, x, 7)
    side.wait(dev.default_stream.record())
    dev.launch(copy, x, y, stream=side)
    return y
