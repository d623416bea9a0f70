"""Small cases under NVIDIA's compute-sanitizer."""

import torch

from atom_backend.ops.merge.reference import merge_reference
from tests.helpers.common import assert_attention_close
from tests.helpers.sanitizer import UNDER_EACH_TOOL, assert_runs_clean
from tests.ops.merge.test_results import merge_into_nans, random_sides

pytestmark = UNDER_EACH_TOOL


def run_small_cases():
    for tokens, heads, head_dim in ((1, 1, 128), (67, 5, 128), (33, 12, 192), (9, 16, 512)):
        sides = random_sides(tokens, heads, head_dim, torch.bfloat16, "cuda")
        options = {"tokens_with_context": tokens // 2}
        assert_attention_close(*merge_into_nans(*sides, **options), *merge_reference(*sides, **options))


def test_sanitizer_is_clean(tier, tool):
    assert_runs_clean(__name__, tool)


if __name__ == "__main__":
    run_small_cases()
