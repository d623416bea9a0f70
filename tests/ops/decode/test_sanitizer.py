"""Small cases under NVIDIA's compute-sanitizer."""

import random

import torch

from tests.helpers.sanitizer import UNDER_EACH_TOOL, assert_runs_clean
from tests.ops.decode.batches import assert_matches_reference, assert_near_in_fp8, random_batch
from tests.ops.decode.forests import assert_shared_matches_reference, forest, random_paths

pytestmark = UNDER_EACH_TOOL


def run_small_cases():
    for new_tokens, page_size, is_fp8 in (
        (1, 64, 0),
        (2, 1, 0),
        (4, 64, 0),
        ([3, 0, 9], 16, 0),
        (1, 64, 1),
        (4, 16, 1),
    ):
        batch = random_batch([200, 64, 700], "cuda", new_tokens=new_tokens, page_size=page_size, dtype=torch.bfloat16)
        if is_fp8:
            batch["kv_cache"] = batch["kv_cache"].to(torch.float8_e4m3fn)
        assert_matches_reference(batch)
        assert_matches_reference(batch, num_splits=1)
        assert_matches_reference(batch, batch_invariant=True)
    assert_matches_reference(random_batch([70] * 300, "cuda", dtype=torch.bfloat16))  # several runs for each block
    assert_near_in_fp8(random_batch([700], "cuda", new_tokens=2), num_splits=1)
    for heads, page_size, kv_dtype in (16, 64, None), (12, 1, torch.float8_e4m3fn):
        paths, settings = random_paths(random.Random(heads), 12, page_size, 400), {"heads": heads, "latent": 512}
        shared = forest(paths, "cuda", page_size=page_size, dtype=torch.bfloat16, kv_dtype=kv_dtype, **settings)
        assert assert_shared_matches_reference(shared)
    paths = [[("prefix", 4096), (each, 12_000)] for each in range(4)]  # each split has narrow tiles
    assert assert_shared_matches_reference(forest(paths, "cuda", dtype=torch.bfloat16, latent=512))
    extend = random_batch([3000] * 14, "cuda", new_tokens=21, dtype=torch.bfloat16)  # entered past a stretch's start
    assert_matches_reference(extend)
    assert_matches_reference(extend | {"kv_cache": extend["kv_cache"].to(torch.float8_e4m3fn)})  # two splits a block
    folded = random_batch([1100] * 132, "cuda", dtype=torch.bfloat16)  # two split groups for each block
    assert_matches_reference(folded, batch_invariant=True)


def test_sanitizer_is_clean(tier, tool):
    assert_runs_clean(__name__, tool)


if __name__ == "__main__":
    run_small_cases()
