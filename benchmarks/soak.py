"""Run a million mixed launches with injected failures and interrupts: python benchmarks/soak.py

It fails if a result is wrong, a failure or an interrupt is lost, a wait hangs or memory grows.
OPDOCK_BACKEND chooses the backend.
"""

import argparse
import gc
import random
import resource
import signal
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np

import opdock as od

LAUNCHES_PER_ROUND = 1000
INTERRUPTS_PER_ROUND = 2
LAUNCHES_PER_SHORT_ROUND = 100
GRAPH_LAUNCHES = 5
WIDE = 2**13
"""A vector of this many counts is large enough that allocating it may wait for the device."""
NATIVE_TURNS, INTERPRETED_TURNS = 200_000, 20
HANG_SECONDS = 60
ALLOWED_GROWTH = 1.05
ALLOWED_BLOCKS = 100_000
"""Python's count of blocks swings by up to this, since each stream forgets its finished work in batches."""


class SoakError(Exception):
    """The runtime has broken one of its promises."""


@od.kernel
def increment(block: od.Block, counter: od.InOut) -> None:
    if block.index == block.count - 1:
        counter.atomic_add(0, 1)


@od.kernel
def dawdle(block: od.Block, flag: od.InOut, turns: int) -> None:
    for _ in range(turns):
        if flag.atomic_add(0, 0) != 0:
            return


@od.kernel
def break_down(block: od.Block, y: od.Out) -> None:
    block.fail("injected")


@od.host_kernel
def increment_on_host(task: od.HostTask, counter: np.ndarray[Any, Any]) -> Any:
    return counter + 1


class Lane:
    """A lane is a stream with a counter, and knows what the counter should be."""

    def __init__(self, stream: od.Stream) -> None:
        device: od.Device = stream.device
        self.device, self.stream = device, stream
        self.counter, self.one, self.victim = device.tensor([0]), device.tensor([1]), device.tensor([0])
        self.zeros, self.flag = device.zeros(WIDE, np.int64), device.tensor([0])
        self.is_native = device.backend == "numba_fast"
        self.expected = 0
        self.being_added = 0
        """This much is added by the step that is being queued, unless an interrupt comes first."""
        self.has_failure = self.is_awaiting_failure = False
        self.plan = od.ops.add.plan(self.counter, self.one, out=self.counter)
        self.on_host = device.load([increment_on_host]).host_function("Increment", increment_on_host.name)
        with (capturing := device.stream()).capture() as self.graph:
            for _ in range(GRAPH_LAUNCHES):
                device.launch(increment, self.counter, stream=capturing)

    def step(self, dice: random.Random, other: "Lane") -> int:
        """Queue work that adds to the counter, and return how many launches that takes."""
        roll = dice.random()
        self.being_added = GRAPH_LAUNCHES if roll < 0.1 else 1
        launches = self._queue(roll, dice, other)
        self.expected, self.being_added = self.expected + self.being_added, 0
        return launches

    def _queue(self, roll: float, dice: random.Random, other: "Lane") -> int:
        device, stream, counter = self.device, self.stream, self.counter
        if roll < 0.1:
            self.graph.run(stream)
            return GRAPH_LAUNCHES
        if roll < 0.2:
            temporary = device.empty(dice.randint(1, WIDE), np.int64)[:1]
            stream.copy(temporary, counter)
            od.ops.add(temporary, self.one, out=counter, stream=stream)
            temporary.free()
            return 2
        if roll < 0.35:
            wide = od.ops.add(self.zeros[: dice.choice((1, 100, WIDE))], counter, stream=stream)
            wide = od.ops.relu(od.ops.add(wide, self.one, stream=stream), stream=stream)
            stream.copy(counter, wide[-1:])
            return 4
        if roll < 0.55 and stream is device.default_stream:
            number = dice.randint(1, 1000)
            counter[:] = ((self.zeros + counter) * 2 + number)[-1:] - counter - (number - 1)
            return 6
        if roll < 0.65:
            self.plan.run(stream=stream)
        elif roll < 0.95:
            device.launch(increment, counter, block_dim=dice.choice((1, 2, 7)), stream=stream)
        else:
            stream.wait(other.stream.record())
            if dice.random() < 0.5:
                self.on_host.launch(counter, out=counter, stream=stream)
            else:
                counter_after = od.ops.add(counter, self.one, stream=stream)
                stream.copy(counter, counter_after)
        return 1

    def fall_behind(self, dice: random.Random) -> None:
        """Keep the stream busy for a while, so that work queues up and the host has to wait for it."""
        turns = dice.randint(1, NATIVE_TURNS if self.is_native else INTERPRETED_TURNS)
        self.device.launch(dawdle, self.flag, turns, stream=self.stream)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Run a kernel that lasts to the end of the block, so that an interrupt finds work to cancel."""
        flag = np.from_dlpack(self.flag)
        try:
            self.device.launch(dawdle, self.flag, 2**62, stream=self.stream)
            yield
        finally:
            flag[0] = 1

    def check_counter(self) -> None:
        """Raise `SoakError` unless the counter holds what has been added to it."""
        if (found := self.counter.item()) not in (self.expected, self.expected + self.being_added):
            raise SoakError(f"a counter is {found}, not {self.expected}")
        self.expected, self.being_added = found, 0

    def inject_failure(self, dice: random.Random) -> None:
        """Queue work that fails, and raise `SoakError` unless the next wait says so."""
        if dice.random() < 0.5:
            self.device.launch(break_down, self.victim, block_dim=3, stream=self.stream)
        else:
            self.stream.call(int, "injected")
            self.stream.memset(self.victim, 0)
        self.has_failure = True
        for _ in range(10):  # these must be skipped
            self.device.launch(increment, self.counter, stream=self.stream)
        self.is_awaiting_failure = True
        if not self._wait_raises_failure():
            raise SoakError("an injected failure was lost")
        self._repair()

    def recover(self) -> bool:
        """Check what an interrupt has left, mend it, and return whether it has cancelled any work."""
        was_told = self._wait_raises_failure()
        victim_error, counter_error = _error_of_reading(self.victim), _error_of_reading(self.counter)
        # An interrupt may cancel the failing work, or come out of the wait in place of its failure.
        is_excused = "cancelled" in victim_error or self.is_awaiting_failure
        if self.has_failure and not (victim_error and (was_told or is_excused)):
            raise SoakError("an injected failure was lost in an interrupt")
        if not counter_error:
            self.check_counter()
        self._repair()
        return "cancelled" in victim_error + counter_error

    def _wait_raises_failure(self) -> bool:
        try:
            self.stream.synchronize(HANG_SECONDS)
        except od.LaunchError as error:
            if "injected" not in str(error):
                raise
            return True
        return False

    def _repair(self) -> None:
        self.has_failure, self.is_awaiting_failure, self.being_added = False, False, 0
        self.device.copy(self.counter, [self.expected])
        self.device.memset(self.victim, 0)
        self.device.memset(self.flag, 0)


def _error_of_reading(tensor: od.Tensor) -> str:
    """Return why a tensor holds no result, or nothing if it holds one."""
    try:
        tensor.numpy()
    except od.LaunchError as error:
        if "injected" not in str(error) and "cancelled" not in str(error):
            raise
        return str(error)
    return ""


class Soak:
    """A soak runs rounds of work on three streams of a device, and counts what has happened."""

    def __init__(self, device: od.Device, seed: int = 0) -> None:
        self.lanes = [Lane(stream) for stream in (device.default_stream, device.stream(), device.stream())]
        self.dice = random.Random(seed)
        self.counts: Counter[str] = Counter()

    def run_round(self, launches: int = LAUNCHES_PER_ROUND) -> None:
        """Queue about this many launches, check their results, and then make each stream fail."""
        end = self.counts["launches"] + launches
        self.dice.choice(self.lanes).fall_behind(self.dice)
        while self.counts["launches"] < end:
            lane, other = self.dice.sample(self.lanes, 2)
            self.counts["launches"] += lane.step(self.dice, other)
        for lane in self.lanes:
            lane.stream.synchronize(HANG_SECONDS)
            lane.check_counter()
        for lane in self.lanes:
            lane.inject_failure(self.dice)
            self.counts["failures"] += 1

    def run_until_interrupted(self) -> None:
        """Run short rounds until a SIGINT comes, and check what it has left. Call it on the main thread."""
        self._restart_queues()
        start = time.perf_counter()
        self.run_round(LAUNCHES_PER_SHORT_ROUND)
        # So the interrupt may come in any part of a round, or early in the next, however fast the machine is.
        delay = self.dice.uniform(1e-5, 1.2 * (time.perf_counter() - start))
        self._restart_queues()
        # A native wait notices a signal only between its slices, and by then most work has ended.
        lane = self.dice.choice(self.lanes)
        with lane.held() if lane.is_native and self.dice.random() < 0.3 else nullcontext():
            self._run_short_rounds_for(delay)
        self.counts["interrupts"] += 1
        self.counts["cancellations"] += sum(lane.recover() for lane in self.lanes)

    def _restart_queues(self) -> None:
        """Let each stream start the queue that a failure has cost it, which takes longer than a round."""
        for lane in self.lanes:
            lane.fall_behind(self.dice)

    def _run_short_rounds_for(self, seconds: float) -> None:
        is_sent = False

        def send_interrupt(*_: object) -> None:
            nonlocal is_sent
            is_sent = True
            signal.raise_signal(signal.SIGINT)

        # Unlike a thread, a timer needs no GIL, so its moment does not depend on where we release that.
        previous = signal.signal(signal.SIGALRM, send_interrupt)
        try:
            signal.setitimer(signal.ITIMER_REAL, seconds)
            while not is_sent:
                self.run_round(LAUNCHES_PER_SHORT_ROUND)
            raise SoakError("an interrupt was lost")
        except KeyboardInterrupt:
            if not is_sent:  # it is the user's own
                raise
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, previous)


class Memory(NamedTuple):
    """These are the measures of memory that must not grow."""

    device_bytes: int
    python_blocks: int
    peak_megabytes: float

    @classmethod
    def of(cls, device: od.Device) -> "Memory":
        """Measure a device that is idle, and the process."""
        gc.collect()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        megabytes = peak / (2**20 if sys.platform == "darwin" else 2**10)
        return cls(device.memory_stats().allocated, sys.getallocatedblocks(), megabytes)

    def is_flat_since(self, earlier: "Memory") -> bool:
        """Return whether the device holds exactly what it did, and the process about as much."""
        return (
            self.device_bytes == earlier.device_bytes
            and self.python_blocks <= earlier.python_blocks + ALLOWED_BLOCKS
            and self.peak_megabytes <= ALLOWED_GROWTH * earlier.peak_megabytes
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launches", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=0)
    options, start, early = parser.parse_args(), time.perf_counter(), None
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    with od.open(fallback="allow") as device:
        soak = Soak(device, options.seed)
        while soak.counts["launches"] < options.launches:
            soak.run_round()
            for _ in range(INTERRUPTS_PER_ROUND):
                soak.run_until_interrupted()
            if not early and soak.counts["launches"] >= options.launches // 10:
                early = Memory.of(device)
        late = Memory.of(device)
    assert early
    counts = ", ".join(f"{count:,} {name}" for name, count in soak.counts.items())
    print(f"{device.backend}: {counts}, in {time.perf_counter() - start:.0f} s")
    print("no result was wrong, and no failure or interrupt was lost")
    for name, before, after in zip(Memory._fields, early, late, strict=True):
        print(f"{name}: {before:,.0f} after a tenth, and {after / before:.3f} times that at the end")
    if not late.is_flat_since(early):
        sys.exit("memory is not flat")
    print("memory is flat")


if __name__ == "__main__":
    main()
