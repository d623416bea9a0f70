"""Splits a server's flags as a shell does, and reads them as the engines' parsers do."""

import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import yaml

from atom_backend.tools.accuracy.yaml_files import Folded, read_yaml

# shlex knows no line continuation, and would take a `#` inside a word for a comment and drop the rest of the line.
_SHELL_SYNTAX = re.compile(
    r"""(?<!\S)(?<!\S\\\n)(?P<comment>\#.*)
    | (?<!\S)\\(?!\S) | \\\n  # a continuation, also where YAML has joined its lines
    | (?P<quoted>'[^']*' | "(?:\\[\s\S]|[^"\\])*" | (?:\\[ \t])+\#* | \\.)""",
    re.VERBOSE,
)
# Also vLLM's short ones, such as -tp and -O3. A longer word after one dash may be a key.
_FLAG = re.compile(r"--|-[A-Za-z]{1,3}\d?(?:[=.]|\Z)")


def split_words(text: str) -> list[str]:
    def for_shlex(match: re.Match[str]) -> str:
        if match["comment"] and isinstance(text, Folded):
            raise ValueError("has a # comment in lines that YAML joins, so it would hide the later flags; use | for >")
        quoted = match["quoted"] or ""
        return quoted.replace("\\\n", "") if quoted.startswith('"') else quoted

    return shlex.split(_SHELL_SYNTAX.sub(for_shlex, text))


def read_flags(words: Sequence[str]) -> dict[str, list[str]]:
    """Each flag's values, in order. Those in a `--config` file come first."""
    flags, values = dict[str, list[str]](), list[str]()
    for word in words:
        if _FLAG.match(word):
            flag, equals, value = word.partition("=")
            values = flags.setdefault(flag.replace("_", "-"), [])
            values += [value] if equals else []
        else:
            values.append(word)
    for path in flags.get("--config", []):
        with suppress(ValueError, AttributeError):  # the engine says what is wrong with the file
            for name, value in read_yaml(Path(path), yaml.BaseLoader).items():
                listed = value if isinstance(value, list) else [value]
                flags.setdefault(f"--{name}".replace("_", "-"), [])[:0] = map(str, listed)
    return flags


def values_of(flags: dict[str, list[str]], *names: str) -> list[str]:
    """The engines also take a flag's first letters."""
    spelt = [flag for flag in flags if len(flag) > 3 and any(name.startswith(flag) for name in names)]
    return [value for flag in spelt for value in flags[flag]]
