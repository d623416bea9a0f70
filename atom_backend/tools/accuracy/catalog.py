"""Reads case files as people save them, and selects cases."""

import codecs
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import Field, ValidationError

from atom_backend.tools.accuracy.cases import LEVELS, Case, Section

FORMAT = "atom-accuracy/1"
SHIPPED = Path(__file__).parents[2] / "configs" / "accuracy"
_SUFFIXES = (".yaml", ".yml")


class BadCases(ValueError):
    pass


class _CaseFile(Section):
    format: str
    shared: Any = None  # a place for YAML anchors
    cases: Annotated[list[Case], Field(min_length=1)]


class _TextLoader(yaml.BaseLoader):
    """Keeps every scalar as it was typed, so that the flag value 0.10 stays 0.10 and `no` stays `no`."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [key.value for key, _ in node.value]
        for place, (key, _) in enumerate(node.value):
            if key.value in names[:place]:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
        own = super().construct_mapping(node, deep)
        inherited = own.pop("<<", [])
        for parent in inherited if isinstance(inherited, list) else [inherited]:
            if not isinstance(parent, dict):
                raise yaml.MarkedYAMLError(problem="<< needs a mapping", problem_mark=node.start_mark)
            own = parent | own
        return own


def _parse(path: Path) -> Any:
    try:
        raw = path.read_bytes()
        is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = raw.decode("utf-16" if is_utf16 else "utf-8-sig")
        return yaml.load(text.replace("\N{NO-BREAK SPACE}", " "), _TextLoader)  # as pasted from a web page
    except OSError as error:
        raise BadCases(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BadCases(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        place = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "; text that holds ': ' goes on lines of its own, after >-" if "mapping values" in str(error) else ""
        raise BadCases(f"{path}{place}: {error.problem}{hint}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise BadCases(f"{path}: not YAML: {error}") from None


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
    document = _parse(path)
    found = _field(document, "format")
    if not isinstance(found, str) or found.strip().lower() != FORMAT:
        raise BadCases(f"{path}: format: {'missing' if found is None else repr(found)}; this release reads {FORMAT}")
    try:
        return _CaseFile.model_validate(document, context={"folder": path.parent}).cases
    except ValidationError as error:
        raise BadCases("\n".join(_describe(path, document, problem) for problem in error.errors())) from None


def _read_all(places: Sequence[Path]) -> dict[str, Case]:
    """By name in lower case."""
    cases, homes = {}, dict[str, Path]()
    for place in places:
        paths = sorted(p for p in place.iterdir() if p.suffix.lower() in _SUFFIXES) if place.is_dir() else [place]
        if not paths:
            raise BadCases(f"{place}: holds no .yaml file")
        for path in paths:
            for case in read_cases(path):
                key = case.name.lower()
                if key in cases:
                    raise BadCases(f"{path}, case {case.name}: name: already used in {homes[key]}")
                cases[key], homes[key] = case, path
    return cases


def select(choices: Sequence[str] = (), *, level: str | None = None, engine: str | None = None) -> list[Case]:
    """`choices` are files or folders, which replace the shipped cases, and names or patterns, which pick among them."""
    places = [each for each in choices if "/" in each or each == "." or each.lower().endswith(_SUFFIXES)]
    cases = _read_all(list(dict.fromkeys(map(Path, places))) or [SHIPPED])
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
