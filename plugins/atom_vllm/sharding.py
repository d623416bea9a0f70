"""Shards V4's indexer: a rank's metadata lists only its run of a prefill's rows, and the layer gathers the picks."""

import dataclasses
from typing import Any

import torch
from vllm import envs
from vllm.config import CUDAGraphMode
from vllm.distributed import get_tp_group
from vllm.v1.attention.backends.mla.indexer import (
    DeepseekV4IndexerBackend,
    DeepseekV32IndexerMetadataBuilder,
    DeepseekV32IndexerPrefillMetadata,
)

from atom_backend.serving import sharding
from atom_vllm import memory
from atom_vllm.contract import CONTRACT

_INDEXER = "vllm.v1.attention.backends.mla.indexer"
USED = {
    f"{_INDEXER}:DeepseekV32IndexerMetadata": "prefill num_decodes num_decode_tokens num_prefills",
    f"{_INDEXER}:DeepseekV32IndexerPrefillChunkMetadata": (
        "token_start token_end cu_seqlen_ks cu_seqlen_ke skip_kv_gather"
    ),
    "vllm.distributed.parallel_state:GroupCoordinator.all_gather": "input_ dim",
}


def can_shard(config: Any) -> bool:
    """The gather's size changes with the step, so no graph may hold it.

    With symmetric memory, vLLM would keep a buffer for it that grows after the memory profile.
    """
    parallel, graphs = config.parallel_config, config.compilation_config.cudagraph_mode
    return (
        parallel.tensor_parallel_size > 1
        and parallel.decode_context_parallel_size == parallel.prefill_context_parallel_size == 1
        and graphs.mixed_mode() != CUDAGraphMode.FULL
        and not envs.VLLM_USE_NCCL_SYMM_MEM
    )


class ShardedPrefill(DeepseekV32IndexerPrefillMetadata):
    OWN_NAMES = ("shards",)

    def __init__(self, whole: Any, first_token: int, shards: sharding.Shards, rank: int) -> None:
        rows, chunks = shards.rows(rank), list[Any]()
        for chunk in whole.chunks:
            start, stop = (
                max(chunk.token_start, first_token + rows.start),
                min(chunk.token_end, first_token + rows.stop),
            )
            if start < stop:
                kept = slice(start - chunk.token_start, stop - chunk.token_start)
                windows = {"cu_seqlen_ks": chunk.cu_seqlen_ks[kept], "cu_seqlen_ke": chunk.cu_seqlen_ke[kept]}
                reuses_keys = chunk.skip_kv_gather and bool(chunks)  # of the chunk before, if that is ours too
                chunks.append(
                    dataclasses.replace(chunk, token_start=start, token_end=stop, skip_kv_gather=reuses_keys, **windows)
                )
        fields = {field.name: getattr(whole, field.name) for field in dataclasses.fields(whole)}
        super().__init__(**fields | {"chunks": chunks})
        self.shards = shards


class ShardingBuilder(DeepseekV32IndexerMetadataBuilder):
    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        metadata = super().build(common_prefix_len, common_attn_metadata, fast_build)
        if metadata.prefill is None or not can_shard(self.vllm_config):
            return metadata
        model, group = self.vllm_config.model_config.hf_text_config, get_tp_group()
        prefills = slice(metadata.num_decodes, metadata.num_decodes + metadata.num_prefills)
        shards = sharding.choose(
            sharding.Layer(group.world_size, model.index_n_heads, model.index_topk, self.compress_ratio),
            tuple(common_attn_metadata.seq_lens_cpu_upper_bound[prefills].tolist()),
            tuple(common_attn_metadata.query_start_loc_cpu.diff()[prefills].tolist()),
        )
        if not shards:
            return metadata
        prefill = ShardedPrefill(metadata.prefill, metadata.num_decode_tokens, shards, group.rank_in_group)
        return dataclasses.replace(metadata, prefill=prefill)


class ShardingBackend(DeepseekV4IndexerBackend):
    @staticmethod
    def get_builder_cls() -> type[ShardingBuilder]:
        return ShardingBuilder


def shard_indexer(indexer: Any, config: Any) -> None:
    if indexer is not None and config.parallel_config.tensor_parallel_size > 1:
        reader = "vllm.v1.worker.gpu.attn_utils"
        CONTRACT.assign(indexer.k_cache, "get_attn_backend", lambda: ShardingBackend, read_by=reader)


def reserve_gather(indexer: Any) -> None:
    """In vLLM's memory profile, which has no metadata and so no shards. One rank may have nearly all of the rows."""
    if indexer is not None and can_shard(indexer.vllm_config):
        picks, copies = indexer.topk_indices_buffer, get_tp_group().world_size + 2  # padded, gathered and joined
        memory.take_briefly(copies * picks.nbytes, picks.device)


def gather_picks(indexer: Any, metadata_by_layer: dict[str, Any]) -> None:
    """Every rank has scored the decodes, which come first."""
    metadata: Any = None if indexer is None else metadata_by_layer.get(indexer.k_cache.prefix)
    if metadata is not None and isinstance(metadata.prefill, ShardedPrefill):
        group = get_tp_group()
        sharding.gather_picks(
            indexer.topk_indices_buffer[metadata.num_decode_tokens :],
            metadata.prefill.shards,
            group.rank_in_group,
            _all_gather,
        )


def _all_gather(rows: torch.Tensor, sizes: list[int]) -> torch.Tensor:
    """In equal parts: vLLM's `all_gatherv` fails wherever its own NCCL communicator is off."""
    padded = torch.nn.functional.pad(rows, (0, 0, 0, max(sizes) - len(rows)))
    parts = get_tp_group().all_gather(padded, dim=0).split(max(sizes))
    return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])
