"""Time the portable library: python benchmarks/portable.py --first-release PYTHON

It runs models on the backend that `opdock new-backend --compiler cc` writes, and on OpenCL if that is
installed, and fused chains on numba_fast. PYTHON is that of an environment with release 0.1.0. The contenders
take turns, and the command fails if a target is missed.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from onnx import numpy_helper, parser

import models
import opdock as od
import opdock.onnx
from compiler import FIRST_RESULT, environment
from opdock import backends
from peers import libraries

MOST_SLOWDOWN, LEAST_FUSED_GAIN = 5.0, 3.0
GENERATED = "generated"
CHAIN_SHAPE = 4096, 1024
CHAINS = {
    "arithmetic": "Mul:k Add:k Abs Sub:k Mul:x Neg Max:k Div:k Add:x Relu",
    "with rows that broadcast": "Sub:row Mul:row Add:k Relu Mul:x Add:row Abs Sqrt Mul:k Min:row",
    "with functions": "Mul:k Tanh Add:k Mul:x Sigmoid Sub:k Abs Neg Exp Add:x",
}
"""Each node takes the one before it, and perhaps a number `k`, a vector `row` or the input `x`."""


def install_generated_backend(folder: Path) -> None:
    """Write the backend as a user does, and let this process and its children find it."""
    opdock_command = [sys.executable, "-m", "opdock", "new-backend", GENERATED, "--compiler", "cc"]
    subprocess.run(opdock_command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--target",
        "site",
        f"./{GENERATED}",
    ]
    subprocess.run(pip, cwd=folder, check=True)
    sys.path.append(site := str(folder / "site"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [site, os.environ.get("PYTHONPATH")]))


def in_turns(runs: Sequence[Callable[[], Any]], rounds: int) -> list[list[float]]:
    """Return for each round the median seconds of each run. Results must agree."""
    wanted, *others = (run() for run in runs)
    for got in others:
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-4 * np.abs(wanted).max())

    def seconds(run: Callable[[], Any]) -> float:
        time.sleep(0.2)  # the threads of the contender before may still be spinning
        times = []
        for _ in range(5):
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    return [[*map(seconds, runs)] for _ in range(rounds)]


def ratios_to_the_first(title: str, names: Sequence[str], times: list[list[float]]) -> list[float]:
    """Print a row, and return the median of each other contender's time over the first's."""
    medians = [statistics.median(each) for each in zip(*times, strict=True)]
    ratios = [statistics.median(each[at] / each[0] for each in times) for at in range(len(names))]
    cells = (
        f"{name} {1e3 * x:.1f} ms ({ratio:.2f})"
        for name, x, ratio in zip(names, medians, ratios, strict=True)
    )
    print(f"{title:32}", *cells, sep="   ", flush=True)
    return ratios[1:]


def running(source: Any, backend: str, inputs: models.Arrays) -> Callable[[], Any]:
    model = opdock.onnx.load(source, od.open(backend, fallback="error"))
    return lambda: next(iter(model.run(inputs).values()))


def slowdowns(rounds: int) -> Iterator[float]:
    names = ["numba_fast", GENERATED, *["opencl"] * ("opencl" in backends.installed())]
    jobs: dict[str, tuple[Any, models.Arrays]] = {
        f"MiniLM {batch}x{length}": (models.minilm_path(), models.minilm_inputs(batch, length))
        for batch, length in [(1, 16), (1, 128), (8, 128)]
    }
    jobs["ResNet-50"] = models.network("resnet50"), models.resnet50_inputs()
    for title, (source, inputs) in jobs.items():
        times = in_turns([running(source, name, inputs) for name in names], rounds)
        yield ratios_to_the_first(title, names, times)[0]


def chain_model(chain: str) -> Any:
    random, nodes, weights = np.random.default_rng(0), [], []
    for number, (op_type, _, other) in enumerate(node.partition(":") for node in chain.split()):
        if other in ("k", "row"):
            values = random.uniform(0.5, 1.5, CHAIN_SHAPE[1:] if other == "row" else ())
            weights.append(numpy_helper.from_array(np.asarray(values, np.float32), other := f"w{number}"))
        operands = filter(None, [f"v{number}" if number else "x", other])
        nodes.append(f"v{number + 1} = {op_type}({', '.join(operands)})")
    kind = f"float{list(CHAIN_SHAPE)}"
    graph = f"chain ({kind} x) => ({kind} v{len(nodes)}) {{ {' '.join(nodes)} }}"
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}')
    model.graph.initializer.extend(weights)
    return model


def first_output(session: Any, inputs: models.Arrays) -> Any:
    return session.run(None, inputs)[0]


def fused_gains(rounds: int) -> Iterator[float]:
    inputs = {"x": np.random.default_rng(0).standard_normal(CHAIN_SHAPE, np.float32)}
    for title, chain in CHAINS.items():
        peer = libraries.session((model := chain_model(chain)).SerializeToString())
        runs: list[Callable[[], Any]] = [
            running(model, "numba_fast", inputs),
            partial(first_output, peer, inputs),
        ]
        yield from ratios_to_the_first(
            f"chain, {title}", ["numba_fast", libraries.ORT], in_turns(runs, rounds)
        )


def first_result_seconds(python: str, backend: str) -> float:
    with tempfile.TemporaryDirectory() as cache:
        command = [python, "-c", FIRST_RESULT.replace("numba_fast", backend), str(models.minilm_path())]
        start = time.perf_counter()
        subprocess.run(command, env=environment(cache), check=True)
        return time.perf_counter() - start


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--first-release", metavar="PYTHON", required=True)
    arguments.add_argument("--rounds", type=int, default=5)
    options = arguments.parse_args()
    os.environ |= {"OPDOCK_THREADS": "2", "POCL_MAX_PTHREAD_COUNT": "2", "ORT_DISABLE_TELEMETRY": "1"}
    with tempfile.TemporaryDirectory() as folder:
        install_generated_backend(Path(folder))
        contenders = (options.first_release, "numba_fast"), (sys.executable, GENERATED)
        starts = [[first_result_seconds(*each) for each in contenders] for _ in range(options.rounds)]
        (start_ratio,) = ratios_to_the_first("MiniLM, empty cache", ["release 0.1.0", GENERATED], starts)
        worst_slowdown, least_gain = max(slowdowns(options.rounds)), min(fused_gains(options.rounds))
    if start_ratio > 1 or worst_slowdown > MOST_SLOWDOWN or least_gain < LEAST_FUSED_GAIN:
        sys.exit("a target is missed")


if __name__ == "__main__":
    main()
