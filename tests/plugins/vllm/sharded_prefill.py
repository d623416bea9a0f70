"""One of two tensor-parallel ranks of a V3.2 layer, which share a prefill's tokens through vLLM's ShardQ; then V4's."""

from functools import partial
from pathlib import Path
from unittest import mock

import torch

from atom_backend.serving import sharding
from atom_vllm.models import deepseek_v32
from tests.helpers.cold_start import forget_kernels
from tests.helpers.common import new_builds
from tests.plugins.vllm import sharded_indexer, without_gpu
from tests.plugins.vllm.indexer_steps import IndexerSteps
from tests.plugins.vllm.sparse_worker import V4Worker, V32Worker, sparse_config
from tests.plugins.vllm.worker import join_ranks


class Rank(V32Worker):
    def scored_rows(self, tokens):
        """As the indexer lays its picks out: the decodes', then those of this rank's share."""
        if (split := self.metadata.shardq) is None:
            return torch.arange(tokens)
        return torch.cat([torch.arange(split.num_decode_tokens), split.num_decode_tokens + split.local_token_ids])


def shapes_of_calls(config, rank):
    """(tokens, heads) of each call in a step with a decode, a short prompt and the end of a long one."""
    torch.manual_seed(0)
    forget_kernels()
    worker = Rank(config, cached={0: 200, 1: 300})
    worker.layer.q_b_proj.weight.data.mul_(-1 if rank else 1)  # so that the ranks' heads differ
    with new_builds() as built, mock.patch.object(deepseek_v32, "sparse_mla", wraps=deepseek_v32.sparse_mla) as attend:
        assert worker.step({0: 1, 2: 4, 1: 7}) < 0.02
    assert not built
    return [tuple((q[0] if isinstance(q, tuple) else q).shape[:2]) for (q, *_), _ in attend.call_args_list]


def assert_our_indexer_scores_a_share(v32, v4, rank):
    """V3.2's picks lie as attention reads them: the decode's, and then those of this rank's tokens. V4's stay put."""
    steps = IndexerSteps(V32Worker(v32, cached={0: 200, 1: 300}))
    picks, want = steps.step({0: 1, 2: 4, 1: 7})
    own = steps.metadata.prefill.shardq_gather_indices
    assert len(own) == 1 + (5, 6)[rank] and torch.equal(picks[: len(own)], want[own])

    steps = IndexerSteps(V4Worker(v4, cached={0: 600, 1: 700, 3: 900}, layer_index=1))
    sharding.choose.cache_clear()
    with mock.patch.object(sharding, "_SCORE", sharding.US):
        picks, want = steps.step({0: 1, 2: 4, 1: 2, 3: 9})
    want[(slice(10, 16), slice(1, 10))[rank]] = -1
    assert torch.equal(picks, want)


def serve(folder, rank):
    folder, rank = Path(folder), int(rank)

    def config(**settings):
        arguments = {"tensor_parallel_size": 2, "attention_config": {"sparse_mla_shard_q_min_tokens": 8, **settings}}
        return sparse_config(folder / str(rank), "v32", {"num_attention_heads": 32}, **arguments)

    no_symmetric_memory = mock.patch("vllm.v1.attention.ops.shardq.direct_cp_enabled", return_value=False)
    with without_gpu.libraries(), no_symmetric_memory:
        join_ranks(config(), folder, rank, ranks=2)
        assert shapes_of_calls(config(), rank) == [(1, 16), ((5, 6)[rank], 32)]
        assert shapes_of_calls(config(sparse_mla_shard_q=False), rank) == [(12, 16)]
        v4 = partial(sparse_config, folder / f"v4-{rank}", "v4", {"num_attention_heads": 4}, tensor_parallel_size=2)
        assert_our_indexer_scores_a_share(config(), v4(), rank)
        assert sharded_indexer.scored_rows(v4()) == [*(range(1, 10), range(10, 16))[rank]]
    print("every row is right")
