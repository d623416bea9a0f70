"""A comparison as JSON, as Markdown and on the terminal."""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Any

from rich.console import Console
from rich.table import Table

from atom_backend.tools.accuracy.reports import as_markdown, printable
from atom_backend.tools.bench.versions import ENGINES, LIBRARIES, installed_versions
from atom_backend.tools.compare.results import METRICS, SIDES, Comparison, LoadResult

FORMAT = "atom-compare/1"
LEGEND = "Each figure is the median of the repeats, then their range. A gain above 1 favours the second server."

Hide = Callable[[str], str]


def number(value: float) -> str:
    return f"{value:,.{0 if value >= 1000 else 1 if value >= 100 else 2}f}"


def _spread(values: Sequence[float]) -> str:
    if len(values) < 2:
        return "".join(map(number, values))
    return f"{number(median(values))} ({number(min(values))} to {number(max(values))})"


def _header(comparison: Comparison) -> list[str]:
    return ["figure", *map(comparison.label, SIDES), "gain", "verdict"]


def _rows(load: LoadResult) -> Iterator[list[str]]:
    for metric in METRICS:
        difference = load.difference(metric)
        outcome = [f"{difference.gain:.2f}x", difference.verdict] if difference else ["", "not measured"]
        yield [f"{metric.title}, {metric.unit}", *(_spread(load.values(side, metric)) for side in SIDES), *outcome]


def _shape(load: LoadResult) -> str:
    text = "{requests} requests, {concurrency} at once; {shared_tokens:,} shared and {own_tokens:,} own tokens in, "
    text += "{output_tokens:,} out" + (", cut to the server's context" if load.was_cut else "")
    return f"{text.format(**load.shape)}. Repeats: {' and '.join(str(len(load.repeats[side])) for side in SIDES)}."


def _agreement(load: LoadResult) -> str:
    if not (found := load.agreement()):
        return f"Log-probabilities were not compared{load.no_answers and ', as '}{load.no_answers[:300]}."
    if found.mean_difference is None:
        return "Some log-probabilities are NOT FINITE, so one server's answers are wrong."
    return (
        f"Log-probabilities differ by {found.mean_difference:.2g} on average and {found.largest_difference:.2g} at "
        f"most, over {found.tokens} tokens; {found.same_answers} of {found.answers} greedy answers are the same."
    )


def _setting(comparison: Comparison) -> list[str]:
    order = "The servers took turns." if comparison.alternated else "One server ran after the other."
    facts = {"GPU": comparison.gpu, "atom's kernels": comparison.kernels}
    return [*(f"{name}: {fact}." for name, fact in facts.items() if fact), order, *comparison.notes]


def _json(comparison: Comparison, hide: Hide) -> str:
    def record(load: LoadResult) -> dict[str, Any]:
        figures, agreement = {}, load.agreement()
        for metric in METRICS:
            gain, verdict = load.difference(metric) or (None, None)
            values = {side: load.values(side, metric) for side in SIDES}
            figures[metric.key] = {**values, "gain": gain, "verdict": verdict}
        described = {"name": hide(load.name), **load.shape, "cut_to_context": load.was_cut}
        return described | {"figures": figures, "log_probabilities": agreement._asdict() if agreement else None}

    fields = "status", "reason", "log_tail", "engine", "gpu", "servers", "alternated", "control", "kernels", "notes"
    report = {"format": FORMAT, "versions": installed_versions((*LIBRARIES, *ENGINES))}
    described = {name: getattr(comparison, name) for name in fields}
    return json.dumps({**report, **described, "loads": list(map(record, comparison.loads))}, indent=2) + "\n"


def _markdown(comparison: Comparison, hide: Hide) -> str:
    def row(cells: Sequence[str]) -> str:
        return f"| {' | '.join(cells)} |"

    def block(text: str) -> list[str]:
        return ["", *(f"    {line}" for line in printable(text).splitlines()), ""]  # it has no fence to close

    versions = installed_versions((comparison.engine, *LIBRARIES))
    lines = [f"# {' against '.join(map(comparison.label, SIDES[::-1]))} in {comparison.engine}", ""]
    if comparison.status != "finished":
        lines += [f"**{comparison.status.capitalize()}.** {as_markdown(comparison.reason)}", ""]
    for load in comparison.loads:
        lines += [
            f"## {as_markdown(hide(load.name))}",
            "",
            _shape(load),
            "",
            row(_header(comparison)),
            row(["---"] * 5),
        ]
        lines += [*map(row, _rows(load)), "", as_markdown(hide(_agreement(load))), ""]
    facts = [LEGEND, *_setting(comparison), ", ".join(map(" ".join, versions.items()))]
    lines += ["## Method", "", *(f"- {as_markdown(fact)}" for fact in facts), ""]
    for side, server in comparison.servers.items():
        lines += [f"{comparison.label(side)}:", *block(server)]
    lines += ["The end of the log:", *block(comparison.log_tail)] if comparison.log_tail else []
    return "\n".join(lines)


def write_reports(comparison: Comparison, folder: Path, hide: Hide) -> None:
    for name, render in {"results.json": _json, "summary.md": _markdown}.items():
        unfinished = folder / f".{name}"
        unfinished.write_text(render(comparison, hide), encoding="utf-8", errors="replace")
        unfinished.replace(folder / name)


def print_report(comparison: Comparison, console: Console, hide: Hide) -> None:
    def say(*lines: str) -> None:
        console.print(printable(hide("\n".join(lines))), soft_wrap=True)

    measured = [load for load in comparison.loads if any(load.repeats.values())]
    for load in measured:
        table = Table(*_header(comparison), box=None, pad_edge=False)
        for cells in _rows(load):
            table.add_row(*cells)
        say("", f"{load.name}: {_shape(load)}")
        console.print(table)
        say(_agreement(load))
    if measured:
        say("", LEGEND, *_setting(comparison))
    if comparison.log_tail:
        say("The end of the log:", *(f"    {line}" for line in comparison.log_tail.splitlines()))
    if comparison.status != "finished":
        say(f"{comparison.status.capitalize()}. {comparison.reason}")
