"""Builds decode inputs whose requests share pages, and plans that bundle them whenever they can."""

import itertools
import math
import random

import torch

from atom_backend import DecodePlan
from atom_backend.ops.decode.reference import decode_reference
from atom_backend.ops.decode.tuning.table import SharingCosts
from tests.helpers.common import assert_attention_close
from tests.ops.decode.batches import decode, ints

FREE = SharingCosts(tile_cost=0.01, step_cost=0, slack=0.15)


def forest(paths, device, *, heads=16, new_tokens=1, page_size=64, dtype=torch.float16, kv_dtype=None, latent=256):
    """A path is a request's keys, as (name, tokens) for each run. Runs of one name lie in the same pages.

    Every run but the last must fill its pages. `new_tokens` is one count, or a list. Unused slots hold NaN.
    """
    tokens_of = {}
    for name, tokens in itertools.chain(*paths):
        tokens_of[name] = max(tokens, tokens_of.get(name, 0))
    counts = [math.ceil(tokens / page_size) for tokens in tokens_of.values()]
    pages_of = dict(zip(tokens_of, (torch.randperm(sum(counts)) + 1).split(counts), strict=True))
    cache = torch.full((sum(counts) + 1, page_size, latent + 64), math.nan)
    for name, tokens in tokens_of.items():
        place = torch.arange(tokens)
        cache[pages_of[name][place // page_size], place % page_size] = torch.randn(tokens, latent + 64)
    rows = [torch.cat([pages_of[name][: math.ceil(tokens / page_size)] for name, tokens in path]) for path in paths]
    ragged = isinstance(new_tokens, list)
    batch = {
        "q": torch.randn(sum(new_tokens) if ragged else new_tokens * len(paths), heads, latent + 64).to(device, dtype),
        "kv_cache": cache.to(device).to(kv_dtype or dtype),
        "block_table": torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).int().to(device),
        "seq_lens": ints([sum(tokens for _, tokens in path) for path in paths], device),
        "scale": 2 * (latent + 64) ** -0.5,
        "kv_lora_rank": latent,
    }
    return batch | ({"cu_seqlens_q": ints([0, *itertools.accumulate(new_tokens)], device)} if ragged else {})


def random_paths(draw: random.Random, requests, page_size, most_tokens, least_own=1):
    """A tree of up to three levels, in shuffled order, with strangers."""
    names = itertools.count()

    def shared():
        return next(names), draw.randint(1, max(most_tokens // page_size, 1)) * page_size

    stems = [[], [shared()]]
    for _ in range(requests // 2):
        stems.append([*draw.choice([stem for stem in stems if len(stem) < 3]), shared()])
    return [[*draw.choice(stems), (next(names), draw.randint(least_own, most_tokens))] for _ in range(requests)]


def sharing_plan(batch, *, max_seqlen_q=None, costs=FREE, **settings):
    q, offsets, requests = batch["q"], batch.get("cu_seqlens_q"), len(batch["seq_lens"])
    plan = DecodePlan(
        max_requests=requests,
        max_seqlen_q=max_seqlen_q or (len(q) // requests if offsets is None else int(offsets.diff().max())),
        heads=q.shape[1],
        device=q.device,
        kv_lora_rank=batch["kv_lora_rank"],
        kv_dtype=batch["kv_cache"].dtype,
        share_prefixes=True,
        allocate_workspace=lambda size: torch.full((size,), 255, dtype=torch.uint8, device=q.device),
        **settings,
    )
    if costs and plan.state.bundler:
        plan.state.bundler.costs = costs
    update(plan, batch)
    return plan


def update(plan, batch):
    offsets = batch.get("cu_seqlens_q")
    plan.update(
        batch["seq_lens"],
        cu_seqlens_q=offsets,
        seqlen_q=len(batch["q"]) // len(batch["seq_lens"]) if offsets is None else None,
        block_table=batch["block_table"],
        page_size=batch["kv_cache"].shape[1],
        table_rows=batch.get("table_rows"),
    )


def bundles_of(plan, requests):
    """Each bundle's requests and its tiles, or None if the step is not bundled."""
    bundler = plan.state.bundler
    if bundler is None or not int(plan.state.boundaries[0, 5]):
        return None
    bundles = []
    for (request, _, first_tile, _), keys in zip(bundler.members[:requests].tolist(), bundler.bundle_lens.tolist()):  # noqa: B905
        if first_tile == 0:
            bundles.append((set(), keys // 64))
        bundles[-1][0].add(request)
    return bundles


def assert_shared_matches_reference(batch, **settings):
    """Returns the bundles."""
    plan = sharing_plan(batch, **settings)
    assert_attention_close(*decode(batch, plan=plan), *decode_reference(**batch))
    return bundles_of(plan, len(batch["seq_lens"]))
