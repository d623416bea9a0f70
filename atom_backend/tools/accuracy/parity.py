"""The task `parity`: our server's error in log-probabilities, over the stock backend's on the same requests."""

import math
import random
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from atom_backend.tools.accuracy.cases import Parity
from atom_backend.tools.accuracy.clients import Client, Tokens
from atom_backend.tools.accuracy.models.files import VOCABULARY
from atom_backend.tools.accuracy.results import Check
from atom_backend.tools.accuracy.servers import Progress

# Gives the log-probabilities that each prompt's answer should have.
Judge = Callable[[Sequence[Tokens], Sequence[Tokens]], list[list[float]]]

# Tokens that follow a cached prompt. The engines send a few to the decode kernel, and many to prefill and merge.
_CONTINUATIONS = (270, 3, 270, 40)
# In nats. An fp8 cache costs a sound server up to 0.14, and one that ignored its prompt would be about 3 off.
MAX_STOCK_ERROR = 0.5


def random_prompts(lengths: Sequence[int], seed: int) -> list[Tokens]:
    import torch

    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(3, VOCABULARY, (length,), generator=generator).tolist() for length in lengths]


def continued(prompts: Sequence[Tokens]) -> list[Tokens]:
    longest = max(map(len, prompts))
    lengths = [min(longest, _CONTINUATIONS[place % len(_CONTINUATIONS)]) for place in range(len(prompts))]
    return [old + new for old, new in zip(prompts, random_prompts(lengths, seed=1), strict=True)]


def sharing(prefixes: Sequence[Tokens], requests_per_prefix: int) -> list[Tokens]:
    """The groups take turns, so that a small batch holds some of each. Each request has a few tokens of its own."""
    longest, places = max(map(len, prefixes)), range(len(prefixes) * requests_per_prefix)
    own = random_prompts([min(longest, 1 + 13 * place % 70) for place in places], seed=7)
    return [prefixes[place % len(prefixes)] + own[place] for place in places]


def mean_error(client: Client, judge: Judge, prompts: Sequence[Tokens], new_tokens: int, salt: str) -> float:
    """Over the tokens that the server itself picks, so that two servers need not pick the same. NaN counts as inf."""
    answers = client.answer(prompts, new_tokens, salt)
    judged = judge(prompts, [answer.tokens for answer in answers])
    error = fmean(
        math.nan if got is None or want is None else abs(got - want)
        for answer, wanted in zip(answers, judged, strict=True)
        for got, want in zip(answer.log_probabilities, wanted, strict=True)
    )
    return math.inf if math.isnan(error) else error


def compare(name: str, ours: float, stock: float, threshold: float) -> Check:
    if math.isinf(stock):
        return Check(name, False, "the stock backend's log-probabilities are not finite")
    if stock > MAX_STOCK_ERROR:
        detail = f"the stock backend's own error is {stock:.4f}, at most {MAX_STOCK_ERROR:g}; ours is {ours:.4f}"
        return Check(name, False, f"{detail}, and no ratio to it means anything")
    ratio = ours / stock if stock else math.inf if ours else 1.0
    detail = f"error {ours:.4f} against the stock backend's {stock:.4f}: ratio {ratio:.2f}, at most {threshold:g}"
    return Check(name, ratio <= threshold, detail, ratio)


def evaluate(
    settings: Parity, threshold: float, ours: Client, stock: Client, judge: Judge, progress: Progress
) -> Iterator[Check]:
    salt, prompts = secrets.token_hex(8), random_prompts(settings.prompt_lengths, seed=0)
    at_start = ours.totals()

    def measure(name: str, prompts: Sequence[Tokens]) -> Check:
        progress(name)
        errors = [mean_error(client, judge, prompts, settings.new_tokens, salt) for client in (ours, stock)]
        return compare(name, errors[0], errors[1], threshold)

    yield measure("concurrent requests", prompts)
    if settings.prefix_reuse:
        yield measure("after cached prefixes", continued(prompts))
    counts = ours.totals() - at_start
    if settings.prefix_reuse:
        detail = f"{counts['cached']} of {sum(settings.prompt_lengths)} repeated tokens came from the cache"
        yield Check("prefixes were reused", counts["cached"] > 0, detail)
    if settings.min_draft_acceptance is not None:
        enough = counts["drafted"] > 0 and counts["accepted"] >= settings.min_draft_acceptance * counts["drafted"]
        yield Check("drafts were verified", enough, f"{counts['accepted']} of {counts['drafted']} were accepted")

    if settings.prefix_reuse and settings.prefix_groups:
        prefixes = sorted(prompts, key=len)[-settings.prefix_groups :]
        for client in ours, stock:  # a small cache may have dropped them
            client.answer(prefixes, 1, salt)
        before = ours.totals()
        check = measure("sharing cached prefixes", sharing(prefixes, settings.requests_per_prefix))
        cached, shared = (ours.totals() - before)["cached"], settings.requests_per_prefix * sum(map(len, prefixes))
        detail = f"{check.detail}; {cached} of {shared} shared tokens came from the cache"
        yield replace(check, passed=check.passed and cached > 0, detail=detail)

    progress("requests of random lengths")  # to provoke a late compile
    draw, longest = random.Random(0), max(settings.prompt_lengths)
    lengths = [round(longest ** draw.random()) for _ in range(settings.random_requests)]
    ours.answer(random_prompts(lengths, seed=2), 4, salt)
