"""The three reports of a run. Text from a case or a log stays text in each."""

import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from atom_backend.tools.accuracy.results import Result, Status
from atom_backend.tools.bench.versions import ENGINES, LIBRARIES, installed_versions

FORMAT = "atom-accuracy-results/1"
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_NOT_XML = re.compile("[^\t\n\r\x20-\x7e\xa0-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def printable(text: str) -> str:
    return _NOT_XML.sub("\ufffd", _COLOUR.sub("", text))


def write_reports(results: Sequence[Result], folder: Path) -> None:
    for name, render in {"results.json": _json, "junit.xml": _junit, "summary.md": _markdown}.items():
        unfinished = folder / f".{name}"
        unfinished.write_text(render(results), encoding="utf-8")
        unfinished.replace(folder / name)


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _json(results: Sequence[Result]) -> str:
    def record(result: Result) -> dict[str, Any]:
        fields = {"name", "level", "engine", "model", "task", "args", "threshold", "baseline"}  # env may hold tokens
        return {
            **result.case.model_dump(mode="json", include=fields),
            "status": result.status.label,
            "value": _finite(result.value),
            "seconds": round(result.seconds, 1),
            "reason": result.reason,
            "log_tail": result.log_tail,
            "checks": [
                {"name": check.name, "status": check.label, "value": _finite(check.value), "detail": check.detail}
                for check in result.checks
            ],
        }

    versions = installed_versions((*LIBRARIES, *ENGINES, "lm-eval"))
    return json.dumps({"format": FORMAT, "versions": versions, "cases": list(map(record, results))}, indent=2) + "\n"


def _junit(results: Sequence[Result]) -> str:
    """A suite for each case, and a test for each check."""
    root = Element("testsuites", name="atom-backend accuracy")
    for result in results:
        suite = SubElement(root, "testsuite", name=result.case.name, time=f"{result.seconds:.1f}")
        for check in result.checks:
            test = SubElement(suite, "testcase", classname=result.case.name, name=printable(check.name))
            if check.passed:
                SubElement(test, "system-out").text = printable(check.detail)
            else:  # a reader of JUnit would show a skipped check as no obstacle
                SubElement(test, "failure", message=printable(check.detail))
        if result.stopped:
            test = SubElement(suite, "testcase", classname=result.case.name, name="ran to its end")
            error = SubElement(test, "error", type=result.stopped.label, message=printable(result.reason))
            error.text = printable(result.log_tail)
    for element in root, *root:
        for count, tag in {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}.items():
            element.set(count, str(len(element.findall(f".//{tag}"))))
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def as_markdown(text: str) -> str:
    """On one line, with every character that Markdown or HTML acts on escaped."""
    return re.sub(r"([\\`*_\[\]<>|&!#~$@])", r"\\\1", " ".join(printable(text).split()))


def _markdown(results: Sequence[Result]) -> str:
    passed = sum(result.status == Status.PASSED for result in results)
    lines = [f"# Accuracy: {passed} of {len(results)} passed", ""]
    lines += ["| Case | Model | Result | Value | Threshold | Baseline |", "| --- " * 6 + "|"]
    for result in results:
        case, value = result.case, "" if result.value is None else f"{result.value:.4g}"
        threshold = f"{'at most' if case.task == 'parity' else 'at least'} {case.threshold:g}"
        baseline = f"{case.baseline.value:g} ({case.baseline.source})" if case.baseline else ""
        cells = case.name, case.model, result.status.label, value, threshold, baseline
        lines.append(f"| {' | '.join(map(as_markdown, cells))} |")
    for result in results:
        lines += ["", f"## {as_markdown(result.case.name)}", ""]
        lines += [f"- {check.label}, {as_markdown(check.name)}: {as_markdown(check.detail)}" for check in result.checks]
        if result.stopped:
            lines.append(f"- {result.stopped.label}: {as_markdown(result.reason)}")
        if result.log_tail:  # an indented block has no fence that a log could close
            lines += [
                "",
                "The end of the log:",
                "",
                *(f"    {line}" for line in printable(result.log_tail).splitlines()),
            ]
    return "\n".join(lines) + "\n"
