"""Small cases under NVIDIA's compute-sanitizer."""

from tests.helpers.sanitizer import UNDER_EACH_TOOL, assert_runs_clean
from tests.ops.indexer.batches import assert_matches_reference, random_batch

pytestmark = UNDER_EACH_TOOL


def run_small_cases():
    for heads in 16, 32, 64:
        assert_matches_reference(random_batch([1500, 9, 0, 700], [1, 0, 1, 70], "cuda", heads, k=512))
        assert_matches_reference(random_batch([700, 70, 13_000], [1, 1, 1], "cuda", heads, k=512), max_seqlen_q=1)
        assert_matches_reference(random_batch([5001, 64], [4, 4], "cuda", heads, k=512) | {"cu_seqlens_q": None})
    assert_matches_reference(random_batch([300], [3], "cuda", heads=3, keys_per_page=1))


def test_sanitizer_is_clean(tier, tool):
    assert_runs_clean(__name__, tool)


if __name__ == "__main__":
    run_small_cases()
