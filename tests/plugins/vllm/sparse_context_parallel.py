"""One of two ranks of a V3.2 layer under decode context parallelism. Each has every other token of the cache."""

from pathlib import Path
from unittest import mock

import torch
from vllm.distributed import get_dcp_group
from vllm.v1.attention.ops import dcp

from tests.helpers.common import new_builds
from tests.plugins.vllm import sparse_worker, without_gpu
from tests.plugins.vllm.indexer_steps import IndexerSteps
from tests.plugins.vllm.worker import join_ranks


class ShardedCache(sparse_worker.PagedCache):
    def slots(self, request, positions, rows=None):
        ranks, rank = get_dcp_group().world_size, get_dcp_group().rank_in_group
        return torch.where(positions % ranks == rank, super().slots(request, positions // ranks, rows), -1)


def serve(folder, rank):
    folder, rank = Path(folder), int(rank)
    dcp._CORRECT_ATTN_CP_OUT_KERNEL.kernel.constexprs = range(3)  # Triton's interpreter does not list them
    parallel = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2, "dcp_comm_backend": "ag_rs"}
    parallel["speculative_config"] = {"method": "mtp", "num_speculative_tokens": 2}
    with without_gpu.libraries(), mock.patch.object(sparse_worker, "PagedCache", ShardedCache):
        config = sparse_worker.sparse_config(folder / str(rank), "v32", {"num_attention_heads": 32}, **parallel)
        join_ranks(config, folder, rank, ranks=2)
        torch.manual_seed(0)  # both ranks get the same picks, as from the indexer's merge
        worker = sparse_worker.V32Worker(config, cached={0: 200, 1: 301})
        worker.layer.q_b_proj.weight.data.mul_(-1 if rank else 1)  # so that the ranks' heads differ
        steps = IndexerSteps(worker, rank=rank, ranks=2)
        with new_builds() as built:
            error = worker.step({0: 1, 2: 2, 1: 3})  # rank 1 has no key for the first token of request 2
            picks, want = steps.step({0: 1, 3: 2, 1: 2})
    assert torch.equal(picks.sort().values, want.sort().values)
    assert error < 0.02, error
    assert worker.metadata.num_decodes == 3 and not built
    print("every row is right")
