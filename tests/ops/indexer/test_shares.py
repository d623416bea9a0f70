"""Ranks that hold a share of the keys each end with the picks of one that holds them all."""

import pytest
import torch

from atom_backend import index_topk
from atom_backend.ops.indexer.shares import merge_shares, position_table
from atom_backend.ops.topk.reference import topk_reference
from tests.ops.indexer.batches import batch_with_scores
from tests.ops.topk.cases import INF, ints


@pytest.mark.parametrize(("ranks", "run"), [(2, 1), (3, 8)])
def test_merged_picks_break_ties_by_position(device, tier, ranks, run):
    k, lengths = 20, torch.tensor([190, 190, 190, 11, 0])
    scores = torch.stack([torch.randn(192), torch.randint(3, (192,)), torch.full((192,), -INF), *torch.randn(2, 192)])
    shares, out = torch.empty(ranks, 5, 2, k, dtype=torch.int32, device=device), ints([[0] * k] * 5, device)
    for rank, share in enumerate(shares):
        own = (torch.arange(192) // run % ranks == rank).nonzero()[:, 0]
        batch = batch_with_scores(scores[:, own], (own < lengths[:, None]).sum(1).tolist(), k, device)
        table = position_table(rank, ranks, len(own) // run, device).expand(5, -1)
        index_topk(
            **batch, page_table=table, page_size=run, out=share[:, 0], scores_out=share[:, 1].view(torch.float32)
        )
    merge_shares(shares, ints([ranks * k] * 5, device), out)
    assert torch.equal(out.sort().values.cpu(), topk_reference(scores, lengths, k).sort().values)
