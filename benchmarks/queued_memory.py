"""Measure the peak memory of 1,000 queued `x = relu(x)` on 16 MiB: python benchmarks/queued_memory.py

The peak is counted in tensors, both by the device and by the resident size of the process. It fails if
either is above 8. Each way to write the chain runs in a process of its own, since a peak never falls.
"""

import argparse
import multiprocessing
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import opdock as od

CALLS = 1000
ELEMENTS = 2**22
MOST_TENSORS = 8


def with_new_outputs(x: od.Tensor, here: od.Stream, there: od.Stream) -> od.Tensor:
    """Queue the call as most programs do, so that stream order reuses its memory."""
    y: od.Tensor = od.ops.relu(x)
    return y


def into_empty_tensors(x: od.Tensor, here: od.Stream, there: od.Stream) -> od.Tensor:
    """Queue the call with an output that belongs to no stream, so that allocation must wait."""
    y: od.Tensor = od.ops.relu(x, out=x.device.empty(x.shape))
    return y


def on_two_streams(x: od.Tensor, here: od.Stream, there: od.Stream) -> od.Tensor:
    """Queue the call on another stream than the last, so that allocation must wait."""
    here.wait(there.record())
    y: od.Tensor = od.ops.relu(x, stream=here)
    return y


def peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 2**10)


def peaks(backend: str, step: Callable[[od.Tensor, od.Stream, od.Stream], od.Tensor]) -> tuple[float, float]:
    """Return the chain's peak in tensors, by the device's count and by the growth of the process."""
    with od.open(backend, fallback="error") as device:
        here, there = device.stream(), device.stream()
        step(device.ones(ELEMENTS // 64), here, there).numpy()  # so that loading the kernel is not counted
        before = peak_resident_bytes()
        x = device.ones(ELEMENTS)
        for _ in range(CALLS):
            x, here, there = step(x, here, there), there, here
        device.synchronize()
        resident = peak_resident_bytes() - before
        if not np.all(x.numpy() == 1):
            raise SystemExit(f"the result of {step.__name__} is wrong")
        return device.memory_stats().peak_allocated / x.nbytes, resident / x.nbytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="numba_fast")
    backend, highest = parser.parse_args().backend, 0.0
    steps = with_new_outputs, into_empty_tensors, on_two_streams
    print("| Chain | Peak by `memory_stats`, in tensors | By resident size |\n|---|---|---|")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as processes:
        # The compiler's own peak would hide the chain's, so a first process fills the kernel cache.
        processes.submit(peaks, backend, with_new_outputs).result()
        for step in steps:
            counted, resident = processes.submit(peaks, backend, step).result()
            print(f"| {step.__name__.replace('_', ' ').capitalize()} | {counted:.1f} | {resident:.1f} |")
            highest = max(highest, counted, resident)
    if highest > MOST_TENSORS:
        sys.exit(f"the peak is above {MOST_TENSORS} tensors")


if __name__ == "__main__":
    main()
