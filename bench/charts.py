"""The charts of docs/performance.md. Each function saves one and returns the Markdown for it."""

from collections import defaultdict
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.cell import Cell

OURS, PEER, MISSED = "#d9480f", "#868e96", "#1864ab"


def _axes(rows: int) -> tuple[Figure, Axes]:
    figure = Figure((8, 1 + 0.45 * rows), layout="constrained")
    axes = figure.add_subplot()
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _save(figure: Figure, path: Path, description: str) -> str:
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    # The same results give the same bytes.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "embervault"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
    return f"![{description}]({path.name})"


def draw_headline(cells: list[Cell], docs: Path) -> str:
    """Our step and tf-index's, side by side."""
    cells = [cell for cell in cells if cell.peer == "tf-index"]
    figure, axes = _axes(len(cells))
    places = range(len(cells))
    ours = axes.barh(places, [cell.ours for cell in cells], -0.4, align="edge", color=OURS)
    theirs = axes.barh(places, [cell.theirs or 0 for cell in cells], 0.4, align="edge", color=PEER)
    axes.bar_label(ours, [f"{cell.ours:.1f} ({cell.ratio:.1f}x)" for cell in cells], padding=3)
    axes.bar_label(theirs, fmt="%.1f", padding=3)
    axes.set_yticks(places, [cell.name for cell in cells])
    axes.set_xlabel("milliseconds for a pull and a push of 106,496 ids, 4M rows (less is better)")
    axes.margins(x=0.08)
    ours.set_label("EmberVault")
    theirs.set_label("TensorFlow hash table and variable (tf-index)")
    return _save(figure, docs / "headline.svg", "A training step in EmberVault and in tf-index")


def draw_ratios(races: list[tuple[str, Cell]], docs: Path) -> str:
    """A dot for every race, by suite."""
    suites = list(dict.fromkeys(suite for suite, _ in races))
    dots = defaultdict(list)
    for suite, cell in races:
        dots[cell.met].append((cell.ratio, suites.index(suite)))
    figure, axes = _axes(len(suites))
    for met, points in dots.items():
        label, color, marker = ("met", OURS, "o") if met else ("missed", MISSED, "x")
        ratios, places = zip(*points, strict=True)
        axes.plot(ratios, places, marker, color=color, alpha=0.6, label=f"target {label}")
    axes.axvline(1, color=PEER)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(suites)), suites)
    axes.set_xlabel("times as fast as the peer")
    return _save(figure, docs / "ratios.svg", "The ratio to the peer in every race")
