"""Small cases under NVIDIA's compute-sanitizer."""

import torch

from tests.helpers.sanitizer import UNDER_EACH_TOOL, assert_runs_clean
from tests.ops.training.cases import differentiate, packed_call

pytestmark = UNDER_EACH_TOOL


def run_small_cases():
    for dims in ((64, 64), (128, 128), (192, 128)):
        call = packed_call(
            [260, 0, 5, 70], [270, 9, 0, 30], "cuda", heads=2, kv_heads=1, dims=dims, dtype=torch.bfloat16
        )
        for options in ({}, {"causal": False, "sink": None}):
            assert all(each.isfinite().all() for each in differentiate(call | options).values())


def test_sanitizer_is_clean(tool):
    assert_runs_clean(__name__, tool)


if __name__ == "__main__":
    run_small_cases()
