"""What `sparse_mla` computes, in plain PyTorch and float64. It checks results and never serves."""

import torch

from atom_backend.kernels.triton_math import LARGEST_SINK
from atom_backend.ops.sparse.formats import FORMATS, KvFormat, unpack

_Picks = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]
_KEYS_AT_ONCE = 2**16


def _gather(picks: _Picks, tokens: slice, layout: KvFormat) -> tuple[torch.Tensor, torch.Tensor]:
    """The keys `[tokens, k, width]`, with zeros for those that are skipped, and which ones count."""
    cache, indices, lengths = picks[0], picks[1][tokens].long(), picks[2]
    pages, page_size, _ = cache.shape
    seen = (indices >= 0) & (indices < pages * page_size)
    if lengths is not None:
        seen &= torch.arange(indices.shape[1], device=indices.device) < lengths[tokens, None]
    slots = indices[seen]
    if layout == KvFormat.PLAIN:
        rows = cache[slots // page_size, slots % page_size].double()
    else:
        rows = unpack(cache, layout, slots)
    keys = rows.new_zeros(*indices.shape, rows.shape[1])
    keys[seen] = rows
    return keys, seen


def sparse_reference(
    q: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
    kv_cache: torch.Tensor,
    indices: torch.Tensor,
    *,
    scale: float,
    kv_format: str = "plain",
    kv_lora_rank: int = 512,
    lengths: torch.Tensor | None = None,
    extra: _Picks | None = None,
    sink: torch.Tensor | None = None,
    kv_scale: float | torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    q = q if isinstance(q, torch.Tensor) else torch.cat(list(q), dim=-1)
    sources = [(kv_cache, indices, lengths), *([] if extra is None else [extra])]
    out = q.new_empty(*q.shape[:2], kv_lora_rank, dtype=torch.float64)
    lse = out.new_full(q.shape[:2], -torch.inf)
    if sink is not None:
        lse[:] = sink.double().clamp(max=LARGEST_SINK.value)
    step = max(_KEYS_AT_ONCE // max(sum(source[1].shape[1] for source in sources), 1), 1)
    for tokens in (slice(start, start + step) for start in range(0, len(q), step)):
        gathered = [_gather(source, tokens, FORMATS[kv_format]) for source in sources]
        keys, seen = (torch.cat(parts, dim=1) for parts in zip(*gathered, strict=True))
        keys *= 1.0 if kv_scale is None else float(kv_scale)
        logits = (q[tokens].double() @ keys.mT * scale).masked_fill(~seen[:, None], -torch.inf)  # [tokens, heads, keys]
        lse[tokens] = torch.logaddexp(lse[tokens], logits.logsumexp(dim=-1))
        out[tokens] = (logits - lse[tokens, :, None].nan_to_num(neginf=0.0)).exp() @ keys[..., :kv_lora_rank]
    return out, lse
