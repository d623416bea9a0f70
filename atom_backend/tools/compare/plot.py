"""Draws a comparison: a row for each load and a panel for each figure, with a dot for each repeat."""

from collections.abc import Callable
from statistics import median

from matplotlib.figure import Figure

from atom_backend.tools.accuracy.reports import printable
from atom_backend.tools.compare.results import METRICS, SIDES, Comparison


def draw(comparison: Comparison, hide: Callable[[str], str]) -> Figure:
    figure = Figure(figsize=(13, 0.4 + 2.8 * len(comparison.loads)), layout="constrained")
    figure.suptitle(" on ".join(filter(None, [comparison.engine, comparison.gpu])))
    rows = figure.subplots(len(comparison.loads), len(METRICS), squeeze=False)
    for load, row in zip(comparison.loads, rows, strict=True):
        row[0].set_ylabel(printable(hide(load.name))[-30:], parse_math=False, fontweight="bold")
        for metric, axes in zip(METRICS, row, strict=True):
            for place, (side, colour) in enumerate(zip(SIDES, ("#b0b7bf", "#3b8fd4"), strict=True)):
                if values := load.values(side, metric):
                    axes.bar(place, median(values), width=0.6, color=colour)
                    axes.plot([place] * len(values), values, "k.")
            difference = load.difference(metric)
            outcome = f"{difference.gain:.2f}x, {difference.verdict}" if difference else "not measured"
            axes.set_title(f"{metric.title}, {metric.unit}\n{outcome}", fontsize=10)
            axes.set_xticks(range(len(SIDES)), list(map(comparison.label, SIDES)))
    return figure
