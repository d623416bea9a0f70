"""Builds every top-k kernel that a model can need."""

import torch

from atom_backend.ops.topk.api import topk_transform
from atom_backend.ops.topk.hopper import launch as hopper
from atom_backend.runtime.devices import hopper_tier_allowed, only_building, processor_of, tiers_unannounced


@tiers_unannounced()
def warm_up_topk(*, k: int, dtype: torch.dtype, device: torch.device) -> None:
    """`dtype` is that of the scores."""
    strided = torch.empty_strided((0, 2), (4, 2), dtype=dtype, device=device)  # goes to the portable kernel everywhere
    topk_transform(strided, torch.empty(0, dtype=torch.int32, device=device), k)
    if hopper_tier_allowed(processor_of(device)):
        for variant in hopper.variants_for(k):
            hopper.kernel_for(variant, dtype, strided.device, only_building())
