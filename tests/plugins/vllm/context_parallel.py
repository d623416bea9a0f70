"""One of two ranks under decode context parallelism. Each has its own heads, and every other token of the cache."""

import torch
from vllm.distributed import get_dcp_group
from vllm.v1.attention.ops import dcp

from tests.helpers.common import new_builds
from tests.plugins.vllm.worker import Worker, engine_config, join_ranks


class ShardedWorker(Worker):
    def slots(self, request, positions):
        mine = positions % 2 == get_dcp_group().rank_in_group
        return torch.where(mine, super().slots(request, positions // 2), -1)

    def describe(self, *args):
        step = super().describe(*args)
        return step.replace(dcp_local_seq_lens=(step.seq_lens + 1 - get_dcp_group().rank_in_group) // 2)


def serve(model, folder, rank):
    dcp._CORRECT_ATTN_CP_OUT_KERNEL.kernel.constexprs = range(3)  # Triton's interpreter does not list them
    config = engine_config(model, tensor_parallel_size=2, decode_context_parallel_size=2)
    join_ranks(config, folder, int(rank), ranks=2)
    torch.manual_seed(int(rank))
    worker = ShardedWorker(config)
    worker.builder.chunked_prefill_workspace_size = 64
    worker.preload({0: 301, 2: 150})
    with new_builds() as built:
        worker.step({0: 1, 1: 1, 2: 7, 3: 9})  # rank 1 has no key of request 1
    assert (worker.metadata.num_decodes, len(worker.metadata.prefill.chunked_context.chunks)) == (2, 3)
    assert not built
    print("every row is right")
