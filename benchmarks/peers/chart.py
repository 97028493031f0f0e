"""The ratios as one chart."""

from collections.abc import Sequence
from pathlib import Path

from peers.contest import Outcome

COLOURS = {"operators": "#3274a1", "models": "#e1812c"}


def draw(path: Path, rows: Sequence[tuple[str, str, Outcome]], threads: int) -> None:
    """Each row is a section, a name and an outcome. Fixed costs are left to the table."""
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "opdock", "font.size": 9})
    shown = [row for row in rows if row[0] in COLOURS]
    figure = Figure(figsize=(8, 1 + 0.2 * len(shown)))
    figure.set_layout_engine("constrained", w_pad=0.25)  # a viewer's font may be wider
    axes = figure.subplots()
    for section, name, outcome in shown:
        axes.barh(name, outcome.ratio - 1, left=1, color=COLOURS[section])
        axes.plot([min(outcome.ratios), max(outcome.ratios)], [name, name], color="black", linewidth=0.7)
    axes.set_xscale("log")
    axes.set_xticks(ticks := [0.75, 1, 1.5, 2, 3, 4, 6], [f"{tick}x" for tick in ticks])
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.7)
    axes.set_ylim(len(shown), -1)
    axes.set_xlabel(f"numba_fast's speed over the best peer's, on {threads} threads; lines span the rounds")
    figure.savefig(path, metadata={"Date": None})
