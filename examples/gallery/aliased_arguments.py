"""A copy between overlapping views races with itself."""

import opdock as od


@od.kernel
def shift(block: od.Block, x: od.In, y: od.Out) -> None:
    for i in block.range(y.size):
        y[i] = x[i]


def faulty(dev: od.Device) -> od.Tensor:
    x = dev.tensor([1, 2, 3, 4, 5])
    dev.launch(shift, x[1:], x[:-1], block_dim=2)
    return x


def mended(dev: od.Device) -> od.Tensor:
    x = dev.tensor([1, 2, 3, 4, 5])
    shifted = dev.empty(4, x.dtype)
    dev.launch(shift, x[1:], shifted, block_dim=2)
    return shifted
