"""Which merge kernels are built, and when."""

import random

import pytest
import torch

from atom_backend import merge_states
from atom_backend.ops.merge.warmup import warm_up_merge
from tests.helpers.common import new_builds, run_without_interpreter
from tests.ops.merge.layouts import LAYOUTS, laid_out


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


@pytest.mark.parametrize(
    ("target", "kernels"),
    [
        pytest.param("H100", "atom_merge_hopper fp8e4nv bf16 fp8e4nv", id="H100"),
        pytest.param("Processor('A100', 'cuda', 80, 108, 166_912)", "bf16 u8 bf16 u8", id="A100, which has no e4m3"),
    ],
)
def test_warm_up_compiles_all_that_a_gpu_needs(target, kernels):
    printed = run_without_interpreter(f"""
import os, torch
from atom_backend import merge_states
from atom_backend.runtime import builds
from atom_backend.runtime.devices import H100, Processor, building_for
from atom_backend.ops.merge.warmup import warm_up_merge
from tests.ops.merge.layouts import LAYOUTS, laid_out

os.environ.pop("ATOM_KERNELS", None)
with building_for({target}):
    warm_up_merge(head_dim=192, dtype=torch.bfloat16, device=torch.device("cpu"), fp8_out=True)
    print(*(b.variant.split("/")[0] if "/" in b.variant else b.kernel for b in builds.history if b.binary))
    builds.history.clear()
    for tokens in range(1, 61):
        layout = LAYOUTS[tokens % len(LAYOUTS)]
        side = laid_out(torch.ones(tokens, 3, 192, dtype=torch.bfloat16), layout), torch.ones(tokens, 3)
        merge_states(*side, *side, tokens_with_context=tokens // 2, return_lse=tokens % 2 == 0)
        merge_states(*side, *side, out_scale=0.5)
    print(len(builds.history))
""")
    assert printed.splitlines() == [kernels, "0"]
