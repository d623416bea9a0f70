"""Small cases under NVIDIA's compute-sanitizer."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.decode.batches import assert_matches_reference, random_batch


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
    assert_matches_reference(random_batch([70] * 300, "cuda", dtype=torch.bfloat16))  # several runs for each block


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs the CUDA toolkit")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_sanitizer_is_clean(tier, tool):
    # cuda-bindings probes the driver for newer functions, which would count as API errors.
    options = ["--tool", tool, "--kernel-name", "kns=atom_", "--report-api-errors", "no", "--error-exitcode", "1"]
    result = subprocess.run(
        ["compute-sanitizer", *options, "--print-limit", "20", sys.executable, "-m", __name__],
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert " 0 errors" in result.stdout or "(0 errors" in result.stdout


if __name__ == "__main__":
    run_small_cases()
