"""Draws the scoreboard from the lines of `atom-backend bench --json`: each row's ratio, and each group's mean."""

import argparse
import json
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from matplotlib.figure import Figure

from atom_backend.tools.bench.measure import Row
from atom_backend.tools.bench.op import OURS
from atom_backend.tools.bench.runner import OPS
from atom_backend.tools.tune.plot import check_plot_path

_WITHOUT_PEERS = ("invariant",)
_TICKS = (0.25, 0.5, 0.7, 0.85, 1, 1.2, 1.5, 2, 3, 4, 8)


def _cut_off(text: bytes) -> bool:
    """By an interrupted run. The next run starts a new line, so it need not be the file's last."""
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        return '{"op": '.startswith(error.doc[:7])
    return False


def latest_rows(paths: list[Path]) -> tuple[str, list[Row]]:
    """The GPU, and the latest row of each case, if our kernel was timed in it."""
    gpus, latest = set(), {}
    for path in paths:
        for number, text in enumerate(path.read_bytes().splitlines(), start=1):
            if not text.strip():
                continue
            try:
                if _cut_off(text):
                    print(f"{path}, line {number}, is cut off and left out", file=sys.stderr)
                    continue
                line = json.loads(text)
                op, name = OPS[line["op"]], line["case"]
                row = Row(op, name, op.parse(name), {each: float(line[each]) for each in op.contenders if each in line})
                if line.get("clock") != "host" and op.name not in _WITHOUT_PEERS:
                    latest[op.name, name] = row
                    gpus.add(line["gpu"])
            except (ValueError, KeyError, TypeError) as error:
                raise ValueError(f"{path}, line {number}, is not from `atom-backend bench` ({error!r})") from None
    for row in latest.values():
        if OURS not in row.times_us:
            print(f"{row.op.name} {row.name} is left out: {OURS} has no time in its latest line", file=sys.stderr)
    if len(gpus) > 1:
        raise ValueError(f"the rows are from {' and '.join(sorted(gpus))}")
    return next(iter(gpus), ""), [row for row in latest.values() if OURS in row.times_us]


def read_rows(paths: list[Path]) -> tuple[str, list[Row]]:
    """Only those in which a peer's kernel was timed too."""
    gpu, rows = latest_rows(paths)
    if not (rows := [row for row in rows if row.ratio]):
        raise ValueError("no row has a ratio to a peer")
    return gpu, sorted(rows, key=lambda row: list(OPS).index(row.op.name))


def ratios_by_group(rows: list[Row]) -> dict[str, list[float]]:
    """Only dense decode, which has most of the rows, is broken down."""
    groups = defaultdict(list)
    for row in rows:
        assert row.ratio
        detail = row.case.groups[-1] if row.op.name == "decode" else ""
        groups[f"{row.op.name} {detail}".strip()].append(row.ratio)
    return groups


def draw(gpu: str, groups: dict[str, list[float]]) -> Figure:
    figure = Figure(figsize=(9, 1.5 + 0.36 * len(groups)), layout="constrained")
    axes = figure.subplots()
    places, ratios = zip(*((place, ratio) for place, own in enumerate(groups.values()) for ratio in own), strict=True)
    means = [statistics.geometric_mean(own) for own in groups.values()]
    axes.axvline(1, color="gray", linewidth=1)
    axes.scatter(ratios, places, c=["tab:blue" if ratio >= 1 else "tab:orange" for ratio in ratios], alpha=0.55)
    axes.scatter(means, range(len(means)), marker="|", s=260, color="black")
    axes.set_xscale("log")
    ticks = [tick for tick in _TICKS if min(1, *ratios) / 1.05 <= tick <= max(1, *ratios) * 1.05]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    axes.set_yticks(range(len(groups)), list(groups))
    axes.set_ylim(len(groups) - 0.4, -0.6)
    axes.grid(axis="y", alpha=0.2)
    axes.set_title(f"{OURS} against the fastest peer on {gpu}")
    axes.set_xlabel("The peer's time over ours. A dot is a shape, and a bar is the geometric mean.")
    return figure


def run_command(description: str | None, figure_of: Callable[[list[Path]], Figure]) -> None:
    """The command line of a script that draws the files of `bench --json`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("results", type=Path, nargs="+", help="files that `bench --json` wrote")
    parser.add_argument("image", type=Path, help="the .png, .svg or .pdf to write")
    options = parser.parse_args()
    try:
        check_plot_path(options.image)
        figure_of(options.results).savefig(options.image, dpi=130)
    except (OSError, ValueError) as error:
        parser.error(str(error))


def main() -> None:
    def figure_of(paths: list[Path]) -> Figure:
        gpu, rows = read_rows(paths)
        return draw(gpu, ratios_by_group(rows))

    run_command(__doc__, figure_of)


if __name__ == "__main__":
    main()
