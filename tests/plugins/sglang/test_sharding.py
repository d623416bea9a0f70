"""Two processes, joined by SGLang's own groups over Gloo, shard a mixed batch whose rows they cannot halve."""

import pytest
import sglang
import torch

from tests.plugins.sglang.sharded_steps import ROWS, v4_step, v32_step
from tests.plugins.sglang.worker import sharding_ranks

pytestmark = [
    pytest.mark.sglang_on_cpu,
    pytest.mark.skipif(sglang.__version__.startswith("0."), reason="its indexers cannot be sharded"),
]


def assert_rows_were_divided(ranks):
    assert ranks[0].scored + ranks[1].scored == list(range(ROWS))
    assert len(ranks[0].scored) > len(ranks[1].scored) > 0  # the last rows have the most keys
    assert not any(rank.built for rank in ranks)


def test_v32_shards_its_indexer_or_attention_too(tmp_path):
    with sharding_ranks(tmp_path, "v32", num_attention_heads=4, index_topk=64) as run:
        whole, gathered, exchanged = (run(v32_step, part) for part in (None, "indexer", "attention"))
        in_graph = run(v32_step, "attention", True)
    assert all(rank.scored == list(range(ROWS)) for rank in whole) and not torch.equal(whole[0].out, whole[1].out)
    assert_rows_were_divided(gathered)
    assert_rows_were_divided(exchanged)
    assert_rows_were_divided(in_graph)
    for want, by_head, by_row in zip(whole, gathered, exchanged, strict=True):
        assert torch.equal(by_head.picks, want.picks) and torch.equal(by_head.out, want.out)
        assert torch.equal(by_row.picks[by_row.scored], want.picks[by_row.scored])
        assert (by_head.shapes, by_row.shapes) == ([(ROWS + 1, 2)], [(len(by_row.scored), 4)])
        torch.testing.assert_close(by_row.out, want.out, atol=0.01, rtol=0.01)


def test_v4_shards_its_indexer(tmp_path):
    with sharding_ranks(tmp_path, "v4") as run:
        whole, sharded = (run(v4_step, part) for part in (None, "indexer"))
    assert (whole[0].picks >= 0).sum(1).tolist() == [512] * 4 + [0] * 3 + [512] * 4 and whole[0].scored == [
        *range(ROWS)
    ]
    assert_rows_were_divided(sharded)
    assert all(torch.equal(rank.picks, rank.want) for rank in sharded)
