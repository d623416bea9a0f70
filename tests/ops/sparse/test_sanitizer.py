"""Small cases under NVIDIA's compute-sanitizer."""

from tests.helpers.sanitizer import UNDER_EACH_TOOL, assert_runs_clean
from tests.ops.sparse.batches import assert_matches_reference, random_batch

pytestmark = UNDER_EACH_TOOL


def run_small_cases():
    for name, heads in (("v4", 8), ("v32", 16), ("bf16", 16), ("fp8", 20), ("v4", 64), ("bf16", 96)):
        assert_matches_reference(random_batch(name, "cuda", heads=heads, k=70, extra_k=200))
        assert_matches_reference(random_batch(name, "cuda", heads=heads, k=300), batch_invariant=True)
    for name in ("v4", "bf16"):  # several runs for each block
        assert_matches_reference(random_batch(name, "cuda", tokens=270, k=70))
    assert_matches_reference(random_batch("bf16", "cuda", tokens=400, k=70), batch_invariant=True)  # the long loop
    assert_matches_reference(random_batch("v4", "cuda", tokens=1025, k=9, extra_k=0), workspace=None)  # unpacks
    assert_matches_reference(random_batch("v4", "cuda", tokens=500, k=9, extra_k=5), sliding=True)  # in teams


def test_sanitizer_is_clean(tier, tool):
    assert_runs_clean(__name__, tool)


if __name__ == "__main__":
    run_small_cases()
