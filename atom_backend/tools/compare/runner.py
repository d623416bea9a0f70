"""Gives each server each load, and records every pass as soon as it ends."""

import secrets
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from atom_backend.tools.accuracy.clients import Client, RequestFailed, Tokens
from atom_backend.tools.accuracy.servers import Progress, Server
from atom_backend.tools.compare.benchmark_client import BenchmarkClient, LoadFailed
from atom_backend.tools.compare.loads import Load, Traffic
from atom_backend.tools.compare.results import ATOM, SIDES, STOCK, Comparison, Figures, LoadResult
from atom_backend.tools.compare.sides import Launched, Running, served_model

_WARM_UP_TOKENS = 8
_COMPARED_ANSWERS, _COMPARED_TOKENS = 8, 32


@dataclass
class Runner:
    comparison: Comparison
    client: BenchmarkClient
    repeats: int
    progress: Progress
    record: Callable[[str, Figures], None]  # takes a pass's name
    # New for each run, as running servers remember the last one, and not every cache heeds a salt.
    seed: int = field(default_factory=lambda: secrets.randbits(48))

    def run(self, source: Launched | Running, loads: Sequence[Load]) -> None:
        def starting(text: str) -> None:
            self.client.check_alive()
            self.progress(text)

        for sides in [SIDES] if source.together else [[STOCK], [ATOM]]:
            with source.serving(sides, self.comparison, starting) as servers:
                if STOCK in servers:
                    loads = self._fitted(loads, servers)
                for place, (load, result) in enumerate(zip(loads, self.comparison.loads, strict=True)):
                    self._measure(load, result, servers, self.seed + place * (self.repeats + 1))

    def _fitted(self, loads: Sequence[Load], servers: Mapping[str, Server]) -> list[Load]:
        contexts = [served_model(server.client).get("max_model_len") for server in servers.values()]
        context = min((each for each in contexts if isinstance(each, int)), default=sys.maxsize)
        client = servers[STOCK].client
        model = next(client.model_names())

        def tokenize(body: dict[str, Any]) -> Tokens:
            self.progress("tokenizing the prompts")
            return list(client.post("/tokenize", {"model": model, **body})["tokens"])

        fitted = [load.fitted(context, tokenize) for load in loads]
        self.comparison.loads = [LoadResult(load.name, _shape(load.traffic(0)), load.was_cut) for load in fitted]
        return fitted

    def _measure(self, load: Load, result: LoadResult, servers: Mapping[str, Server], seed: int) -> None:
        sample = load.traffic(seed)
        for side, server in servers.items():
            name = f"{load.name} on {self.comparison.label(side)}"
            # The second wave joins running requests, and so meets the batch shapes that may still compile.
            self._apply(f"{name}: warm-up", sample.first(2 * sample.concurrency, _WARM_UP_TOKENS), server)
            self.progress(f"{name}: log-probabilities")
            self._ask(side, server.client, sample, result)
        for repeat in range(1, self.repeats + 1):
            traffic = load.traffic(seed + repeat)
            for side in list(servers)[:: 1 if repeat % 2 else -1]:  # so that neither always meets the warmer GPU
                name = f"{load.name} on {self.comparison.label(side)}: repeat {repeat} of {self.repeats}"
                result.repeats[side].append(self._apply(name, traffic, servers[side]))
                self.record(name, result.repeats[side][-1])

    def _apply(self, name: str, traffic: Traffic, server: Server) -> Figures:
        try:
            return self.client.apply(
                traffic, server.client, server.log_path, lambda text: self.progress(f"{name}, {text}")
            )
        except LoadFailed as error:
            raise LoadFailed(f"{name}: {error}", error.log_path) from None
        except RequestFailed as error:
            raise LoadFailed(f"{name}: {error}", server.log_path) from None

    def _ask(self, side: str, client: Client, sample: Traffic, result: LoadResult) -> None:
        """Some servers give no log-probabilities, and can still be timed."""
        asked = sample.first(min(sample.concurrency, _COMPARED_ANSWERS), _COMPARED_TOKENS)
        try:
            result.answers[side] = client.answer(asked.prompts(), min(asked.output_tokens), secrets.token_hex(8))
        except (RequestFailed, LookupError, TypeError) as error:
            result.no_answers = f"{self.comparison.label(side)} gave none: {error}"


def _shape(traffic: Traffic) -> dict[str, int]:
    """Lengths are means."""
    requests = len(traffic.own)
    return {
        "requests": requests,
        "concurrency": traffic.concurrency,
        "shared_tokens": len(traffic.shared),
        "own_tokens": round(sum(map(len, traffic.own)) / requests),
        "output_tokens": round(sum(traffic.output_tokens) / requests),
    }
