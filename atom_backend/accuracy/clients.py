"""Talks to a running vLLM or SGLang server."""

import http.client
import json
import re
import urllib.error
import urllib.request
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

Tokens = list[int]
_Reply = TypeVar("_Reply")
_CONCURRENCY = 32
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # a proxy cannot reach our loopback


class RequestFailed(RuntimeError):
    pass


class Answer(NamedTuple):
    tokens: Tokens
    log_probabilities: list[float]


class Client(ABC):
    def __init__(self, url: str, admin_key: str | None = None) -> None:
        self.url, self._admin_key = url, admin_key

    def request(
        self, path: str, body: Any = None, *, headers: Mapping[str, str] | None = None, timeout_s: float = 900
    ) -> str:
        """A GET, or a POST if there is a body."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json", **(headers or {})})
        try:
            with _DIRECT.open(request, timeout=timeout_s) as reply:
                return str(reply.read().decode(errors="replace"))
        except urllib.error.HTTPError as error:
            detail = error.read(1000).decode(errors="replace")
            raise RequestFailed(f"{self.url}{path} answered {error.code}: {detail}") from None
        except (OSError, http.client.HTTPException) as error:
            raise RequestFailed(f"{self.url}{path} did not answer: {getattr(error, 'reason', error)}") from None

    def post(self, path: str, body: Any) -> Any:
        return json.loads(self.request(path, body))

    def administer(self, path: str, body: Any) -> None:
        self.request(path, body, headers={"Authorization": f"Bearer {self._admin_key}"} if self._admin_key else None)

    def is_healthy(self) -> bool:
        try:
            self.request("/health", timeout_s=30)
        except RequestFailed:
            return False
        return True

    def model_name(self) -> str:
        return str(json.loads(self.request("/v1/models"))["data"][0]["id"])

    def answer(self, prompts: Sequence[Tokens], new_tokens: int, salt: str) -> list[Answer]:
        """Greedy answers, asked for all at once. Prompts share cached prefixes only under one salt."""
        answers = _at_once(lambda prompt: self._ask(prompt, new_tokens, salt), prompts)
        for answer in answers:
            if not len(answer.tokens) == len(answer.log_probabilities) == new_tokens:
                raise RequestFailed(f"{self.url} was asked for {new_tokens} tokens and gave {len(answer.tokens)}")
        return answers

    def score(self, prompts: Sequence[Tokens], answers: Sequence[Tokens]) -> list[list[float]]:
        """The log-probabilities of given answers, from a prefill that uses no cached prefix."""
        return _at_once(self._score, prompts, answers)

    def stop_profile(self) -> None:
        self.administer("/stop_profile", {})

    @abstractmethod
    def start_profile(self, folder: Path) -> None: ...

    @abstractmethod
    def totals(self) -> Counter[str]:
        """Running counts of tokens: `cached`, `drafted` and `accepted`."""

    @abstractmethod
    def _ask(self, prompt: Tokens, new_tokens: int, salt: str) -> Answer: ...

    @abstractmethod
    def _score(self, prompt: Tokens, answer: Tokens) -> list[float]: ...


def _at_once(send: Callable[..., _Reply], *arguments: Sequence[Tokens]) -> list[_Reply]:
    pool = ThreadPoolExecutor(_CONCURRENCY)
    try:
        return list(pool.map(send, *arguments))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # after Ctrl-C, stopping the server ends the requests


class VllmClient(Client):
    def start_profile(self, folder: Path) -> None:
        self.administer("/start_profile", {})  # the folder was a flag

    def totals(self) -> Counter[str]:
        metrics = self.request("/metrics")
        counters = {
            "cached": "prefix_cache_hits",
            "drafted": "spec_decode_num_draft_tokens",
            "accepted": "spec_decode_num_accepted_tokens",
        }
        samples = {name: re.findall(rf"(?m)^vllm:{key}_total\S* (\S+)$", metrics) for name, key in counters.items()}
        return Counter({name: int(sum(map(float, values))) for name, values in samples.items()})

    def _ask(self, prompt: Tokens, new_tokens: int, salt: str) -> Answer:
        body = {"prompt": prompt, "max_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
        body |= {"logprobs": 0, "return_token_ids": True, "cache_salt": salt}
        choice = self.post("/v1/completions", body)["choices"][0]
        return Answer(choice["token_ids"], choice["logprobs"]["token_logprobs"])

    def _score(self, prompt: Tokens, answer: Tokens) -> list[float]:
        body = {"prompt": prompt + answer, "max_tokens": 1, "temperature": 0, "prompt_logprobs": 0}
        rows = self.post("/v1/completions", body)["choices"][0]["prompt_logprobs"][len(prompt) :]
        return [row[str(token)]["logprob"] for row, token in zip(rows, answer, strict=True)]


class SglangClient(Client):
    def __init__(self, url: str, admin_key: str | None = None) -> None:
        super().__init__(url, admin_key)
        self._counts: list[Counter[str]] = []  # of each reply

    def start_profile(self, folder: Path) -> None:
        settings = {"activities": ["GPU"], "with_stack": False, "record_shapes": False}
        self.administer("/start_profile", {"output_dir": str(folder), **settings})

    def totals(self) -> Counter[str]:
        return sum(self._counts, Counter())

    def _generate(self, tokens: Tokens, new_tokens: int, **fields: Any) -> Any:
        sampling = {"max_new_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
        body = {"input_ids": tokens, "sampling_params": sampling, "return_logprob": True, **fields}
        return self.post("/generate", body)["meta_info"]

    def _ask(self, prompt: Tokens, new_tokens: int, salt: str) -> Answer:
        reply = self._generate(prompt, new_tokens, extra_key=salt)
        keys = {"cached": "cached_tokens", "drafted": "spec_num_proposed_drafts", "accepted": "spec_num_correct_drafts"}
        self._counts.append(Counter({name: reply.get(key, 0) for name, key in keys.items()}))
        entries = reply["output_token_logprobs"]  # (log-probability, token, text)
        return Answer([entry[1] for entry in entries], [entry[0] for entry in entries])

    def _score(self, prompt: Tokens, answer: Tokens) -> list[float]:
        unshared = str(hash((*prompt, *answer)))
        reply = self._generate(prompt + answer, 1, logprob_start_len=len(prompt) - 1, extra_key=unshared)
        return [entry[0] for entry in reply["input_token_logprobs"][-len(answer) :]]


CLIENTS: dict[str, type[Client]] = {"vllm": VllmClient, "sglang": SglangClient}
