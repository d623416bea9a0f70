"""Small cases under NVIDIA's compute-sanitizer."""

import torch

from tests.helpers.sanitizer import UNDER_EACH_TOOL, assert_runs_clean
from tests.ops.topk.cases import assert_matches_reference, hard_rows, ints

pytestmark = UNDER_EACH_TOOL


def run_small_cases():
    # Rows that are held whole, filtered by blocks of three sizes, and split over a cluster.
    for length, k, copies in ((1999, 512, 1), (9001, 512, 1), (5001, 64, 30), (8201, 64, 20), (40_001, 1024, 1)):
        for dtype in (torch.float32, torch.bfloat16):
            scores = hard_rows(length, k, "cuda").to(dtype).repeat(copies, 1)
            assert_matches_reference(scores, ints([length] * len(scores), "cuda"), k)
    # The binned method, in one block and in a cluster, with the page lookup.
    for length, k, copies in ((3001, 512, 1), (5001, 2048, 1), (5001, 512, 10), (13_001, 512, 1)):
        scores = hard_rows(length, k, "cuda").repeat(copies, 1)
        table = torch.randint(1000, (len(scores), -(-length // 64)), dtype=torch.int32, device="cuda")
        assert_matches_reference(scores, ints([length] * len(scores), "cuda"), k, page_table=table, page_size=64)


def test_sanitizer_is_clean(tier, tool):
    assert_runs_clean(__name__, tool)


if __name__ == "__main__":
    run_small_cases()
