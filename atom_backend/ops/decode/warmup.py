"""Builds every decode kernel that a plan's calls can need, so that none compiles during a request."""

import torch

from atom_backend.ops.decode.api import mla_decode
from atom_backend.ops.decode.plan import DecodePlan


def warm_up_decode(plan: DecodePlan, *, dtype: torch.dtype, rope_dim: int) -> None:
    """`dtype` is the queries', and fp8 implies fp8 arithmetic. The plan is left scheduled for one empty request."""
    device, latent = plan.state.device, plan.state.kv_lora_rank
    seq_lens = torch.zeros(1, dtype=torch.int32, device=device)
    kv_cache = torch.empty(1, 1, latent + rope_dim, dtype=plan.state.kv_dtype, device=device)
    q = torch.empty(1, plan.state.heads, latent + rope_dim, dtype=dtype, device=device)
    strided_q = q.new_empty(1, plan.state.heads, 2 * (latent + rope_dim))[..., ::2]
    plan.update(seq_lens, seqlen_q=1)

    def decode(q: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
        inputs = q, kv_cache, seq_lens[None], seq_lens
        return mla_decode(*inputs, scale=1.0, kv_lora_rank=latent, fp8_arithmetic=True, plan=plan, out=out)[0]

    out = decode(q, None)
    # A strided input selects the general variant of the first kernel only; a strided output, that of both.
    decode(strided_q, out)
    decode(q, out.new_empty(1, plan.state.heads, 2 * latent)[..., ::2])
