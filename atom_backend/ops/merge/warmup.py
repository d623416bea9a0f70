"""Builds every merge kernel that a model can need."""

import torch

from atom_backend.ops.merge.api import merge_states
from atom_backend.runtime.devices import processor_of, tiers_unannounced
from atom_backend.runtime.platforms import fp8_dtype
from atom_backend.runtime.strides import rows_in_both_layouts


@tiers_unannounced()
def warm_up_merge(*, head_dim: int, dtype: torch.dtype, device: torch.device, fp8_out: bool = False) -> None:
    """`fp8_out` adds the kernels that write the platform's e4m3."""
    fp8 = fp8_dtype(processor_of(device))
    lse = torch.empty(0, 1, dtype=torch.float32, device=device)
    for rows in rows_in_both_layouts(head_dim, dtype, device):
        merge_states(rows, lse, rows, lse, out=rows)
        if fp8_out:
            out, _ = rows_in_both_layouts(head_dim, fp8, device)
            merge_states(rows, lse, rows, lse, out=out, out_scale=1.0)
