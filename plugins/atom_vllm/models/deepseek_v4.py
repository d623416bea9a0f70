"""DeepSeek V4's layer. Decode and prefill both pass the packed caches on, so vLLM makes no dequantised copy."""

import functools
from typing import Any

import torch
from vllm.forward_context import get_forward_context
from vllm.models.deepseek_v4.common.ops import compute_global_topk_indices_and_lens
from vllm.models.deepseek_v4.nvidia.flashmla import DeepseekV4FlashMLAAttention
from vllm.models.deepseek_v4.sparse_mla import (
    DeepseekV4FlashMLABackend,
    DeepseekV4FlashMLAMetadataBuilder,
    build_c128a_topk_metadata,
)
from vllm.utils.math_utils import cdiv, round_up

from atom_backend.ops.sparse.warmup import warm_up_sparse
from atom_backend.serving import scratch
from atom_vllm import device, indexer, memory, names, self_check, sharding
from atom_vllm.config import admit_sparse_layer, has_our_indexer
from atom_vllm.contract import CONTRACT
from atom_vllm.topk import choose_topk
from atom_vllm.window import WINDOW_METADATA, attend_window

_V4 = "vllm.models.deepseek_v4"
USED = {
    **indexer.USED,
    **sharding.USED,
    f"{_V4}.common.ops:compute_global_topk_indices_and_lens": (
        "topk_indices token_to_req_indices block_table block_size is_valid_token"
    ),
    f"{_V4}.sparse_mla:build_c128a_topk_metadata": (
        "positions compress_ratio num_decode_tokens token_to_req_indices block_table block_size slot_mapping"
        " global_decode_buffer decode_lens_buffer prefill_buffer max_compressed_tokens"
    ),
    f"{_V4}.sparse_mla:DeepseekV4FlashMLAMetadata": (
        "block_table block_size c128a_global_decode_topk_indices c128a_decode_topk_lens"
    ),
    **WINDOW_METADATA,
}

# The head counts for which vLLM's kernel that prepares the queries is compiled.
_QUERY_HEADS = (8, 16, 32, 64, 128)


class AtomV4MetadataBuilder(DeepseekV4FlashMLAMetadataBuilder):
    def _build_c128a_metadata(self, cm: Any, req_id_per_token: torch.Tensor) -> dict[str, torch.Tensor]:
        """List every token's cache slots at ratio 128. vLLM's own builder does so only for the decode tokens."""
        tokens = cm.num_actual_tokens
        entries = round_up(max(cm.max_seq_len // self.compress_ratio, 1), 128)
        slots, counts, _ = build_c128a_topk_metadata(
            positions=cm.positions[:tokens],
            compress_ratio=self.compress_ratio,
            num_decode_tokens=tokens,
            token_to_req_indices=req_id_per_token,
            block_table=cm.block_table_tensor,
            block_size=self.kv_cache_spec.block_size // self.compress_ratio,
            slot_mapping=cm.slot_mapping,
            global_decode_buffer=self.c128a_global_decode_buffer,
            decode_lens_buffer=self.c128a_decode_lens_buffer,
            prefill_buffer=self.c128a_prefill_buffer,
            max_compressed_tokens=min(entries, self.c128a_max_compressed),
        )
        return {"c128a_global_decode_topk_indices": slots, "c128a_decode_topk_lens": counts}


class AtomV4Backend(DeepseekV4FlashMLABackend):
    """Keeps the name of its base, by which vLLM decides which of its own kernels to warm up."""

    @staticmethod
    def get_builder_cls() -> type[AtomV4MetadataBuilder]:
        return AtomV4MetadataBuilder


class AtomV4Attention(DeepseekV4FlashMLAAttention):
    OWN_NAMES = ("_device", "_most_compressed_picks", "_compressed_slots")

    backend_cls = AtomV4Backend

    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(vllm_config, *args, **kwargs)
        admit_sparse_layer(vllm_config, cache=self.kv_cache_dtype)
        self._device = gpu = device.worker_device(vllm_config)
        choose_topk(self.indexer, gpu)
        sharding.shard_indexer(self.indexer, vllm_config)
        if self.indexer is not None and has_our_indexer(vllm_config):
            indexer.score_v4(self.indexer, vllm_config, gpu)
        dtype = vllm_config.model_config.dtype
        warm_up_sparse(gpu, heads=self.n_local_heads, dtype=dtype, kv_format="deepseek_v4", sliding=True)
        self_check.check_v4(self, vllm_config)
        scratch.reserve_sparse(
            gpu,
            heads=self.n_local_heads,
            max_tokens=vllm_config.scheduler_config.max_num_batched_tokens,
            picks=self.window_size + self.max_image_tokens + self._most_compressed_picks(),
            kv_format="deepseek_v4",
            lanes=memory.lanes(vllm_config),
        )

    def _most_compressed_picks(self) -> int:
        if self.indexer is not None:
            return int(self.topk_indices_buffer.shape[1])
        return int(round_up(cdiv(self.max_model_len, self.compress_ratio), 128)) if self.compress_ratio > 1 else 0

    @classmethod
    def get_padded_num_q_heads(cls, num_heads: int) -> int:
        for heads in _QUERY_HEADS:
            if heads >= num_heads:
                return heads
        raise ValueError(f"a rank has {num_heads} heads; vLLM's DeepSeek V4 layer takes up to {_QUERY_HEADS[-1]}")

    def forward_mqa(self, q: torch.Tensor, kv: torch.Tensor, positions: torch.Tensor, output: torch.Tensor) -> None:
        metadata = get_forward_context().attn_metadata
        if metadata is None:  # the memory profile
            sharding.reserve_gather(self.indexer)
            output.zero_()
            return
        sharding.gather_picks(self.indexer, metadata)
        window = metadata[self.swa_cache_layer.prefix]
        tokens = window.num_decode_tokens + window.num_prefill_tokens
        compressed = self._compressed_slots(metadata[self.prefix], window, tokens) if self.compress_ratio > 1 else None
        extra = None if compressed is None else (self.kv_cache, *compressed)
        attend_window(self, q, output, window, extra, has_picks=self.indexer is not None)

    def _compressed_slots(self, metadata: Any, window: Any, tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
        """[tokens, k] slots of the compressed cache, and how many of each row count."""
        if self.indexer is None:
            return metadata.c128a_global_decode_topk_indices, metadata.c128a_decode_topk_lens
        slots, counts = compute_global_topk_indices_and_lens(
            self.topk_indices_buffer[:tokens],
            window.token_to_req_indices,
            metadata.block_table,
            metadata.block_size // self.compress_ratio,
            window.is_valid_token,
        )
        return slots, counts


@functools.cache
def install() -> None:
    """The model picks its layer's class from a fixed list."""

    def wrap(stock: Any) -> Any:
        def select_layer(vllm_config: Any) -> Any:
            return AtomV4Attention if names.is_chosen(vllm_config.attention_config) else stock(vllm_config)

        return select_layer

    CONTRACT.patch(f"{_V4}.nvidia.model:_select_dsv4_attn_cls", wrap, read_by=f"{_V4}.nvidia.model")
