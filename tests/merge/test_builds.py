"""Which merge kernels are built, and when. Each test has a head size of its own, so that it starts cold."""

import random

import torch

from atom_backend import merge_states
from atom_backend.merge.warmup import warm_up_merge
from tests.merge.layouts import LAYOUTS, laid_out
from tests.support import new_builds, run_without_interpreter


def test_token_counts_share_at_most_two_kernels(device):
    draw = random.Random(0)
    rows = torch.randn(4099, 1, 48, dtype=torch.float16, device=device)
    lse = torch.randn(1, 4099, device=device).T
    with new_builds() as built:
        for tokens in [1, 16, *(draw.randint(1, 4099) for _ in range(58))]:
            side, count = (rows[-tokens:], lse[-tokens:]), draw.choice([None, 0, 1, tokens // 2, tokens])
            for return_lse in (True, False):
                merge_states(*side, *side, tokens_with_context=count, return_lse=return_lse)
    assert 1 <= len(built) <= 2


def test_nothing_is_built_after_warm_up(device):
    with new_builds() as warmed:
        warm_up_merge(head_dim=96, dtype=torch.bfloat16, device=device, fp8_out=True)
    assert len(warmed) == 4
    with new_builds() as built:
        for tokens, heads, layout in zip((4099, 1, 2, 16, 17), (1, 1, 5, 16, 12), LAYOUTS, strict=True):
            rows = laid_out(torch.randn(tokens, heads, 96, dtype=torch.bfloat16, device=device), layout)
            lse = laid_out(torch.randn(tokens, heads, device=device), layout)
            for out_scale in (None, 0.5, torch.ones((), device=device)):
                merge_states(rows, lse, rows, lse, out_scale=out_scale)
    assert built == []


def test_builds_for_hopper_and_for_ampere_which_has_no_e4m3():
    printed = run_without_interpreter("""
import torch
from atom_backend._runtime import builds
from atom_backend._runtime.devices import H100, Processor, building_for
from atom_backend.merge.warmup import warm_up_merge

for target in (H100, Processor("A100", "cuda", 80, 108, 166_912)):
    with building_for(target):
        warm_up_merge(head_dim=192, dtype=torch.bfloat16, device=torch.device("cpu"), fp8_out=True)
print(*(build.variant.split("/")[0] for build in builds.history if build.binary))
""")
    assert printed.split() == ["bf16", "fp8e4nv"] * 2 + ["bf16", "u8"] * 2
