"""Every variant of the Hopper kernel, round each length at which it changes its path."""

import pytest
import torch

from atom_backend.ops.topk.hopper import launch as hopper
from tests.ops.topk.cases import assert_matches_reference, check_round, ints

pytestmark = pytest.mark.hopper
both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
VARIANTS = [*hopper.HOLDING, *hopper.FILTERING.values()]
CLUSTERED = VARIANTS[-1]


@both_dtypes
@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_rows_held_in_registers(force, device, variant, dtype):
    force(variant)
    for length in range(4 * variant.threads, variant.capacity + 1, 4 * variant.threads):
        steps = (-1, 0) if length == variant.capacity and not variant.stages else (-1, 0, 1)
        for k in (1, min(length // 2, 4096)):
            check_round(length, k, dtype, device, steps)


@both_dtypes
@pytest.mark.parametrize("variant", [variant for variant in VARIANTS if variant.stages], ids=str)
def test_filtered_rows(force, device, variant, dtype):
    force(variant)
    for tiles in range(1, variant.stages + 3):
        for k in (1, 300, min(variant.capacity // 2, 4096)):
            check_round(tiles * 32 * variant.threads, k, dtype, device)


@both_dtypes
@pytest.mark.parametrize("parts", [2, 3, 8, 13, 16])
def test_rows_split_over_a_cluster(force, device, parts, dtype):
    force(CLUSTERED, parts)
    for length in (hopper.SOLO_COLUMNS, parts * 17 * 1024):
        for k in (1, 1024, 4096):
            check_round(length, k, dtype, device)


def sampled_columns(variant, length, parts):
    """Where `Sample` in filter.cuh looks in an aligned row."""
    quads = max(1, min(variant.quads, length // parts // (4 * variant.threads * 16)))
    count = variant.threads // 2 << (quads.bit_length() - 1)
    stretch = (2**32 - 1) // count
    fractions = (index * stretch + (index * 0x9E3779B9 % 2**32 * stretch >> 32) for index in range(count))
    return [8 * (fraction * (length // 8) >> 32) + i for fraction in fractions for i in range(8)]


@both_dtypes
@pytest.mark.parametrize(
    ("variant", "parts"), [*((each, 1) for each in VARIANTS if each.stages), (CLUSTERED, 4)], ids=str
)
def test_a_misleading_sample_is_noticed(force, device, variant, parts, dtype):
    """In the first row too few scores exceed the sample's bound, and in the second far too many."""
    force(variant, parts)
    length, k, sampled = 40_000, 64, sampled_columns(variant, 40_000, parts)
    scores = torch.randn(2, length, device=device)
    scores[0, sampled[: k - 1]] += 100
    scores[1, sampled] -= 100
    assert_matches_reference(scores.to(dtype), ints([length] * 2, device), k)


@both_dtypes
@pytest.mark.parametrize("length", [3, 1001, 9 * 1024 + 1, 9 * 1024 + 7, 40 * 1024 + 3])
@pytest.mark.parametrize("rows", [1, 301])
def test_a_storage_that_ends_inside_a_vector(device, rows, length, dtype):
    scores = torch.randn(rows, length, device=device).to(dtype)
    scores[:, -3:] = 50  # so that the last scores must be among the picks
    assert_matches_reference(scores, ints([length] * rows, device), min(length - 1, 512))
