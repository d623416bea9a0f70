"""One of two ranks under decode context parallelism. Each has its own heads, and every other token of the cache."""

import torch
from vllm.distributed import get_dcp_group
from vllm.v1.attention.backends.utils import get_dcp_local_seq_lens
from vllm.v1.attention.ops import dcp

from tests.helpers.common import new_builds
from tests.plugins.vllm.worker import Worker, engine_config, join_ranks

RANKS = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}


class ShardedWorker(Worker):
    def slots(self, request, positions):
        run = self.config.parallel_config.cp_kv_cache_interleave_size
        mine = positions // run % 2 == get_dcp_group().rank_in_group
        return torch.where(mine, super().slots(request, positions // (2 * run) * run + positions % run), -1)

    def describe(self, *args):
        step = super().describe(*args)
        run = self.config.parallel_config.cp_kv_cache_interleave_size
        shares = get_dcp_local_seq_lens(step.seq_lens, 2, get_dcp_group().rank_in_group, run)
        return step.replace(dcp_local_seq_lens=shares)


def verify_drafts(model, run, sinks):
    drafts = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}
    worker = ShardedWorker(engine_config(model, **RANKS, **drafts, cp_kv_cache_interleave_size=run), sinks=sinks)
    worker.preload({0: 14, 2: 5})
    with new_builds() as built:
        worker.step({0: 3, 1: 1, 3: 2, 2: 6})  # few keys, so that one too many shows; rank 1 has none of request 1
        assert worker.metadata.num_decodes == 3
        worker.step({0: 3, 2: 3}, padding=1)
        captured = worker.metadata.decode
        worker.step({3: 3, 1: 3, 0: 3})
        assert torch.equal(captured.key_counts, worker.metadata.decode.key_counts)  # a graph would read the new ones
        worker.builder.non_causal_multi_token_decode = True
        worker.step({0: 3, 2: 3}, causal=False)
    assert not built


def serve(model, folder, rank):
    dcp._CORRECT_ATTN_CP_OUT_KERNEL.kernel.constexprs = range(3)  # Triton's interpreter does not list them
    config = engine_config(model, **RANKS)
    join_ranks(config, folder, int(rank), ranks=2)
    torch.manual_seed(int(rank))
    worker = ShardedWorker(config)
    worker.builder.chunked_prefill_workspace_size = 64
    worker.preload({0: 301, 2: 150})
    with new_builds() as built:
        worker.step({0: 1, 1: 1, 2: 7, 3: 9})  # rank 1 has no key of request 1
    assert (worker.metadata.num_decodes, len(worker.metadata.prefill.chunked_context.chunks)) == (2, 3)
    assert not built
    verify_drafts(model, run=1, sinks=torch.tensor([2.0, 3.0]) + int(rank))
    verify_drafts(model, run=4, sinks=None)
    print("every row is right")
