"""Each rank's kernel launches, from the engine's own profiler."""

import gzip
import json
import re
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from atom_backend.tools.accuracy.clients import Tokens
from atom_backend.tools.accuracy.servers import Server


class Launch(NamedTuple):
    kernel: str
    grid: Sequence[int]  # empty where the profiler does not give it


def profile(server: Server, prompts: Sequence[Tokens], salt: str) -> list[list[Launch]]:
    """By rank, the launches that answer these prompts, in order, those in CUDA graphs included."""
    folder = server.profile_folder
    assert folder is not None
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        server.client.start_profile(folder)
        server.client.answer(prompts, 8, salt)
        server.client.stop_profile()
        return read_traces(folder, server.ranks)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def read_traces(folder: Path, ranks: int, patience_s: float = 60) -> list[list[Launch]]:
    deadline = time.monotonic() + patience_s
    while True:
        # In both engines' file names, the first number that differs is the rank's.
        paths = sorted(folder.rglob("*.trace.json.gz"), key=lambda path: [*map(int, re.findall(r"\d+", path.name))])
        try:
            if len(paths) >= ranks:
                return list(map(_launches_in, paths))
        except (OSError, EOFError, ValueError):  # a rank is still writing
            pass
        if time.monotonic() > deadline:
            raise RuntimeError(f"after {patience_s:g} s the engine's profiler had begun {len(paths)} of {ranks} traces")
        time.sleep(1)


def _launches_in(path: Path) -> list[Launch]:
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    kernels = sorted((event for event in events if event.get("cat") == "kernel"), key=lambda event: event["ts"])
    return [Launch(event["name"], event.get("args", {}).get("grid", ())) for event in kernels]


def write_launches(ranks: Sequence[Sequence[Launch]], folder: Path) -> None:
    for rank, launches in enumerate(ranks):
        lines = (f"{json.dumps(launch._asdict())}\n" for launch in launches)
        (folder / f"kernels-rank{rank}.jsonl").write_text("".join(lines), encoding="utf-8")
