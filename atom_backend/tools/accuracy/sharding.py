"""Whether the ranks divide a long prefill's rows among them, by the grids of their top-k launches."""

import re
from collections.abc import Sequence

from atom_backend.tools.accuracy.cases import SHARDED_PROMPT_TOKENS
from atom_backend.tools.accuracy.clients import Tokens
from atom_backend.tools.accuracy.models.sparse_configs import CONFIGS
from atom_backend.tools.accuracy.parity import random_prompts
from atom_backend.tools.accuracy.profiles import Launch
from atom_backend.tools.accuracy.results import Check

NAME = "the prefill was sharded"
# Cached before the profile. Where top-k keeps every key, an engine scores no rows, or all of them on every rank.
HEAD_TOKENS = SHARDED_PROMPT_TOKENS // 2
_CHUNK_TOKENS = 2048
_OUR_SCORING = re.compile(r"atom_indexer_(hopper|portable)\b")
_TOLERANCE = 0.2  # of a rank's share; every rank also scores the few rows of the decodes


def long_prompt(longest: int) -> Tokens:
    """Its last chunk is long enough to be sharded, and its length is odd. Top-k gives such a row one block."""
    return random_prompts([min(longest, 4 * SHARDED_PROMPT_TOKENS) // _CHUNK_TOKENS * _CHUNK_TOKENS - 1], seed=5)[0]


def scoring_layers(model: str) -> int:
    config = CONFIGS[model]
    if "compress_ratios" in config:
        return int(config["compress_ratios"].count(4))
    return int(config.get("index_topk_pattern", "F" * config["num_hidden_layers"]).count("F"))


def _scored_rows(launches: Sequence[Launch], our_indexer: bool) -> int:
    """Our Hopper scorer's grid is always the SM count, so the top-k launch that follows a scorer gives its rows."""
    rows, has_scores = 0, not our_indexer
    for kernel, grid in launches:
        if _OUR_SCORING.match(kernel):
            has_scores = True
        elif has_scores and kernel.startswith("atom_topk"):
            rows, has_scores = rows + sum(grid[:1]), not our_indexer
    return rows


def judge_sharding(ranks: Sequence[Sequence[Launch]], tokens: int, layers: int, *, our_indexer: bool) -> Check:
    """`tokens` were prefilled, and each of `layers` has an indexer."""
    scored = [_scored_rows(rank, our_indexer) for rank in ranks]
    rows = tokens * layers
    passed = all(abs(count * len(ranks) - rows) <= _TOLERANCE * rows for count in scored)
    counts = ", ".join(f"rank {rank} scored {count} ({count / rows:.0%})" for rank, count in enumerate(scored))
    return Check(NAME, passed, f"of {rows} rows ({tokens} tokens in {layers} layers), {counts}")
