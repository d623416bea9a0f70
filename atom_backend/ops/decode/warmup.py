"""Builds every decode kernel that a plan's calls can need, so that none compiles during a request."""

import torch

from atom_backend.ops.decode.api import mla_decode
from atom_backend.ops.decode.plan import DecodePlan
from atom_backend.runtime.devices import tiers_unannounced


@tiers_unannounced()
def warm_up_decode(plan: DecodePlan, *, dtype: torch.dtype, rope_dim: int) -> None:
    """`dtype` is the queries', and fp8 implies fp8 arithmetic. The plan is left scheduled for one empty request."""
    state = plan.state
    device, latent = state.device, state.kv_lora_rank
    kv_cache = torch.empty(1, 1, latent + rope_dim, dtype=state.kv_dtype, device=device)

    def decode(q: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
        seq_lens = torch.zeros(len(q), dtype=torch.int32, device=device)
        plan.update(seq_lens, seqlen_q=1, block_table=seq_lens[:, None], page_size=1)
        inputs = q, kv_cache, seq_lens[:, None], seq_lens
        return mla_decode(*inputs, scale=1.0, kv_lora_rank=latent, fp8_arithmetic=True, plan=plan, out=out)[0]

    q = torch.empty(1, state.heads, latent + rope_dim, dtype=dtype, device=device)
    if state.bundler and state.max_requests > 1:  # a lone request takes kernels that cannot share
        decode(q.repeat(2, 1, 1), None)
    out = decode(q, None)
    # A strided input selects the general variant of the first kernel only; a strided output, that of both.
    decode(q.new_empty(1, state.heads, 2 * (latent + rope_dim))[..., ::2], out)
    decode(q, out.new_empty(1, state.heads, 2 * latent)[..., ::2])
