"""Both tiers against a stable sort, index for index."""

import pytest
import torch

from atom_backend.ops.topk.api import topk_transform
from atom_backend.ops.topk.portable.kernel import BLOCK
from atom_backend.ops.topk.reference import topk_reference
from tests.ops.topk.cases import POISON, assert_matches_reference, hard_rows, ints

both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
pytestmark = pytest.mark.usefixtures("tier")


@both_dtypes
@pytest.mark.parametrize(
    ("length", "k"), [(33, 1), (BLOCK - 1, 7), (BLOCK, 512), (BLOCK + 1, 2048), (2 * BLOCK + 1, 4096), (9000, 1152)]
)
def test_hard_scores(device, dtype, length, k):
    scores = hard_rows(length, k, device).to(dtype)
    assert_matches_reference(scores, ints([length] * len(scores), device), k)


@both_dtypes
def test_windows_at_every_alignment_ignore_their_neighbours(device, dtype):
    starts, lengths = ints(range(9), device), ints(range(300, 327, 3), device)
    scores = torch.randn(9, 341, device=device).to(dtype)[:, 1:]
    positions = torch.arange(340, device=device) - starts[:, None]
    scores.masked_fill_((positions < 0) | (positions >= lengths[:, None]), float("inf"))
    before = scores.clone()
    assert_matches_reference(scores, lengths, 64, row_starts=starts, offsets=starts * 1000)
    assert torch.equal(scores, before)


@pytest.mark.parametrize("page_size", [1, 48, 64])
@pytest.mark.parametrize("transposed", [False, True])
def test_strided_tables_and_outputs(device, page_size, transposed):
    def view(buffer):
        return buffer.T[1:-1, 2:-2] if transposed else buffer[1:-1, 2:-2]

    def buffer_for(rows, columns):
        shape = (columns + 4, rows + 2) if transposed else (rows + 2, columns + 4)
        return torch.full(shape, POISON, dtype=torch.int32, device=device)

    scores, lengths, k = torch.randn(4, 960, device=device), ints([960, 20, 701, 0], device), 600
    table = view(buffer_for(3, 960 // page_size)).random_(10_000)
    paging = {"page_table": table, "page_size": page_size, "table_rows": ints([2, 0, 2, 1], device)}
    got, want = [buffer_for(4, k), buffer_for(4, k)], [buffer_for(4, k), buffer_for(4, k)]
    topk_transform(scores, lengths, k, out=view(got[0]), raw_out=view(got[1]), **paging)
    view(want[0]).copy_(topk_reference(scores, lengths, k, **paging))
    view(want[1]).copy_(topk_reference(scores, lengths, k))
    assert torch.equal(got[0], want[0]) and torch.equal(got[1], want[1])


def test_strided_and_shared_scores(device):
    lengths = ints([500, 77, 300], device)
    assert_matches_reference(torch.randn(500, 3, device=device).T, lengths, 50)
    assert_matches_reference(torch.randn(500, device=device).expand(3, 500), lengths, 50)


def test_a_row_does_not_depend_on_its_batch_or_on_earlier_calls(device):
    scores, lengths = (torch.randn(3, 9000, device=device) * 2).round(), ints([9000, 600, 8500], device)
    alone = [topk_transform(scores[row : row + 1], lengths[row : row + 1], 512) for row in range(3)]
    assert torch.equal(topk_transform(scores, lengths, 512), torch.cat(alone))
