"""Finds a run's secrets, and hides them in whatever it shows or stores."""

import json
import os
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from atom_backend.tools.accuracy.cases import Case
from atom_backend.tools.accuracy.flags import read_flags, values_of

HIDDEN = "***"
_DISTINCT = 8  # a shorter secret is hidden only as a word of its own
_CREDENTIAL = r"secret|passw(?:or)?d|passphrase|credential|authorization|(?:api|access|private)[-_]?key"
_NAME = re.compile(rf"{_CREDENTIAL}|(?<![a-z])(?:keys?|token|auth|pass|pat)$", re.IGNORECASE)
_ENGINE_SETTINGS = ("ATOM_", "VLLM_", "SGLANG_", "NCCL_", "CUDA_", "PYTORCH_", "TRITON_")
_PLAIN = re.compile(r"[01]?|true|false|none|null", re.IGNORECASE)
_PATH_OR_NUMBER = re.compile(r"/(?:\w[\w.-]*[/:]+)+.*|[\d.,]+")
_QUOTED = r"""(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")"""
# Where a secret shows by its place. Each pattern's first group leads up to it, and its second holds it.
_SETTING = re.compile(
    rf"""((?:{_CREDENTIAL}|(?:hf|auth|access)[-_]token)\w{{0,20}}['"]?\s?[:=]\s?)({_QUOTED}|\[(?:{_QUOTED},? ?)+\])""",
    re.IGNORECASE,
)
_IN_TRANSIT = re.compile(
    r"""(://[^\s/:@'"]*:(?=[^\s/'"]+@)|://(?=[^\s/:'"]+@)|\bBearer |[?&][\w-]*(?:key|token|sig|signature|password)=)"""
    r"""((?<=[:/])[^\s/'"]+(?=@)|[^\s&'"]+)""",
    re.IGNORECASE,
)
_PAIR = re.compile(rf"""([\w-]+)['"]?\s*[:=]\s*(?:Bearer |Basic )?({_QUOTED}|[^\s,;&'"{{}}\[\]]+)""")


def _secrets_in(name: str, value: str) -> Iterator[str]:
    """A setting's whole value, or the parts of it that are JSON fields, `name=value` pairs or in an address."""
    if _NAME.search(name) and not value.startswith("{"):
        yield value
    yield from (match[2] for match in _IN_TRANSIT.finditer(value))
    yield from (inner.strip("'\"") for key, inner in _PAIR.findall(value) if _NAME.search(key))


class Secrets:
    """Those of the environment and of the cases, and any that are added."""

    def __init__(self, cases: Iterable[Case] = ()) -> None:
        self._spellings, self._known = set[str](), re.compile("(?!)")
        settings = list(os.environ.items())
        for case in cases:
            settings += [*case.env.items(), ("model", case.model)]
            for flags in map(read_flags, (case.args, case.parity.stock_args or ())):
                settings += [(flag, value) for flag, values in flags.items() for value in values]
                self.add(*values_of(flags, "--api-key", "--admin-api-key", "--hf-token"))
            # A case's own variable may hold a secret under any name.
            own = [value for name, value in case.env.items() if not name.startswith(_ENGINE_SETTINGS)]
            self.add(*(value for value in own if len(value) >= _DISTINCT and not _PATH_OR_NUMBER.fullmatch(value)))
        self.add(*(each for pair in settings for each in _secrets_in(*pair) if not _PLAIN.fullmatch(each)))

    def add(self, *secrets: str | None) -> None:
        for line in filter(None, (line.strip() for secret in secrets if secret for line in secret.splitlines())):
            escaped = repr(line)[1:-1], json.dumps(line)[1:-1], quote(line, safe="", errors="replace")
            self._spellings |= {line, *escaped}
        patterns = [
            re.escape(each) if len(each) >= _DISTINCT else rf"(?<![^\W_]){re.escape(each)}(?![^\W_])"
            for each in sorted(self._spellings, key=len, reverse=True)
        ]
        self._known = re.compile("|".join(patterns) or "(?!)")

    def hide(self, text: str) -> str:
        """Also hides what only looks like a secret, as in the log of a server that someone else started."""
        text = self._known.sub(HIDDEN, text)
        text = _SETTING.sub(lambda match: match[1] + re.sub(_QUOTED, f'"{HIDDEN}"', match[2]), text)
        return _IN_TRANSIT.sub(rf"\1{HIDDEN}", text)

    def hide_in_data(self, data: Any) -> Any:
        """In the text of what JSON holds, so that it stays JSON."""
        if isinstance(data, dict):
            return {key: self.hide_in_data(value) for key, value in data.items()}
        if isinstance(data, list):
            return list(map(self.hide_in_data, data))
        return self._known.sub(HIDDEN, data) if isinstance(data, str) else data

    def hide_in_case(self, case: Case) -> Case:
        """In the fields that the reports show."""
        shown = {"model": self.hide(case.model), "args": tuple(map(self.hide, case.args))}
        source = case.baseline and case.baseline.model_copy(update={"source": self.hide(case.baseline.source)})
        return case.model_copy(update=shown | {"baseline": source})

    def copy_folder(self, source: Path, target: Path) -> None:
        for path in filter(Path.is_file, source.rglob("*")):
            text = path.read_text(encoding="utf-8", errors="replace")
            try:
                rows = filter(None, text.split("\n")) if path.suffix == ".jsonl" else [text]
                indent = None if path.suffix == ".jsonl" else 2
                text = "".join(f"{json.dumps(self.hide_in_data(json.loads(row)), indent=indent)}\n" for row in rows)
            except ValueError:  # not JSON, or cut short
                text = self.hide(text)
            copy = target / path.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(text, encoding="utf-8")

    @contextmanager
    def copying_log(self, source: Path, target: Path) -> Iterator[None]:
        """`target` follows `source` line by line, so it holds no secret at any moment."""
        done = threading.Event()

        def follow() -> None:
            unfinished, last = b"", False
            while not last:
                last = done.wait(0.1)
                text = unfinished + log.read()
                end = len(text) if last else max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
                with suppress(OSError):  # if the disk stays full, closing the copy says so
                    copy.write(self.hide(text[:end].decode(errors="replace")).encode())
                    copy.flush()
                unfinished = text[end:]

        target.parent.mkdir(parents=True, exist_ok=True)
        with source.open("ab+") as log, target.open("wb") as copy:
            log.seek(0)
            follower = threading.Thread(target=follow, daemon=True)
            follower.start()
            try:
                yield
            finally:
                done.set()
                follower.join()
