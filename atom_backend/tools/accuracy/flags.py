"""Reads a server's flags as the engines' parsers do."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import yaml


def read_flags(words: Sequence[str]) -> dict[str, list[str]]:
    """Each flag's values, in order. Those in a `--config` file come first."""
    flags, values = dict[str, list[str]](), list[str]()
    for word in words:
        if word.startswith("--"):
            flag, equals, value = word.partition("=")
            values = flags.setdefault(flag.replace("_", "-"), [])
            values += [value] if equals else []
        else:
            values.append(word)
    for path in flags.get("--config", []):
        with suppress(OSError, yaml.YAMLError, AttributeError):  # the engine says what is wrong with the file
            for name, value in yaml.load(Path(path).read_bytes(), yaml.BaseLoader).items():
                listed = value if isinstance(value, list) else [value]
                flags.setdefault(f"--{name}".replace("_", "-"), [])[:0] = map(str, listed)
    return flags


def values_of(flags: dict[str, list[str]], *names: str) -> list[str]:
    """The engines also take a flag's first letters."""
    spelt = [flag for flag in flags if len(flag) > 3 and any(name.startswith(flag) for name in names)]
    return [value for flag in spelt for value in flags[flag]]
