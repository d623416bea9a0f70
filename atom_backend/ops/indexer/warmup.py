"""Builds every scoring kernel that a model's calls can need. The selection's come from `warm_up_topk`, in float32."""

import torch

from atom_backend.ops.indexer.api import index_topk, tier_for
from atom_backend.ops.indexer.args import HEAD_DIM, KEY_BYTES
from atom_backend.ops.indexer.hopper.launch import query_lengths_of_variants
from atom_backend.runtime.devices import processor_of, tiers_unannounced
from atom_backend.runtime.platforms import fp8_dtype


@tiers_unannounced()
def warm_up_indexer(device: torch.device, *, heads: int, k: int) -> None:
    """Every page size, layout and optional argument is covered."""
    spaced = torch.zeros(1, heads, 2 * HEAD_DIM, dtype=torch.uint8, device=device).view(fp8_dtype(processor_of(device)))
    weights = torch.zeros(1, heads, dtype=torch.float32, device=device)
    k_cache = torch.zeros(1, 64, KEY_BYTES, dtype=torch.uint8, device=device)
    block_table = torch.zeros(1, 1, dtype=torch.int32, device=device)
    scores_out = torch.empty(1, k, dtype=torch.float32, device=device)
    for q in spaced[..., :HEAD_DIM], spaced[..., ::2]:  # a strided q selects the general variant
        # Only the portable tier takes pages of 32 keys.
        index_topk(q, weights, k_cache[:, :32], block_table, block_table[0], k, scores_out=scores_out)
    if tier_for(processor_of(device), heads) == "Hopper":
        for tokens in query_lengths_of_variants(heads):
            q, lengths = spaced[..., :HEAD_DIM].expand(tokens, -1, -1), block_table.new_zeros(tokens)
            index_topk(q, weights.expand(tokens, -1), k_cache, block_table, lengths, k)
