"""Builds every prefill kernel that a model can need."""

import torch

from atom_backend.ops.prefill.api import mla_prefill
from atom_backend.runtime.devices import tiers_unannounced
from atom_backend.runtime.strides import rows_in_both_layouts


@tiers_unannounced()
def warm_up_prefill(*, qk_dim: int, v_dim: int, dtype: torch.dtype, device: torch.device, rope_dim: int = 0) -> None:
    """For q and k whole, and as pairs whose second parts have `rope_dim` columns."""
    offsets = torch.empty(1, dtype=torch.int32, device=device)  # never read: there are no tokens
    v, _ = rows_in_both_layouts(v_dim, dtype, device)
    for q in rows_in_both_layouts(qk_dim, dtype, device):
        mla_prefill(q, q, v, offsets, offsets, scale=1.0, out=v)
        if rope_dim:
            mla_prefill(q, (q[..., :-rope_dim], q[..., -rope_dim:]), v, offsets, offsets, scale=1.0, out=v)
