"""The sparse layers of DeepSeek V3.2 and GLM-5. vLLM writes the cache, scores the keys and maps picks to its rows."""

from typing import Any, ClassVar

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.sparse_mla_attention import (
    SparseMLACommonImpl,
    SparseMLACommonMetadata,
    SparseMLACommonMetadataBuilder,
)
from vllm.v1.attention.backend import AttentionCGSupport, MultipleOf
from vllm.v1.attention.backends.mla.sparse_utils import align_blocks_to_rows, flat_kv_row_view
from vllm.v1.attention.ops.metadata import compute_token_to_req_indices

from atom_backend import sparse_mla
from atom_backend.sparse.warmup import warm_up_sparse
from atom_vllm import device, names, patches, refusals
from atom_vllm.backend import AtomBackend
from atom_vllm.prefill import warm_up_merges
from atom_vllm.topk import choose_topk

# A longer query, in a context that top-k keeps whole, takes the expanded form. See `attention._LONGEST_ABSORBED`.
_LONGEST_ABSORBED = 128


class AtomSparseAttention(SparseMLACommonImpl):
    supports_pcp = False
    group_conversion_decode_only = True  # map picks on a second stream only where several layers share the result

    def __init__(self, **layer: Any) -> None:
        super().__init__(**layer)
        config = get_current_vllm_config()
        names.choose_prefill(config.attention_config)  # for prompts so short that top-k keeps every key
        refusals.admit_sparse_layer(config, cache=self.kv_cache_dtype, qk_dim=self.qk_head_dim, v_dim=self.v_head_dim)
        patches.use_our_merge()
        gpu, dtype = device.worker_device(config), config.model_config.dtype
        choose_topk(layer["indexer"], gpu)
        packed = self.kv_cache_dtype == "fp8_ds_mla"
        self._kv_format = "deepseek_v32" if packed else "plain"
        self._scaled_cache = self.kv_cache_dtype.startswith("fp8") and not packed
        warm_up_sparse(
            gpu,
            heads=self.num_heads,
            kv_format=self._kv_format,
            kv_lora_rank=self.kv_lora_rank,
            rope_dim=self.qk_rope_head_dim,
            dtype=dtype,
            kv_dtype=torch.float8_e4m3fn if self._scaled_cache else dtype,
        )

    def _forward_mqa_kernel(
        self,
        q: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
        kv_cache: torch.Tensor,
        topk_indices: torch.Tensor,
        valid_counts: torch.Tensor,
        *,
        layer: Any,
        block_size: int,
        is_decode: bool,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        rows, _ = flat_kv_row_view(kv_cache, block_size)  # the indices also count other layers' rows between blocks
        return sparse_mla(
            q,
            rows.unsqueeze(1),
            topk_indices,
            scale=self.scale,
            kv_format=self._kv_format,
            kv_lora_rank=self.kv_lora_rank,
            lengths=valid_counts,
            kv_scale=layer._k_scale if self._scaled_cache else None,
            return_lse=False,
        )


class AtomSparseMetadataBuilder(SparseMLACommonMetadataBuilder):
    metadata_cls = SparseMLACommonMetadata
    _cudagraph_support: ClassVar[Any] = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._init_reorder_batch_threshold(_LONGEST_ABSORBED, supports_spec_as_decode=True)
        warm_up_merges(vllm_config, device)

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        """Captured in the draft model's graph. The other tensors are views of buffers that vLLM keeps up to date."""
        if tokens := metadata.num_decode_tokens:
            compute_token_to_req_indices(metadata.query_start_loc, metadata.req_id_per_token, tokens, tokens)


class AtomSparseBackend(AtomBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.bfloat16]
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "bfloat16", "fp8", "fp8_e4m3", "fp8_ds_mla"]

    @staticmethod
    def get_impl_cls() -> type[Any]:
        return AtomSparseAttention

    @staticmethod
    def get_builder_cls() -> type[Any]:
        return AtomSparseMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(64)]  # the indexer's kernels need that

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        return align_blocks_to_rows(spec)

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return False

    @classmethod
    def supports_non_causal(cls) -> bool:
        return False

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return False
