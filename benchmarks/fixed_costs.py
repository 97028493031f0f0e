"""Measure what numba_fast takes for a call and for a start, and its memory. It fails on a missed target."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import onnx

import models
from peers import cold, overheads
from peers.contest import Contest, Outcome


def meets(name: str, outcome: Outcome, target: float) -> bool:
    """Print an outcome as the row of a Markdown table, and return whether it meets its target."""
    is_met = outcome.ratio >= target
    verdict = f"{target:.2g}{'' if is_met else ', missed'}" if target else ""
    figures = f"{outcome.ours:.3g} | {outcome.theirs:.3g} {outcome.peer} | {outcome.ratio:.2f}"
    print(f"| {name} | {figures} | {verdict} |", flush=True)
    return is_met


def _save_minilm(path: Path) -> None:
    command = [sys.executable, "-m", "opdock", "build", str(models.minilm_path()), "--output", str(path)]
    subprocess.run([*command, "--backend", "numba_fast"], check=True, stdout=subprocess.DEVNULL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    print("| Cost | numba_fast | The peer | The peer's over ours | Target |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, Contest(2, options.rounds) as contest:
        onnx.save(models.network("resnet50"), resnet := Path(folder) / "resnet50.onnx")
        _save_minilm(saved := Path(folder) / "minilm.opdock")
        verdicts = [meets(f"{each.name}, µs", contest.time(each), target) for each, target in overheads.CASES]
        for start, target in cold.cases(models.minilm_path(), saved, resnet):
            verdicts.append(meets(start.name, start.measure(options.rounds), target))
    if not all(verdicts):
        sys.exit("a target is missed")


if __name__ == "__main__":
    main()
