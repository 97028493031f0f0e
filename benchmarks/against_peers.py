"""Time numba_fast against NumPy, torch, ONNX Runtime and OpenVINO, on drawn shapes and on whole models.

Each case is printed as it is measured, and then the table. The command fails if a target is missed.
"""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import onnx

import models
import zoo
from peers import fma_limit, networks, shapes
from peers.chart import Bar, draw
from peers.contest import OURS, Contest, Outcome, Work

PUBLISHED_SEED = 20270105
"""No kernel was tuned on this seed's shapes. After tuning on them, publish those of a new one."""


class Target(NamedTuple):
    """How many times as fast as the best peer a section should be, on the geometric mean and at least."""

    mean: float
    least: float


OPERATORS, MODELS, HELD_OUT = "operators", "models", "models that were never profiled"
TARGETS = {OPERATORS: Target(1.4, 0.9), MODELS: Target(1.2, 0.95)}


def measured(contest: Contest, work: Work, note: Callable[[Outcome], str] = lambda _: "") -> Outcome:
    """Time some work, and print its figures."""
    ours, peer, theirs, ratios, errors = outcome = contest.time(work)
    print(
        f"{work.name}: {outcome.ratio:.2f}x ({min(ratios):.2f} to {max(ratios):.2f}), "
        f"{ours:.3g} ms against {theirs:.3g} for {peer}, errors {errors[OURS]:.0e} and {errors[peer]:.0e}"
        f"{note(outcome)}",
        flush=True,
    )
    return outcome


def operator_bars(contest: Contest, seed: int, is_chosen: Callable[[str], bool]) -> Iterator[Bar]:
    """Yield a bar for each family of operators, with the ratio of each of its shapes."""
    limit = contest.ask(OURS, fma_limit.multiplies_per_second)
    print(f"The machine's FMA limit is {2 * limit / 1e9:.0f} GFLOP/s")
    for family, cases in shapes.drawn(seed).items():
        ratios = []
        for case in (case for case in cases if is_chosen(f"{family} {case.name}")):

            def share_of_limit(outcome: Outcome, multiplies: int = case.multiplies) -> str:
                return f", {1e3 * multiplies / outcome.ours / limit:.0%} of the limit" if multiplies else ""

            ratios.append(measured(contest, case, share_of_limit).ratio)
        if ratios:
            yield Bar(OPERATORS, family, statistics.geometric_mean(ratios), ratios)


def model_bars(contest: Contest, resnet: Path, is_chosen: Callable[[str], bool]) -> Iterator[Bar]:
    """Yield a bar for each model, with its ratio in each round."""
    real = [each for each in networks.real_models(models.minilm_path(), resnet) if is_chosen(each.name)]
    for network in (*real, *map(networks.from_zoo, filter(is_chosen, zoo.TUNED_ON + zoo.HELD_OUT))):
        outcome = measured(contest, network)
        times = f"{outcome.ours:.3g}; {outcome.theirs:.3g} {outcome.peer}"
        section = HELD_OUT if network.name in zoo.HELD_OUT else MODELS
        yield Bar(section, network.name, outcome.ratio, outcome.ratios, times)


def ratios_by_target(bars: Sequence[Bar]) -> Mapping[str, list[float]]:
    """Return the ratio of each shape, and that of each model."""
    return {
        OPERATORS: [ratio for bar in bars if bar.section == OPERATORS for ratio in bar.ratios],
        MODELS: [bar.ratio for bar in bars if bar.section != OPERATORS],
    }


def print_table(bars: Sequence[Bar]) -> None:
    """Print the bars as the rows of a Markdown table."""
    print("\n| Work | Times as fast | Range | Ours; the best peer's, ms |\n|---|---|---|---|")
    for section, name, ratio, ratios, times in bars:
        mark = " (never profiled)" if section == HELD_OUT else ""
        print(f"| {name}{mark} | {ratio:.2f} | {min(ratios):.2f} to {max(ratios):.2f} | {times} |")


def meets(name: str, ratios: Sequence[float]) -> bool:
    """Print how some ratios compare with their target, and return whether they meet it."""
    mean, target = statistics.geometric_mean(ratios), TARGETS[name]
    slow = sum(ratio < target.least for ratio in ratios)
    print(
        f"The geometric mean of {len(ratios)} {name} is {mean:.2f}, and the target {target.mean}. "
        f"{slow} are under {target.least}, and the least is {min(ratios):.2f}."
    )
    return mean >= target.mean and not slow


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=PUBLISHED_SEED, help="from which the shapes are drawn")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help="what has this in its name")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg")
    options = parser.parse_args()

    def is_chosen(name: str) -> bool:
        return any(text in name for text in options.only)

    with tempfile.TemporaryDirectory() as folder, Contest(options.threads, options.rounds) as contest:
        onnx.save(models.network("resnet50"), resnet := Path(folder) / "resnet50.onnx")
        bars = [*operator_bars(contest, options.seed, is_chosen), *model_bars(contest, resnet, is_chosen)]
    if not bars:
        sys.exit(f"no family, shape or model has any of {options.only} in its name")
    print_table(bars)
    if options.chart:
        draw(options.chart, bars, options.threads)
    verdicts = [meets(name, ratios) for name, ratios in ratios_by_target(bars).items() if ratios]
    if not all(verdicts):
        sys.exit("a target is missed")


if __name__ == "__main__":
    main()
