"""Which of the indexer's kernels are built, and when."""

import pytest
import torch

from atom_backend import index_topk
from atom_backend.ops.indexer.warmup import warm_up_indexer
from atom_backend.ops.topk.warmup import warm_up_topk
from tests.helpers.common import new_builds, run_without_interpreter
from tests.helpers.selection import in_full
from tests.ops.indexer.batches import picks_and_scores, random_batch


@pytest.mark.parametrize("heads", [64, in_full(16), in_full(32)])
def test_nothing_is_built_after_warm_up(device, tier, heads):
    warm_up_indexer(device, heads=heads, k=32)
    warm_up_topk(k=32, dtype=torch.float32, device=device)
    shapes = [([1], [1], 64), ([17, 16], [2, 2], 1)]
    if device.type == "cuda":
        shapes += [([40_000] * 3, [new] * 3, 64) for new in (1, 2, 3, 4, 6, 16, 17)] + [([9000, 5], [4099, 1], 256)]
    with new_builds() as built:
        for contexts, new_tokens, keys_per_page in shapes:
            batch = random_batch(contexts, new_tokens, device, heads, keys_per_page=keys_per_page)
            picks_and_scores(batch, page_table=batch["block_table"], page_size=keys_per_page, max_length=contexts[0])
            if len(set(new_tokens)) == 1:
                index_topk(**batch | {"cu_seqlens_q": None})
    assert built == []


@pytest.mark.parametrize("platform", ["sm_80", in_full("sm_89"), in_full("gfx942")])
def test_builds_without_fp8_hardware_and_within_shared_memory(platform):
    printed = run_without_interpreter(f"""
import torch
from atom_backend.ops.indexer.warmup import warm_up_indexer
from atom_backend.runtime import builds
from atom_backend.runtime.devices import building_for
from atom_backend.runtime.platforms import PLATFORMS

with building_for(PLATFORMS["{platform}"]):
    warm_up_indexer(torch.device("cpu"), heads=64, k=2048)
least = min(each.shared_bytes for each in PLATFORMS.values())
print(*(build.kernel for build in builds.history if build.binary and build.shared_bytes <= least))
""")
    assert sorted(printed.split()) == [
        "atom_indexer_picked_scores",
        *["atom_indexer_portable"] * 2,
        "atom_topk_portable",
    ]
