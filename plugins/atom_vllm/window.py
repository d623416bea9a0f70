"""The attention of V4 and V4.1: one softmax over a window of tokens, picks from a compressed cache, and a sink."""

from typing import Any

import torch

from atom_backend import sparse_mla
from atom_vllm import memory

WINDOW_METADATA = {
    "vllm.v1.attention.backends.mla.sparse_swa:DeepseekSparseSWAMetadata": (
        "num_decode_tokens num_prefill_tokens is_valid_token token_to_req_indices"
        " decode_swa_indices decode_swa_lens prefill_swa_indices prefill_swa_lens"
    )
}


def attend_window(
    layer: Any,
    q: torch.Tensor,
    output: torch.Tensor,
    window: Any,
    compressed: tuple[torch.Tensor, torch.Tensor, torch.Tensor] | None,
    *,
    has_picks: bool,
) -> None:
    """`window` is the window's metadata. `compressed` is a cache, [tokens, k] slots, and how many of a row count.

    The keys slide from token to token in a prompt, unless an indexer picked some. Draft blocks count as decodes.
    """
    decodes, heads = window.num_decode_tokens, slice(layer.n_local_heads)
    prompts = slice(decodes, decodes + window.num_prefill_tokens)
    for rows, slots, counts, prefill in (
        (slice(0, decodes), window.decode_swa_indices, window.decode_swa_lens, False),
        (prompts, window.prefill_swa_indices, window.prefill_swa_lens, True),
    ):
        if rows.stop > rows.start:
            sparse_mla(
                q[rows, heads],
                layer.swa_cache_layer.kv_cache,
                slots.squeeze(1),
                scale=layer.scale,
                kv_format="deepseek_v4",
                lengths=counts,
                extra=None if compressed is None else (compressed[0], compressed[1][rows], compressed[2][rows]),
                sink=layer.attn_sink[heads],
                prefill=prefill,
                sliding=prefill and not has_picks,
                workspace=memory.workspace(q.device),
                out=output[rows, heads],
                return_lse=False,
            )
