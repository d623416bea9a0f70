"""Builds every sparse kernel that a model's calls can need, so that none compiles during a request."""

import functools

import torch

from atom_backend.ops.sparse.api import sparse_mla
from atom_backend.ops.sparse.args import TILE_KEYS
from atom_backend.ops.sparse.formats import FORMATS, PACKINGS
from atom_backend.ops.sparse.hopper.long_calls import least_long_tiles
from atom_backend.ops.sparse.hopper.sliding.teams import sure_team_tokens
from atom_backend.ops.sparse.hopper.unpacking import least_tokens
from atom_backend.runtime.checks import check_choice
from atom_backend.runtime.devices import hopper_tier_allowed, processor_of, tiers_unannounced


@tiers_unannounced()
def warm_up_sparse(
    device: torch.device,
    *,
    heads: int,
    dtype: torch.dtype,
    kv_format: str = "plain",
    kv_dtype: torch.dtype | None = None,
    kv_lora_rank: int = 512,
    rope_dim: int = 64,
    sliding: bool = False,
) -> None:
    """`dtype` is the queries'. `kv_dtype` (by default the same) and `rope_dim` describe a plain cache only.

    `extra`, `lengths`, `sink`, `kv_scale`, `batch_invariant`, `prefill` and every page size are covered, and `sliding`
    on request.
    """
    if packing := PACKINGS.get(FORMATS[check_choice("kv_format", kv_format, tuple(FORMATS))]):
        rope_dim = packing.rope
        kv_cache = torch.empty(1, 2, packing.token_bytes, dtype=torch.uint8, device=device)
    else:
        kv_cache = torch.empty(1, 2, kv_lora_rank + rope_dim, dtype=kv_dtype or dtype, device=device)
    q = torch.zeros(1, heads, kv_lora_rank + rope_dim, dtype=dtype, device=device)
    indices = torch.full((1, 128), -1, dtype=torch.int32, device=device)
    attend = functools.partial(
        sparse_mla, kv_cache=kv_cache, indices=indices, scale=1.0, kv_format=kv_format, kv_lora_rank=kv_lora_rank
    )

    def attend_short_and_long(tokens: int, sliding: bool = False) -> None:
        for tiles in 2, least_long_tiles(tokens, heads, processor_of(device).sm_count):
            picks = indices.new_full((1, tiles * TILE_KEYS), -1)
            attend(q.expand(tokens, -1, -1), indices=picks.expand(tokens, -1), sliding=sliding)

    out, _ = attend(q)
    attend(q, batch_invariant=True)  # which takes the tiles and the main loop of a large batch
    if kv_cache.element_size() == 1 and hopper_tier_allowed(processor_of(device)):  # a prefill may unpack its keys
        attend_short_and_long(least_tokens(heads))
    if sliding and hopper_tier_allowed(processor_of(device)):
        attend_short_and_long(sure_team_tokens(heads, processor_of(device).sm_count), sliding=True)
    # A strided input selects the general variant of the first kernel only; a strided output, that of both.
    attend(q.repeat(1, 1, 2)[..., ::2])
    attend(q, out=out.repeat(1, 1, 2)[..., ::2])
