"""Time a function that queues work on a device."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from opdock.plugin import ArgumentError
from opdock.runtime.device import Device
from opdock.runtime.support.text import type_name

MIN_SAMPLES = 5
SAMPLE_SECONDS = 2e-3
"""A sample has enough calls to last this long, so that its one wait for the device hardly counts."""
MAX_CALLS_PER_SAMPLE = 2**14


@dataclass(frozen=True)
class Timing:
    """How long one call takes, in seconds."""

    median: float
    min: float
    spread: float
    """The interquartile range, which is the width of the middle half of the samples."""
    calls: int
    """How many calls were timed."""

    def __str__(self) -> str:
        median, least, spread = map(_with_unit, (self.median, self.min, self.spread))
        return f"median {median}, min {least}, spread {spread}, over {self.calls:,} calls"

    def __repr__(self) -> str:
        return f"<Timing {self}>"


def benchmark(
    function: Callable[[], object],
    device: Device,
    *,
    seconds: float = 0.5,
    setup: Callable[[], object] | None = None,
) -> Timing:
    """Time a function, together with the work that it queues on a device.

    The first call is not counted, since it may compile. Each sample is then the mean of as many calls in
    a row as last 2 ms, with one wait for all of the device's streams at their end.

    Args:
        function: It is called with no arguments, as `lambda: od.ops.add(a, b)` can be.
        device: The device that it uses.
        seconds: How long to go on sampling. At least five samples are taken, however long they last.
        setup: It is called before each call and is not timed, as to restore a tensor that the call
            updates. Each sample is then one call, and includes a whole wait for the device.

    Returns:
        The median, minimum and spread of the samples.

    Raises:
        ArgumentError: If an argument is wrong. What the function or its work raises is passed on.
    """
    if not callable(function) or not (setup is None or callable(setup)):
        name, given = ("setup", setup) if callable(function) else ("function", function)
        raise ArgumentError(f"{name} is of type {type_name(given)}; give a function, such as lambda: op(x)")
    if not isinstance(device, Device):
        raise ArgumentError(
            f"device is of type {type_name(device)}; give the one from od.open() that is used"
        )
    if not isinstance(seconds, int | float | np.integer | np.floating) or not 0 <= seconds < math.inf:
        raise ArgumentError(f"seconds is {seconds!r}; give a finite number from 0")

    def time_of(count: int) -> float:
        if setup:
            setup()
        device.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            function()
        device.synchronize()
        return time.perf_counter() - start

    time_of(1)
    count = 1
    while not setup and count < MAX_CALLS_PER_SAMPLE and time_of(count) < SAMPLE_SECONDS:
        count *= 2
    samples: list[float] = []
    deadline = time.perf_counter() + float(seconds)
    while len(samples) < MIN_SAMPLES or time.perf_counter() < deadline:
        samples.append(time_of(count) / count)
    lower, median, upper = np.percentile(samples, [25, 50, 75]).tolist()
    return Timing(median, min(samples), upper - lower, count * len(samples))


def _with_unit(seconds: float) -> str:
    """Return a time with three significant digits, in the largest unit of which it is at least one."""
    rounded = float(f"{seconds:.3g}")
    units = (1.0, "s"), (1e-3, "ms"), (1e-6, "us")
    scale, unit = next(((scale, unit) for scale, unit in units if rounded >= scale), (1e-9, "ns"))
    return f"{rounded / scale:g} {unit}"
