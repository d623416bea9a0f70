"""The sparse layers of DeepSeek V3.2 and GLM-5. vLLM writes the caches, and maps picks to its rows."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.layers.attention import mla_attention
from vllm.model_executor.layers.attention.sparse_mla_attention import (
    SparseMLACommonImpl,
    SparseMLACommonMetadata,
    SparseMLACommonMetadataBuilder,
)
from vllm.v1.attention.backend import AttentionCGSupport, MultipleOf, max_decode_query_len
from vllm.v1.attention.backends.mla.indexer import _BUILD_PREFILL_CHUNK_METADATA_KERNEL, _PREPARE_UNIFORM_DECODE_KERNEL
from vllm.v1.attention.backends.mla.sparse_utils import SparseMLAPrefillRoute, align_blocks_to_rows, flat_kv_row_view
from vllm.v1.attention.ops.metadata import compute_token_to_req_indices

from atom_backend import sparse_mla
from atom_backend.ops.sparse.formats import PACKINGS, KvFormat
from atom_backend.ops.sparse.warmup import warm_up_sparse
from atom_backend.serving import scratch
from atom_backend.serving.models import tokens_picked
from atom_vllm import device, expanded, gathered_context, indexer, layer_patches, memory, names, self_check
from atom_vllm.backend import AtomBackend
from atom_vllm.config import admit_sparse_layer, has_our_indexer
from atom_vllm.contract import CONTRACT
from atom_vllm.prefill import warm_up_merges
from atom_vllm.topk import choose_topk

USED = {
    **indexer.USED,
    "vllm.model_executor.layers.attention.sparse_mla_attention:SparseMLACommonMetadata": (
        "num_decode_tokens query_start_loc req_id_per_token shardq"
    ),
    "vllm.model_executor.layers.attention.sparse_mla_attention:SparseMLAPrefillMetadata": "route",
    "vllm.v1.attention.backends.mla.sparse_utils:flat_kv_row_view": "kv_cache block_size",
    "vllm.v1.attention.backends.mla.sparse_utils:align_blocks_to_rows": "spec",
    "vllm.v1.attention.backends.mla.sparse_utils:triton_convert_req_index_to_global_index": (
        "prefill_workspace_request_ids prefill_workspace_starts prefill_workspace_rank_stride dcp_size dcp_rank"
    ),
    "vllm.v1.attention.backend:CommonAttentionMetadata": "req_idx dcp_local_seq_lens_cpu_upper_bound",
    "vllm.v1.attention.ops.metadata:compute_token_to_req_indices": "query_start_loc out num_mapped_tokens num_tokens",
}

# A longer query, in a context that top-k keeps whole, takes the expanded form. See `attention._LONGEST_ABSORBED`.
_LONGEST_ABSORBED = 128
_PACKED_ROPE = PACKINGS[KvFormat.DEEPSEEK_V32].rope


class AtomSparseAttention(SparseMLACommonImpl):
    OWN_NAMES: tuple[str, ...] = (
        *("_kv_format", "_scaled_cache", "_device", "_temporary_bytes", "_our_prefill"),
        *("reserve_all_temporaries", "replaces_topk", "sink_for", "_attend"),
    )

    can_return_lse_for_decode = True  # for every token; one with no pick on this rank gives (0, -inf)
    supports_dcp = True
    supports_mtp_with_cp_non_trivial_interleave_size = True
    supports_shardq = True  # a rank then attends its share of a long prefill's tokens, with every rank's heads
    group_conversion_decode_only = True  # map picks on a second stream only where several layers share the result
    replaces_topk = True

    def __init__(self, **layer: Any) -> None:
        super().__init__(**layer)
        config = get_current_vllm_config()
        names.choose_prefill(config.attention_config)  # for prompts so short that top-k keeps every key
        self._our_prefill = names.is_atom(config.attention_config.mla_prefill_backend)
        admit_sparse_layer(
            config,
            cache=self.kv_cache_dtype,
            kv_lora_rank=self.kv_lora_rank,
            rope_dim=self.qk_rope_head_dim,
            qk_dim=self.qk_head_dim,
            v_dim=self.v_head_dim,
        )
        layer_patches.install()
        if config.kernel_config.enable_jit_warmup:  # the layer asks for the indexer's kernels by the backend's name
            _PREPARE_UNIFORM_DECODE_KERNEL.register_warmup()
            _BUILD_PREFILL_CHUNK_METADATA_KERNEL.register_warmup()
        gpu, dtype = device.worker_device(config), config.model_config.dtype
        if self.replaces_topk:
            choose_topk(layer["indexer"], gpu)
        if layer["indexer"] is not None and has_our_indexer(config):
            indexer.score_v32(layer["indexer"], config, gpu)
        packed = self.kv_cache_dtype == "fp8_ds_mla"
        if packed and not self.qk_rope_head_dim:  # vLLM would unpack such a prompt's context into rows with a rope
            CONTRACT.assign(
                config.attention_config, "sparse_mla_force_mqa", True, read_by=SparseMLACommonImpl.__module__
            )
        self._kv_format = "deepseek_v32" if packed else "plain"
        self._scaled_cache = self.kv_cache_dtype.startswith("fp8") and not packed
        cache: dict[str, Any] = {"kv_format": self._kv_format}
        cache["kv_dtype"] = torch.float8_e4m3fn if self._scaled_cache else dtype
        tokens = config.scheduler_config.max_num_batched_tokens
        picks = tokens_picked(config.model_config.hf_text_config)
        head_shares = max(self.dcp_world_size // self.pcp_world_size, 1)  # which DCP gathers; PCP's ranks have the same
        tokens_by_heads = {self.num_heads: tokens, self.num_heads * head_shares: tokens}
        if self.use_shardq:
            ranks = config.parallel_config.tensor_parallel_size
            share = -(-tokens // ranks) + 2 * config.scheduler_config.max_num_seqs  # two rounded parts of each request
            tokens_by_heads[self.num_heads * ranks] = min(share, tokens)
        for heads, most in tokens_by_heads.items():
            warm_up_sparse(
                gpu, heads=heads, dtype=dtype, kv_lora_rank=self.kv_lora_rank, rope_dim=self.qk_rope_head_dim, **cache
            )
            scratch.reserve_sparse(gpu, heads=heads, max_tokens=most, picks=picks, lanes=memory.lanes(config), **cache)
        rows = max(heads * most for heads, most in tokens_by_heads.items())
        row_size = self.kv_lora_rank
        if self.dcp_world_size > 1:  # the gathered queries, and the copy of the output that the ranks exchange
            row_size += self.head_size + self.kv_lora_rank
        self._device = gpu
        self._temporary_bytes = max(rows * row_size * dtype.itemsize, memory.PREFILL_SCRATCH_BYTES)
        if self.dcp_world_size > 1 and self.pcp_world_size > 1:  # the longest request's keys, and this rank's share
            key_bytes = self.get_fp8_ds_mla_row_bytes() if packed else self.head_size * cache["kv_dtype"].itemsize
            self._temporary_bytes += 2 * config.model_config.max_model_len * key_bytes

    def reserve_workspace(self) -> None:
        """In vLLM's memory profile, take for a moment what our output, or a short prompt's prefill, can need."""
        memory.take_briefly(self._temporary_bytes, self._device)

    reserve_all_temporaries = reserve_workspace

    def sink_for(self, heads: int) -> torch.Tensor | None:
        return None

    def _concat_k_nope_k_pe(self, k_nope: torch.Tensor, k_pe: torch.Tensor) -> Any:
        """Our prefill takes the parts. vLLM's masked attention, on Blackwell, does not."""
        if self._our_prefill and not self.masked_mha_available:
            return k_nope, k_pe
        return super()._concat_k_nope_k_pe(k_nope, k_pe)

    def forward_mha(
        self,
        q: torch.Tensor,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: Any,
        k_scale: torch.Tensor,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
    ) -> None:
        """For prompts so short that top-k keeps every key. Masked attention, on Blackwell, stays vLLM's."""
        prefill = attn_metadata.prefill
        arguments = q, kv_c_normed, k_pe, kv_c_and_k_pe_cache, attn_metadata, k_scale, output
        if prefill.route is SparseMLAPrefillRoute.DENSE_MHA and expanded.serves(self, prefill):
            expanded.attend(self, *arguments, sinks=self.sink_for(self.num_heads))
        else:
            super().forward_mha(*arguments, output_scale)

    def forward_mqa(
        self,
        q: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: Any,
        layer: Any,
    ) -> Any:
        """Prompts over a gathered context are finished here. vLLM merges only the leading rows, which have an LSE."""
        if not attn_metadata.gathers:
            return super().forward_mqa(q, kv_c_and_k_pe_cache, attn_metadata, layer)
        latent, rope = q if isinstance(q, tuple) else q.split([self.kv_lora_rank, self.qk_rope_head_dim], -1)
        out, lse = latent.new_zeros(latent.shape), latent.new_empty((0, latent.shape[1]), dtype=torch.float32)
        if decodes := attn_metadata.num_decode_tokens:
            parts = latent[:decodes], rope[:decodes]
            out[:decodes], lse = super().forward_mqa(parts, kv_c_and_k_pe_cache, attn_metadata, layer)
        first = get_tensor_model_parallel_rank() * self.num_heads if latent.shape[1] > self.num_heads else 0
        for gather in attn_metadata.gathers:
            keys = gathered_context.gather_keys(gather, kv_c_and_k_pe_cache, self.topk_indices_buffer, attn_metadata)
            own = gather.tokens, slice(first, first + self.num_heads)  # vLLM drops the other ranks' heads
            self._attend((latent[own], rope[own]), *keys, layer, prefill=True, out=out[own], return_lse=False)
        return out, lse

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
        options = {"prefill": not is_decode, "return_lse": self.need_to_return_lse_for_decode}
        return self._attend(q, rows.unsqueeze(1), topk_indices, valid_counts, layer, **options)

    def _attend(
        self, q: Any, pages: torch.Tensor, slots: torch.Tensor, counts: torch.Tensor, layer: Any, **options: Any
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        if self._kv_format != "plain" and not self.qk_rope_head_dim:  # a packed row has one all the same, of zeros
            latent = q[0] if isinstance(q, tuple) else q
            q = latent, latent.new_zeros(*latent.shape[:2], _PACKED_ROPE)
        return sparse_mla(
            q,
            pages,
            slots,
            scale=self.scale,
            kv_format=self._kv_format,
            kv_lora_rank=self.kv_lora_rank,
            lengths=counts,
            sink=self.sink_for((q[0] if isinstance(q, tuple) else q).shape[1]),
            kv_scale=layer._k_scale if self._scaled_cache else None,
            workspace=memory.workspace(self._device),
            **options,
        )


@dataclass(kw_only=True)
class AtomSparseMetadata(SparseMLACommonMetadata):
    OWN_NAMES = ("gathers",)

    gathers: list[gathered_context.Gather] = field(default_factory=list)


class AtomSparseMetadataBuilder(SparseMLACommonMetadataBuilder):
    READ_BY: ClassVar[dict[str, str]] = {"metadata_cls": SparseMLACommonMetadataBuilder.__module__}

    metadata_cls = AtomSparseMetadata
    _cudagraph_support: ClassVar[Any] = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        # The picks are causal already, so a rank's share of the keys serves a query of any length.
        by_token = vllm_config.parallel_config.cp_kv_cache_interleave_size == 1
        self._init_reorder_batch_threshold(
            _LONGEST_ABSORBED, supports_spec_as_decode=True, supports_dcp_with_varlen=by_token
        )
        warm_up_merges(vllm_config, device)
        self_check.check_v32(vllm_config, layer_names[0], kv_cache_spec)

    @classmethod
    def get_varlen_cudagraph_max_query_len(cls, vllm_config: Any, kv_cache_spec: Any) -> int:
        """A graph sees only tokens and their picks, so it replays however the requests divide them."""
        return int(max_decode_query_len(vllm_config))

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        metadata = super().build(common_prefix_len, common_attn_metadata, fast_build)
        if self.use_pcp and self.dcp_world_size > 1 and metadata.num_prefills:
            size = metadata.block_size
            limit = gathered_context.most_pages(self.vllm_config, size)
            gathers = gathered_context.plan_gathers(
                common_attn_metadata, metadata.num_decodes, page_size=size, limit=limit
            )
            metadata.gathers.extend(gathers)
        return metadata

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        """Captured in the draft model's graph. The other tensors are views of buffers that vLLM keeps up to date."""
        if tokens := metadata.num_decode_tokens:
            compute_token_to_req_indices(metadata.query_start_loc, metadata.req_id_per_token, tokens, tokens)


class AtomSparseBackend(AtomBackend):
    OWN_NAMES = ("packs_fp8",)

    packs_fp8 = True  # any fp8 cache means fp8_ds_mla, as it does to FlashMLA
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
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return False

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return False


class AtomPerTensorSparseBackend(AtomSparseBackend):
    """For the flags with which vLLM's own choice keeps an fp8 cache under one scale."""

    packs_fp8 = False


@functools.cache
def install() -> None:
    """By the backend's name, the layer turns fp8 into fp8_ds_mla, and warms up the kernel that maps picks to rows."""

    def wrap(stock: Any) -> Any:
        def cache_format(attn_backend: Any, kv_cache_dtype: str) -> Any:
            packs = getattr(attn_backend, "packs_fp8", False) and kv_cache_dtype.startswith("fp8")
            return "fp8_ds_mla" if packs else stock(attn_backend, kv_cache_dtype)

        return cache_format

    def with_our_rows(stock: Any) -> Any:
        return lambda self: isinstance(self.impl, AtomSparseAttention) or stock(self)

    layer = mla_attention.__name__
    CONTRACT.patch(f"{layer}:MLAAttention._uses_flat_kv_cache", with_our_rows, read_by=layer)
    CONTRACT.patch(f"{layer}:_canonicalize_sparse_mla_kv_cache_dtype", wrap, read_by=layer)


def select_backend(select: Callable[[Any], Any], cache_dtype: str | None) -> Any:
    """`select` is vLLM's selector for this layer. It takes a member of the registry, or None for its own choice."""
    install()
    return select(Choice(AtomPerTensorSparseBackend if _keeps_one_scale(select, cache_dtype) else AtomSparseBackend))


def _keeps_one_scale(select: Callable[[Any], Any], cache_dtype: str | None) -> bool:
    """Whether vLLM's own choice would store this as per-tensor fp8. Where it has none, we take the exacter format."""
    if cache_dtype not in ("fp8", "fp8_e4m3"):
        return False
    try:
        stock = select(None)
    except ValueError:
        return False
    return bool(mla_attention._canonicalize_sparse_mla_kv_cache_dtype(stock, cache_dtype) == cache_dtype)


@dataclass(frozen=True)
class Choice:
    """Stands in for our member of vLLM's registry, which has room for one class a name."""

    backend: type[AtomSparseBackend]

    def __str__(self) -> str:
        return names.NAME

    def get_class(self) -> Any:
        return self.backend
