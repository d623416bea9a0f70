"""Small cases under NVIDIA's compute-sanitizer."""

import torch

from tests.helpers.sanitizer import UNDER_EACH_TOOL, assert_runs_clean
from tests.ops.prefill.cases import check_against_reference, random_call, random_state

pytestmark = UNDER_EACH_TOOL


def run_small_cases():
    many_tiles = [1] * 40, [5] * 39 + [2000], False  # whose splits the last warp joins
    for q_lengths, k_lengths, causal in (([130, 0, 7], [130, 5, 300], True), ([20], [4200], False), many_tiles):
        call = random_call(q_lengths, k_lengths, "cuda", dtype=torch.bfloat16) | {"causal": causal}
        check_against_reference(call | {"sink": torch.randn(2, device="cuda")})
        check_against_reference(call | {"state": random_state(call), "state_tokens": 11})


def test_sanitizer_is_clean(tier, tool):
    assert_runs_clean(__name__, tool)


if __name__ == "__main__":
    run_small_cases()
