"""A reversal in place reads elements that it has already replaced."""

import opdock as od


@od.kernel
def reverse(block: od.Block, x: od.In, y: od.Out) -> None:
    for i in block.range(x.size):
        y[i] = x[x.size - 1 - i]


def faulty(dev: od.Device) -> od.Tensor:
    x = dev.tensor([1, 2, 3, 4])
    dev.launch(reverse, x, x, block_dim=1)
    return x


def mended(dev: od.Device) -> od.Tensor:
    x = dev.tensor([1, 2, 3, 4])
    y = dev.empty(4, x.dtype)
    dev.launch(reverse, x, y, block_dim=1)
    return y
