"""Time numba_fast's compiler: python benchmarks/compiler.py --first-release PYTHON

PYTHON is that of an environment with release 0.1.0. Each time comes from a process of its own, and the
contenders take turns. The command fails if a target is missed.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import models
from peers import shapes

LEAST_COLD_GAIN, MOST_BOUNDS_COST = 2.5, 3.0
SECONDS_A_TURN = 0.1
SEED = 1
FIRST_RESULT = """
import sys, numpy as np, opdock.onnx
ones = np.ones((1, 128), np.int64)
model = opdock.onnx.load(sys.argv[1], opdock.open("numba_fast", fallback="error"))
model.run({"input_ids": ones, "attention_mask": ones, "token_type_ids": 0 * ones})
"""


def environment(cache: str, **variables: str) -> dict[str, str]:
    """Return the variables of a process with 2 threads, which caches its bytecode as an install does."""
    return os.environ | {
        "OPDOCK_CACHE_DIR": cache,
        "OPDOCK_THREADS": "2",
        "PYTHONDONTWRITEBYTECODE": "",
        **variables,
    }


def start_times(python: str) -> tuple[float, float]:
    """Return the seconds that a process takes to MiniLM's first result, with an empty cache and then warm."""
    command, seconds = [python, "-c", FIRST_RESULT, str(models.minilm_path())], []
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(4):
            start = time.perf_counter()
            subprocess.run(command, env=environment(cache), check=True)
            seconds.append(time.perf_counter() - start)
    return seconds[0], statistics.median(seconds[1:])


def jobs() -> dict[str, Callable[[], Callable[[], Any]]]:
    """Return, by name, a function that prepares each operator case or model."""
    import opdock.onnx
    from peers.contest import OURS

    def model(load: Callable[[], Any], inputs: Mapping[str, Any]) -> Callable[[], Any]:
        loaded = opdock.onnx.load(load(), opdock.open("numba_fast", fallback="error"))
        return lambda: loaded.run(inputs)

    return {
        **{
            case.name: partial(case.prepare, OURS)
            for cases in shapes.drawn(SEED, 2).values()
            for case in cases
        },
        "MiniLM 1x128": partial(model, models.minilm_path, models.minilm_inputs(1, 128)),
        "ResNet-50": partial(model, partial(models.network, "resnet50"), models.resnet50_inputs()),
    }


def serve() -> None:
    """Answer each job's name on the standard input with the least seconds that a run of it takes."""
    preparations, prepared = jobs(), {}
    for name in map(str.strip, sys.stdin):
        if name not in prepared:
            prepared = {name: preparations[name]()}
            prepared[name]()
        seconds: list[float] = []
        deadline = time.perf_counter() + SECONDS_A_TURN
        while time.perf_counter() < deadline or len(seconds) < 2:
            start = time.perf_counter()
            prepared[name]()
            seconds.append(time.perf_counter() - start)
        print(min(seconds), flush=True)


def run_ratios(first_release: str, rounds: int, cache: str) -> dict[str, tuple[float, float]]:
    """Return for each job the first release's time over ours, and ours with checked bounds over ours."""
    contenders = [(first_release, ""), (sys.executable, "bounds"), (sys.executable, "")]
    processes: list[Any] = [
        subprocess.Popen(
            [python, str(Path(__file__)), "--serve"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=environment(cache, OPDOCK_CHECK=check),
        )
        for python, check in contenders
    ]

    def seconds(process: Any, name: str) -> float:
        print(name, file=process.stdin, flush=True)
        return float(process.stdout.readline())

    ratios = {}
    for name in jobs():
        times = [[seconds(process, name) for process in processes] for _ in range(rounds)]
        ratios[name] = (
            statistics.median(released / ours for released, _, ours in times),
            statistics.median(checked / ours for _, checked, ours in times),
        )
        print(
            f"{name:45} {ratios[name][0]:5.2f} times as fast; bounds cost {ratios[name][1]:.2f}", flush=True
        )
    for process in processes:
        process.communicate()
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-release", metavar="PYTHON", required=True)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    starts = [
        (*start_times(options.first_release), *start_times(sys.executable)) for _ in range(options.rounds)
    ]
    gains = []
    for column, title in enumerate(["an empty cache", "a warm one"]):
        released, ours = (statistics.median(each[at] for each in starts) for at in (column, column + 2))
        gains.append(statistics.median(each[column] / each[column + 2] for each in starts))
        print(f"MiniLM with {title}: {ours:.2f} s, against {released:.2f} s; {gains[-1]:.2f} times as soon")
    with tempfile.TemporaryDirectory() as cache:
        speeds, costs = zip(*run_ratios(options.first_release, options.rounds, cache).values(), strict=True)
    for title, ratios in (("speed over the first release's", speeds), ("cost of bounds", costs)):
        mean = statistics.geometric_mean(ratios)
        print(f"{title}: geometric mean {mean:.2f}, from {min(ratios):.2f} to {max(ratios):.2f}")
    if (
        gains[0] < LEAST_COLD_GAIN
        or gains[1] < 1
        or statistics.geometric_mean(speeds) < 1
        or max(costs) > MOST_BOUNDS_COST
    ):
        sys.exit("a target is missed")


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["--serve"] else main()
