"""Measure how numba_fast and its best peer speed up with more threads, on large operators and on models."""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

import onnx

import models
from peers import libraries, networks, shapes
from peers.contest import Contest, Outcome, Work

SEED = 1


def workloads(minilm: Path, resnet: Path) -> list[Work]:
    """Return the largest shape of each family of operators, and models that meet ONNX Runtime alone."""
    largest = [cases[-1] for cases in shapes.drawn(SEED).values()]
    return [
        *largest,
        *(each._replace(peers=(libraries.ORT,)) for each in networks.real_models(minilm, resnet)),
    ]


def row(name: str, outcomes: list[Outcome]) -> str:
    """Return a table's row, with each speed-up over the first outcome and each ratio to the best peer."""
    cells = [f"{outcomes[0].ours / each.ours:.1f} ({each.ratio:.2f})" for each in outcomes]
    return f"| {name} | {outcomes[0].ours:.3g} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 4, 8, 16])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--minilm", type=Path, metavar="FILE.onnx", help="in place of the hub's")
    options = parser.parse_args()
    outcomes: defaultdict[str, list[Outcome]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(models.network("resnet50"), resnet := Path(folder) / "resnet50.onnx")
        for threads in options.threads:
            with Contest(threads, options.rounds) as contest:
                for work in workloads(options.minilm or models.minilm_path(), resnet):
                    outcomes[work.name].append(outcome := contest.time(work))
                    times = f"{outcome.ours:.3g} ms, and {outcome.theirs:.3g} for {outcome.peer}"
                    print(f"{work.name} on {threads}: {times}", flush=True)
    print(f"\n| Work | ms at first | {' | '.join(map(str, options.threads))} |")
    for name, each in outcomes.items():
        print(row(name, each))


if __name__ == "__main__":
    main()
