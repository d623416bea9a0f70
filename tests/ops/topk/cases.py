"""Inputs that are hard to select from, and the comparison with the reference."""

import torch

from atom_backend.ops.topk.api import topk_transform
from atom_backend.ops.topk.reference import topk_reference
from atom_backend.tools.bench.topk_scores import DISTRIBUTIONS

INF, NAN = float("inf"), float("nan")
POISON = -77


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def drawn_from(values, normal):
    return torch.tensor(values, device=normal.device)[torch.randint(len(values), normal.shape, device=normal.device)]


def any_bits(normal, k):
    return torch.randint(-(2**31), 2**31, normal.shape, device=normal.device).int().view(torch.float32)


def few_numbers(filler):
    return lambda normal, k: normal.where(DISTRIBUTIONS["zeros"](normal, k) > 0, filler)


HARD_SCORES = {
    **DISTRIBUTIONS,
    "descending": lambda normal, k: -DISTRIBUTIONS["ascending"](normal, k),
    "negative": lambda normal, k: normal - 3,
    "wandering": lambda normal, k: normal.cumsum(-1),
    "steps": lambda normal, k: (normal * 2).round(),
    "any bits": any_bits,
    "special values": lambda normal, k: drawn_from([NAN, -NAN, INF, -INF, 0.0, -0.0, 1e-45, -1e-45, 3e38], normal),
    "round zero": lambda normal, k: drawn_from([0.0, -0.0, -1e-45, -1e-40], normal),
    "mostly -inf": few_numbers(-INF),
    "mostly NaN": few_numbers(NAN),
    "-inf and NaN": lambda normal, k: few_numbers(NAN)(normal, k) - INF,
}


def hard_rows(length, k, device):
    """`[len(HARD_SCORES), length]`: a row of each kind."""
    return torch.stack([make(torch.randn(length, device=device), k) for make in HARD_SCORES.values()])


def assert_matches_reference(scores, lengths, k, **options):
    out = torch.full((len(scores), k), POISON, dtype=torch.int32, device=scores.device)
    assert topk_transform(scores, lengths, k, out=out, **options) is out
    wrong = (out != topk_reference(scores, lengths, k, **options)).any(dim=1)
    assert not wrong.any(), f"rows {wrong.nonzero().flatten().tolist()[:20]} of {list(scores.shape)} differ at k={k}"


def check_round(length, k, dtype, device, steps=(-1, 0, 1)):
    """Lengths next to `length`, aligned and then not. Just outside each window lies +inf."""
    for step, start in [*((step, 0) for step in steps), (-3, 3), (steps[-1] - 7, 7)]:
        rows = hard_rows(length + step, k, device).to(dtype)
        scores = torch.nn.functional.pad(rows, (start, 16 - (start + length + step) % 8), value=float("inf"))
        lengths = ints([length + step] * len(rows), device)
        assert_matches_reference(scores, lengths, k, row_starts=torch.full_like(lengths, start))
