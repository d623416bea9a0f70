"""`q_rows` gives what a gathered copy of the queries would."""

import pytest
import torch

from atom_backend import index_topk
from atom_backend.ops.indexer.workspace import row_bytes
from tests.ops.indexer.batches import picks_and_scores, random_batch


@pytest.mark.parametrize(("heads", "new_tokens"), [(64, [29, 2]), (16, [53]), (32, [1, 1])])
def test_scattered_queries_score_as_gathered_ones(device, tier, heads, new_tokens):
    batch = random_batch([150] * len(new_tokens), new_tokens, device, heads)
    want, tokens = picks_and_scores(batch), sum(new_tokens)
    rows = torch.randperm(3 * tokens, device=device)[:tokens].int()
    for name in "q", "weights":
        whole = batch[name].float().new_ones(3 * tokens, *batch[name].shape[1:])
        whole[rows] = batch[name].float()
        batch[name] = whole.to(batch[name].dtype)
    out, scores = (torch.empty_like(each) for each in want)
    two_slabs = torch.empty(-(-tokens // 2) * row_bytes(256, batch["k"]), dtype=torch.uint8, device=device)
    index_topk(**batch, q_rows=rows, out=out, scores_out=scores, workspace=two_slabs)
    assert torch.equal(out, want[0]) and torch.equal(scores, want[1])


def test_a_repeated_call_follows_its_rows_and_clamps_them(device, tier):
    batch = random_batch([150], [3], device, 64) | {"lengths": torch.full((3,), 150, dtype=torch.int32, device=device)}
    want = index_topk(**batch)
    assert not torch.equal(want[0], want[2])
    for rows, nearest in ([2, 0, 1], [2, 0, 1]), ([-5, 2**31 - 1, 1], [0, 2, 1]):
        q_rows = torch.tensor(rows, dtype=torch.int32, device=device)
        assert torch.equal(index_topk(**batch, q_rows=q_rows), want[nearest])
