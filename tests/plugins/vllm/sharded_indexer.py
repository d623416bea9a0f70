"""A rank of a V4 layer, through vLLM's own indexer loop. PyTorch stands in for the kernels, and Gloo for NCCL."""

from unittest import mock

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import sparse_attn_indexer as stock
from vllm.v1.worker.workspace import init_workspace_manager

from atom_backend.serving import sharding
from atom_vllm import sharding as plugin
from tests.helpers.common import new_builds
from tests.plugins.vllm.sparse_worker import MAX_LENGTH, TOPK, PagedCache, V4Worker

# The requests and rows of each call of the scorer, as vLLM cuts a larger step. The last three share one gather of keys.
CHUNKS = [(slice(1, 3), slice(0, 6)), *((slice(3, 4), slice(first, first + 3)) for first in (0, 3, 6))]


def communicator_without_pynccl():
    """vLLM's communicator for GPUs, as it is when it cannot load NCCL, over this group's Gloo."""
    communicator = object.__new__(CudaCommunicator)
    vars(communicator).update(vars(get_tp_group().device_communicator))
    communicator.pynccl_comm, communicator.use_aiter_ag_rs = mock.Mock(disabled=True), False
    return communicator


class Rank(V4Worker):
    def build(self):
        super().build()
        init_workspace_manager(torch.device("cpu"))
        owner = self.layer.indexer.k_cache
        self.index_cache = PagedCache(owner, owner.prefix, self.config, block_table_width=MAX_LENGTH // 256)
        self.index_cache.memory.random_(100)

    def write(self, batch):
        self.spans = super().write(batch)
        self.index_metadata = self.index_cache.describe(self.spans)
        return self.spans

    def other_metadata(self):
        return {self.layer.indexer.k_cache.prefix: self.index_metadata}

    def pick(self, visible):
        """A row's weights hold its number. A key's first bytes choose the entries of its table that make a score."""
        indexer, tables, self.scored = self.layer.indexer, torch.randn(len(visible), 4, 100), []

        def scores_of(row, keys):
            return tables[row, torch.arange(4), keys.view(torch.uint8)[:, :4].long()].sum(1)

        def gather_keys(cache, keys, scales, table, offsets):
            for pages, start, end in zip(table, offsets, offsets[1:], strict=False):
                keys.view(torch.uint8)[start:end] = cache[pages].flatten(0, 1)[: end - start, :128]

        def score(q, keys, weights, starts, ends, width, **_):
            scores = torch.full((len(weights), width), torch.nan)
            for out, row, start, end in zip(scores, weights[:, 0].long().tolist(), starts, ends, strict=True):
                out[: end - start] = scores_of(row, keys[0][start:end])
                self.scored.append(row)
            return scores

        cache, self.want = self.index_cache, torch.full((len(visible), TOPK), -1, dtype=torch.int32)
        requests = [request for request, span in self.spans.items() for _ in span]
        for row, (request, count) in enumerate(zip(requests, visible.tolist(), strict=True)):
            scores = scores_of(row, cache.memory[cache.table[request]].flatten(0, 1)[:count])
            self.want[row, :count] = scores.sort(descending=True, stable=True).indices[:TOPK].sort().values
        decodes, rows = self.index_metadata.num_decode_tokens, torch.arange(len(visible)).float()
        q = torch.zeros(len(rows), 2, 128).to(torch.float8_e4m3fn)
        with (
            set_forward_context(self.other_metadata(), self.config),
            mock.patch.object(self.index_metadata, "num_decodes", 0),  # their scorer is another, on every rank
            mock.patch.object(torch.ops.vllm, "sparse_attn_indexer", stock.sparse_attn_indexer),
            mock.patch("torch.accelerator.empty_cache"),
            mock.patch.object(stock.ops, "cp_gather_indexer_k_quant_cache", gather_keys),
            mock.patch.object(stock, "fp8_fp4_mqa_logits", score),
        ):
            indexer.indexer_op.forward_cuda(q, q, None, rows[:, None].repeat(1, 2))
        self.picks[:decodes] = self.want[:decodes]
        return [row[row >= 0].long() for row in self.want]


def scored_rows(config):
    """In a step with a decode, a short prompt and the ends of two long ones."""
    torch.manual_seed(0)
    worker = Rank(config, cached={0: 600, 1: 700, 3: 900}, layer_index=1)
    builder = worker.index_cache.builder
    sharding.choose.cache_clear()
    with (
        set_current_vllm_config(config),
        mock.patch.object(sharding, "_SCORE", sharding.US),
        mock.patch.object(get_tp_group(), "device_communicator", communicator_without_pynccl()),
        mock.patch.object(plugin.envs, "VLLM_DISABLE_PYNCCL", True),
        mock.patch.object(builder, "_split_indexer_prefill_chunks", lambda *_, **__: CHUNKS),
        new_builds() as built,
    ):
        assert worker.step({0: 1, 2: 4, 1: 2, 3: 9}) < 0.02
    assert torch.equal(worker.picks[:16], worker.want)
    assert not built
    sharding.choose.cache_clear()  # at the real costs, so few rows do not pay
    assert not isinstance(worker.index_cache.describe(worker.spans).prefill, plugin.ShardedPrefill)
    with mock.patch.object(plugin.memory, "take_briefly") as take, set_forward_context(None, config):
        worker.layer.forward_mqa(None, None, None, torch.empty(1))
    assert take.call_args.args[0] == 4 * worker.picks.nbytes
    return worker.scored
