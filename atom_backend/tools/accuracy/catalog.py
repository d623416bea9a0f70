"""Reads case files as people save them, and selects cases."""

import os
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, ValidationError

from atom_backend.tools.accuracy.cases import LEVELS, Case, Section
from atom_backend.tools.accuracy.yaml_files import BadYaml, read_yaml

FORMAT = "atom-accuracy/1"
SHIPPED = Path(__file__).parents[2] / "configs" / "accuracy"
_SUFFIXES = (".yaml", ".yml")


class BadCases(ValueError):
    pass


class _CaseFile(Section):
    format: str
    shared: Any = None  # a place for YAML anchors
    cases: Annotated[list[Case], Field(min_length=1)]


def _field(fields: Any, name: str) -> Any:
    found = (value for key, value in fields.items() if key.strip().lower() == name) if isinstance(fields, dict) else ()
    return next(iter(found), None)


def _describe(path: Path, document: Any, problem: Any) -> str:
    where, place = str(path), list(problem["loc"])
    if len(place) > 1 and place[0] == "cases":
        name = _field(_field(document, "cases")[place[1]], "name")
        where, place = f"{path}, case {name if isinstance(name, str) and name else place[1] + 1}", place[2:]
    plain = {"extra_forbidden": "no such field", "missing": "missing", "model_type": "must be a mapping of fields"}
    reason = plain.get(problem["type"], problem["msg"].removeprefix("Value error, "))
    if place == ["name"] and problem["type"] == "string_pattern_mismatch":
        reason = "names a folder, so use only ASCII letters, digits, '.', '_' and '-'"
    if (
        isinstance(problem["input"], str)
        and problem["type"] not in plain
        and not {"args", "stock_args", "env"} & {*place}
    ):
        reason += f" (got {problem['input']!r})"  # flags and variables may hold secrets
    return ": ".join(filter(None, [where, ".".join(map(str, place)), reason]))


def read_cases(path: Path) -> list[Case]:
    try:
        document = read_yaml(path)
    except BadYaml as error:
        raise BadCases(str(error)) from None
    found = _field(document, "format")
    if not isinstance(found, str) or found.strip().lower() != FORMAT:
        raise BadCases(f"{path}: format: {'missing' if found is None else repr(found)}; this release reads {FORMAT}")
    try:
        return _CaseFile.model_validate(document, context={"folder": path.parent}).cases
    except ValidationError as error:
        raise BadCases("\n".join(_describe(path, document, problem) for problem in error.errors())) from None


def _files_at(place: Path) -> list[Path]:
    """macOS puts a `._NAME` beside each file that it copies, and Emacs a `.#NAME` beside one being edited."""
    try:
        if not place.is_dir():
            return [place]
        files = (path for path in place.iterdir() if not path.name.startswith(("._", ".#")))
        paths = [path for path in files if path.suffix.lower() in _SUFFIXES]
    except OSError as error:
        raise BadCases(f"{place}: {error.strerror}") from None
    if not paths:
        raise BadCases(f"{place}: holds no .yaml file")
    return sorted(paths)


def _read_all(places: Sequence[str]) -> dict[str, Case]:
    """By name in lower case."""
    cases, homes = {}, dict[str, Path]()
    for place in dict.fromkeys(map(Path, places)) or [SHIPPED]:
        for path in _files_at(place):
            for case in read_cases(path):
                key = case.name.lower()
                if key in cases:
                    raise BadCases(f"{path}, case {case.name}: name: already used in {homes[key]}")
                cases[key], homes[key] = case, path
    return cases


def select(choices: Sequence[str] = (), *, level: str | None = None, engine: str | None = None) -> list[Case]:
    """`choices` are files or folders, which replace the shipped cases, and names or patterns, which pick among them."""
    places = [each for each in choices if "/" in each or each == "." or each.lower().endswith(_SUFFIXES)]
    cases = _read_all(places)
    # A case's name wins, since a run leaves a folder of that name.
    unknown = [each for each in choices if each not in places and each.lower() not in cases]
    if folders := list(filter(os.path.isdir, unknown)):
        places += folders
        cases = _read_all(places)
    picked = []
    for pattern in [each for each in choices if each not in places] or ["*"]:
        if not (matches := [name for name in cases if fnmatchcase(name, pattern.lower())]):
            raise BadCases(f"no case is named {pattern!r}; --list shows the names")
        picked += matches
    levels = LEVELS[: list(map(str, LEVELS)).index(level) + 1] if level else LEVELS
    kept = [cases[name] for name in dict.fromkeys(picked)]
    kept = [case for case in kept if case.level in levels and engine in (None, case.engine)]
    if not kept:
        raise BadCases("--level and --engine leave no case; --list shows them all")
    return kept
