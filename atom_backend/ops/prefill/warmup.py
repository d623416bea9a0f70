"""Builds every prefill kernel that a model can need."""

import torch

from atom_backend.ops.prefill.api import mla_prefill
from atom_backend.runtime.strides import rows_in_both_layouts


def warm_up_prefill(*, qk_dim: int, v_dim: int, dtype: torch.dtype, device: torch.device) -> None:
    offsets = torch.empty(1, dtype=torch.int32, device=device)  # never read: there are no tokens
    v, _ = rows_in_both_layouts(v_dim, dtype, device)
    for q in rows_in_both_layouts(qk_dim, dtype, device):
        mla_prefill(q, q, v, offsets, offsets, scale=1.0, out=v)
