"""Draws what sharing gains by group size and prefix length, from the lines of `bench shared_prefix --json`."""

import math
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from plot_scoreboard import latest_rows, run_command

from atom_backend.tools.bench.measure import Row
from atom_backend.tools.bench.op import OURS

_NAME = re.compile(r"(\w+ h\d+ q\d+) (\d+)x(\d+) prefix(\d+) own(\d+)")


class Grid(NamedTuple):
    batch: str  # what its cases have in common
    gains: dict[tuple[int, int], float]  # by group size and prefix length


def largest_grid(rows: list[Row]) -> Grid:
    """The most cases that differ only in group size and prefix length."""
    grids: dict[str, dict[tuple[int, int], float]] = defaultdict(dict)
    for row in rows:
        if (match := _NAME.fullmatch(row.name)) and "plain" in row.times_us and row.times_us[OURS] > 0:
            groups, members, prefix, own = map(int, match.groups()[1:])
            batch = f"{match[1]}, {groups * members} requests with {own:,} tokens of their own"
            grids[batch][members, prefix] = row.times_us["plain"] / row.times_us[OURS]
    if not grids:
        raise ValueError("no row is a case of `bench shared_prefix` that was timed with and without sharing")
    return max(map(Grid._make, grids.items()), key=lambda grid: len(grid.gains))


def draw(gpu: str, grid: Grid) -> Figure:
    sizes, prefixes = (sorted(set(values)) for values in zip(*grid.gains, strict=True))
    figure = Figure(figsize=(7, 1.6 + 0.45 * len(sizes)), layout="constrained")
    axes = figure.subplots()
    cells = [[grid.gains.get((size, prefix), math.nan) for prefix in prefixes] for size in sizes]
    most = max(2, *grid.gains.values())
    axes.imshow(cells, cmap="Blues", vmin=1, vmax=most, origin="lower", aspect="auto")
    for (size, prefix), gain in grid.gains.items():
        color = "white" if gain - 1 > 0.6 * (most - 1) else "black"
        axes.text(prefixes.index(prefix), sizes.index(size), f"{gain:.2f}", color=color, ha="center", va="center")
    axes.set_xticks(range(len(prefixes)), [f"{prefix:,}" for prefix in prefixes])
    axes.set_yticks(range(len(sizes)), [str(size) for size in sizes])
    axes.set_xlabel("Tokens in the shared prefix")
    axes.set_ylabel("Requests in a group")
    axes.set_title(f"Decode's time without sharing over its time with it, on {gpu}\n{grid.batch}", fontsize=11)
    return figure


def main() -> None:
    def figure_of(paths: list[Path]) -> Figure:
        gpu, rows = latest_rows(paths)
        return draw(gpu, largest_grid(rows))

    run_command(__doc__, figure_of)


if __name__ == "__main__":
    main()
