"""Reads the command line with which an operator starts a server, as it was pasted. Imports neither engine."""

import json
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import yaml

EXAMPLE = "vllm serve MODEL ... or python -m sglang.launch_server --model-path MODEL ..."
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_FLAG = re.compile(r"--?[A-Za-z]")
_LEAD_INS = ("$", "env", "export", "exec", "nohup", "uv", "run", "&&", ";")
_SHELL_OPERATOR = re.compile(r"\|.?|&&?|;|[\d&]?>.*")
_PYTHON = r"python[\d.]*(?: -[uBOs]+)* -m"
_PROGRAMS = {
    "vllm": re.compile(rf"(?:vllm|{_PYTHON} vllm\.entrypoints\.cli\.main) serve |{_PYTHON} vllm\.\S+\.api_server "),
    "sglang": re.compile(rf"sglang serve |{_PYTHON} sglang\.launch_server "),
}
# Quoted text and escapes, then what a shell would act on outside them.
_SHELL_TEXT = re.compile(r"""('[^']*')|(\\[ \t]*\n)|("(?:\\.|[^"\\])*"|\\.)|((?<!\S)#[^\n]*)|(;)""", re.DOTALL)
_BACKEND = "--attention-backend"
_ATTENTION_CONFIG = ("--attention-config", "-ac")


class BadCommand(ValueError):
    """Its message repeats no value from the command, as any may be a secret."""


@dataclass(frozen=True)
class Option:
    words: tuple[str, ...]  # a flag and its values, as typed

    @property
    def name(self) -> str:
        return self.words[0].partition("=")[0].replace("_", "-")

    @property
    def value(self) -> str:
        _, equals, joined = self.words[0].partition("=")
        return joined if equals else " ".join(self.words[1:])


@dataclass(frozen=True)
class LaunchCommand:
    engine: str
    model: str
    options: tuple[Option, ...] = ()  # less the model and --config
    environment: Mapping[str, str] = field(default_factory=dict)
    config: Mapping[str, Any] = field(default_factory=dict)  # what the --config file holds, less the model

    def value(self, name: str) -> str | None:
        """As in the engines, the last flag wins, and flags win over the file."""
        values = [str(value) for key, value in self.config.items() if _as_flag(key) == name]
        values += [option.value for option in self.options if option.name == name]
        return values[-1] if values else None

    def flags(self, config_path: Path) -> list[str]:
        """The words after the model. The file's settings, if any, are written to `config_path`."""
        words = [word for option in self.options for word in option.words]
        if not self.config:
            return words
        config_path.write_text(yaml.safe_dump(dict(self.config), sort_keys=False), encoding="utf-8")
        return ["--config", str(config_path), *words]

    def without(self, *names: str) -> Self:
        return replace(
            self,
            options=tuple(option for option in self.options if option.name not in names),
            config={key: value for key, value in self.config.items() if _as_flag(key) not in names},
        )

    def with_defaults(self, defaults: Mapping[str, str]) -> Self:
        added = (Option((name, value)) for name, value in defaults.items() if self.value(name) is None)
        return replace(self, options=(*self.options, *added))

    def as_stock(self) -> Self:
        """Without any choice of atom. A choice of another backend stays."""
        return self._without_backends(lambda _, backend: backend.lower() == "atom")

    def as_atom(self) -> Self:
        """A command that chooses atom itself, as for prefill alone, stays as it is."""
        if self.as_stock() != self:
            return self
        return self._without_backends(lambda name, _: name == _BACKEND).with_defaults({_BACKEND: "atom"})

    def _without_backends(self, unwanted: Callable[[str, str], bool]) -> Self:
        def kept(name: str, value: Any) -> Any:
            """None for a setting that goes. vLLM also takes the backend as a field of its attention config."""
            if name in _ATTENTION_CONFIG:
                fields = _json_object(name, value)
                if "backend" not in fields or not unwanted(_BACKEND, str(fields["backend"])):
                    return value
                return json.dumps({key: each for key, each in fields.items() if key != "backend"})
            name = _BACKEND if name.removesuffix(".backend") in _ATTENTION_CONFIG else name
            return None if name.endswith("-attention-backend") and unwanted(name, str(value)) else value

        options = [
            option if value == option.value else Option((option.name, value))
            for option in self.options
            if (value := kept(option.name, option.value)) is not None
        ]
        config = {key: left for key, value in self.config.items() if (left := kept(_as_flag(key), value)) is not None}
        return replace(self, options=tuple(options), config=config)


def read_command(words: Sequence[str]) -> LaunchCommand:
    """`words` come from a shell, or are one text that holds the whole command."""
    words = _split(words[0]) if len(words) == 1 else _without_continuations(words)
    environment = {}
    while words and (words[0] in _LEAD_INS or _ASSIGNMENT.fullmatch(words[0])):
        if assignment := _ASSIGNMENT.fullmatch(words.pop(0)):
            environment[assignment[1]] = assignment[2]
    engine, words = _after_program(words)
    if any(map(_SHELL_OPERATOR.fullmatch, words)):
        raise BadCommand("the command goes on with a pipe, a redirection, & or ;. Give only the server's part")
    if any(re.match("[\u2010-\u2015\u2212\u2018\u201c]", word) for word in words):
        raise BadCommand("the command holds a typographic dash or quote; type it as -- or a plain quote")
    leading, *options = _grouped(words)
    if len(leading.words) > 1:
        raise BadCommand("more than one word comes before the first flag; quote a model's path that holds spaces")
    command = LaunchCommand(engine, "", tuple(options), environment)
    if (path := command.value("--config")) is not None:
        command = replace(command.without("--config"), config=_read_config(Path(path).expanduser()))
    models = [*leading.words, *(option.value for option in options[::-1] if option.name in ("--model", "--model-path"))]
    if not (model := next(iter(models), None) or command.value("--model-path") or command.value("--model")):
        raise BadCommand("the command names no model; put it right after serve, or give --model or --model-path")
    return replace(command.without("--model", "--model-path"), model=model)


def _split(text: str) -> list[str]:
    text = text.replace("\r\n", "\n").replace("\xa0", " ").lstrip("\ufeff")
    text = _SHELL_TEXT.sub(lambda match: match[1] or match[3] or (" ; " if match[5] else " "), text)
    if re.search(r"(?<!\\)(?:\$[{(A-Za-z_]|`)", _SHELL_TEXT.sub(lambda match: "" if match[1] else match[0], text)):
        raise BadCommand("the command holds a shell variable; leave the command unquoted, so that your shell fills it")
    try:
        return shlex.split(text)
    except ValueError as error:
        raise BadCommand(f"the command cannot be split into words: {str(error).lower()}") from None


def _without_continuations(words: Sequence[str]) -> list[str]:
    """Lines that were joined leave each backslash before a space, which a shell then takes for part of a word."""
    return [word.lstrip() if word.lstrip().startswith("--") else word for word in words if not word.isspace()]


def _after_program(words: list[str]) -> tuple[str, list[str]]:
    start = " ".join([*(Path(word).name for word in words[:1]), *words[1:], ""])
    for engine, program in _PROGRAMS.items():
        if match := program.match(start):
            return engine, words[len(match[0].split()) :]
    raise BadCommand(f"the command must be {EXAMPLE}; for a container or a script, give the command inside it")


def _grouped(words: Sequence[str]) -> Iterator[Option]:
    """First the words before any flag."""
    starts = [place for place, word in enumerate(words) if _FLAG.match(word)]
    for start, end in zip([0, *starts], [*starts, len(words)], strict=True):
        yield Option(tuple(words[start:end]))


def _as_flag(key: object) -> str:
    return f"--{key}".replace("_", "-")


def _json_object(name: str, value: Any) -> dict[str, Any]:
    try:
        return dict(json.loads(value) if isinstance(value, str) else value)
    except (ValueError, TypeError):
        raise BadCommand(f"{name} must be a JSON object; put it in single quotes") from None


def _read_config(path: Path) -> dict[str, Any]:
    try:
        settings = yaml.safe_load(path.read_bytes()) or {}
    except OSError as error:
        raise BadCommand(f"cannot read the --config file: {error.strerror}") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise BadCommand("the --config file is not YAML" + (f", at line {mark.line + 1}" if mark else "")) from None
    if not isinstance(settings, dict):
        raise BadCommand("the --config file must hold lines of the form name: value")
    return {key: value for key, value in settings.items() if value is not None}
