"""Cases whose answers are worked out by hand. The reference must give them too."""

import pytest
import torch

from atom_backend.ops.topk.api import topk_transform
from atom_backend.ops.topk.reference import topk_reference
from tests.ops.topk.cases import INF, NAN, ints


@pytest.fixture
def picks(device, tier):
    def run(scores, lengths, k, **options):
        options = {name: ints(value, device) if isinstance(value, list) else value for name, value in options.items()}
        arguments = torch.as_tensor(scores, dtype=torch.float32).to(device), ints(lengths, device), k
        got = topk_transform(*arguments, **options).tolist()
        assert topk_reference(*arguments, **options).tolist() == got
        return got

    return run


def test_scores_one_ulp_apart(picks):
    scores, shuffle = 1 + torch.arange(16384) * 2.0**-23, torch.randperm(16384)
    rows = torch.stack([scores, scores.flip(0), -scores, scores[shuffle]])
    last, first = list(range(14336, 16384)), list(range(2048))
    assert picks(rows, [16384] * 4, 2048) == [last, first, first, (shuffle >= 14336).nonzero().flatten().tolist()]


def test_a_plateau_of_zeros_fills_up_from_the_left(picks):
    scores = torch.cat([torch.zeros(8220), torch.rand(100) + 1])
    assert picks(scores[None], [8320], 2048) == [[*range(1948), *range(8220, 8320)]]


def test_ties_go_to_the_lowest_positions(picks):
    assert picks(torch.zeros(1, 8192), [8192], 512) == [list(range(512))]
    assert picks([[-0.0, 0.0, -0.0, 0.0]], [4], 2) == [[0, 1]]


@pytest.mark.parametrize("k", [1, 512, 1024, 1152, 2048, 4096])
def test_lengths_round_k(picks, k):
    lengths = [0, 1, k - 1, k, k + 1]
    want = [[*range(max(length - k, 0), length)] + [-1] * (k - length) for length in lengths]
    assert picks(torch.arange(k + 5.0).repeat(5, 1), lengths, k) == want


def test_nan_ranks_last_and_leaves_no_hole(picks):
    assert picks([[NAN, 2, NAN, 1], [NAN, NAN, -INF, -INF]], [4, 4], 3) == [[0, 1, 3], [0, 2, 3]]
    scores = torch.tensor([0x7FC00000, -0x400000, 0x7F800001, -1], dtype=torch.int32).view(torch.float32).repeat(1024)
    scores[4000], scores[4095] = -INF, 1
    assert picks(scores[None], [4096], 5) == [[0, 1, 2, 4000, 4095]]


def test_negative_lengths_are_empty(picks):
    assert picks(torch.ones(5, 4), [-(2**31), -4, -1, 0, 1], 2) == [[-1, -1]] * 4 + [[0, -1]]


def test_positions_count_from_the_start_of_the_window(picks):
    scores = [[9, 9, 1, 3, 2, 9]]
    assert picks(scores, [3], 2, row_starts=[2]) == [[1, 2]]
    assert picks(scores, [5], 2, row_starts=[2], lengths_are_ends=True) == [[1, 2]]
    assert picks(scores, [3], 4, row_starts=[2], offsets=[100]) == [[100, 101, 102, -1]]


def test_windows_stop_at_the_edges_of_the_buffer(picks):
    got = picks([[1, 2, 3]] * 5, [2**31 - 1, 9, 9, 2, 2], 2, row_starts=[0, 2, 3, -1, 2**31 - 1])
    assert got == [[1, 2], [0, -1], [-1, -1], [-1, -1], [-1, -1]]
    assert picks([[1, 2, 3]], [1], 1, row_starts=[2], lengths_are_ends=True) == [[-1]]


def test_draft_rows_end_one_apart(picks):
    got = picks(torch.arange(8.0).repeat(6, 1), [7, 2], 1, draft_rows=3)
    assert got == [[4], [5], [6], [-1], [0], [1]]


def test_compressed_lengths_are_divided_last(picks):
    """Query positions 7 to 10 each see two whole groups of four tokens."""
    assert picks(torch.ones(4, 8), [11], 3, draft_rows=4, compress_ratio=4) == [[0, 1, -1]] * 4


def test_page_lookup(picks):
    scores = [[0, 0, 0, 0, 0, 1, 0, 0, 5]]
    assert picks(scores, [6], 1, page_table=[[7, 2]], page_size=4) == [[9]]
    assert picks(scores, [1], 2, page_table=[[7, 2]], page_size=4) == [[28, -1]]
    assert picks(scores, [6], 2, page_table=[[7, 2]], page_size=3, offsets=[100]) == [[121, 108]]
    assert picks(scores, [9], 1, page_table=[[7, 2]], page_size=4) == [[9]]  # the 5 is beyond the table


def test_table_rows(picks):
    table = {"page_table": [[1], [2]], "page_size": 10}
    assert picks([[0, 1]] * 4, [2] * 4, 1, table_rows=[1, 0, 2, -1], **table) == [[21], [11], [-1], [-1]]
    assert picks([[0, 1]] * 4, [2, 2], 1, draft_rows=2, **table) == [[10], [11], [20], [21]]


def test_nothing_to_pick_from(picks):
    assert picks(torch.ones(0, 8), [], 2) == []
    assert picks(torch.ones(2, 0), [3, 0], 2) == [[-1, -1]] * 2
