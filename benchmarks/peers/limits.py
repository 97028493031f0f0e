"""The most that this machine does, measured by kernels that do nothing else."""

import time
from collections.abc import Callable

import numpy as np

import opdock as od
from opdock import lang
from peers import libraries

CHAINS, STEPS, COPIED = 12, 2_000_000, 2**26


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


@od.kernel
def copy(block: od.Block, x: od.In, y: od.Out) -> None:
    for i in block.range(y.size, block.width):
        y.stream(i, x.load(i))


@od.kernel
def read(block: od.Block, x: od.In, y: od.Out) -> None:
    total, quarter = block.splat(0.0), x.size // 4
    for i in block.range(quarter, block.width):
        total += (x.load(i) + x.load(i + quarter)) + (x.load(i + 2 * quarter) + x.load(i + 3 * quarter))
    y[block.index] = lang.sum_lanes(total)


def measure() -> tuple[float, float]:
    """Operations a second, and the most bytes a second that memory moves in a read or a copy."""
    dev = libraries.device()
    x, y, cores = dev.tensor(np.ones(COPIED, np.float32)), dev.empty(COPIED), dev.info.cores

    def best_time(launch: Callable[[], None]) -> float:
        times: list[float] = []
        while len(times) < 15 or sum(times) < 3:  # a virtual machine's cores are not always its own
            start = time.perf_counter()
            launch()
            dev.synchronize()
            times.append(time.perf_counter() - start)
        return min(times)

    flops = 2 * CHAINS * STEPS * dev.info.vector_width * cores
    bandwidth = max(
        x.nbytes / best_time(lambda: dev.launch(read, x, y, block_dim=cores)),
        2 * x.nbytes / best_time(lambda: dev.launch(copy, x, y, block_dim=cores)),
    )
    return flops / best_time(lambda: dev.launch(multiply_and_add, y, 0.5, block_dim=cores)), bandwidth
