"""The expanded form of dense and sparse layers. Each chunk of context is folded into the output, with no merge."""

from typing import Any

import torch
import vllm._custom_ops as vllm_ops
from vllm.model_executor.layers.attention.mla_attention import _get_kv_b_proj_input_dtype

from atom_backend import mla_prefill
from atom_backend.ops.prefill.args import WholeOrParts
from atom_vllm import lora
from atom_vllm.prefill import AtomPrefill


def serves(impl: Any, prefill: Any) -> bool:
    """vLLM's own loop serves another prefill backend, and a context that the ranks must gather."""
    return isinstance(prefill.prefill_backend, AtomPrefill) and impl.dcp_world_size <= 1


def attend(
    impl: Any,
    q: torch.Tensor,
    latent: torch.Tensor,
    rope: torch.Tensor,
    cache: torch.Tensor,
    metadata: Any,
    k_scale: torch.Tensor,
    output: torch.Tensor,
    *,
    sinks: torch.Tensor | None,
    adapters: Any = None,
) -> None:
    """Takes the arguments of `impl.forward_mha`. The sinks join the new tokens' softmax, and no chunk's."""
    prefill, first = metadata.prefill, metadata.num_decode_tokens
    context = prefill.chunked_context
    out, lse = mla_prefill(
        q,
        *_expand(impl, latent, rope, adapters, slice(first, first + len(q))),
        prefill.query_start_loc,
        prefill.query_start_loc,
        scale=impl.scale,
        max_seqlen_q=prefill.max_query_len,
        sink=sinks,
        out=output.view(-1, impl.num_heads, impl.v_head_dim),
        return_lse=context is not None,
    )
    if lse is None:
        return
    for chunk in context.chunks:
        state = out[chunk.token_slice], lse[chunk.token_slice]
        tokens = None
        if adapters is not None:  # a row of context has the adapter of its request's first new token
            starts = chunk.query_start_loc + (first + chunk.token_slice.start)
            tokens = starts[chunk.token_to_seq[: chunk.num_context_tokens]]
        mla_prefill(
            q[chunk.token_slice],
            *_expand(impl, *_gather(impl, chunk, prefill, cache, k_scale), adapters, tokens),
            chunk.query_start_loc,
            chunk.cu_seq_lens,
            scale=impl.scale,
            causal=False,
            max_seqlen_q=chunk.max_query_len,
            state=state,
            out=state[0],
            out_lse=state[1],
        )


def _gather(
    impl: Any, chunk: Any, prefill: Any, cache: torch.Tensor, k_scale: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """A chunk of the paged context, as latent [tokens, rank] and rope [tokens, 1, rope] in the model's dtype."""
    workspace, table = prefill.chunked_context.workspace, prefill.block_table[chunk.request_slice]
    rows = workspace[: chunk.num_context_tokens]
    if impl.kv_cache_dtype == "fp8_ds_mla":
        vllm_ops.cp_gather_and_upconvert_fp8_kv_cache(
            src_cache=cache,
            dst=rows,
            block_table=table,
            workspace_starts=chunk.cu_seq_lens,
            batch_size=len(table),
            seq_starts=chunk.starts,
        )
    else:
        vllm_ops.gather_and_maybe_dequant_cache(
            src_cache=cache,
            dst=workspace,
            block_table=table,
            cu_seq_lens=chunk.cu_seq_lens,
            token_to_seq=chunk.token_to_seq,
            num_tokens=chunk.num_context_tokens,
            kv_cache_dtype=impl.kv_cache_dtype,
            scale=k_scale,
            seq_starts=chunk.starts,
        )
    latent, rope = rows.split([impl.kv_lora_rank, impl.qk_rope_head_dim], -1)
    input_dtype = _get_kv_b_proj_input_dtype(impl.kv_b_proj, use_fp8_prefill=False)
    return latent.to(input_dtype or latent.dtype), rope.unsqueeze(1)


def _expand(
    impl: Any, latent: torch.Tensor, rope: torch.Tensor, adapters: Any, tokens: Any
) -> tuple[WholeOrParts, torch.Tensor]:
    """Each head's keys and values. `tokens` are those of the batch whose adapters the rows get."""
    both = impl.kv_b_proj(latent)[0]
    if adapters is not None:
        lora.add_adapters(adapters, latent, both, tokens)
    both = both.view(-1, impl.num_heads, impl.qk_nope_head_dim + impl.v_head_dim)
    k_nope, v = both.split([impl.qk_nope_head_dim, impl.v_head_dim], -1)
    return (k_nope, rope), v
