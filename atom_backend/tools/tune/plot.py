"""Draws a sweep's heat maps: a row of three for each model."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure

from atom_backend.tools.tune import shapes
from atom_backend.tools.tune.points import Model, Point, Trial

Cells = Mapping[tuple[int, int], float]  # by requests and length


def _heat_map(axes: Axes, title: str, cells: Cells, form: str, colours: str, scale: Normalize) -> None:
    values = np.array([[cells.get((count, length), np.nan) for length in shapes.LENGTHS] for count in shapes.REQUESTS])
    image = axes.imshow(values, cmap=colours, norm=scale, origin="lower", aspect="auto")
    for row, column in np.argwhere(~np.isnan(values)):
        is_dark = sum(image.cmap(scale(values[row, column]))[:3]) < 1.5
        label = format(values[row, column], form)
        axes.text(column, row, label, ha="center", va="center", color="white" if is_dark else "black")
    axes.set_xticks(range(len(shapes.LENGTHS)), [f"{length / 1000:g}k" for length in shapes.LENGTHS])
    axes.set_yticks(range(len(shapes.REQUESTS)), list(map(str, shapes.REQUESTS)))
    axes.set(title=title, xlabel="keys of each request", ylabel="requests")


def heat_maps(gpu: str, points: Mapping[str, Point], chosen: Mapping[Model, Trial]) -> Figure:
    figure = Figure(figsize=(13, 0.4 + 3.4 * len(chosen)), layout="constrained")
    figure.suptitle(f"Decode splits on {gpu}")
    for (model, trial), row in zip(chosen.items(), figure.subplots(len(chosen), 3, squeeze=False), strict=True):
        grid = {cell: points[model.case(batch)] for cell, batch in shapes.GRID.items()}
        best = {cell: point.best_splits for cell, point in grid.items()}
        policy = {cell: point.outcome(trial).splits for cell, point in grid.items()}
        lost = {cell: point.loss(trial) for cell, point in grid.items()}
        counts = LogNorm(1, max(2, *best.values(), *policy.values()))
        _heat_map(row[0], f"{model}: best forced split count", best, ".0f", "Blues", counts)
        _heat_map(row[1], f"{model}: the policy's, on average", policy, ".3g", "Blues", counts)
        _heat_map(row[2], f"{model}: time lost by the policy", lost, "+.0%", "RdBu_r", Normalize(-0.2, 0.2))
    return figure


def check_plot_path(path: Path) -> None:
    """Raises ValueError before the sweep, rather than after it."""
    formats = Figure().canvas.get_supported_filetypes()
    if path.suffix[1:].lower() not in formats:
        raise ValueError(f"the plot {path} has no image suffix; use .png, .svg or .pdf")
    if not path.parent.is_dir() or path.is_dir():
        raise ValueError(f"the plot {path} is not a file in an existing folder")
