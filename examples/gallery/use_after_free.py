"""A tensor is freed through a view of it."""

import opdock as od


@od.kernel
def fill(block: od.Block, y: od.Out, value: int) -> None:
    for i in block.range(y.size):
        y[i] = value


def faulty(dev: od.Device) -> od.Tensor:
    x = dev.tensor([1, 2])
    x[:1].free()
    dev.launch(fill, x, 3)
    return x


def mended(dev: od.Device) -> od.Tensor:
    x = dev.tensor([1, 2])
    dev.launch(fill, x, 3)
    return x
