"""Every ATOM_* environment variable. Each is read when it is needed, so a program may set it after importing us."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

_Value = TypeVar("_Value")

# `os.environ` takes a microsecond to find that a name is unset, and the dictionary behind it a twentieth of that.
_environment: Mapping[bytes, bytes] = getattr(os.environb, "_data", os.environb)


class BadSetting(ValueError):
    """Its message is one line, which names the variable, its value and the supported ones."""


@dataclass(frozen=True)
class Text:
    """Unset and blank are alike, and read as the empty string."""

    name: str
    meaning: str

    def get(self) -> str:
        return os.environ.get(self.name, "").strip()


@dataclass(frozen=True)
class Choice(Generic[_Value]):
    """One of a few spellings, in either case. Unset and blank mean the default."""

    name: str
    values: Mapping[str, _Value]
    default: str
    meaning: str

    def get(self) -> _Value:
        spelling = os.environ.get(self.name, "").strip().lower() or self.default
        if spelling not in self.values:
            raise BadSetting(
                f"{self.name} is {spelling!r}; supported values are {' and '.join(map(repr, self.values))}"
            )
        return self.values[spelling]


_SWITCH = {"0": False, "1": True}

KERNELS = Choice(
    "ATOM_KERNELS",
    {"auto": "auto", "portable": "portable"},
    default="auto",
    meaning="portable serves on the Triton kernels even on Hopper",
)
FP8_QUERIES: Choice[bool | None] = Choice(
    "ATOM_FP8_QUERIES",
    {"auto": None, **_SWITCH},
    default="auto",
    meaning="vLLM rounds queries to e4m3 over an fp8 cache; auto does above 32 query rows",
)
SHARE_PREFIXES = Choice(
    "ATOM_SHARE_PREFIXES",
    _SWITCH,
    default="1",
    meaning="decode reads a prefix that requests share once for several of them",
)
SELF_CHECK = Choice(
    "ATOM_SELF_CHECK", _SWITCH, default="0", meaning="the self-check runs on a tested engine release and GPU too"
)
TUNING_DIR = Text("ATOM_TUNING_DIR", "the folder of the user's tuning tables, by default under their config folder")
API_KEY = Text("ATOM_API_KEY", "the key of the server at --url, for `accuracy` and `compare`")
STOCK_API_KEY = Text("ATOM_STOCK_API_KEY", "the key of the server at --stock-url, for `accuracy` and `compare`")

_KERNELS_KEY = KERNELS.name.encode()


def unparsed_kernels() -> bytes | None:
    """Changes whenever `KERNELS` does, and is cheap enough for every launch."""
    return _environment.get(_KERNELS_KEY)
