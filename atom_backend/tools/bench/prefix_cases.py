"""The shapes and inputs of the `shared_prefix` benchmark: batches whose requests begin with the same pages."""

import itertools
import random
from dataclasses import dataclass

import torch

from atom_backend.tools.bench.decode_cases import KV_DTYPES, WIDTH, DecodeCase
from atom_backend.tools.bench.op import COUNT, match_case

_NAME = (
    rf"(?P<format>{'|'.join(KV_DTYPES)}) h(?P<heads>{COUNT}) q(?P<seqlen_q>{COUNT}) (?:forest(?P<seed>[0-9]+)|"
    rf"(?P<groups>{COUNT})x(?P<members>{COUNT})(?: system(?P<system>{COUNT}))? prefix(?P<prefix>[0-9]+) "
    rf"own(?P<own>{COUNT}))(?: page(?P<page_size>{COUNT}))?"
)
_FORM = (
    "'bf16|fp16|fp8 hHEADS qTOKENS BATCH [pageSIZE]', where BATCH is forestSEED or "
    "'GROUPSxMEMBERS [systemTOKENS] prefixTOKENS ownTOKENS'"
)
_MOST_REQUESTS = 4096

# A request's keys, as runs of (name, tokens). Runs of one name are the same pages.
_Path = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class PrefixCase(DecodeCase):
    paths: tuple[_Path, ...]

    @property
    def nbytes(self) -> float:
        repeated = sum(self.lengths) - sum(dict(itertools.chain(*self.paths)).values())
        return super().nbytes - repeated * WIDTH * KV_DTYPES[self.kv_format].itemsize

    @property
    def groups(self) -> tuple[str, ...]:
        return (f"{self.kv_format}, {'up to' if self.heads <= 32 else 'over'} 32 heads",)

    def _page_numbers(self, device: torch.device) -> tuple[torch.Tensor, int]:
        pages = {name: -(-tokens // self.page_size) for name, tokens in itertools.chain(*self.paths)}
        numbers = dict(zip(pages, torch.arange(sum(pages.values())).split(list(pages.values())), strict=True))
        rows = [torch.cat([numbers[name] for name, _ in path]) for path in self.paths]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(device), sum(pages.values())


def _forest(seed: int) -> list[list[tuple[int, int]]]:
    """A batch like an agent service's: a few system prompts, documents that some requests share, and strangers."""
    draw, names = random.Random(seed), itertools.count()

    def run(least_log2: float, most_log2: float) -> tuple[int, int]:
        return next(names), round(2 ** draw.uniform(least_log2, most_log2))

    requests, systems = round(2 ** draw.uniform(2, 7.5)), [[run(8, 15)] for _ in range(draw.randint(1, 4))]
    documents = [[*draw.choice(systems), run(9, 15)] for _ in range(draw.randint(1, max(requests // 3, 1)))]
    kinds: list[list[list[tuple[int, int]]]] = [[[]], systems, documents]
    weights = [draw.random() / 2, draw.random(), draw.random()]
    return [[*draw.choice(draw.choices(kinds, weights)[0]), run(6, 13)] for _ in range(requests)]


def parse_shared_prefix(name: str) -> PrefixCase:
    match = match_case(_NAME, name, _FORM)
    seqlen_q, page_size = int(match["seqlen_q"]), int(match["page_size"] or 64)
    if match["seed"]:
        runs = _forest(int(match["seed"]))
    else:
        groups, own = int(match["groups"]), int(match["own"])
        if (requests := groups * int(match["members"])) > _MOST_REQUESTS:
            raise ValueError(f"it has {requests} requests; supported: up to {_MOST_REQUESTS}")
        system, prefix = int(match["system"] or 0), int(match["prefix"])
        runs = [[(-1, system), (each % groups, prefix), (groups + each, own)] for each in range(requests)]
    if (shortest := min(own for *_, (_, own) in runs)) < seqlen_q:
        raise ValueError(f"{shortest} tokens of its own cannot include {seqlen_q} query tokens")
    # Only whole pages are shared.
    paths = tuple((*((name, size - size % page_size) for name, size in shared), own) for *shared, own in runs)
    lengths = tuple(sum(tokens for _, tokens in path) for path in paths)
    return PrefixCase(match["format"], int(match["heads"]), seqlen_q, lengths, page_size, paths)
