"""Cases whose answers are worked out by hand. The reference must give them too."""

import pytest
import torch

from atom_backend import index_topk
from atom_backend.ops.indexer.reference import indexer_reference
from tests.helpers.selection import in_full
from tests.ops.indexer.batches import FP8, batch_with_scores, paged, picks_and_scores
from tests.ops.topk.cases import INF, NAN, ints

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, for NaN


@pytest.fixture
def picks(device, tier):
    def run(scores, lengths, k, **options):
        batch = batch_with_scores(scores, lengths, k, device) | options
        got = index_topk(**batch).tolist()
        assert indexer_reference(**batch).tolist() == got
        return got

    return run


def test_a_score_by_hand(device, tier):
    """The heads' logits are (2, 3), (-2, 1) and (4, -1). The weights are 1 and -2, and the scales 1, 10 and 0.5."""
    q, weights, keys = torch.zeros(1, 32, 128), torch.zeros(1, 32), torch.zeros(3, 128)
    q[0, 0, 0], q[0, 31, 127], weights[0, 0], weights[0, 31] = 2, 1, 1, -2
    keys[:, 0], keys[:, 127] = torch.tensor([1, -1, 2]), torch.tensor([3, 1, -1])
    batch = paged([(keys, torch.tensor([1, 10, 0.5]))], device)
    batch |= {"q": q.to(FP8).to(device), "weights": weights.to(device), "lengths": ints([3], device)}
    assert [each.tolist() for each in picks_and_scores(batch | {"k": 4})] == [[[0, 1, 2, -1]], [[-4, -20, 2, -INF]]]
    assert [each.tolist() for each in picks_and_scores(batch | {"k": 2})] == [[[0, 2]], [[-4, 2]]]
    assert indexer_reference(**batch, k=2).tolist() == [[0, 2]]


def test_every_code_has_its_value(device, tier):
    values = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    batch = batch_with_scores(torch.ones(1, 127), [127], 127, device)
    batch |= paged([(values[:, None].expand(-1, 128), torch.ones(127))], device)
    assert picks_and_scores(batch)[1][0].tolist() == values.tolist()


@pytest.mark.parametrize("order", ["shuffled", in_full("rising"), in_full("falling"), in_full("negated")])
def test_scores_one_ulp_apart(picks, order):
    ranks = {"shuffled": torch.randperm(16384), "falling": torch.arange(16384).flip(0)}.get(order, torch.arange(16384))
    sign, best = (-1, ranks < 2048) if order == "negated" else (1, ranks >= 14336)
    assert picks(sign * (1 + ranks[None] * 2.0**-23), [16384], 2048) == [best.nonzero().flatten().tolist()]


def test_a_plateau_of_zeros_fills_up_from_the_left(picks):
    scores = torch.cat([torch.zeros(8220), torch.rand(100) + 1])
    assert picks(scores[None], [8320], 2048) == [[*range(1948), *range(8220, 8320)]]


def test_ties_go_to_the_lowest_positions(picks):
    assert picks(torch.zeros(1, 8192), [8192], 512) == [list(range(512))]
    assert picks([[-0.0, 0.0, -0.0, 0.0]], [4], 2) == [[0, 1]]


@pytest.mark.parametrize("k", [512, in_full(1), in_full(1024), in_full(1152), in_full(2048), in_full(4096)])
def test_lengths_round_k(picks, k):
    lengths = [0, 1, k - 1, k, k + 1]
    want = [[*range(max(length - k, 0), length)] + [-1] * (k - length) for length in lengths]
    assert picks(torch.arange(k + 5.0).repeat(5, 1), lengths, k) == want


def test_nan_ranks_last_and_leaves_no_hole(picks):
    assert picks([[NAN, 2, NAN, 1], [NAN, NAN, -INF, -INF]], [4, 4], 3) == [[0, 1, 3], [0, 2, 3]]
    scores = torch.tensor([NAN, -NAN]).repeat(2048)
    scores[4000], scores[4095] = -INF, 1
    assert picks(scores[None], [4096], 5) == [[0, 1, 2, 4000, 4095]]


def test_negative_lengths_are_empty_and_long_ones_stop_at_the_table(picks):
    got = picks(torch.arange(64.0).repeat(5, 1), [-(2**31), -1, 0, 1, 2**31 - 1], 2)
    assert got == [[-1, -1]] * 3 + [[0, -1], [62, 63]]


def test_compressed_keys(device, tier):
    """At a ratio of 4, query positions 7 to 10 each see two keys, and position 11 three."""
    batch = batch_with_scores(torch.ones(5, 8), [(position + 1) // 4 for position in range(7, 12)], 3, device)
    assert index_topk(**batch | {"block_table": batch["block_table"][:1]}).tolist() == [[0, 1, -1]] * 4 + [[0, 1, 2]]


def test_page_lookup(picks, device):
    scores, table = [[0, 0, 0, 0, 0, 1, 0, 0, 5]], {"page_table": ints([[7, 2]], device), "page_size": 4}
    assert picks(scores, [1], 2, **table) == [[28, -1]]
    assert picks(scores, [9], 1, **table) == [[9]]  # the 5 is beyond the table


@pytest.mark.parametrize("missing", [-1, 3])
def test_keys_in_a_page_that_does_not_exist_rank_last(picks, device, missing):
    batch = batch_with_scores(-torch.arange(128.0)[None], [128], 65, device)
    batch["block_table"][0, 0] = missing
    out, scores = picks_and_scores(batch)
    assert out.tolist() == indexer_reference(**batch).tolist() == [[0, *range(64, 128)]]
    assert scores[0, :2].tolist() == [-INF, -64]
