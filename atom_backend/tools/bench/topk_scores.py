"""Score distributions for top-k. Each turns standard normal `[..., length]` scores into its own, for a given k."""

from collections.abc import Callable

import torch


def _mostly_zeros(normal: torch.Tensor, k: int) -> torch.Tensor:
    """About k / 4 positive scores in a row, so that the k-th largest is a zero, as it is in real indexers."""
    share = min(k / (4 * max(normal.shape[-1], 1)), 0.25)
    return (normal + float(torch.special.ndtri(torch.tensor(share)))).relu_()


def _ascending(normal: torch.Tensor, k: int) -> torch.Tensor:
    return torch.empty_like(normal).copy_(torch.arange(normal.shape[-1], device=normal.device))


DISTRIBUTIONS: dict[str, Callable[[torch.Tensor, int], torch.Tensor]] = {
    "normal": lambda normal, k: normal,
    # All within one bin of a 12-bit float16 key, with some thousands of distinct float32 values.
    "clustered": lambda normal, k: (normal * 2**-12).add_(1 + 2**-7),
    "zeros": _mostly_zeros,
    "equal": lambda normal, k: torch.ones_like(normal),
    "ascending": _ascending,
}
