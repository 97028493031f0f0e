"""What checking costs on cpu_ref: python benchmarks/checker.py"""

import statistics
import sys
import time
import tracemalloc
from collections.abc import Callable

import numpy as np

import models
import opdock as od
import opdock.onnx

ROUNDS = 5
BATCH = od.LaunchConfig(schedule_mode=od.ScheduleMode.BATCH)
MOST_GROWTH = 1.5
"""Of the cost of one element or launch, at ten times as many."""


@od.kernel
def scale(block: od.Block, x: od.In, y: od.Out, factor: float) -> None:
    for i in block.range(x.size):
        y[i] = factor * x[i]


@od.kernel
def scale_in_turns(block: od.Block, x: od.In, y: od.Out, factor: float) -> None:
    for i in range(block.index, x.size, block.count):
        y[i] = factor * x[i]


@od.kernel
def scale_every_other(block: od.Block, x: od.In, y: od.Out, factor: float) -> None:
    for i in block.range(x.size, 2):
        y[i] = factor * x[i]


@od.kernel
def write_one(block: od.Block, y: od.Out, index: int) -> None:
    y[index] = index


@od.kernel
def last_block_sums(block: od.Block, arrived: od.InOut, parts: od.Out) -> None:
    parts[block.index] = 1
    if arrived.atomic_add(0, 1) == block.count - 1:
        for i in range(1, block.count):
            parts[0] += parts[i]


@od.kernel
def scale_by_tickets(block: od.Block, tickets: od.InOut, x: od.In, y: od.Out) -> None:
    while (i := tickets.atomic_add(0, 1)) < x.size:
        y[i] = 2 * x[i]


def seconds(action: Callable[[], object], rounds: int = ROUNDS) -> float:
    def once() -> float:
        start = time.perf_counter()
        action()
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(rounds))


def growth(action: Callable[[int], object], count: int) -> float:
    """One run at ten times the size, over ten runs just before it."""

    def ratio() -> float:
        small = seconds(lambda: [action(count) for _ in range(10)], 1)
        return seconds(lambda: action(10 * count), 1) / small

    return statistics.median(ratio() for _ in range(3))


def over_elements(count: int) -> None:
    with od.open("cpu_ref") as dev:
        dev.launch(scale, dev.tensor(np.ones(count, np.float32)), dev.empty(count), 2.0, block_dim=8)


def over_launches(count: int) -> None:
    """Two streams take turns on one tensor, and the host never waits."""
    with od.open("cpu_ref") as dev:
        y, streams = dev.empty(count), (dev.stream(), dev.stream())
        for i in range(count):
            dev.launch(write_one, y, i, stream=streams[i % 2])


def over_blocks(count: int) -> None:
    with od.open("cpu_ref") as dev:
        dev.launch(last_block_sums, dev.tensor([0]), dev.empty(count), block_dim=count, config=BATCH)


def shadow_ratio(kernel: od.Kernel, dtype: str, count: int = 200_000, blocks: int = 8) -> float:
    """The peak of all that a launch allocates, over the bytes of its buffers."""
    with od.open("cpu_ref") as dev:
        x, y = dev.tensor(np.ones(count, dtype)), dev.empty(count, np.float16 if dtype == "i1" else dtype)
        dev.launch(kernel, x[:1], dev.empty(1, y.dtype), 1.0)
        dev.synchronize()
        tracemalloc.start()
        dev.launch(kernel, x, y, 1.0, block_dim=blocks)
        dev.synchronize()
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak / (x.nbytes + y.nbytes)


def work_queue_ratio(count: int = 20_000) -> float:
    with od.open("cpu_ref") as dev:
        tensors = dev.tensor([0]), dev.tensor(np.ones(count, np.float32)), dev.empty(count)
        tracemalloc.start()
        dev.launch(scale_by_tickets, *tensors, block_dim=4, config=BATCH)
        dev.synchronize()
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak / sum(tensor.nbytes for tensor in tensors)


def minilm_seconds() -> float:
    model = opdock.onnx.load(models.minilm_path(), od.open("cpu_ref"))
    inputs = models.minilm_inputs(1, 128)
    print(f"MiniLM 1x128, the first run with its planning: {seconds(lambda: model.run(inputs), 1):.2f} s")
    return seconds(lambda: model.run(inputs))


def main() -> None:
    elements, launches = seconds(lambda: over_elements(100_000)), seconds(lambda: over_launches(2_000))
    figures = [
        ("a scalar kernel over 100,000 elements, s", elements, 1.0),
        ("MiniLM 1x128, s", minilm_seconds(), 2.0),
        ("cost of an element, 1,000,000 over 100,000", growth(over_elements, 100_000), MOST_GROWTH),
        ("cost of a launch, 20,000 over 2,000", growth(over_launches, 2_000), MOST_GROWTH),
        ("cost of a block that atomics order, 20,000 over 2,000", growth(over_blocks, 2_000), MOST_GROWTH),
        ("shadow over buffers, 65,535 blocks of one element", shadow_ratio(scale, "f4", 65_535, 65_535), 2.0),
        *(
            (f"shadow over buffers, {kernel.name} on {np.dtype(dtype)}", shadow_ratio(kernel, dtype), 2.0)
            for kernel, dtype in [
                (scale, "f4"),
                (scale, "i1"),
                (scale_in_turns, "f4"),
                (scale_every_other, "f4"),
            ]
        ),
    ]
    for name, figure, target in figures:
        print(f"{name}: {figure:.2f} (at most {target})")
    print(f"shadow over buffers, a batch launch with a ticket for each element: {work_queue_ratio():.0f}")
    print(f"one launch: {launches / 2_000 * 1e6:.0f} us")
    sys.exit(any(figure > target for _, figure, target in figures))


if __name__ == "__main__":
    main()
