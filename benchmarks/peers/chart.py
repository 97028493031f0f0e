"""Draw the ratios to the best peer as one chart."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

COLOURS = "#7fb0d3", "#f0b27a", "#d9792b"
"""Each section gets the next of these."""


class Bar(NamedTuple):
    """A family of operators with the ratio of each shape, or a model with its ratio in each round."""

    section: str
    name: str
    ratio: float
    ratios: Sequence[float]
    times: str = ""


def draw(path: Path, bars: Sequence[Bar], threads: int) -> None:
    """Write a chart of the bars, with a dot for each of their ratios."""
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "opdock", "font.size": 9})
    figure = Figure(figsize=(8, 1.2 + 0.2 * len(bars)))
    figure.set_layout_engine("constrained", w_pad=0.25)  # a viewer's font may be wider
    axes = figure.subplots()
    for section, colour in zip(dict.fromkeys(bar.section for bar in bars), COLOURS, strict=False):
        names, leads = zip(
            *((bar.name, bar.ratio - 1) for bar in bars if bar.section == section), strict=True
        )
        axes.barh(names, leads, left=1, color=colour, label=section)
    for bar in bars:
        axes.plot(bar.ratios, [bar.name] * len(bar.ratios), ".", color="black", markersize=3)
    axes.set_xscale("log")
    axes.set_xticks(ticks := [0.5, 0.75, 1, 1.5, 2, 3, 4, 6], [f"{tick}x" for tick in ticks])
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.7)
    axes.set_ylim(len(bars), -1)
    axes.set_xlabel(
        f"numba_fast's speed over the best peer's on {threads} threads; a dot is a shape or a round"
    )
    axes.legend(loc="lower right")
    figure.savefig(path, metadata={"Date": None})
