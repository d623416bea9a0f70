"""The Hopper kernel's binned method at its limits, and each way in which it gives up."""

import pytest
import torch

from atom_backend.ops.topk.api import topk_transform
from atom_backend.ops.topk.hopper import launch as hopper
from atom_backend.ops.topk.reference import topk_reference
from tests.ops.topk.cases import INF, NAN, POISON, assert_matches_reference, check_round, drawn_from, hard_rows, ints

CLUSTERED = hopper.FILTERING[hopper.MAX_K]
BINNED = [each for each in (*hopper.HOLDING, *hopper.FILTERING.values()) if each.is_binned(4)]
HOLDERS = [*((each, 1) for each in BINNED), *((CLUSTERED, parts) for parts in (2, 5, 16))]
pytestmark = [pytest.mark.hopper, pytest.mark.parametrize(("variant", "parts"), HOLDERS, ids=str)]


@pytest.fixture
def most(force, variant, parts):
    """The longest row that the blocks hold."""
    force(variant, parts)
    return parts * (32 * variant.threads if variant.stages else variant.capacity)


def check(rows, k):
    """The buffer is padded, since a block leaves a row to the general method if the storage ends inside its vectors."""
    scores = torch.nn.functional.pad(torch.stack(rows), (0, 4), value=INF)[:, :-4]
    assert_matches_reference(scores, ints([scores.shape[1]] * len(scores), scores.device), k)


def with_some(normal, values, share):
    return normal.where(torch.rand_like(normal) > share, drawn_from(values, normal))


def test_each_count_of_scores_that_a_thread_holds(device, variant, parts, most):
    step = parts * 4 * variant.threads
    for length in range(step, most + 1, step):
        steps = (-1, 0) if length == most and not variant.stages else (0, 1)
        check_round(length, 1000, torch.float32, device, steps)


def test_lengths_round_k_and_round_the_use_of_a_cluster(device, variant, parts, most):
    for k in (9, 2048):
        check_round(k + 1, k, torch.float32, device)
    if parts > 1:
        for k in (1, hopper.MAX_K):
            check_round(hopper.SPREAD_COLUMNS, k, torch.float32, device)


def test_ties_up_to_and_beyond_what_can_be_ranked(device, variant, most):
    """The tied scores have a bin to themselves. One of them is picked, or half, or all."""
    length, k, limit, rows = most - 5, 1024, variant.threads // 2, []
    for ties in (2, 32, 33, limit - 1, limit, limit + 1, 1000):
        for picked in (1, ties // 2, ties):
            scores, first = torch.randn(length, device=device).sort(descending=True).values, k - picked
            scores[first : first + ties] = scores[first].item()
            scores[:first] += 0.1
            scores[first + ties :] -= 0.1
            rows += [scores[torch.randperm(length, device=device)], scores, scores.flip(0)]
    check(rows, k)


def test_a_plateau_with_k_just_inside_and_outside_it(device, most):
    length, k, rows = most - 5, 1024, []
    for plateau in ([0.0, -0.0], [-INF], [NAN], [-7.5]):
        for above in (0, 1, k - 1, k, k + 1):
            scores = drawn_from(plateau, torch.empty(length, device=device))
            scores[torch.randperm(length, device=device)[:above]] = torch.rand(above, device=device) + 1e-45
            rows.append(scores)
    for tied in (k - 1, k, k + 1):
        scores = -torch.rand(length, device=device) - 1
        scores[torch.randperm(length, device=device)[:tied]] = 0
        rows.append(scores)
    check(rows, k)


def test_the_picks_from_a_plateau_end_in_any_block(device, most):
    length, k, rows = most - 5, 2048, []
    for first in range(0, length - k, length // 7):
        scores = -torch.rand(length, device=device) - 1
        scores[first:] = scores[first:].where(torch.rand(length - first, device=device) < 0.3, 0)
        scores[torch.randperm(length, device=device)[:700]] = 1
        rows.append(scores)
    check(rows, k)


@pytest.mark.parametrize(("k", "first_column"), [(512, 0), (512, 1), (510, 0)])
def test_outputs_in_and_out_of_whole_vectors(device, most, k, first_column):
    scores = torch.randn(2, most - 4, device=device)
    lengths, table = ints([most - 5, most // 2], device), torch.randint(1000, (2, most // 64), device=device).int()
    paging = {"page_table": table, "page_size": 64, "offsets": lengths}
    got, want = torch.full((2, 2, 516), POISON, dtype=torch.int32, device=device)
    topk_transform(scores, lengths, k, **paging, out=got[:, first_column : first_column + k])
    want[:, first_column : first_column + k] = topk_reference(scores, lengths, k, **paging)
    assert torch.equal(got, want)


@pytest.mark.parametrize("k", [1, 100, 2048])
def test_special_values_among_ordinary_ones(device, most, k):
    normal = torch.randn(most - 5, device=device)
    specials = ([NAN, -NAN], [INF], [-INF], [NAN, INF, -INF], [3e38, -3e38])
    rows = [with_some(normal, values, share) for values in specials for share in (0.002, 0.1, 0.9)]
    at_zero = normal - normal.topk(k).values[-1]
    check([*rows, with_some(at_zero, [0.0, -0.0, 1e-45, -1e-45], 40 / most)], k)


@pytest.mark.parametrize("k", [100, 2048])
def test_huge_and_tiny_ranges(device, most, k):
    normal = torch.randn(most - 5, device=device)
    scaled = [normal * factor for factor in (1e-44, 1e-39, 1e-37, 1e-30, 1e30, 2e37, 1e38)]
    shifted = [normal + offset for offset in (1e3, 1e5, 1e7, -1e5)]
    check([*scaled, *shifted, normal.exp(), (9 * normal).exp(), -(9 * normal).exp(), 1 / normal], k)


def probed_columns(length, threads, parts):
    """The sample of `Probe::load` in a cluster, and of `Stripes::publish_sample` in one block."""
    if parts > 1:
        return [(index << 32 | index * 0x9E3779B9 % 2**32) // 128 * length >> 32 for index in range(128)]
    stripes = -(-length // (4 * threads))
    samplers = (divmod(thread, 32) for thread in range(0, threads, threads // 128))
    columns = [(warp * stripes + lane * stripes // 32) * 128 + 4 * lane + 3 for warp, lane in samplers]
    return [column for column in columns if column < length]


@pytest.mark.parametrize("k", [100, 2048])
def test_a_misleading_probe(device, variant, parts, most, k):
    """The rows start on 16 bytes, from where a block counts its columns."""
    length, rows = most - 4, []
    probed = probed_columns(length, variant.threads, parts)
    for factor, offset in ((1, 100), (1, -100), (1e-4, 0), (1e4, 0), (0, 0), (0, 9), (0, -9), (0, NAN), (0, INF)):
        scores = torch.randn(length, device=device)
        scores[probed] = scores[probed] * factor + offset
        rows.append(scores)
    check(rows, k)


@pytest.mark.parametrize("page_size", [1, 16, 48, 64])
def test_windows_and_page_tables(device, most, page_size):
    """A block keeps its pages' entries in shared memory only if they are few, and their size is a power of two."""
    scores, k = hard_rows(most - 4, 1024, device), 1024
    lengths = torch.randint(most // 2, most, (len(scores),), dtype=torch.int32, device=device)
    table = torch.randint(1000, (-(-most // page_size), 3), dtype=torch.int32, device=device).T
    window = {"row_starts": torch.randint_like(lengths, 70), "lengths_are_ends": True}
    paging = {"page_table": table, "page_size": page_size, "table_rows": torch.randint_like(lengths, 3)}
    out, raw_out = torch.full((2, k, len(scores)), POISON, dtype=torch.int32, device=device).mT
    topk_transform(scores, lengths, k, **window, **paging, offsets=lengths, out=out, raw_out=raw_out, starts_early=True)
    assert torch.equal(out, topk_reference(scores, lengths, k, **window, **paging, offsets=lengths))
    assert torch.equal(raw_out, topk_reference(scores, lengths, k, **window))
