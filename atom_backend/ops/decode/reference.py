"""What `mla_decode` computes, in plain PyTorch and float64. It checks results and never serves."""

import torch

from atom_backend.kernels.triton_math import LARGEST_SINK


def decode_reference(
    q: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
    kv_cache: torch.Tensor,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    *,
    scale: float,
    kv_lora_rank: int = 512,
    cu_seqlens_q: torch.Tensor | None = None,
    table_rows: torch.Tensor | None = None,
    causal: bool = True,
    sink: torch.Tensor | None = None,
    q_scale: float | torch.Tensor | None = None,
    kv_scale: float | torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    queries = q.double() if isinstance(q, torch.Tensor) else torch.cat([part.double() for part in q], dim=-1)
    queries = queries * (1.0 if q_scale is None else float(q_scale))
    (tokens, heads, _), device, page_size = queries.shape, queries.device, kv_cache.shape[1]
    requests = len(seq_lens)
    if cu_seqlens_q is None:
        starts = [request * tokens // max(requests, 1) for request in range(requests + 1)]
    else:
        starts = cu_seqlens_q.clamp(0, tokens).tolist()
    rows = range(requests) if table_rows is None else table_rows.tolist()

    out = queries.new_zeros(tokens, heads, kv_lora_rank)
    lse = queries.new_full((tokens, heads), -torch.inf)
    if sink is not None:
        lse[:] = sink.double().clamp(max=LARGEST_SINK.value)
    for row, length, start, end in zip(rows, seq_lens.tolist(), starts[:-1], starts[1:], strict=True):
        if length <= 0 or end <= start:
            continue
        positions = torch.arange(length, device=device)
        keys = kv_cache[block_table[row, positions // page_size].long(), positions % page_size].double()
        keys *= 1.0 if kv_scale is None else float(kv_scale)
        logits = queries[start:end] @ keys.T * scale  # [new tokens, heads, keys]
        if causal:
            own_positions = torch.arange(length - (end - start), length, device=device)
            logits.masked_fill_(positions > own_positions[:, None, None], -torch.inf)
        lse[start:end] = torch.logaddexp(lse[start:end], logits.logsumexp(dim=-1))
        weights = (logits - lse[start:end, :, None].nan_to_num(neginf=0.0)).exp()
        out[start:end] = weights @ keys[:, :kv_lora_rank]
    return out, lse
