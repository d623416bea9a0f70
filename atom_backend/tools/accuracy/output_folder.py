"""The output folder: one run writes to it at a time, and earlier runs are kept."""

import fcntl
import itertools
import json
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from atom_backend.tools.accuracy.processes import uninterrupted

EARLIER = "_earlier"  # no case can have this name
_REPORTS = ("results.json", "junit.xml", "summary.md")
_OF_A_CASE = (
    "atom.log",
    "stock.log",
    "atom-rank*.log",
    "stock-rank*.log",
    "kernels-rank*.jsonl",
    "lm-eval.log",
    "lm-eval",
)


def folder_name(case_name: str) -> str:
    return f"_{case_name}" if case_name.lower() in _REPORTS else case_name


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Raises BlockingIOError if another run has the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


def set_aside(folder: Path, coming_cases: Iterable[str], in_use: Path | None = None, also: Iterable[str] = ()) -> None:
    """Moves what the last run wrote, and nothing else: the folder may also hold the user's files."""
    names = set(map(folder_name, coming_cases))
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):  # there is no report, or it is damaged
        names |= {folder_name(case["name"]) for case in json.loads((folder / "results.json").read_bytes())["cases"]}
    case_folders = [path for path in folder.iterdir() if path.name in names]
    paths = [folder / name for name in (*_REPORTS, *also)]
    paths += [path for each in case_folders for pattern in _OF_A_CASE for path in each.glob(pattern)]
    paths = [path for path in paths if path.exists() and not (in_use and path.samefile(in_use))]
    if not paths:
        return
    ended = time.strftime("%Y-%m-%d_%H-%M-%S", time.gmtime(paths[0].stat().st_mtime))
    homes = (folder / EARLIER / (f"{ended}_{number}" if number > 1 else ended) for number in itertools.count(1))
    home = next(each for each in homes if not each.exists())
    with uninterrupted():
        for path in paths:
            kept = home / path.relative_to(folder)
            kept.parent.mkdir(parents=True, exist_ok=True)
            path.rename(kept)
        for each in case_folders:
            with suppress(OSError):  # it is not empty
                each.rmdir()
