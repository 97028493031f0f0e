"""Time numba_fast against NumPy, torch, ONNX Runtime and OpenVINO. It fails if a target is missed."""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import onnx

import models
from peers import cold, limits, networks, operators, overheads
from peers.chart import draw
from peers.contest import OURS, Contest, Outcome

LEAST_RATIO, MEAN_RATIO = 0.9, 1.5


class Row(NamedTuple):
    section: str
    name: str
    outcome: Outcome
    target: float
    share: str = ""

    def __str__(self) -> str:
        ours, peer, theirs, ratios, errors = self.outcome
        cells = (
            self.name,
            f"{ours:.3g}",
            f"{theirs:.3g} {peer}",
            f"{self.outcome.ratio:.2f}",
            f"{min(ratios):.2f} to {max(ratios):.2f}",
            f"{self.target:.2g}" * bool(self.target) + ", missed" * (self.outcome.ratio < self.target),
            self.share,
            f"{errors[OURS]:.0e}, {errors[peer]:.0e}" if errors else "",
        )
        return f"| {' | '.join(cells)} |"


def operator_rows(contest: Contest, chosen: str) -> Iterator[Row]:
    cases = [case for case in (*operators.STANDARD, *operators.AWKWARD) if chosen in case.name]
    if not cases:
        return
    flops, bandwidth = contest.ask(OURS, limits.measure)
    print(f"The machine's limits: {flops / 1e9:.0f} GFLOP/s of FMA, and {bandwidth / 1e9:.1f} GB/s of memory")
    for case in cases:
        outcome = contest.time(case)
        of_fma, of_memory = (
            1e3 * work / outcome.ours for work in (case.flops / flops, case.nbytes / bandwidth)
        )
        share = f"{of_fma:.0%} FMA" if of_fma > of_memory else f"{of_memory:.0%} memory"
        yield Row("operators", f"{case.name}, ms", outcome, LEAST_RATIO, share)


def other_rows(contest: Contest, chosen: str, resnet: Path) -> Iterator[Row]:
    minilm = models.minilm_path()
    for network, target in networks.cases(minilm, resnet):
        if chosen in network.name:
            yield Row("models", f"{network.name}, ms", contest.time(network), target)
    for overhead, target in overheads.CASES:
        if chosen in overhead.name:
            yield Row("fixed costs", f"{overhead.name}, µs", contest.time(overhead), target)
    for start, target in cold.cases(minilm, resnet):
        if chosen in start.name:
            yield Row("fixed costs", start.name, start.measure(contest.rounds), target)


def missed(rows: Sequence[Row]) -> list[str]:
    names = [row.name for row in rows if row.outcome.ratio < row.target]
    ratios = [row.outcome.ratio for row in rows if row.section == "operators"]
    if len(ratios) >= len(operators.STANDARD + operators.AWKWARD):
        print(f"The geometric mean of the {len(ratios)} operators: {statistics.geometric_mean(ratios):.2f}")
        names += ["the geometric mean"] * (statistics.geometric_mean(ratios) < MEAN_RATIO)
    return names


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="TEXT", help="the rows with this in their name"
    )
    parser.add_argument("--chart", type=Path, metavar="FILE.svg")
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder, Contest(options.threads, options.rounds) as contest:
        onnx.save(models.network("resnet50"), resnet := Path(folder) / "resnet50.onnx")
        print(
            "| Work | numba_fast | The best peer | Ratio | Over the rounds | Target | Of the limit | Errors |"
        )
        for text in options.only:
            for section in (operator_rows(contest, text), other_rows(contest, text, resnet)):
                for row in section:
                    print(row, flush=True)
                    rows.append(row)
    if options.chart:
        bars = [(row.section, row.name.rpartition(", ")[0], row.outcome) for row in rows]
        draw(options.chart, bars, options.threads)
    if names := missed(rows):
        sys.exit(f"missed: {'; '.join(names)}")


if __name__ == "__main__":
    main()
