"""Reports each row as it is finished, on the console and as a JSON line, and sums the rows up."""

import json
import os
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table

from atom_backend.tools.bench.measure import Row
from atom_backend.tools.bench.op import OURS, Op

JSON_FORMAT = "atom-bench/1"
# Above this many operations for each byte, an H200 is bound by arithmetic rather than by memory.
_RIDGE = 175


class JsonLines:
    """A file that is only ever appended to, and closed after each row."""

    def __init__(self, path: Path, machine: Mapping[str, object]) -> None:
        self._path, self._machine = path, machine
        with path.open("ab"):  # a path that cannot be written fails now, before anything is timed
            pass
        if path.is_file() and path.stat().st_size:
            with path.open("rb+") as file:
                file.seek(-1, os.SEEK_END)
                if file.read() != b"\n":
                    file.write(b"\n")

    def append(self, row: Row) -> None:
        line: dict[str, object] = {"op": row.op.name, "case": row.name}
        line |= {"bytes": row.case.nbytes, "flops": row.case.flops, **row.times_us}
        if row.on_host:
            line["clock"] = "host"
        if row.plan_us is not None:
            line["plan_us"] = row.plan_us
        if row.modelled_us:
            line["modelled_us"] = row.modelled_us
        if row.errors or row.missing:
            line["errors"] = row.errors | row.missing
        with self._path.open("a") as file:
            file.write(json.dumps({**line, **self._machine, "format": JSON_FORMAT}) + "\n")


class OpTable:
    """One operation's table. Its columns have fixed widths, so that a run that is killed has shown its rows."""

    def __init__(self, console: Console, op: Op, case_names: Sequence[str]) -> None:
        self._console = console
        titles = [op.name, *op.contenders, "plan", "atom's rate", "ratio"]
        self._name_width = max(map(len, [op.name, *case_names]))
        self._widths = [max(len(title), 8) for title in titles[1:]]
        console.print()
        self._print(titles, "bold")

    def _print(self, cells: Sequence[str], style: str = "") -> None:
        figures = (cell.rjust(width) for cell, width in zip(cells[1:], self._widths, strict=True))
        self._console.print(cells[0].ljust(self._name_width), *figures, sep="  ", style=style, soft_wrap=True)

    def add(self, row: Row) -> None:
        times = [_time_cell(row, name) for name in row.op.contenders]
        self._print([row.name, *times, _figure(row.plan_us), _rate(row), _figure(row.ratio)])
        if row.modelled_us:
            shares = ", ".join(f"{name} {time:.0f}" for name, time in row.modelled_us.items())
            self._console.print(f"  of which modelled collectives: {shares}", style="dim", soft_wrap=True)
        for name, error in row.errors.items():
            self._console.print(f"  {name}: {error}", style="red", soft_wrap=True)


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def _time_cell(row: Row, name: str) -> str:
    if name in row.errors:
        return "FAILED"
    return "missing" if name in row.missing else _figure(row.times_us.get(name))


def _rate(row: Row) -> str:
    time_us = row.times_us.get(OURS, 0.0)
    if time_us <= 0 or row.on_host:
        return "-"
    if row.case.flops > _RIDGE * row.case.nbytes:
        return f"{row.case.flops / time_us / 1e6:.0f} TFLOP/s"
    return f"{row.case.nbytes / time_us / 1e6:.2f} TB/s"


def group_rows(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """The rows by group, without the narrower groups that hold one row, or all the rows of a wider one."""
    groups: dict[str, list[Row]] = {}
    widest = set()
    for row in rows:
        labels = [f"{row.op.name} {group}".strip() for group in row.case.groups]
        widest.add(labels[0])
        for label in labels:
            groups.setdefault(label, []).append(row)
    kept: dict[str, list[Row]] = {}
    for label, members in groups.items():
        if label in widest or (len(members) > 1 and members not in kept.values()):
            kept[label] = members
    return kept


def print_summary(console: Console, rows: Sequence[Row]) -> None:
    table = Table("group", "rows", "geometric mean", "minimum", "", box=None, pad_edge=False)
    for label, members in group_rows(rows).items():
        ratios = [row.ratio for row in members if row.ratio is not None]
        if not ratios:
            continue
        count = str(len(ratios)) if len(ratios) == len(members) else f"{len(ratios)} of {len(members)}"
        lacks_peer = any(row.errors or row.missing for row in members if row.ratio is not None)
        mean, note = statistics.geometric_mean(ratios), "not against every peer" if lacks_peer else ""
        table.add_row(label, count, f"{mean:.3f}", f"{min(ratios):.3f}", note)
    console.print()
    if table.rows:
        console.print(table)
    for name, reason in {name: reason for row in rows for name, reason in row.missing.items()}.items():
        console.print(f"{name} is missing: {reason}", soft_wrap=True)
