"""Our indexer in the place of vLLM's scoring and top-k. vLLM prepares the queries and writes the keys."""

import dataclasses
import functools
from typing import Any
from weakref import WeakKeyDictionary

import torch
from vllm.distributed import get_dcp_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.sparse_attn_indexer import should_skip_indexer_scoring

from atom_backend import index_topk
from atom_backend.ops.indexer import shares
from atom_backend.ops.indexer.args import KEY_BYTES
from atom_backend.ops.indexer.warmup import warm_up_indexer
from atom_backend.runtime.tracing import untraced
from atom_backend.serving import scratch
from atom_vllm import ampere, indexer_metadata, memory, self_check
from atom_vllm.contract import CONTRACT, VLLM
from atom_vllm.indexer_metadata import Chunk

_V32_LAYER = "vllm.models.deepseek_v32.attention"
USED = {
    **indexer_metadata.USED,
    "vllm.model_executor.layers.sparse_attn_indexer:should_skip_indexer_scoring": "mla_metadata cudagraph_runtime_mode",
}
_OPERATOR = ("self", "hidden_states", "q_quant", "k", "weights")
_MERGE_BYTES = 128 << 20  # for the rows of one gather


class Picker:
    """Fills the buffer of picks for one layer's indexer."""

    def __init__(self, indexer: Any, config: Any, device: torch.device) -> None:
        self._k, self._longest, self._device = indexer.topk_tokens, indexer.max_model_len, device
        parallel, tokens = config.parallel_config, config.scheduler_config.max_num_batched_tokens
        self._ranks, self._run = parallel.decode_context_parallel_size, parallel.cp_kv_cache_interleave_size
        keys = self._own_keys(self._longest)
        self._temporary_bytes = tokens * indexer.n_head * KEY_BYTES if parallel.tensor_parallel_size > 1 else 0
        warm_up_indexer(device, heads=indexer.n_head, k=self._k)
        scratch.reserve_indexer(device, max_tokens=tokens, keys=keys, k=self._k, lanes=memory.lanes(config))
        self_check.check_indexer(indexer, device)
        if self._ranks > 1:
            rank, runs = get_dcp_group().rank_in_group, keys // self._run
            self._positions = shares.position_table(rank, self._ranks, runs, device)
            rows = max(_MERGE_BYTES // shares.merge_bytes(self._ranks, self._k), 1)
            self._counts = torch.full((rows,), self._ranks * self._k, dtype=torch.int32, device=device)
            self._temporary_bytes += tokens * 8 * self._k + _MERGE_BYTES
            nothing = self._counts.new_zeros(self._ranks, 1, 2, self._k)
            shares.merge_shares(nothing, self._counts[:1], nothing[0, :, 0])  # builds its kernel

    def _own_keys(self, keys: int) -> int:
        """The most of them that one rank holds."""
        return keys if self._ranks == 1 else int(-(-keys // (self._ranks * self._run)) * self._run)

    @untraced
    def pick(
        self,
        cache: Any,
        q: torch.Tensor,
        weights: torch.Tensor,
        buffer: torch.Tensor,
        *,
        is_cleared: bool,
        rows_read: int | None = None,
    ) -> None:
        """Rows that no request owns must hold -1, as they do if the buffer `is_cleared`.

        With `rows_read`, attention reads only that many rows, and a chunk that has none of them is left out.
        """
        step = get_forward_context().attn_metadata
        if not isinstance(step, dict):  # the memory profile
            memory.take_briefly(self._temporary_bytes, self._device)
            return
        metadata, picks, decodes = step[cache.prefix], buffer[:, : self._k], 0
        if metadata.decode is not None:
            table, lengths = indexer_metadata.decode_rows(metadata.decode, min(metadata.num_decode_tokens, len(q)))
            decodes = len(lengths)
            self._select(Chunk(slice(decodes), table, lengths, None, self._longest), q, weights, cache.kv_cache, picks)
        if not is_cleared and decodes < len(q):
            picks[decodes : len(q)] = -1
        own = None if metadata.prefill is None else metadata.prefill.shardq_gather_indices
        own = None if own is None or len(own) == len(q) else own  # vLLM may have made only this rank's queries
        for chunk in metadata.prefill_chunks:
            if rows_read is None or chunk.tokens.start < rows_read:
                self._select(chunk, q, weights, cache.kv_cache, picks, own)

    def _select(
        self,
        chunk: Chunk,
        q: torch.Tensor,
        weights: torch.Tensor,
        pages: torch.Tensor,
        picks: torch.Tensor,
        q_rows: torch.Tensor | None = None,
    ) -> None:
        if q_rows is None:
            q, weights = q[chunk.tokens], weights[chunk.tokens]
        table, out = chunk.block_table, picks[chunk.tokens]
        select = functools.partial(
            index_topk,
            *(q, weights, pages, table, chunk.lengths, self._k),
            cu_seqlens_q=chunk.offsets,
            q_rows=None if q_rows is None else q_rows[chunk.tokens],
            max_length=self._own_keys(chunk.longest),
            workspace=memory.workspace(self._device),
        )
        if self._ranks == 1:
            select(out=out)
            return
        own = out.new_empty(len(out), 2, self._k)
        positions = self._positions.expand(len(table), -1)
        select(page_table=positions, page_size=self._run, out=own[:, 0], scores_out=own[:, 1].view(torch.float32))
        for first in range(0, len(out), len(self._counts)):
            rows = slice(first, first + len(self._counts))
            gathered = get_dcp_group().all_gather(own[rows], dim=0).view(self._ranks, -1, 2, self._k)
            shares.merge_shares(gathered, self._counts[: gathered.shape[1]], out[rows])


_v32_pickers: WeakKeyDictionary[Any, Picker] = WeakKeyDictionary()  # by the indexer's cache


def _take_over(indexer: Any, config: Any, device: torch.device, backend: type) -> Picker:
    indexer_metadata.install()
    CONTRACT.assign(indexer.k_cache, "get_attn_backend", lambda: backend, read_by="vllm.v1.worker.gpu.attn_utils")
    return Picker(indexer, config, device)


def score_v32(indexer: Any, config: Any, device: torch.device) -> None:
    """Its layer calls vLLM's function by name, and gives it the name of the indexer's cache."""
    if not isinstance(indexer, VLLM.find(f"{_V32_LAYER}:DeepseekV32Indexer")):
        raise VLLM.error(type(indexer).__name__, "is an indexer that atom does not know")
    _route_v32()
    if ampere.lacks_fp8():
        ampere.install()
    _v32_pickers[indexer.k_cache] = _take_over(indexer, config, device, indexer_metadata.V32Backend)


def _rows_read(attention: Any, graph_mode: Any) -> int | None:
    """Attention's decodes, if its prompts take the expanded form and so read no picks; otherwise None, for all.

    Those decodes include short extends that the indexer counts as prompts. vLLM's test passes only without decodes.
    """
    if attention is None or attention.prefill is None:
        return None
    prompts = dataclasses.replace(attention, num_decode_tokens=0)
    return int(attention.num_decode_tokens) if should_skip_indexer_scoring(prompts, graph_mode) else None


@functools.cache
def _route_v32() -> None:
    def wrap(stock: Any) -> Any:
        def sparse_attn_indexer(
            hidden_states: torch.Tensor,
            k_cache_prefix: str,
            kv_cache: torch.Tensor,
            q_quant: torch.Tensor,
            q_scale: None,
            k: None,
            weights: torch.Tensor,
            *sizes_and_buffer: Any,
            **options: Any,
        ) -> Any:
            context = get_forward_context()
            cache = context.no_compile_layers[k_cache_prefix]
            if (picker := _v32_pickers.get(cache)) is None:
                arguments = (hidden_states, k_cache_prefix, kv_cache, q_quant, q_scale, k, weights, *sizes_and_buffer)
                return stock(*arguments, **options)
            step, buffer = context.attn_metadata, sizes_and_buffer[-1]
            attention = step.get(options["dense_mha_metadata_layer_name"]) if isinstance(step, dict) else None
            if (rows_read := _rows_read(attention, context.cudagraph_runtime_mode)) != 0:
                is_cleared = options["skip_topk_buffer_clear"]
                picker.pick(cache, q_quant, weights, buffer, is_cleared=is_cleared, rows_read=rows_read)
            return buffer

        return sparse_attn_indexer

    CONTRACT.patch(f"{_V32_LAYER}:sparse_attn_indexer", wrap, read_by=_V32_LAYER)


def score_v4(indexer: Any, config: Any, device: torch.device) -> None:
    """Its layer calls the indexer's operator."""
    picker = _take_over(indexer, config, device, indexer_metadata.V4Backend)

    def forward(*args: Any) -> Any:
        _, q, _, weights = args
        picker.pick(indexer.k_cache, q, weights, indexer.indexer_op.topk_indices_buffer, is_cleared=False)
        return indexer.indexer_op.topk_indices_buffer

    VLLM.require(f"{type(indexer.indexer_op).__module__}:SparseAttnIndexer.forward_cuda", _OPERATOR, exactly=True)
    CONTRACT.assign(indexer.indexer_op, "forward", forward, read_by="torch.nn.modules.module")
