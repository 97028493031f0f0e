"""What small calls cost on numba_fast: python benchmarks/calls.py [--baseline PYTHON]

Each contender has a process of its own, and they take turns. PYTHON is that of an environment with another
version of opdock, such as the first release.
"""

import argparse
import importlib.util
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

COUNT = 1000
SMALL = np.ones(16, np.float32)
LARGER = np.ones(4096, np.float32)
"""Too large for a tiny call."""
Cases = dict[str, Callable[[], object]]


def array_cases(tensor: Any, add: Any, sub: Any, relu: Any, softmax: Any) -> Cases:
    """Return the cases that torch has too. Each makes `COUNT` calls."""

    def chain(array: Any) -> Callable[[], object]:
        start, other = tensor(array), tensor(array)

        def run() -> None:
            x = start
            for _ in range(COUNT // 4):
                x = relu(sub(add(relu(x), other), other))

        return run

    def with_out(array: Any, *, is_in_place: bool = False) -> Callable[[], object]:
        a, b, y = tensor(array), tensor(array), tensor(array)
        a = y if is_in_place else a

        def run() -> None:
            for _ in range(COUNT):
                add(a, b, out=y)

        return run

    start = tensor(SMALL)

    def with_syntax() -> None:
        x = start
        for _ in range(COUNT // 4):
            x = (x * 0.5 + start) - x * start

    def with_attribute() -> None:
        x = start
        for _ in range(COUNT):
            x = softmax(x)

    cases = {
        "a chain with new outputs": chain(SMALL),
        "the same, larger": chain(LARGER),
        "the same, with an attribute": with_attribute,
        "a chain of Python's operators": with_syntax,
        "a call with out=": with_out(SMALL),
        "a call with out=, in place": with_out(SMALL, is_in_place=True),
        "a call with out=, larger": with_out(LARGER),
    }
    return {name: run for name, run in cases.items() if run is not with_syntax or hasattr(start, "__mul__")}


def torch_cases() -> tuple[Cases, Callable[[], object]]:
    import torch

    return array_cases(torch.tensor, torch.add, torch.sub, torch.relu, lambda x: torch.softmax(x, 0)), int


def opdock_cases() -> tuple[Cases, Callable[[], object]]:
    import opdock as od

    dev, ops = od.open("numba_fast", fallback="error"), od.ops

    def planned(array: Any) -> Callable[[], object]:
        plan = ops.add.plan(dev.tensor(array), dev.tensor(array))

        def run() -> None:
            for _ in range(COUNT):
                plan.run()

        return run

    stream = dev.stream()
    total = addend = dev.tensor(SMALL)
    with stream.capture() as graph:
        for _ in range(COUNT):
            total = ops.add(total, addend, stream=stream)
    graph.run()  # until it has, every call looks whether it reads one of the graph's outputs
    cases = array_cases(dev.tensor, ops.add, ops.sub, ops.relu, lambda x: ops.softmax(x, axis=0))
    cases |= {
        "plan.run": planned(SMALL),
        "plan.run, larger": planned(LARGER),
        "a node of a replay": graph.run,
    }
    return cases, dev.synchronize


def serve(library: str) -> None:
    """Name the cases, and then time each one that is asked for, in microseconds for a call."""
    cases, wait = torch_cases() if library == "torch" else opdock_cases()
    print("|".join(cases), flush=True)
    for line in sys.stdin:
        times = []
        for _ in range(5):
            start = time.perf_counter()
            cases[line.strip()]()
            wait()
            times.append((time.perf_counter() - start) * 1e6 / COUNT)
        time.sleep(0.002)  # so that its threads are asleep in the next contender's turn
        print(min(times), flush=True)


class Contender:
    """A process that times cases on request."""

    def __init__(self, python: str, library: str) -> None:
        command = [python, __file__, "--serve", library]
        process: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.process = process
        self.cases = process.stdout.readline().strip().split("|")

    def time(self, case: str) -> float:
        print(case, file=self.process.stdin, flush=True)
        return float(self.process.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", metavar="PYTHON")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve(options.serve)
        return
    ours = Contender(sys.executable, "opdock")
    peers = {"torch": Contender(sys.executable, "torch")} if importlib.util.find_spec("torch") else {}
    peers |= {"baseline": Contender(options.baseline, "opdock")} if options.baseline else {}
    print(f"{'our time in us, and over that of':<34}{'opdock':>8}" + "".join(f"{name:>10}" for name in peers))
    for case in ours.cases:
        present = [ours, *(peer for peer in peers.values() if case in peer.cases)]
        rounds = [{each: each.time(case) for each in present} for _ in range(options.rounds)]
        ratios = [
            f"{statistics.median(x[ours] / x[peer] for x in rounds):.2f}" if peer in present else "-"
            for peer in peers.values()
        ]
        print(
            f"{case:<34}{statistics.median(x[ours] for x in rounds):>8.3f}"
            + "".join(f"{x:>10}" for x in ratios)
        )
    for each in (ours, *peers.values()):
        each.process.communicate()


if __name__ == "__main__":
    main()
