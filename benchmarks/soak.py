"""A million mixed launches with injected failures: python benchmarks/soak.py

It fails if a result is wrong, a failure is lost, a wait hangs or memory grows.
OPDOCK_BACKEND chooses the backend.
"""

import argparse
import random
import resource
import sys
import time
from typing import Any

import numpy as np

import opdock as od

LAUNCHES_PER_ROUND = 1000
GRAPH_LAUNCHES = 5
HANG_SECONDS = 60
ALLOWED_GROWTH = 1.05


@od.kernel
def increment(block: od.Block, counter: od.InOut) -> None:
    if block.index == block.count - 1:
        counter.atomic_add(0, 1)


@od.kernel
def break_down(block: od.Block, y: od.Out) -> None:
    block.fail("injected")


@od.host_kernel
def increment_on_host(task: od.HostTask, counter: np.ndarray[Any, Any]) -> Any:
    return counter + 1


class Lane:
    """A stream with a counter, and what the counter should be."""

    def __init__(self, device: od.Device) -> None:
        self.device, self.stream = device, device.stream()
        self.counter, self.one = device.tensor([0]), device.tensor([1])
        self.expected = 0
        self.plan = od.ops.add.plan(self.counter, self.one, out=self.counter)
        self.on_host = device.load([increment_on_host]).host_function("Increment", increment_on_host.name)
        with self.stream.capture() as self.graph:
            for _ in range(GRAPH_LAUNCHES):
                device.launch(increment, self.counter, stream=self.stream)

    def launch(self, dice: random.Random, other: "Lane") -> int:
        """Queue something that adds 1 for each of its launches, and return how many that is."""
        stream, roll = self.stream, dice.random()
        if roll < 0.55:
            self.device.launch(increment, self.counter, block_dim=dice.choice((1, 2, 7)), stream=stream)
        elif roll < 0.75:
            self.plan.run(stream=stream)
        elif roll < 0.85:
            self.graph.run(stream)
            return GRAPH_LAUNCHES
        elif roll < 0.95:
            temporary = self.device.empty(dice.randint(1, 5000), np.int64)[:1]
            stream.copy(temporary, self.counter)
            od.ops.add(temporary, self.one, out=self.counter, stream=stream)
            temporary.free()
        else:
            stream.wait(other.stream.record())
            self.on_host.launch(self.counter, out=self.counter, stream=stream)
        return 1

    def inject_failure(self, dice: random.Random) -> None:
        victim = self.device.empty(1, np.int64)
        if dice.random() < 0.5:
            self.device.launch(break_down, victim, block_dim=3, stream=self.stream)
        else:
            self.stream.call(int, "injected")
        for _ in range(10):  # these must be skipped
            self.device.launch(increment, self.counter, stream=self.stream)
        try:
            self.stream.synchronize(HANG_SECONDS)
        except od.LaunchError as error:
            if "injected" not in str(error):
                raise
            self.device.copy(self.counter, [self.expected])
        else:
            sys.exit("an injected failure was lost")


def run_round(lanes: list[Lane], dice: random.Random) -> int:
    launches = 0
    while launches < LAUNCHES_PER_ROUND:
        lane, other = dice.sample(lanes, 2)
        count = lane.launch(dice, other)
        lane.expected += count
        launches += count
    for lane in lanes:
        lane.stream.synchronize(HANG_SECONDS)
        if (found := lane.counter.numpy()[0]) != lane.expected:
            sys.exit(f"a counter is {found}, not {lane.expected}")
    for lane in lanes:
        lane.inject_failure(dice)
    return launches


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launches", type=int, default=1_000_000)
    wanted, dice, start = parser.parse_args().launches, random.Random(0), time.perf_counter()
    with od.open(fallback="allow") as device:
        lanes = [Lane(device) for _ in range(3)]
        allocated, launches, failures, early_peak = device.memory_stats().allocated, 0, 0, 0.0
        while launches < wanted:
            launches += run_round(lanes, dice)
            failures += len(lanes)
            if not early_peak and launches >= wanted // 10:
                early_peak = peak_megabytes()
        leaked, growth = device.memory_stats().allocated - allocated, peak_megabytes() / early_peak
    print(
        f"{device.backend}: {launches} launches and {failures} failures in "
        f"{time.perf_counter() - start:.0f} s"
    )
    print(f"device memory leaked: {leaked} bytes")
    print(f"peak resident memory: {early_peak:.0f} MB after a tenth, and {growth:.3f} times that at the end")
    if leaked or growth > ALLOWED_GROWTH:
        sys.exit("memory is not flat")


if __name__ == "__main__":
    main()
