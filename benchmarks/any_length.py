"""Measure models on shapes that keep changing: new lengths, ragged queries, decoding, and peak memory.

Each figure comes from a fresh process, and the contenders take turns. It needs the `bench` extra, and its
first run exports SmolLM2 and BERT-base, which takes a few minutes.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import onnx

import exports
import long_graphs
import models

JOBS = Path(__file__).with_name("any_length_jobs.py")


class Row(NamedTuple):
    """One comparison. Its ratio is our figure over theirs, or for a speed-up, theirs over ours."""

    title: str
    job: str
    model: Path
    target: float
    is_speed_up: bool = False
    ours: str = "run"
    theirs: str = "onnxruntime"
    unit: str = "ms"


def rows(folder: Path, has_first_release: bool) -> Iterator[Row]:
    """Yield every comparison, and write the models that only this benchmark needs into a folder."""
    minilm, smollm, bert = models.minilm_path(), exports.smollm_path(), exports.bert_path()
    for lengths in ("4-15", "16-63", "64-256"):
        yield Row(
            f"A new length of MiniLM, {lengths} tokens",
            f"length {lengths}",
            minilm,
            1.2,
            ours="new",
            theirs="known",
        )
    yield Row("MiniLM, random lengths and batches", "ragged", minilm, 1.1, True)
    for prompt in (32, 1000):
        yield Row(
            f"SmolLM2 in a session, after {prompt} tokens", f"decode {prompt}", smollm, 1.8, True, "session"
        )
    yield Row("SmolLM2 through run", "decode 128", smollm, 1.0, True)
    yield Row("The same with 32-bit weights", "decode 128", exports.with_all_bits(smollm, folder), 1.0, True)
    for title, path in (("MiniLM", minilm), ("BERT-base", bert), ("SmolLM2", smollm)):
        for count in (1, 1000):
            yield Row(f"Peak memory of {title}, {count} shape(s)", f"memory {count}", path, 1.1, unit="MB")
    if has_first_release:
        onnx.save(models.network("resnet50"), resnet := folder / "resnet50.onnx")
        fixed = [
            ("MiniLM 1x16", "fixed 16", minilm),
            ("MiniLM 1x128", "fixed 128", minilm),
            ("ResNet-50", "fixed 0", resnet),
        ]
        for form in long_graphs.FORMS:
            onnx.save(long_graphs.graph(form, long_graphs.LARGE), path := folder / f"{form}.onnx")
            fixed += [
                (f"20,000 nodes, {form}", "fixed 0", path),
                (f"20,000 nodes, {form}, to the first result", "first", path),
            ]
        yield from (Row(*each, 1.0, theirs="first release") for each in fixed)


def figure(row: Row, contender: str, first_release: str | None) -> float:
    """Run a row's job in a process of its own."""
    python = first_release if contender == "first release" and first_release else sys.executable
    command = [python, str(JOBS), contender, str(row.model), *row.job.split()]
    return float(json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="a part of the titles of the rows to measure")
    parser.add_argument("--first-release", metavar="PYTHON", help="an interpreter that has that installed")
    options = parser.parse_args()
    os.environ.update(OPDOCK_THREADS=str(options.threads), ORT_DISABLE_TELEMETRY="1")
    missed = []
    with tempfile.TemporaryDirectory() as folder:
        for row in rows(Path(folder), bool(options.first_release)):
            if options.only not in row.title:
                continue
            if row.unit == "MB" or row.job == "first":  # so that no compiler runs in what is measured
                for contender in {row.ours, row.theirs} - {"onnxruntime"}:
                    figure(row, contender, options.first_release)
            pairs = [
                [figure(row, each, options.first_release) for each in (row.ours, row.theirs)]
                for _ in range(1 if row.unit == "MB" else options.rounds)
            ]
            ours, theirs = map(statistics.median, zip(*pairs, strict=True))
            ratio = statistics.median(b / a if row.is_speed_up else a / b for a, b in pairs)
            rule = f"{'at least' if row.is_speed_up else 'at most'} {row.target}"
            print(
                f"{row.title}: {ours:.2f} {row.unit}, {row.theirs} {theirs:.2f}: {ratio:.2f} ({rule})",
                flush=True,
            )
            missed += [row.title] * (ratio < row.target if row.is_speed_up else ratio > row.target)
    sys.exit(f"missed: {'; '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
