"""A rank's share of V4's indexer in a sharded prefill. SGLang's own loop takes every row or none."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.environ import envs

from atom_backend import topk_transform
from atom_backend.runtime.tracing import untraced
from atom_backend.serving import sharding as shared
from atom_backend.serving.config import ServingConfig
from atom_sglang import sharding
from atom_sglang.contract import SGLANG

_V4 = "sglang.srt.layers.attention.dsv4"
_USED = {
    "sglang.srt.model_executor.forward_batch_info:ForwardBatch": "_original_forward_mode tbo_parent_token_range",
    f"{_V4}.indexer:C4IndexerBackendMixin._forward_prepare_normal": (
        "x q_lora c4_indexer positions forward_batch skip_compressor q_lora_quant"
    ),
    f"{_V4}.metadata:PagedIndexerMetadata": "page_table compressed_seq_lens compressed_page_size",
}
_RATIO, _KEY_BYTES = 4, 128
_SCORE_BYTES = 512 << 20  # for one call of DeepGEMM


def prepare(runner: Any, serving: ServingConfig) -> shared.Layer | None:
    """None where the user chose another scorer or top-k, or asked for every pick's position."""
    others = envs.SGLANG_OPT_USE_TILELANG_INDEXER, envs.SGLANG_FP8_PAGED_MQA_LOGITS_TORCH
    if not (sharding.may_shard(serving) and serving.on_hopper and serving.our_topk):
        return None
    if runner.server_args.enable_return_indexer_topk or any(each.get() for each in others):
        return None
    SGLANG.require_all({}, _USED)
    layer, device = sharding.layer_of(runner, _RATIO), runner.req_to_token_pool.req_to_token.device
    if device.type == "cuda":  # SGLang itself builds this scorer at its first long prompt
        zeros = torch.zeros(4, layer.index_heads, _KEY_BYTES, device=device)
        keys, ends = zeros.flatten(0, 1), torch.ones(4, dtype=torch.int32, device=device)
        fp8_keys = keys.to(torch.float8_e4m3fn), keys[:, 0].contiguous()
        score(zeros.to(torch.float8_e4m3fn), fp8_keys, zeros[..., 0].contiguous(), ends - 1, ends)
    return layer


def has_own_lengths(batch: Any) -> bool:
    """Not so in a prefill graph, which holds this indexer's kernels, or once SGLang has rewritten or halved a batch."""
    return not sharding.in_graph() and batch._original_forward_mode is None and batch.tbo_parent_token_range is None


def score(q: torch.Tensor, keys: Any, weights: torch.Tensor, starts: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    scores: torch.Tensor = SGLANG.find("deep_gemm:fp8_mqa_logits")(q, keys, weights, starts, ends, clean_logits=False)
    return scores


@untraced
def pick_sharded(
    backend: Any, shards: shared.Shards, batch: Any, layer_id: int, q: torch.Tensor, weights: torch.Tensor
) -> None:
    """Leaves every row's cache slots where attention reads them."""
    metadata, group = backend.forward_metadata.indexer_metadata, sharding.group()
    picks, rows = backend.forward_metadata.core_metadata.c4_sparse_page_indices, shards.rows(group.rank_in_group)
    pick_rows(
        q[rows],
        weights[rows],
        backend.token_to_kv_pool.get_index_k_with_scale_buffer(layer_id=layer_id),
        metadata.page_table[rows],
        metadata.compressed_seq_lens.reshape(-1)[rows],
        _requests_in(rows, batch),
        page_size=metadata.compressed_page_size,
        out=picks[rows],
    )
    whole = picks[: shards.bounds[-1]]  # gathered in place, so it needs no buffer
    shared.gather_picks(
        whole, shards, group.rank_in_group, lambda own, sizes: group.all_gatherv(own, sizes=sizes, output=whole)[0]
    )


def _requests_in(rows: slice, batch: Any) -> list[tuple[int, int]]:
    """For each request among these rows: how many of them it has, and the keys that the last of those sees."""
    new, requests = batch.extend_seq_lens_cpu, []
    for end, count, length in zip(itertools.accumulate(new), new, batch.seq_lens_cpu.tolist(), strict=False):
        start, stop = max(end - count, rows.start), min(end, rows.stop)
        if start < stop:
            requests.append((stop - start, (length - end + stop) // _RATIO))
    return requests


def pick_rows(
    q: torch.Tensor,
    weights: torch.Tensor,
    cache: torch.Tensor,
    page_table: torch.Tensor,
    lengths: torch.Tensor,
    requests: Sequence[tuple[int, int]],
    *,
    page_size: int,
    out: torch.Tensor,
) -> None:
    """Scores these rows and picks. The table and `lengths` have an entry for each row."""
    counts, pages = [rows for rows, _ in requests], [max(-(-keys // page_size), 1) for _, keys in requests]
    first_rows, first_pages = ([0, *itertools.accumulate(each[:-1])] for each in (counts, pages))
    used = torch.cat([page_table[row, :count] for row, count in zip(first_rows, pages, strict=True)])
    codes, scales = cache.view(torch.float32).tensor_split([page_size * _KEY_BYTES // 4], 1)  # the parts of each page
    keys = (
        codes.index_select(0, used).view(torch.float8_e4m3fn).view(-1, _KEY_BYTES),
        scales.index_select(0, used).view(-1),
    )
    starts = (torch.tensor(first_pages) * page_size).int().repeat_interleave(torch.tensor(counts))
    starts = starts.to(q.device, non_blocking=True)
    ends, step = starts + lengths, max(_SCORE_BYTES // (4 * len(keys[0])), 1)
    for rows in (slice(first, first + step) for first in range(0, len(q), step)):
        topk_transform(
            score(q[rows], keys, weights[rows], starts[rows], ends[rows]),
            lengths[rows],
            out.shape[1],
            row_starts=starts[rows],
            page_table=page_table[rows],
            page_size=page_size,
            out=out[rows],
        )
