"""Steps of a layer's indexer, through vLLM's own builder and its layer's own call, beside the reference's picks."""

import inspect
from unittest import mock

import torch
from vllm.config import CUDAGraphMode
from vllm.forward_context import set_forward_context
from vllm.v1.attention.backends.utils import get_dcp_local_seq_lens

from atom_backend import index_topk
from atom_backend.ops.indexer.reference import indexer_reference, pack_keys
from atom_vllm import indexer as plugin
from tests.ops.indexer.batches import FP8, whole_numbers
from tests.plugins.vllm import sparse_worker
from tests.plugins.vllm.sparse_worker import MAX_LENGTH, REQUESTS, TOPK, tokens_of
from tests.plugins.vllm.worker import DEVICE


class IndexerSteps:
    """Every key is in the cache from the start. Scores are whole numbers, and many tie."""

    def __init__(self, worker, *, rank=0, ranks=1):
        self.worker, self.indexer = worker, worker.layer.indexer
        owner, width = self.indexer.k_cache, MAX_LENGTH // worker.config.cache_config.block_size
        self.cache = cache = sparse_worker.PagedCache(owner, owner.prefix, worker.config, block_table_width=width)
        self.ratio = cache.spec.tokens_per_state
        codes = whole_numbers(REQUESTS, MAX_LENGTH // self.ratio, 128).sign().to(FP8)
        scales = torch.randint(3, codes.shape[:2]).float()
        self._pages = pack_keys(codes.view(-1, 64, 128), scales.view(-1, 64))
        own = pack_keys(codes[:, rank::ranks].reshape(-1, 64, 128), scales[:, rank::ranks].reshape(-1, 64))
        cache.memory[cache.table[:, : width // ranks].flatten()] = own.to(DEVICE)
        if ranks > 1:  # the runner then adds each rank's lengths
            build = cache.builder.build
            cache.builder.build = lambda _, step: build(
                0, step.replace(dcp_local_seq_lens=get_dcp_local_seq_lens(step.seq_lens, ranks, rank))
            )

    def queries(self, spans):
        """With the picks that are right for them."""
        requests, positions = torch.tensor(tokens_of(spans), dtype=torch.int32).T.contiguous()
        q, weights = whole_numbers(len(requests), 2, 128).to(FP8), whole_numbers(len(requests), 2)
        table, lengths = torch.arange(len(self._pages)).int().view(REQUESTS, -1), (positions + 1) // self.ratio
        want = indexer_reference(q, weights, self._pages, table, lengths, TOPK, table_rows=requests)
        return q.to(DEVICE), weights.to(DEVICE), want

    def call(self, metadata, q, weights, attention=None, graphs=CUDAGraphMode.NONE):
        """Leaves the arguments of each `index_topk` in `calls`."""
        layer, step = self.worker.layer, metadata and {self.indexer.k_cache.prefix: metadata}
        self.worker.picks.fill_(7 if self.ratio > 1 else -1)  # V3.2's writer clears them
        with mock.patch.object(plugin, "index_topk", wraps=index_topk) as select:
            if self.ratio > 1:
                with set_forward_context(step, self.worker.config):
                    self.indexer.indexer_op(q, q, None, weights)
            else:  # without attention's metadata, the layer stops after its indexer
                step = step and step | {layer.layer_name: attention}
                with set_forward_context(step, self.worker.config, cudagraph_runtime_mode=graphs, slot_mapping={}):
                    call = dict.fromkeys(inspect.signature(layer._sparse_indexer_and_attn).parameters, layer.layer_name)
                    call |= {"index_q_fp8": q, "index_k": None, "index_weights_out": weights, "output": weights.clone()}
                    layer._sparse_indexer_and_attn(**call | {"q_c": q})
        self.calls = select.call_args_list

    def step(self, batch):
        """Our picks, and the reference's."""
        spans = self.worker.advance(batch)
        q, weights, want = self.queries(spans)
        self.metadata = self.cache.describe(spans)
        self.call(self.metadata, q, weights)
        return self.worker.picks[: len(want)].cpu(), want
