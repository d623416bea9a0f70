"""The log names the tiers that real calls take."""

import logging

import torch

from atom_backend import topk_transform
from atom_backend.ops.topk.warmup import warm_up_topk
from atom_backend.runtime import devices


def test_a_warm_up_names_no_tier_and_leaves_the_line_to_the_first_call(device, caplog):
    device = torch.device(device)
    devices._log_tier.cache_clear()
    with caplog.at_level(logging.INFO, "atom_backend"):
        warm_up_topk(k=4, dtype=torch.float32, device=device)
        assert "runs on the" not in caplog.text
        strided = torch.randn(1, 18, device=device)[:, ::2]
        for _ in range(2):
            topk_transform(strided, torch.full((1,), 9, dtype=torch.int32, device=device), 4)
    assert caplog.text.count("topk_transform runs on the portable kernels") == 1
