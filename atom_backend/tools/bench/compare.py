"""Judges a kernel's result against the float64 reference."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

# For a row's relative error. The weights and the output are each rounded once to the dtype.
ROW_TOLERANCE = {torch.float16: 2e-3, torch.bfloat16: 1.2e-2}
LSE_TOLERANCE = 1e-3


class Fp8Slack(float):
    """Counts twice for the LSE. fp8 products keep 14 bits of a logit, which moves a dominant key's by up to 1e-2."""


@dataclass(frozen=True)
class Verdict:
    passed: bool
    detail: str


def compare_attention(got: Sequence[torch.Tensor], want: Sequence[torch.Tensor], slack: float = 1.0) -> Verdict:
    """Compare two `(out, lse)` by their worst rows, with tolerances widened by `slack`. NaN never passes."""
    (out, lse), (want_out, want_lse) = got, want
    if (out.shape, lse.shape) != (want_out.shape, want_lse.shape):
        shapes = [list(tensor.shape) for tensor in (*got, *want)]
        return Verdict(False, "shapes {} and {}; expected {} and {}".format(*shapes))
    out_error = float(((out - want_out).norm(dim=-1) / want_out.norm(dim=-1)).max())
    lse_error = float((lse - want_lse).abs().max())
    out_limit = ROW_TOLERANCE[out.dtype] * slack
    lse_limit = LSE_TOLERANCE * slack * (2 if isinstance(slack, Fp8Slack) else 1)
    return Verdict(
        out_error <= out_limit and lse_error <= lse_limit,
        f"output error {out_error:.1e} (limit {out_limit:.1e}), LSE error {lse_error:.1e} (limit {lse_limit:.1e})",
    )


def describe_error(error: Exception) -> str:
    """One line: CUDA's errors go on with several of general advice."""
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), 'no message')}"


def compare_picks(got: torch.Tensor, want: torch.Tensor) -> Verdict:
    wrong = int((got != want).sum())
    return Verdict(wrong == 0, f"{wrong} of {want.numel()} picks differ")
