"""The traffic that a server is given: three standard loads of random tokens, or the operator's own prompts."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from atom_backend.tools.accuracy.clients import Tokens
from atom_backend.tools.accuracy.models.files import VOCABULARY

MAX_PROMPTS_BYTES = 2**30
_SPARE_TOKENS = 16  # the engines keep the last few positions of a context for themselves
_OUTPUT_TOKENS, _CONCURRENCY = 200, 64

Tokenize = Callable[[dict[str, Any]], Tokens]


class BadLoad(ValueError):
    pass


class Traffic(NamedTuple):
    """Each prompt is `shared` and then one of `own`."""

    shared: Tokens
    own: list[Tokens]
    output_tokens: list[int]
    concurrency: int

    def prompts(self) -> list[Tokens]:
        return [self.shared + own for own in self.own]

    def first(self, requests: int, output_tokens: int) -> Self:
        lengths = [min(length, output_tokens) for length in self.output_tokens[:requests]]
        return self._replace(own=self.own[:requests], output_tokens=lengths)


@dataclass(frozen=True)
class RandomLoad:
    name: str
    shared_tokens: int
    own_tokens: int
    output_tokens: int
    concurrency: int
    requests: int
    was_cut: bool = False

    def fitted(self, context: int, tokenize: Tokenize) -> Self:
        """The answer keeps up to a quarter of the context. Both parts of the prompt shrink alike."""
        prompt, room = self.shared_tokens + self.own_tokens, context - _SPARE_TOKENS
        if prompt + self.output_tokens <= room:
            return self
        output = _answer_within(room, self.output_tokens)
        own = max(1, min(self.own_tokens, self.own_tokens * (room - output) // prompt))
        shared = min(self.shared_tokens, room - output - own)
        return replace(self, shared_tokens=shared, own_tokens=own, output_tokens=output, was_cut=True)

    def traffic(self, seed: int) -> Traffic:
        draw = np.random.default_rng(seed)
        shared = draw.integers(3, VOCABULARY, self.shared_tokens).tolist()
        own = draw.integers(3, VOCABULARY, (self.requests, self.own_tokens)).tolist()
        return Traffic(shared, own, [self.output_tokens] * self.requests, self.concurrency)


LOADS = {
    load.name: load
    for load in (
        RandomLoad("chat", shared_tokens=0, own_tokens=1000, output_tokens=200, concurrency=64, requests=512),
        RandomLoad("long", shared_tokens=0, own_tokens=70_000, output_tokens=200, concurrency=4, requests=8),
        RandomLoad("agent", shared_tokens=32_768, own_tokens=1000, output_tokens=200, concurrency=64, requests=256),
    )
}


class Request(NamedTuple):
    prompt: dict[str, Any] | Tokens  # a body for the server's /tokenize, or its answer
    output_tokens: int


@dataclass(frozen=True)
class FileLoad:
    name: str
    lines: tuple[Request, ...]
    concurrency: int
    was_cut: bool = False

    def fitted(self, context: int, tokenize: Tokenize) -> Self:
        """A prompt that is too long loses its end, so that shared beginnings stay shared."""
        room, lines, was_cut = context - _SPARE_TOKENS, [], False
        for prompt, output in self.lines:
            tokens = tokenize(prompt) if isinstance(prompt, dict) else prompt
            if len(tokens) + output > room:
                output, was_cut = _answer_within(room, output), True
            lines.append(Request(tokens[: room - output], output))
        return replace(self, lines=tuple(lines), was_cut=was_cut)

    def traffic(self, seed: int) -> Traffic:
        """Of a fitted load."""
        prompts = [line.prompt for line in self.lines if isinstance(line.prompt, list)]
        return Traffic([], prompts, [line.output_tokens for line in self.lines], self.concurrency)


Load = RandomLoad | FileLoad


def _answer_within(room: int, output_tokens: int) -> int:
    if room < 8:
        raise BadLoad(f"the server's context of {room + _SPARE_TOKENS} tokens is too short for any load")
    return min(output_tokens, room // 4)


def choose_load(name: str, concurrency: int | None = None, requests: int | None = None) -> Load:
    if load := LOADS.get(name.strip().lower()):
        return replace(load, concurrency=concurrency or load.concurrency, requests=requests or load.requests)
    path = Path(os.path.expanduser(name))  # noqa: PTH111  Path's raises for an unknown user
    if not os.path.isfile(path):  # noqa: PTH113  Path's raises for a folder that cannot be read
        raise BadLoad(f"--load is {name!r}, which is no file and none of {', '.join(LOADS)}")
    return FileLoad(name, tuple(_read_requests(path)[:requests]), concurrency or _CONCURRENCY)


def _read_requests(path: Path) -> list[Request]:
    if path.stat().st_size > MAX_PROMPTS_BYTES:
        raise BadLoad(f"{path} is larger than {MAX_PROMPTS_BYTES >> 30} GiB; give a sample of it")
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise BadLoad(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise BadLoad(f"{path} is neither UTF-8 nor UTF-16; save it as UTF-8") from None
    requests = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            requests += [_request(json.loads(line))] if line.strip() else []
        except json.JSONDecodeError as error:
            raise BadLoad(f"{path}, line {number}: give one JSON object on each line ({error.msg})") from None
        except (ValueError, RecursionError) as error:
            raise BadLoad(f"{path}, line {number}: {error}") from None
    if not requests:
        raise BadLoad(f"{path} holds no prompt")
    return requests


def _request(fields: Any) -> Request:
    if not isinstance(fields, dict):
        raise BadLoad('give one JSON object on each line, such as {"prompt": "..."}')
    lengths = (fields.get(name) for name in ("output_tokens", "max_completion_tokens", "max_tokens"))
    output = next((length for length in lengths if length is not None), _OUTPUT_TOKENS)
    if type(output) not in (int, float) or not (output >= 2 and float(output).is_integer()):
        raise BadLoad("the answer's length must be a whole number, and at least 2 for a time between tokens")
    prompt, messages = fields.get("prompt"), fields.get("messages")
    if prompt and messages:
        raise BadLoad("it has both prompt and messages; keep one")
    if messages and isinstance(messages, list):
        return Request({name: fields[name] for name in ("messages", "tools") if fields.get(name)}, int(output))
    if prompt and isinstance(prompt, str):
        return Request({"prompt": prompt}, int(output))
    if prompt and isinstance(prompt, list) and all(type(token) is int and token >= 0 for token in prompt):
        return Request(prompt, int(output))
    raise BadLoad("it needs prompt, as text or a list of token ids, or a list of messages")
