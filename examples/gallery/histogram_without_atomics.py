"""Two blocks count the same value with a plain +=."""

import opdock as od


@od.kernel
def faulty_kernel(block: od.Block, x: od.In, counts: od.InOut) -> None:
    for i in block.range(x.size):
        counts[x[i]] += 1


@od.kernel
def mended_kernel(block: od.Block, x: od.In, counts: od.InOut) -> None:
    for i in block.range(x.size):
        counts.atomic_add(x[i], 1)


def run(dev: od.Device, kernel: od.Kernel) -> od.Tensor:
    counts = dev.tensor([0, 0, 0])
    dev.launch(kernel, dev.tensor([0, 2, 1, 2]), counts, block_dim=2)
    return counts


def faulty(dev: od.Device) -> od.Tensor:
    return run(dev, faulty_kernel)


def mended(dev: od.Device) -> od.Tensor:
    return run(dev, mended_kernel)
