"""Time numba_fast against ONNX Runtime on whole models: python benchmarks/against_onnxruntime.py

Each contender has a process of its own, and the two take turns, so that both see the same machine.
The one that is not being timed is suspended, since idle thread pools spin.
"""

import argparse
import multiprocessing
import os
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import models

TARGET_RATIO = 1.5
TOLERANCE = 1e-4
SECONDS_PER_TURN = 0.5
Runner = Callable[[models.Arrays], Any]


def opdock_runner(path: Path, threads: int) -> Runner:
    import opdock.onnx

    os.environ["OPDOCK_THREADS"] = str(threads)
    model = opdock.onnx.load(path, opdock.open("numba_fast", fallback="error"))
    return lambda inputs: next(iter(model.run(inputs).values()))


def onnxruntime_runner(path: Path, threads: int) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)[0]


def serve(
    pipe: Connection,
    make_runner: Callable[[Path, int], Runner],
    path: Path,
    threads: int,
    inputs: models.Arrays,
) -> None:
    """Send the result once, then the median time of one turn for each request."""
    run = make_runner(path, threads)
    pipe.send(run(inputs))
    while pipe.recv():
        run(inputs)
        times: list[float] = []
        while len(times) < 3 or sum(times) < SECONDS_PER_TURN:
            start = time.perf_counter()
            run(inputs)
            times.append(time.perf_counter() - start)
        pipe.send(statistics.median(times))


class Contender:
    def __init__(self, *arguments: object) -> None:
        spawning = multiprocessing.get_context("spawn")
        self._pipe, theirs = spawning.Pipe()
        self._process = spawning.Process(target=serve, args=(theirs, *arguments), daemon=True)
        self._process.start()
        theirs.close()
        self.result = self._pipe.recv()
        self._signal(signal.SIGSTOP)

    def take_turn(self) -> float:
        self._signal(signal.SIGCONT)
        self._pipe.send(True)
        seconds: float = self._pipe.recv()
        self._signal(signal.SIGSTOP)
        return seconds

    def close(self) -> None:
        self._process.kill()

    def _signal(self, number: int) -> None:
        assert self._process.pid
        os.kill(self._process.pid, number)


def compare(name: str, path: Path, inputs: models.Arrays, threads: int, rounds: int) -> bool:
    """Print one row, and return whether it meets the target."""
    with (
        closing(Contender(opdock_runner, path, threads, inputs)) as ours,
        closing(Contender(onnxruntime_runner, path, threads, inputs)) as theirs,
    ):
        error = np.abs(ours.result - theirs.result).max() / np.abs(theirs.result).max()
        if not error <= TOLERANCE:
            sys.exit(f"{name}: the results differ by {error:.1e} of the largest output")
        turns = [(ours.take_turn(), theirs.take_turn()) for _ in range(rounds)]
    our_time, their_time = (statistics.median(times) * 1e3 for times in zip(*turns, strict=True))
    ratios = [a / b for a, b in turns]
    ratio = statistics.median(ratios)
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(
        f"| {name} | {our_time:.1f} | {their_time:.1f} | {ratio:.2f} | {spread} | {error:.0e} |", flush=True
    )
    return ratio <= TARGET_RATIO


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        resnet = Path(folder) / "resnet50.onnx"
        onnx.save(models.network("resnet50"), resnet)
        cases = [
            (f"MiniLM {batch}x{length}", models.minilm_path(), models.minilm_inputs(batch, length))
            for batch, length in [(1, 16), (1, 128), (8, 128)]
        ]
        cases.append(("ResNet-50", resnet, models.resnet50_inputs()))
        print("| Model | numba_fast, ms | ONNX Runtime, ms | Ratio | Over the rounds | Difference |")
        print("|---|---|---|---|---|---|")
        met = [compare(*case, options.threads, options.rounds) for case in cases]
    if not all(met):
        sys.exit(f"numba_fast took more than {TARGET_RATIO} times as long as ONNX Runtime")


if __name__ == "__main__":
    main()
