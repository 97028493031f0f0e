"""Measure the most multiply-adds that this machine does, with a kernel that does nothing else."""

import time

import opdock as od
from opdock import lang
from peers import libraries

CHAINS, STEPS = 12, 2_000_000


@od.kernel
def multiply_and_add(block: od.Block, y: od.Out, factor: float) -> None:
    sums, total = block.registers(1, CHAINS), block.splat(0.0)
    for j in range(CHAINS):
        sums[0, j] = block.splat(factor + j)
    for _ in range(STEPS):
        for j in range(CHAINS):
            sums[0, j] = lang.fma(sums[0, j], factor, 1.0)
    for j in range(CHAINS):
        total += sums[0, j]
    y[block.index] = lang.sum_lanes(total)


def multiplies_per_second() -> float:
    """Return the best rate of all cores together."""
    dev, times = libraries.device(), list[float]()
    y = dev.empty(dev.info.cores)
    while len(times) < 15 or sum(times) < 3:  # a virtual machine's cores are not always its own
        start = time.perf_counter()
        dev.launch(multiply_and_add, y, 0.5, block_dim=y.size)
        dev.synchronize()
        times.append(time.perf_counter() - start)
    return float(CHAINS * STEPS * dev.info.vector_width * y.size / min(times))
