"""Measure quantised models against ONNX Runtime, onnxruntime-genai, OpenVINO and llama.cpp.

Each figure comes from a fresh process, and the contenders take turns. It needs the `bench` extra, and its
first run quantises SmolLM2 and ResNet-50.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import models
import quantised_exports
from quantised_jobs import DECODED_TOKENS, PROMPT_TOKENS

JOBS = Path(__file__).with_name("quantised_jobs.py")
LLAMA_CPP, ONNX_RUNTIME = "llama.cpp", "onnxruntime"
MEMORY_TARGET = 1.2


class Row(NamedTuple):
    """One job, which we and some peers do."""

    title: str
    job: str
    model: Path
    ours: str
    targets: dict[tuple[str, ...], float]
    """The speed that is wanted over the best of each group of peers, on a processor with VNNI."""


class Figures(NamedTuple):
    """What one process has measured."""

    milliseconds: float
    peak_megabytes: float = 0.0


def rows() -> Iterator[Row]:
    """Yield every comparison."""
    built, runtimes = quantised_exports.smollm_by_builder(), (ONNX_RUNTIME, "genai")
    yield Row(
        "SmolLM2 by the builder, a token", "decode", built, "session", {runtimes: 1.5, (LLAMA_CPP,): 1.1}
    )
    yield Row(
        "SmolLM2 by the builder, a prompt", "prompt", built, "session", {runtimes: 1.8, (LLAMA_CPP,): 1.5}
    )
    quantised = quantised_exports.smollm_by_quantiser()
    yield Row("SmolLM2 by the quantiser, a token", "decode", quantised, "run", {(ONNX_RUNTIME,): 1.1})
    yield Row("SmolLM2 by the quantiser, a prompt", "prompt", quantised, "run", {(ONNX_RUNTIME,): 1.1})
    both, minilm = (ONNX_RUNTIME, "openvino"), models.minilm_path("model_quantized.onnx")
    for size in ("1x16", "1x128", "8x128"):
        yield Row(f"int8 MiniLM {size}", f"encode {size}", minilm, "run", {both: 1.25})
    yield Row("QDQ ResNet-50", "classify", quantised_exports.resnet50_in_qdq(), "run", {both: 1.0})


def measured(row: Row, contender: str, llama_cpp: Path) -> Figures:
    """Run a row's job in a process of its own."""
    if contender == LLAMA_CPP:
        return _by_llama_cpp(row.job, llama_cpp)
    command = [sys.executable, str(JOBS), contender, str(row.model), *row.job.split()]
    return Figures(*json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout))


def _by_llama_cpp(job: str, programs: Path) -> Figures:
    model, threads = quantised_exports.smollm_in_q4_0(programs), os.environ["OPDOCK_THREADS"]
    prompt, decoded = (PROMPT_TOKENS, 0) if job == "prompt" else (0, DECODED_TOKENS)
    command = [programs / "llama-bench", "-m", model, "-t", threads, "-p", str(prompt), "-n", str(decoded)]
    printed = subprocess.run([*map(str, command), "-o", "json"], check=True, capture_output=True).stdout
    return Figures(statistics.median(json.loads(printed)[0]["samples_ns"]) / 1e6 / max(decoded, 1))


def compare(row: Row, rounds: int, llama_cpp: Path) -> Iterator[str]:
    """Print a row's figures, and yield a name for each target that is missed."""
    targets = {peers: x for peers, x in row.targets.items() if llama_cpp or LLAMA_CPP not in peers}
    measured(row, row.ours, llama_cpp)  # so that no compiler runs in what is measured
    contenders = [row.ours, *(peer for peers in targets for peer in peers)]
    turns = [{name: measured(row, name, llama_cpp) for name in contenders} for _ in range(rounds)]
    times = {name: statistics.median(turn[name].milliseconds for turn in turns) for name in contenders}
    print(f"{row.title}: {', '.join(f'{name} {time:.2f} ms' for name, time in times.items())}")
    for peers, target in targets.items():
        best = min(peers, key=times.__getitem__)
        ratios = [turn[best].milliseconds / turn[row.ours].milliseconds for turn in turns]
        ratio = statistics.median(ratios)
        print(f"  {ratio:.2f} times {best}'s speed, {min(ratios):.2f} to {max(ratios):.2f} (target {target})")
        yield from [f"{row.title}, against {best}"] * (ratio < target)
    ours, theirs = (max(turn[name].peak_megabytes for turn in turns) for name in (row.ours, ONNX_RUNTIME))
    print(
        f"  peak memory {ours:.0f} MB to {theirs:.0f}: {ours / theirs:.2f} (at most {MEMORY_TARGET})",
        flush=True,
    )
    yield from [f"{row.title}, memory"] * (ours / theirs > MEMORY_TARGET)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="a part of the titles of the rows to measure")
    parser.add_argument(
        "--llama-cpp",
        type=Path,
        metavar="FOLDER",
        help="where llama-bench and llama-quantize are, built natively",
    )
    options = parser.parse_args()
    os.environ.update(OPDOCK_THREADS=str(options.threads), ORT_DISABLE_TELEMETRY="1")
    chosen = (row for row in rows() if options.only in row.title)
    missed = [name for row in chosen for name in compare(row, options.rounds, options.llama_cpp)]
    sys.exit(f"missed: {'; '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
