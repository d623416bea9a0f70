"""Our indexer in the place of V3.2's and GLM-5's scoring and top-k. SGLang prepares the queries and writes the keys."""

import functools
import inspect
from typing import Any

import torch
from sglang.srt.environ import envs

from atom_backend import index_topk
from atom_backend.ops.indexer.args import KEY_BYTES
from atom_backend.runtime.tracing import untraced
from atom_backend.serving import scratch
from atom_sglang.contract import CONTRACT, SGLANG
from atom_sglang.topk import V32Topk

_DSA = "sglang.srt.layers.attention.dsa"
USED = {
    f"{_DSA}.dsa_indexer:Indexer._get_index_k_read_buffer": "pool layer_id",
    f"{_DSA}.dsa_indexer:Indexer._get_topk_ragged": "forward_batch layer_id q_fp8 weights metadata topk_result",
    f"{_DSA}.dsa_indexer_metadata:DSAIndexerMetadata": "attn_metadata topk_backend force_unfused_topk",
}


@functools.cache
def do_without_deep_gemm(sm_count: int) -> None:
    """Before the model is built. SGLang asks DeepGEMM for the number of SMs, and for a schedule that we never read."""
    backend = "sglang.srt.layers.attention.dsa_backend"
    for module in backend, f"{_DSA}.dsa_indexer":
        CONTRACT.patch(f"{module}:resolve_num_sms", lambda _: lambda: sm_count, read_by=module)
    CONTRACT.patch(f"{backend}:resolve_paged_mqa_logits_metadata_fn", lambda _: lambda: _no_schedule, read_by=backend)


def _no_schedule(*sizes: Any) -> None:
    return None


def take_over(model: torch.nn.Module, pool: Any) -> None:
    """A step of another backend's, whose metadata names another top-k, stays SGLang's."""
    stock = SGLANG.find(f"{_DSA}.dsa_indexer:Indexer")
    for indexer in model.modules():
        if isinstance(indexer, stock):
            for name, ours in ("_get_topk_paged", _pick_for_decode), ("_get_topk_ragged", _pick_for_prefill):
                CONTRACT.assign(indexer, name, _route(ours, indexer, pool, getattr(type(indexer), name)))


def _route(ours: Any, indexer: Any, pool: Any, stock: Any) -> Any:
    names = list(inspect.signature(stock).parameters)[1:]  # they differ between releases

    def pick(*args: Any, **kwargs: Any) -> Any:
        call = dict(zip(names, args, strict=False), **kwargs)
        if not isinstance(call["metadata"].topk_backend, V32Topk):
            return stock(indexer, *args, **kwargs)
        return ours(indexer, indexer._get_index_k_read_buffer(pool, call["layer_id"]), **call)

    return pick


def _selector(indexer: Any, cache: torch.Tensor, table: torch.Tensor, metadata: Any) -> Any:
    """Gives cache slots; or positions, where SGLang maps them later itself."""
    size = metadata.attn_metadata.page_size
    is_mapped = not metadata.force_unfused_topk and envs.SGLANG_DSA_FUSE_TOPK.get()
    return functools.partial(
        index_topk,
        k_cache=cache.unflatten(1, (-1, KEY_BYTES)),
        block_table=table,
        k=indexer.index_topk,
        page_table=table if is_mapped else None,
        page_size=size if is_mapped else None,
        workspace=scratch.workspace(cache.device),
    )


def _new_picks(indexer: Any, q: torch.Tensor, written: slice) -> torch.Tensor:
    """With -1 in the other rows, such as those that pad a step."""
    picks = q.new_empty((len(q), indexer.index_topk), dtype=torch.int32)
    for rest in picks[: written.start], picks[written.stop :]:
        if len(rest):
            rest.fill_(-1)
    return picks


@untraced
def _pick_for_decode(
    indexer: Any,
    cache: torch.Tensor,
    *,
    forward_batch: Any,
    q_fp8: torch.Tensor,
    weights: torch.Tensor,
    metadata: Any,
    **unused: Any,
) -> torch.Tensor:
    """Also for drafts, whose every token has a copy of its request's row of the table."""
    step, is_decode = metadata.attn_metadata, forward_batch.forward_mode.is_decode_or_idle()
    lengths, table = step.cache_seqlens_int32 if is_decode else step.dsa_seqlens_expanded, step.real_page_table
    requests, tokens = len(step.cache_seqlens_int32), min(len(lengths), len(q_fp8))
    together = tokens // requests if tokens and tokens == len(table) and tokens % requests == 0 else 1
    rows, select = slice(0, tokens), _selector(indexer, cache, table[:tokens:together], metadata)
    picks = _new_picks(indexer, q_fp8, rows)
    select(q_fp8[rows], weights[rows, :, 0], lengths=lengths[rows], out=picks[rows])
    return picks


@untraced
def _pick_for_prefill(
    indexer: Any,
    cache: torch.Tensor,
    *,
    forward_batch: Any,
    q_fp8: torch.Tensor,
    weights: torch.Tensor,
    metadata: Any,
    topk_result: torch.Tensor | None = None,
    **unused: Any,
) -> torch.Tensor:
    """Where the ranks share the rows, this one scores its own run of them."""
    step = metadata.attn_metadata
    tokens, offsets = len(step.dsa_seqlens_expanded), step.cu_seqlens_q
    share = indexer._indexer_tp_split(forward_batch, tokens) if hasattr(indexer, "_indexer_tp_split") else None
    rows = slice(0, tokens) if share is None else slice(share.row_lo, share.row_hi)
    picks = _new_picks(indexer, q_fp8, rows) if topk_result is None else topk_result
    _selector(indexer, cache, step.real_page_table, metadata)(
        q_fp8[rows],
        weights[rows, :, 0],
        lengths=step.dsa_seqlens_expanded[rows],
        cu_seqlens_q=offsets - rows.start if rows.start else offsets,
        max_seqlen_q=step.max_seq_len_q,
        out=picks[rows],
    )
    if share is not None and share.gather:
        share.group.all_gatherv(picks[rows], sizes=share.rows_per_rank, output=picks[:tokens])
    return picks
