"""Our indexer in the place of V4's scoring and top-k. SGLang prepares the queries and writes the keys.

Its metadata has a length and a row of the table for each token. We group them by request, so that keys are read once.
"""

from typing import Any

import torch
from sglang.srt.environ import envs

from atom_backend import index_topk
from atom_backend.ops.indexer.args import KEY_BYTES
from atom_backend.runtime.tracing import untraced
from atom_backend.serving import scratch
from atom_backend.serving import sharding as shared
from atom_sglang import sharding

_V4 = "sglang.srt.layers.attention.dsv4"
_PREPARED_FROM = "x q_lora c4_indexer positions forward_batch"
USED = {
    "sglang.srt.model_executor.forward_batch_info:ForwardBatch": "tbo_parent_token_range",
    f"{_V4}.indexer:C4IndexerBackendMixin._forward_prepare_normal": f"{_PREPARED_FROM} skip_compressor q_lora_quant",
    f"{_V4}.indexer:C4IndexerBackendMixin._forward_prepare_multi_stream": f"{_PREPARED_FROM} alt_streams q_lora_ready",
    f"{_V4}.metadata:PagedIndexerMetadata": "page_table compressed_seq_lens compressed_page_size",
}
_RATIO = 4


class Picker:
    """One for each backend, which tells it of every prefill that it plans."""

    def __init__(self, runner: Any) -> None:
        table = runner.req_to_token_pool.req_to_token
        self._offsets = torch.zeros(len(table) + 1, dtype=torch.int32, device=table.device)  # a graph keeps its address
        self._requests = 0
        self._ragged_drafts = envs.SGLANG_RAGGED_VERIFY_MODE.get() == "compact"
        self._sharded_layer = sharding.layer_of(runner, _RATIO) if sharding.is_available() else None

    def note_prefill(self, new_tokens: torch.Tensor) -> None:
        """Requests that the batch lacks get no tokens. DP attention may pad a batch beyond the table's requests."""
        self._requests = requests = min(len(new_tokens), len(self._offsets) - 1)
        self._offsets[1 : requests + 1] = new_tokens[:requests].cumsum(0)
        self._offsets[requests + 1 :] = self._offsets[requests]

    @untraced
    def pick(
        self, step: Any, batch: Any, cache: torch.Tensor, q: torch.Tensor, weights: torch.Tensor, drafts: int
    ) -> None:
        """Leaves every row's cache slots where attention reads them. A request verifies up to `drafts` tokens."""
        metadata, picks = step.indexer_metadata, step.core_metadata.c4_sparse_page_indices
        table, lengths = metadata.page_table, metadata.compressed_seq_lens.reshape(-1)
        rows, shards, requests = slice(0, min(len(q), len(lengths), len(picks))), None, dict[str, Any]()
        if not batch.forward_mode.is_extend_without_speculative():
            is_uniform = batch.forward_mode.is_target_verify() and not self._ragged_drafts and rows.stop % drafts == 0
            table = table[: rows.stop : drafts if is_uniform else 1]
        else:
            offsets = self._offsets[: 1 + (rows.stop if is_capturing(q) else self._requests)]
            if shards := self._shards_of(batch):
                rows = shards.rows(sharding.group().rank_in_group)
            requests = {"cu_seqlens_q": offsets - rows.start if rows.start else offsets, "table_rows": offsets[:-1]}
        index_topk(
            q[rows],
            weights[rows, :, 0],
            cache.unflatten(1, (-1, KEY_BYTES)),
            table,
            lengths[rows],
            picks.shape[1],
            page_table=table,
            page_size=metadata.compressed_page_size,
            out=picks[rows],
            workspace=scratch.workspace(q.device),
            **requests,
        )
        if shards:
            _gather(picks[: shards.bounds[-1]], shards)

    def _shards_of(self, batch: Any) -> shared.Shards | None:
        """None in a prefill graph, which holds our kernels, or once SGLang has rewritten or halved a batch."""
        if self._sharded_layer is None or sharding.in_graph():
            return None
        is_whole = batch._original_forward_mode is None and batch.tbo_parent_token_range is None
        return sharding.shards_of(self._sharded_layer, batch) if is_whole else None


def is_capturing(q: torch.Tensor) -> bool:
    """A graph is replayed for any number of requests, up to one a token."""
    return q.is_cuda and torch.cuda.is_current_stream_capturing()


def _gather(picks: torch.Tensor, shards: shared.Shards) -> None:
    """In place, so it needs no buffer."""
    group = sharding.group()
    shared.gather_picks(
        picks, shards, group.rank_in_group, lambda own, sizes: group.all_gatherv(own, sizes=sizes, output=picks)[0]
    )
