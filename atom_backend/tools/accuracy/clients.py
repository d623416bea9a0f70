"""Talks to a running vLLM or SGLang server."""

import json
import ssl
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

import httpx

from atom_backend.envs import API_KEY, STOCK_API_KEY

Tokens = list[int]
_Reply = TypeVar("_Reply")
_CONCURRENCY = 32
_HTTP = httpx.Client(
    trust_env=False,  # a proxy cannot reach our loopback
    verify=ssl.create_default_context(),
    follow_redirects=True,
    limits=httpx.Limits(max_keepalive_connections=0),  # a server may close an idle one just as it is reused
)


class RequestFailed(RuntimeError):
    pass


class Answer(NamedTuple):
    tokens: Tokens
    log_probabilities: list[float]


class Client(ABC):
    engine: ClassVar[str]

    def __init__(self, url: str, admin_key: str | None = None, api_key: str | None = None) -> None:
        self.url, self.admin_key, self.api_key = url, admin_key, api_key

    def request(self, path: str, body: Any = None, *, key: str | None = None, timeout_s: float = 900) -> str:
        """A GET, or a POST if there is a body."""
        key, url = key or self.api_key, self.url + path
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        try:
            reply = _HTTP.request("GET" if body is None else "POST", url, json=body, headers=headers, timeout=timeout_s)
        except httpx.RequestError as error:
            raise RequestFailed(f"{url} did not answer: {error}") from None
        if reply.status_code == httpx.codes.UNAUTHORIZED:
            hint = f"the key for --url goes in {API_KEY.name}, and that for --stock-url in {STOCK_API_KEY.name}"
            raise RequestFailed(f"{url} answered 401, as the key is {'wrong' if key else 'missing'}; {hint}")
        if not reply.is_success:
            raise RequestFailed(f"{url} answered {reply.status_code}: {reply.text}")
        return reply.text

    def post(self, path: str, body: Any) -> Any:
        return json.loads(self.request(path, body))

    def administer(self, path: str, body: Any) -> None:
        self.request(path, body, key=self.admin_key)

    def is_healthy(self) -> bool:
        try:
            self.request("/health", timeout_s=30)
        except RequestFailed:
            return False
        return True

    def model_names(self) -> Iterator[str]:
        """First the name to ask for, then any other, and the path or name that the weights were loaded from."""
        for model in json.loads(self.request("/v1/models"))["data"]:
            yield from filter(None, [model["id"], model.get("root")])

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
    engine = "vllm"

    def start_profile(self, folder: Path) -> None:
        self.administer("/start_profile", {})  # the folder was a flag

    def totals(self) -> Counter[str]:
        from prometheus_client.parser import text_string_to_metric_families

        totals = Counter[str]()
        names = {
            "vllm:prefix_cache_hits_total": "cached",
            "vllm:spec_decode_num_draft_tokens_total": "drafted",
            "vllm:spec_decode_num_accepted_tokens_total": "accepted",
        }
        for family in text_string_to_metric_families(self.request("/metrics")):
            for sample in family.samples:  # one for each engine of a data-parallel server
                if sample.name in names:
                    totals[names[sample.name]] += int(sample.value)
        return totals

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
    engine = "sglang"

    def __init__(self, url: str, admin_key: str | None = None, api_key: str | None = None) -> None:
        super().__init__(url, admin_key, api_key)
        self._counts: list[Counter[str]] = []  # of each reply

    def model_names(self) -> Iterator[str]:
        yield from super().model_names()
        yield from filter(None, [json.loads(self.request("/model_info")).get("model_path")])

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
