"""Helpers that the tests of several operations share."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import torch

from atom_backend.runtime import builds
from tests.helpers import cold_start

# The relative error of a row. Weights and outputs are each rounded once to the dtype.
ROW_TOLERANCE = {torch.float32: 2e-5, torch.float16: 1.5e-3, torch.bfloat16: 1.2e-2}


def nans(*shape, dtype, device):
    """A buffer in which anything that is left unwritten, or wrongly read, shows."""
    return torch.full(shape, float("nan"), device=device).to(dtype)


def assert_attention_close(out, lse, want_out, want_lse):
    """Compare each row of `out` by its norm, so that small rows count too. Infinite LSEs must match in place."""
    assert out.shape == want_out.shape
    want_out = want_out.to(out.device, torch.float64)
    error = (out.double() - want_out).norm(dim=-1)
    allowed = ROW_TOLERANCE[out.dtype] * want_out.norm(dim=-1) + 1e-6
    wrong = ~(error <= allowed)
    assert not wrong.any(), (
        f"{int(wrong.sum())} of {wrong.numel()} rows are wrong, the first at {wrong.nonzero()[0].tolist()}, "
        f"the worst by {float((error / allowed).max()):.3g} times the tolerance"
    )
    if lse is not None:
        assert lse.dtype == torch.float32
        torch.testing.assert_close(lse.double(), want_lse.to(lse.device, torch.float64), atol=2e-4, rtol=2e-5)


@contextmanager
def new_builds():
    """Yields a list that holds, afterwards, the kernel variants built inside the block.

    Each test of a module that imports this starts with no kernel built.
    """
    assert not cold_start.inherits_kernels, "import new_builds in the test's own module, so that the test starts cold"
    built, before = [], len(builds.history)
    yield built
    built.extend(builds.history[before:])


def run_without_interpreter(code):
    """Run Python code in a fresh process whose Triton compiles, and return what it printed."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run(
        [sys.executable, "-c", code], env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout
