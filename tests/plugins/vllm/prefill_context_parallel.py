"""One rank of a V3.2 layer under prefill context parallelism, alone and with decode context parallelism."""

from collections import UserList
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from vllm.distributed import destroy_model_parallel, get_dcp_group, get_pcp_group, get_tp_group
from vllm.v1.attention.ops import dcp
from vllm.v1.worker.gpu.pcp_manager import PCPManager

from tests.helpers.common import new_builds
from tests.plugins.vllm import sparse_worker, without_gpu
from tests.plugins.vllm.sparse_context_parallel import ShardedCache
from tests.plugins.vllm.sparse_worker import MAX_LENGTH, REQUESTS, V32Worker
from tests.plugins.vllm.worker import join_ranks


class Pieces(UserList):
    """The requests of a rank's rows. As a dict of their positions, except that a request may come twice."""

    def __init__(self, items):
        super().__init__(request for request, _ in items)
        self.items, self.values = lambda: items, lambda: [span for _, span in items]


class Rank(V32Worker):
    """vLLM's own manager divides each step. A request with one new token is decoding."""

    def __init__(self, config, cached):
        torch.manual_seed(0)
        self.hidden = torch.randn(REQUESTS, MAX_LENGTH, 128)
        super().__init__(config, cached)
        self.layer.q_b_proj.weight.data.mul_(-1 if get_tp_group().rank_in_group else 1)  # so that heads differ
        shards_decodes, self.rank = config.parallel_config.pcp_shard_decode_requests, get_pcp_group().rank_in_group
        self.manager = PCPManager(2, self.rank, "cpu", shards_decodes, dcp_world_size=get_dcp_group().world_size)

    def advance(self, batch):
        torch.manual_seed(1)  # every rank gets the same picks for a decode, as from the indexer's merge
        spans, counts = super().advance(batch), np.array(list(batch.values()))
        by_rank, sizes = self.manager._build_batch_layout(counts, None, counts > 1, np.r_[0, counts.cumsum()])
        positions, requests = torch.cat(list(spans.values())), list(batch)
        pieces = [(requests[p.global_batch_req_idx], positions[p.global_batch_slice]) for p in by_rank[self.rank]]
        slots = torch.cat([self.cache.slots(*span) for span in spans.items()])
        rows, ranks = [request for request, _ in pieces], get_dcp_group().world_size
        self.padding = max(sizes) - sizes[self.rank]
        self.cache.changes = {
            "slot_mapping": self.manager._convert_to_gathered_slot_mappings(slots[None])[0],
            "is_prefilling": torch.tensor([batch[request] > 1 for request in rows]),
            "req_idx": np.array(rows),
            "dcp_local_seq_lens_cpu_upper_bound": torch.tensor([-(-self.lengths[row] // ranks) for row in rows]),
        }
        return Pieces(pieces)

    def inputs(self, tokens):
        return self.hidden[tuple(zip(*tokens, strict=True))]

    def remember(self, tokens, keys):
        by_rank = [None, None]
        torch.distributed.all_gather_object(by_rank, (tokens, keys), get_pcp_group().cpu_group)
        for each in by_rank:
            super().remember(*each)


def check(folder, rank, ranks, gathers, **arguments):
    parallel = {"prefill_context_parallel_size": 2, "tensor_parallel_size": ranks // 2, "dcp_comm_backend": "ag_rs"}
    config = sparse_worker.sparse_config(folder / str(rank), "v32", {"num_attention_heads": 4}, **parallel | arguments)
    join_ranks(config, folder, rank, ranks)
    worker = Rank(config, cached={0: 200, 1: 301, 3: 700})
    with new_builds() as built:
        errors = [worker.step({0: 1, 2: 4, 1: 7, 3: 2})]  # the ranks' counts of tokens differ
        assert len(worker.metadata.gathers) == gathers
        errors += [worker.step({1: 1, 2: 1}), worker.step({2: 4})]  # over keys that the other rank computed
    assert max(errors) < 0.02, errors
    assert not built
    destroy_model_parallel()


def serve(folder, ranks, rank):
    folder, ranks, rank = Path(folder), int(ranks), int(rank)
    dcp._CORRECT_ATTN_CP_OUT_KERNEL.kernel.constexprs = range(3)  # Triton's interpreter does not list them
    with without_gpu.libraries(), mock.patch.object(sparse_worker, "PagedCache", ShardedCache):
        if ranks == 2:
            check(folder, rank, ranks, gathers=0)
        check(folder, rank, ranks, gathers=2, decode_context_parallel_size=ranks)
    print("every row is right")
