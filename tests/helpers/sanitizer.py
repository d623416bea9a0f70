"""Runs an operation's small cases under NVIDIA's compute-sanitizer."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

# For a test module's `pytestmark`.
UNDER_EACH_TOOL = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs the CUDA toolkit"),
    pytest.mark.parametrize("tool", ["memcheck", "racecheck"]),
]


def assert_runs_clean(module, tool):
    """Runs `python -m module`, and watches our kernels."""
    # cuda-bindings probes the driver for newer functions, which would count as API errors.
    options = ["--tool", tool, "--kernel-name", "kns=atom_", "--report-api-errors", "no", "--error-exitcode", "1"]
    result = subprocess.run(
        ["compute-sanitizer", *options, "--print-limit", "20", sys.executable, "-m", module],
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert " 0 errors" in result.stdout or "(0 errors" in result.stdout
